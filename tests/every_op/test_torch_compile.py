"""torch.compile, and meta tensors."""

import pytest
import torch
from op_cases import D, E, Model, N, assert_same_with_gradients, every_call, sample, weights
from torch._dynamo.testing import CompileCounterWithBackend

import graphfuse as gf
import graphfuse.pyg
from graphfuse._core import library
from graphfuse._ops.norm.spec import norm_kernels
from support import random_edges


@pytest.mark.parametrize("raw", [True, False])
def test_every_function_compiles_whole(raw):
    x, edges = sample(), random_edges(N, E)
    graph = edges if raw else gf.Graph(edges, num_nodes=N)
    compiled = torch.compile(every_call, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(compiled(gf, x, graph), every_call(gf.reference, x, graph), [x])


@pytest.mark.slow
def test_inductor_forward_and_backward():
    model = Model(every_step=True)
    x, edges, weight = sample(), random_edges(N, E), weights()
    graph = gf.Graph(edges.flip(0), num_nodes=N)

    def run(x, weight):
        return model(model(x, edges, weight), graph.with_weights(weight))

    inputs = [x, weight, *model.parameters()]
    compiled = torch.compile(run, fullgraph=True)
    assert_same_with_gradients(compiled(x, weight), run(x, weight), inputs)


@pytest.mark.parametrize("kind", ["edge_index", "Graph", "Graph built inside", "batch", "pyg"])
def test_ten_sizes_compile_at_most_twice(kind):
    model, conv = Model(), gf.pyg.GCNConv(D, 7).double()

    def run(x, graph, batch, batch_size):
        if kind == "pyg":
            return conv(x, graph)
        if kind == "Graph built inside":
            graph = gf.Graph(graph, num_nodes=len(x))
        return model(x, graph, None, batch, batch_size)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(run, fullgraph=True, backend=counter)
    for i in range(10):
        x, graph = sample(N + i), random_edges(N + i, E + 3 * i, seed=i)
        graph = gf.Graph(graph, num_nodes=len(x)) if kind == "Graph" else graph
        groups = (torch.arange(len(x)) % (2 + i), 2 + i) if kind == "batch" else (None, None)
        assert_same_with_gradients(compiled(x, graph, *groups), run(x, graph, *groups), [x])
    assert counter.frame_count <= 2


def test_dynamic_shapes_from_the_start():
    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((N, "default"), (N + 1, "fail_on_recompile")):
        x, edges = sample(size), random_edges(size, E + size)
        with torch.compiler.set_stance(stance):
            assert_same_with_gradients(compiled(x, edges), model(x, edges), [x])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_matrix_works_in_compiled_code_with_graph_breaks(layout):
    model, x = Model(), sample()
    matrix = (torch.rand(N, N) + 1).to_sparse(layout=layout)
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_with_gradients(compiled(x, matrix), model(x, matrix), [x])


def test_meta_tensors_give_shapes():
    out = Model().to("meta")(sample().to("meta"), random_edges(N, E).to("meta"))
    assert out.shape == (N, D)


def test_compiled_edge_dropout_is_fresh_and_reproducible():
    layer, x, edges = gf.FusedGCNPlus(2, dropout=0.5), sample(), random_edges(N, E)
    compiled = torch.compile(
        lambda x: (layer(x, edges), layer(x, edges)), fullgraph=True, backend="aot_eager"
    )
    torch.manual_seed(3)
    first, second = compiled(x)
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    assert_same_with_gradients(first, layer(x, edges), [x])


def test_compiled_running_stats():
    eager, compiled = (gf.FusedResNorm(track_running_stats=True).double() for _ in range(2))
    compiled.compile(fullgraph=True, backend="aot_eager")
    for training in (True, True, False):
        x = sample()
        assert_same_with_gradients(compiled.train(training)(x), eager.train(training)(x), [x])


def test_compiled_code_refuses_a_bad_graph():
    compiled = torch.compile(gf.propagate, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=f"node id {N}"):
        compiled(sample(), torch.tensor([[0], [N]]))


def test_a_compiled_call_names_the_revision_that_keys_torchs_disk_cache():
    """Or a backward that an earlier release compiled would be loaded for today's ops."""
    programs = []

    def backend(program, _):
        programs.append(program)
        return program

    torch.compile(gf.resnorm, fullgraph=True, backend=backend)(sample())
    assert f"revision = {library.REVISION}" in programs[0].code


def test_compiled_code_follows_use_backend(cpp, monkeypatch):
    compiled = torch.compile(gf.resnorm, fullgraph=True, backend="aot_eager")
    x = sample()
    for name in ("torch", "cpp", "torch"):
        with gf.use_backend(name):
            out = compiled(x)
        with monkeypatch.context() as patch:
            patch.setitem(norm_kernels, "cpp" if name == "torch" else "torch", None)
            out.sum().backward()  # fails unless it is on the back end that forward used


def test_coefficients_by_column_with_dynamic_shapes():
    def run(x, edges):
        return gf.propagate(x, edges, coefficients=terms)

    x, edges, terms = sample(), random_edges(N, E), torch.nn.Parameter(torch.rand(4, D).double())
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_with_gradients(compiled(x, edges), run(x, edges), [x, terms])
