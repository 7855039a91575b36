"""A raw graph is laid out once, and what is cached for it is never stale."""

import copy

import pytest
import torch

import graphfuse as gf
from support import assert_close, check_against_reference, random_edges
from training_cases import E, N, smooth


def check(x, graph):
    check_against_reference(lambda lib, x: lib.propagate(x, graph), x)


def test_an_unchanged_edge_index_is_laid_out_once(x, layouts):
    edges = random_edges(N, E)
    for _ in range(3):
        check(x, edges)
    assert len(layouts) == 1


def test_another_graph_of_the_same_shape_at_the_same_address(x):
    memory = torch.empty(2, E, dtype=torch.int64).numpy()
    for seed in range(4):
        memory[:] = random_edges(N, E, seed=seed).numpy()
        check(x, torch.from_numpy(memory))


@pytest.mark.parametrize(
    "edit",
    [
        lambda edges: edges.copy_(edges.flip(0)),
        lambda edges: edges[0, 5:].zero_(),
        lambda edges: edges.detach().clamp_(max=3),
        lambda edges: edges.set_(random_edges(N, E, seed=1)),
        lambda edges: edges.resize_(2, E // 2),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edge_index_edited_in_place(x, edit, mode):
    with mode():
        edges = random_edges(N, E)
        before = gf.propagate(x, edges)
        edit(edges)
        assert_close(gf.propagate(x, edges), gf.reference.propagate(x, edges))
        assert not torch.allclose(gf.propagate(x, edges), before)


def test_the_same_edges_with_more_nodes(x):
    edges = random_edges(N, E)
    check(x, edges)
    check(torch.cat([x, x]), edges)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_weights_edited_in_place(x, mode):
    layer = gf.FusedGCNPlus(2)
    with mode():
        edges, weight = random_edges(N, E), torch.rand(E, dtype=torch.float64)
        for _ in range(2):
            expected = gf.reference.gcn_plus(x, gf.Graph(edges, weight, num_nodes=N), K=2)
            assert_close(layer(x, edges, weight), expected)
            weight[::2] *= 3


@pytest.mark.parametrize("form", ["csr", "coo", "SparseTensor", "EdgeIndex", "Data"])
def test_the_tensors_behind_an_adjacency_edited_in_place(x, form, layouts):
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Data

    offsets, values = torch.arange(N + 1), torch.ones(N, dtype=torch.float64)
    index = torch.stack([torch.arange(N), torch.arange(N).roll(1)])
    if form == "csr":
        graph = torch.sparse_csr_tensor(offsets, index[1], values, (N, N), check_invariants=True)
    elif form == "coo":
        graph = torch.sparse_coo_tensor(index, values, (N, N), check_invariants=True)
    elif form == "SparseTensor":
        matrix = pytest.importorskip("torch_sparse").SparseTensor
        graph = matrix(rowptr=offsets, col=index[1], value=values, sparse_sizes=(N, N))
    else:
        graph = EdgeIndex(index) if form == "EdgeIndex" else Data(x, index, edge_weight=values)
    for edit in (lambda: None, lambda: values[3:9].mul_(2), lambda: values[0].add_(1)):
        edit()
        check(x, graph)
        check(x, graph)
    assert len(layouts) == 1
    index[1, 4] = 9
    check(x, graph)
    assert len(layouts) == 2
    offsets[5] = 4
    check(x, graph)


@pytest.mark.parametrize("form", ["csr", "SparseTensor"])
def test_an_unchanged_matrix_is_not_expanded_again(x, form, monkeypatch):
    dense = torch.rand(N, N, dtype=torch.float64).round()
    matrix = dense.to_sparse_csr()
    if form == "SparseTensor":
        matrix = pytest.importorskip("torch_sparse").SparseTensor.from_dense(dense)
    expected = gf.propagate(x, matrix)
    with pytest.raises(ValueError, match="num_nodes"):
        gf.propagate(x[1:], matrix)
    monkeypatch.delattr("graphfuse._graph.formats.read")
    assert torch.equal(gf.propagate(x, matrix), expected)


def test_weights_that_are_frozen_and_learnt_in_turn(x):
    edges, layer = random_edges(N, E), gf.FusedGCNPlus(2)
    weight = torch.nn.Parameter(1 + torch.rand(E, dtype=x.dtype))
    optimizer = torch.optim.Adam([weight], lr=0.2, fused=True)  # moves no version counter
    for _ in range(2):
        weight.requires_grad_(False)
        expected = gf.reference.gcn_plus(x, gf.Graph(edges, weight, num_nodes=N), K=2)
        assert_close(layer(x, edges, weight), expected)
        layer(x, edges, weight.requires_grad_()).square().sum().backward()
        optimizer.step()


def test_an_edit_between_forward_and_backward_does_not_reach_the_gradient(x):
    edges = random_edges(N, E)
    (expected,) = torch.autograd.grad(smooth(gf, x.requires_grad_(), edges).sin().sum(), x)
    out = smooth(gf, x, edges)
    smooth(gf, x, edges.zero_())
    assert torch.equal(torch.autograd.grad(out.sin().sum(), x)[0], expected)


def test_graphs_computed_and_edited_under_inductor(x):
    layer = gf.FusedGCNPlus(1)

    def run(x, edges, weight):
        for shift in range(1, 4):  # each turn's graph can reuse the buffers of the last
            x = layer(x, (edges * shift + 1) % N, weight + shift)
        x = layer(x, edges, weight)
        edges.copy_((edges + 3) % N)
        weight.mul_(weight)
        return layer(x, edges, weight)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True)
    graph = [random_edges(N, E), torch.rand(E, dtype=torch.float64)]
    twin = copy.deepcopy(graph)
    with torch.no_grad():
        for _ in range(3):
            assert_close(layer(x, *graph), layer(x, *copy.deepcopy(twin)))
            assert_close(compiled(x, *graph), run(x, *twin))


def test_gradients_through_graphs_computed_under_inductor(x):
    def run(lib, x, edges):
        for shift in range(1, 4):
            x = lib.propagate(x, (edges * shift + 1) % N)
        return x

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True)
    for seed in range(3):
        edges = random_edges(N, E, seed=seed)
        check_against_reference(
            lambda lib, x, e=edges: (compiled if lib is gf else run)(lib, x, e), x
        )
