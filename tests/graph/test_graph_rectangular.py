"""Graphs with S sources and T targets."""

import copy
import pickle

import pytest
import scipy.sparse
import torch

import graphfuse as gf

S, T = 7, 4
EDGES = torch.tensor([[0, 5, 5, 2, 1], [0, 0, 2, 2, 1]])  # the last source and target have none
WEIGHT = torch.tensor([1.0, 2, 3, 4, 5])
DENSE = torch.zeros(T, S).index_put_(tuple(EDGES.flip(0)), WEIGHT)


def dgl_block():
    block = pytest.importorskip("dgl").create_block(tuple(EDGES), num_src_nodes=S, num_dst_nodes=T)
    return gf.Graph(block, WEIGHT)


def pyg_index():
    index = pytest.importorskip("torch_geometric").EdgeIndex(EDGES, sparse_size=(S, T))
    return gf.Graph(index, WEIGHT, num_nodes=(S, T))


FORMATS = {
    "edge_index": lambda: gf.Graph(EDGES, WEIGHT, num_nodes=(S, T)),
    "numpy": lambda: gf.Graph(EDGES.numpy(), WEIGHT, num_nodes=[S, T]),
    "pair": lambda: gf.Graph(tuple(EDGES), WEIGHT, num_nodes=(S, T)),
    "coo": lambda: gf.Graph(DENSE.to_sparse()),
    "csr": lambda: gf.Graph(DENSE.to_sparse_csr(), num_nodes=(S, T)),
    "csc": lambda: gf.Graph(DENSE.to_sparse_csc()),
    "scipy coo": lambda: gf.Graph(scipy.sparse.coo_array(DENSE.numpy())),
    "scipy csr": lambda: gf.Graph(scipy.sparse.csr_array(DENSE.numpy())),
    "scipy csc": lambda: gf.Graph(scipy.sparse.csc_array(DENSE.numpy())),
    "EdgeIndex": pyg_index,
    "DGL block": dgl_block,
}


def as_dense(graph):
    state = graph.__getstate__()
    entries = tuple(state["edge_index"].flip(0).long())
    return torch.zeros(graph.num_targets, graph.num_sources).index_put_(
        entries, state["edge_weight"]
    )


@pytest.mark.parametrize("build", FORMATS.values(), ids=FORMATS)
def test_each_format_gives_the_same_matrix(build):
    graph = build()
    assert (graph.num_nodes, graph.num_edges) == ((S, T), 5)
    assert torch.equal(as_dense(graph), DENSE)


def test_copies_and_other_weights_keep_the_size():
    graph = FORMATS["edge_index"]()
    assert graph.__getstate__()["version"] == 2  # which version 0.1.0 refuses by name
    for clone in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert torch.equal(as_dense(clone), DENSE)
    assert torch.equal(as_dense(graph.with_weights(-WEIGHT)), -DENSE)


def test_equal_sides_are_a_square_graph():
    graph = gf.Graph(EDGES, num_nodes=(S, S))
    assert graph.num_nodes == S
    assert torch.equal(gf.propagate(torch.eye(S), graph), gf.propagate(torch.eye(S), EDGES))


@pytest.mark.parametrize("lib", [gf, gf.reference])
@pytest.mark.parametrize("rows", [S, T])
@pytest.mark.parametrize("graph", [FORMATS["edge_index"], DENSE.to_sparse_csr])
def test_a_propagation_refuses_it_by_name(lib, rows, graph):
    with pytest.raises(ValueError, match="rectangular, with 7 sources and 4 targets"):
        lib.gcn_plus(torch.ones(rows, 2), graph(), K=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gf.Graph(EDGES, num_nodes=(5, T)), "source id 5"),
        (lambda: gf.Graph(EDGES, num_nodes=(S, 2)), "target id 2"),
        (lambda: gf.Graph(EDGES - 1, num_nodes=(S, T)), "source id -1"),
        (lambda: gf.Graph(EDGES, num_nodes=(S, 2**31)), r"below 2\^31"),
        (lambda: gf.Graph(EDGES, num_nodes=(S, -1)), "0 or more"),
        (lambda: gf.Graph(DENSE.to_sparse(), num_nodes=(T, S)), r"\(4, 7\), but .* \(7, 4\)"),
        (lambda: gf.Graph((EDGES[0], EDGES[1, 1:])), r"two vectors \[E\], got \[5\] and \[4\]"),
    ],
)
def test_bad_sizes_and_ids_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("form", [tuple, torch.Tensor.numpy])
def test_a_raw_pair_or_array_that_is_edited_is_never_stale(form, layouts):
    edges, x = EDGES.clone(), torch.randn(S, 3)
    graph = form(edges)
    for _ in range(2):
        assert torch.equal(gf.propagate(x, graph), gf.propagate(x, graph))
        torch.testing.assert_close(gf.propagate(x, graph), gf.reference.propagate(x, edges))
        edges.numpy()[1, 0] = 6
    assert len(layouts) == 2


def test_each_side_of_a_pair_must_hold_ids():
    with pytest.raises(TypeError, match=r"got torch\.bool"):
        gf.Graph((EDGES[0] > 0, EDGES[1]))
