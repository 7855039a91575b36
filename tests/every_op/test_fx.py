"""torch.fx.symbolic_trace."""

import copy
import pickle

import pytest
import torch
from op_cases import CALLS, D, E, Model, N, assert_same_with_gradients, parity, sample, weights
from torch.fx import symbolic_trace

import graphfuse as gf
from support import assert_close, random_edges


def test_the_modules_are_leaves():
    model, x = Model(), sample()
    traced = pickle.loads(pickle.dumps(symbolic_trace(model)))
    called = [node.target for node in traced.graph.nodes if node.op == "call_module"]
    assert called == ["lin", "smooth", "norm"]
    inputs = x, random_edges(N, E), weights(), parity(x), 2
    assert_same_with_gradients(traced(*inputs), model(*inputs), [x])


@pytest.mark.parametrize("lib", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize("name", [name for name in CALLS if "batch" not in name])
def test_a_function_traces_with_the_graph_as_an_input_or_a_constant(lib, name):
    call, x, graph = CALLS[name], sample(), gf.Graph(random_edges(N, E), num_nodes=N)
    expected = call(lib, x, graph)
    assert_close(symbolic_trace(lambda x, graph: call(lib, x, graph))(x, graph), expected)
    assert_close(copy.deepcopy(symbolic_trace(lambda x: call(lib, x, graph)))(x), expected)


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
