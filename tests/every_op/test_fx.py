"""torch.fx.symbolic_trace."""

import copy
import pickle

import pytest
import torch
from op_cases import CALLS, D, E, Model, N, assert_same_with_gradients, parity, sample, weights
from torch.fx import symbolic_trace

import graphfuse as gf
from support import assert_close, random_edges

# fx itself cannot trace the `arange` of one case, nor on an old torch the `stack` of the other.
TRACEABLE = {name: call for name, call in CALLS.items() if "batch" not in name}
TRACEABLE["node_stats"] = lambda lib, x, graph: lib.node_stats(x)[1]


def test_the_modules_are_leaves():
    model, x = Model(), sample()
    traced = pickle.loads(pickle.dumps(symbolic_trace(model)))
    called = [node.target for node in traced.graph.nodes if node.op == "call_module"]
    assert called == ["lin", "smooth", "norm"]
    inputs = x, random_edges(N, E), weights(), parity(x), 2
    assert_same_with_gradients(traced(*inputs), model(*inputs), [x])


@pytest.mark.parametrize("lib", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize("name", TRACEABLE)
def test_a_function_traces_with_the_graph_as_an_input_or_a_constant(lib, name):
    call, x, graph = TRACEABLE[name], sample(), gf.Graph(random_edges(N, E), num_nodes=N)
    expected = call(lib, x, graph)
    assert_close(symbolic_trace(lambda x, graph: call(lib, x, graph))(x, graph), expected)
    assert_close(copy.deepcopy(symbolic_trace(lambda x: call(lib, x, graph)))(x), expected)


def test_new_weights_for_a_constant_graph():
    def run(x, weight):
        return gf.propagate(x, graph.with_weights(weight))

    graph, inputs = gf.Graph(random_edges(N, E), num_nodes=N), (sample(), weights())
    assert_same_with_gradients(symbolic_trace(run)(*inputs), run(*inputs), inputs)


def test_a_module_traces_as_the_root():
    x, norm = sample(), gf.FusedResNorm(D)
    assert_close(symbolic_trace(norm)(x, parity(x)), norm(x, parity(x)))


def test_hooks_and_a_subclass_run_once_and_evaluation_follows_the_traced_model():
    class Shifted(gf.FusedResNorm):
        def forward(self, x):
            return super().forward(x) + 1

    model = torch.nn.Sequential(Shifted(track_running_stats=True), gf.FusedResNorm()).double()
    model[1].register_forward_hook(lambda module, inputs, out: 2 * out)
    traced = symbolic_trace(copy.deepcopy(model))
    for training in (True, False):
        x = sample()
        assert_close(traced.train(training)(x), model.train(training)(x))
