"""Before torch 2.11, compiled code calls graphfuse eagerly."""

import pytest
import torch
from op_cases import E, Model, N, assert_same_with_gradients, each_call, every_call, sample

import graphfuse as gf
from support import assert_close, random_edges

pytestmark = pytest.mark.old_torch


@pytest.mark.parametrize("raw", [True, False])
def test_compiled_code_is_right_with_graph_breaks(raw):
    x, edges = sample(), random_edges(N, E)
    graph = edges if raw else gf.Graph(edges, num_nodes=N)
    compiled = torch.compile(every_call, backend="aot_eager")
    assert_same_with_gradients(compiled(gf, x, graph), every_call(gf.reference, x, graph), [x])


@pytest.mark.slow
def test_inductor_sees_a_graph_that_is_edited_between_calls():
    model, x, edges = Model(), sample().detach(), random_edges(N, E)

    def run(x, edges, weight):
        x = model(x, edges, weight)
        edges.copy_((edges + 3) % N)
        return model(x, edges, weight.mul_(weight))

    compiled, weight = torch.compile(run), 1 + torch.rand(E, dtype=x.dtype)
    with torch.no_grad():
        assert_close(compiled(x, edges.clone(), weight.clone()), run(x, edges, weight))


@each_call
def test_a_whole_graph_is_refused_with_the_version_that_it_needs(call):
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="needs_torch_2_11"):
        compiled(gf, sample(), random_edges(N, E))
