"""A raw graph is laid out once, and what is cached for it is never stale."""

import copy

import pytest
import scipy.sparse
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import graphfuse as gf
from graphfuse._core import compat
from graphfuse._graph import cache
from support import assert_close, check_against_reference, random_edges
from training_cases import E, N, smooth


@pytest.fixture(autouse=True)
def _compare_as_if_large(monkeypatch):
    monkeypatch.setattr(cache, "_FEW_VALUES", 0)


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


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "scipy", "SparseTensor"])
def test_an_unchanged_matrix_is_not_expanded_again(x, form, monkeypatch):
    dense = torch.rand(N, N, dtype=torch.float64).round()
    if form == "SparseTensor":
        matrix = pytest.importorskip("torch_sparse").SparseTensor.from_dense(dense)
    elif form == "scipy":
        matrix = scipy.sparse.csr_array(dense.numpy())
        matrix.data[::3] = 0
    else:
        matrix = dense.to_sparse(layout=getattr(torch, f"sparse_{form}"))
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
        expected = gf.reference.gcn_plus(x, gf.Graph(edges, weight.detach(), num_nodes=N), K=2)
        assert_close(layer(x, edges, weight), expected)
        layer(x, edges, weight.requires_grad_()).square().sum().backward()
        optimizer.step()


def test_a_detached_parameter_beside_another_edge_index(x, device):
    x, edges, layer = x.to(device), random_edges(N, E).to(device), gf.FusedGCNPlus(1)
    weight = torch.nn.Parameter(1 + torch.rand(E, dtype=x.dtype, device=device))
    optimizer = torch.optim.Adam([weight], lr=0.2, fused=True)
    held, other = weight.detach(), edges.clone()
    for _ in range(2):
        expected = gf.reference.gcn_plus(x, gf.Graph(edges, held, num_nodes=N), K=1)
        assert_close(layer(x, other, held), expected)
        layer(x, edges, weight.square()).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("builder", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("strided", [False, True])
def test_edits_that_move_no_version_counter(x, builder, dtype, strided, layouts):
    edges, weight, layer = random_edges(N, E), 1 + torch.rand(E, dtype=dtype), gf.FusedGCNPlus(1)
    edges = edges.int().T.contiguous().T if strided else edges
    edits = [
        lambda: None,
        lambda: weight.data[-1].mul_(8),
        lambda: edges.data[1, -1].add_(1).remainder_(N),
    ]
    for edit in edits:
        edit()
        with gf.use_backend(builder):
            assert_close(layer(x, edges, weight), layer(x, edges.clone(), weight.clone()))
    assert len(layouts) == 2 + len(edits)


def test_an_id_that_changes_only_above_32_bits_is_seen(x):
    edges = random_edges(N, E)
    gf.propagate(x, edges)
    edges.data[0, 3] += 2**32
    with pytest.raises(ValueError, match="num_nodes"):
        gf.propagate(x, edges)


@pytest.mark.parametrize("position", [0, 200_000, -1])
@pytest.mark.parametrize("edited", ["edges", "weights"])
def test_one_edit_of_a_large_graph_is_seen_by_the_next_call(position, edited):
    x, edges, weight = torch.randn(2000, 4), torch.randint(2000, (2, 400_000)), torch.rand(400_000)
    before = gf.spmm(edges, x, edge_weight=weight)
    (edges[0] if edited == "edges" else weight).numpy()[position] = 1999
    after = gf.spmm(edges, x, edge_weight=weight)
    assert torch.equal(after, gf.spmm(edges.clone(), x, edge_weight=weight.clone()))
    assert not torch.equal(after, before)


def test_a_batch_that_is_edited_through_numpy(x):
    batch, x = torch.zeros(N, dtype=torch.int64), x.requires_grad_()
    for count in (1, 2, 3):
        batch.numpy()[:] = torch.arange(N) % count
        assert_close(gf.resnorm(x, batch, 3), gf.reference.resnorm(x, batch, 3))


def test_a_capture_refuses_a_sparse_matrix_that_is_cached(x, monkeypatch):
    gf.propagate(x, matrix := torch.eye(N).to_sparse_csr())
    monkeypatch.setattr(compat, "is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        gf.propagate(x, matrix)


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_a_scipy_matrix_edited_in_place(x, form):
    matrix = scipy.sparse.random(N, N, 0.3, form, random_state=0)
    for value in (2, 0, 0, 3, 1):
        matrix.data[: 20 if value != 1 else None] = value
        assert torch.equal(gf.propagate(x, matrix), gf.propagate(x, matrix.copy()))


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("builds", [False, True])
def test_make_fx_after_a_first_call(x, pre_dispatch, builds):
    layer = gf.FusedGCNPlus(2)

    def run(x, edges, weight):
        return layer(x, gf.Graph(edges, weight, num_nodes=N)) if builds else layer(x, edges, weight)

    first, other = ((random_edges(N, E, seed=seed), 1 + torch.rand(E)) for seed in (0, 1))
    run(x, *first)
    assert torch.equal(
        make_fx(run, pre_dispatch=pre_dispatch)(x, *first)(x, *other), run(x, *other)
    )


def test_an_edit_between_forward_and_backward_does_not_reach_the_gradient(x):
    edges = random_edges(N, E)
    (expected,) = torch.autograd.grad(smooth(gf, x.requires_grad_(), edges).sin().sum(), x)
    out = smooth(gf, x, edges)
    smooth(gf, x, edges.zero_())
    assert torch.equal(torch.autograd.grad(out.sin().sum(), x)[0], expected)


@pytest.mark.slow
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


@pytest.mark.slow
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
