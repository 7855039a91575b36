"""The graphs that spmm takes, and those that it refuses."""

import contextlib
import copy

import pytest
import torch
from spmm_cases import E, S, T, block, coarse

import graphfuse as gf
from support import assert_close, features

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
EDGES = block().unique(dim=1).contiguous()


def matrix_of(values):
    return torch.sparse_coo_tensor(EDGES.flip(0), values, (T, S), check_invariants=True)


def scipy_matrix(values):
    return pytest.importorskip("scipy.sparse").csr_array((values, tuple(EDGES.flip(0))), (T, S))


def dgl_block(_):
    return pytest.importorskip("dgl").create_block(tuple(EDGES), S, T)


def pyg_index(_):
    return pytest.importorskip("torch_geometric").EdgeIndex(EDGES, sparse_size=(S, T))


# How to build it from weights, whether it holds them, and whether it states T.
FORMATS = {
    "edge_index": (lambda _: EDGES.int(), False, False),
    "NumPy": (lambda _: EDGES.numpy(), False, False),
    "pair": (lambda _: tuple(EDGES), False, False),
    "EdgeIndex": (pyg_index, False, False),
    "DGL block": (dgl_block, False, True),
    "Graph": (lambda _: gf.Graph(EDGES, num_nodes=(S, T)), False, True),
    "weighted Graph": (lambda w: gf.Graph(EDGES, w, num_nodes=(S, T)), True, True),
    "COO": (matrix_of, True, True),
    "CSR": (lambda w: matrix_of(w).to_sparse_csr(), True, True),
    "CSC": (lambda w: matrix_of(w).to_sparse_csc(), True, True),
    "SciPy": (scipy_matrix, True, True),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_dense_product(name):
    build, holds_weights, states_targets = FORMATS[name]
    x, weight = features(S, 5), torch.randn(EDGES.shape[1])
    graph, dense = build(weight), matrix_of(weight).to_dense()
    options = {"edge_weight": None if holds_weights else weight}
    options["num_targets"] = None if states_targets else T
    for api in (gf, gf, gf.reference):  # the second call finds the layout of the first
        assert_close(api.spmm(graph, x, **options), dense.double() @ x.double())


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_matrix_learns_its_values(reduce, layout):
    x, values = coarse(S, 5), coarse(EDGES.shape[1]).requires_grad_()
    for _ in range(2):
        out = gf.spmm(matrix_of(values).coalesce().to_sparse(layout=layout), x, reduce)
        expected = gf.reference.spmm(EDGES, x, reduce, edge_weight=values, num_targets=T)
        found, wanted = (torch.autograd.grad(y.square().sum(), values)[0] for y in (out, expected))
        assert_close(out, expected)
        assert_close(found, wanted)
        values.data += 0.25


def test_one_edge_index_with_other_numbers_of_targets_and_edits():
    edges, x = block(), features(S, 3)
    for num_targets in (T, None, T + 1):
        expected = gf.reference.spmm(edges, x, "mean", num_targets=num_targets)
        assert len(expected) == (num_targets or S)
        assert_close(gf.spmm(edges, x, "mean", num_targets=num_targets), expected)
        edges[0] = edges[0].roll(1)


def test_the_other_names_of_a_reduction():
    x = features(S, 3)
    for name, reduce in [("add", "sum"), ("amax", "max"), ("amin", "min")]:
        assert torch.equal(gf.spmm(EDGES, x, name), gf.spmm(EDGES, x, reduce))


@pytest.mark.parametrize(
    ("options", "reduce", "named"),
    [
        ({}, "sum", None),
        ({"normalization": None, "self_loops": False}, "sum", None),
        ({"normalization": "rw", "self_loops": False}, "mean", None),
        ({"normalization": "rw"}, "sum", "normalization='rw'"),
        ({"normalization": "sym"}, "mean", "normalization='sym'"),
        ({"self_loops": True}, "max", "self_loops=True"),
    ],
)
def test_named_options_that_would_not_apply_are_refused(options, reduce, named):
    x, built = features(S, 3), gf.Graph(EDGES, num_nodes=S, **options)
    for graph in (built, copy.deepcopy(built)):
        with pytest.raises(ValueError, match=named) if named else contextlib.nullcontext():
            assert_close(gf.spmm(graph, x, reduce), gf.reference.spmm(EDGES, x, reduce))


ONES = torch.ones(E)
REFUSED = {
    "reduce": ({"reduce": "prod"}, "reduce must be 'sum', 'mean', 'max' or 'min', got 'prod'"),
    "weights for reduce": ({"reduce": ONES}, "reduce must be"),
    "swapped": ({"adjacency": torch.ones(S, 4), "x": block()}, "got torch.int64"),
    "sparse x": ({"x": torch.ones(S, 4).to_sparse()}, "must be dense"),
    "vector": ({"x": torch.ones(S)}, r"\[S, D\] or \[S, H, C\]"),
    "four axes": ({"x": torch.ones(S, 2, 2, 2)}, r"\[S, D\] or \[S, H, C\]"),
    "no heads": ({"x": torch.ones(S, 0, 2)}, "D >= 1"),
    "source id": ({"x": torch.ones(S - 9, 4)}, "source id|node id"),
    "target id": ({"num_targets": 3}, "target id"),
    "target id past S": (
        {"adjacency": block().flip(0), "x": torch.ones(T, 4), "num_targets": None},
        "num_targets",
    ),
    "negative id": ({"adjacency": block() - 1}, "0 or more"),
    "negative T": ({"num_targets": -1}, "num_targets must be 0 or more"),
    "fractional T": ({"num_targets": 2.5}, "num_targets must be an integer"),
    "huge T": ({"num_targets": 10**12}, r"num_targets must be below 2\^31"),
    "other T": ({"adjacency": gf.Graph(EDGES, num_nodes=(S, T + 1))}, f"has {T + 1} targets"),
    "other S": ({"adjacency": gf.Graph(EDGES, num_nodes=(S + 1, T))}, f"has {S + 1} sources"),
    "short weights": ({"edge_weight": ONES[1:]}, "one value for each edge"),
    "heads without heads": ({"edge_weight": torch.ones(E, 4)}, "one value for each edge"),
    "other heads": ({"x": torch.ones(S, 2, 3), "edge_weight": torch.ones(E, 3)}, rf"\[{E}, 2\]"),
    "weights twice": ({"adjacency": matrix_of(EDGES[0] + 2.0), "edge_weight": ONES}, "of its own"),
    "device": ({"x": torch.ones(S, 4, device="meta")}, "device"),
}


@pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize(("change", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused(api, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        api.spmm(**{"adjacency": block(), "x": torch.ones(S, 4), "num_targets": T} | change)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_a_weight_that_is_nan_spreads_to_its_target_and_head(device, reduce):
    edges, weight = block().to(device), torch.ones(E, 2, device=device)
    weight[5, 1] = torch.nan
    out = gf.spmm(edges, torch.ones(S, 2, 3, device=device), reduce, edge_weight=weight)
    assert out.isnan().nonzero().tolist() == [[edges[1, 5], 1, column] for column in range(3)]


def test_an_edge_index_object_with_more_targets_than_sources_asks_for_their_number():
    index = pytest.importorskip("torch_geometric").EdgeIndex([[1], [2]], sparse_size=(2, 3))
    x = torch.tensor([[1.0], [5.0]])
    with pytest.raises(ValueError, match=r"sparse_size \(2, 3\).*num_targets"):
        gf.spmm(index, x)
    assert gf.spmm(index, x, num_targets=3).tolist() == [[0], [0], [5]]
