"""Every way to give a graph, and every way to get it wrong."""

import copy
import io
import itertools
import pickle

import pytest
import scipy.sparse
import torch

import graphfuse as gf
from support import assert_close, check_against_reference, features, random_edges

N, E = 20, 60
EDGES = random_edges(N, E)
WEIGHT = 0.5 + torch.arange(E) / E


def coo(weight):
    return torch.sparse_coo_tensor(EDGES.flip(0), weight, (N, N), check_invariants=True)


def scipy_coo(weight):
    return scipy.sparse.coo_matrix((weight.numpy(), tuple(EDGES.flip(0).numpy())), (N, N))


def pyg(name):
    return pytest.importorskip(f"torch_geometric{name}")


def sparse_tensor(weight):
    kind = pytest.importorskip("torch_sparse").SparseTensor
    return kind(row=EDGES[1], col=EDGES[0], value=weight, sparse_sizes=(N, N))


def dgl_graph():
    return pytest.importorskip("dgl").graph(tuple(EDGES), num_nodes=N)


FORMATS = {
    "int64": lambda w: gf.Graph(EDGES, w, num_nodes=N),
    "int32": lambda w: gf.Graph(EDGES.int().T.contiguous().T, w.double(), num_nodes=N),
    "numpy": lambda w: gf.Graph(EDGES.numpy(), w.numpy(), num_nodes=N),
    "pair": lambda w: gf.Graph((EDGES[0], EDGES[1].numpy()), w, num_nodes=N),
    "coo": lambda w: gf.Graph(coo(w)),
    "csr": lambda w: gf.Graph(coo(w).to_sparse_csr()),
    "csc": lambda w: gf.Graph(coo(w).to_sparse_csc()),
    "scipy coo": lambda w: gf.Graph(scipy_coo(w)),
    "scipy csr": lambda w: gf.Graph(scipy.sparse.csr_array(scipy_coo(w))),
    "scipy csc": lambda w: gf.Graph(scipy_coo(w).tocsc()),
    "scipy lil": lambda w: gf.Graph(scipy_coo(w).tolil()),
    "EdgeIndex": lambda w: gf.Graph(pyg("").EdgeIndex(EDGES, sparse_size=(N, N)), w),
    "Data": lambda w: gf.Graph(
        pyg(".data").Data(edge_index=EDGES, edge_weight=w, edge_attr=-w, num_nodes=N)
    ),
    "SparseTensor": lambda w: gf.Graph(sparse_tensor(w)),
    "dgl": lambda w: gf.Graph(dgl_graph(), w),
    "dgl csr": lambda w: gf.Graph(dgl_graph().formats("csr"), w),
    "dgl csc": lambda w: gf.Graph(dgl_graph().int().formats("csc"), w),
}


def dense_sym(weight):
    """Written out here, since the reference reads formats with the same code as Graph."""
    matrix = torch.zeros(N, N, dtype=torch.float64)
    for (source, target), value in zip(EDGES.T.tolist(), weight.tolist(), strict=True):
        matrix[target, source] += value
    matrix += torch.diag(matrix.diag() == 0)
    scale = matrix.sum(1).rsqrt()
    return scale[:, None] * matrix * scale


@pytest.mark.parametrize("make", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("weight", [WEIGHT, torch.ones(E)], ids=["weighted", "ones"])
def test_every_format_means_the_same_matrix(make, weight):
    graph = make(weight)
    assert graph.num_nodes == N
    for api in (gf, gf.reference):
        assert_close(api.propagate(torch.eye(N), graph), dense_sym(weight))


@pytest.mark.parametrize("convert", [lambda m: m, torch.Tensor.to_sparse_csr], ids=["coo", "csr"])
def test_gradients_reach_a_matrix_s_values(convert):
    def call(api, x, w):
        return api.propagate(x, convert(coo(w).coalesce()) if api is gf else coo(w))

    check_against_reference(call, features(N, 3), WEIGHT)


def test_each_duplicate_of_a_learnable_matrix_gets_its_gradient():
    weight, x = WEIGHT.clone().requires_grad_(), features(N, 3)
    results = gf.propagate(x, coo(weight)), gf.reference.propagate(x, EDGES, edge_weight=weight)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), weight)[0] for y in results))


@pytest.mark.parametrize("kind", ["Data", "EdgeIndex"])
def test_a_size_that_pyg_guessed_leaves_room_for_isolated_nodes(kind):
    given = pyg(".data").Data(edge_index=EDGES) if kind == "Data" else pyg("").EdgeIndex(EDGES)
    if kind == "EdgeIndex":
        given.get_sparse_size()
    x = features(N + 3, 3)
    assert gf.Graph(given, num_nodes=N + 3).num_nodes == N + 3
    assert torch.equal(gf.propagate(x, given), gf.propagate(x, EDGES))


def test_a_size_that_pyg_was_told_holds():
    told = pyg(".data").Data(torch.ones(N + 3, 1), EDGES)
    wide = pyg("").EdgeIndex(EDGES, sparse_size=(None, N + 3))
    for given in (told, wide):
        assert gf.Graph(given).num_nodes == N + 3
        with pytest.raises(ValueError, match="num_nodes"):
            gf.propagate(features(N, 3), given)


def test_a_graph_is_a_snapshot(device):
    edges, weight = EDGES.to(device, torch.int32), WEIGHT.to(device, copy=True)
    graph = gf.Graph(edges, weight, num_nodes=N)  # which needs no conversion, and so no copy
    other = graph.with_weights(weight)
    edges.zero_()
    weight.zero_()
    assert (graph.num_edges, graph.to(device)) == (E, graph)
    for api, snapshot in itertools.product((gf, gf.reference), (graph, other)):
        assert_close(api.propagate(torch.eye(N, device=device), snapshot), dense_sym(WEIGHT))


def through_torch_save(graph):
    file = io.BytesIO()
    torch.save(graph, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), through_torch_save]
)
def test_a_stored_graph_holds_edges_and_options(clone):
    graph = gf.Graph(EDGES, WEIGHT, num_nodes=N + 2, normalization="rw", self_loops=False)
    x = features(N + 2, 4)
    assert torch.equal(gf.gcn_plus(x, graph, K=2), gf.gcn_plus(x, clone(graph), K=2))


@pytest.mark.parametrize("normalization", ["sym", "rw"])
def test_zero_degree_gives_factor_zero_and_finite_gradients(device, normalization):
    edges = EDGES.to(device)
    weight = (1 + WEIGHT.to(device)).masked_fill(edges[1] < 3, 0)

    def call(api, x, w):
        graph = gf.Graph(edges, num_nodes=N, normalization=normalization, self_loops=False)
        out = api.gcn_plus(x, graph.with_weights(w), K=2, repulsion=0.5)
        assert out.isfinite().all()
        return out

    check_against_reference(call, features(N, 4, device=device), weight)


def csr(offsets, columns):
    return torch.sparse_csr_tensor(
        offsets, columns, [1.0] * len(columns), (2, 2), check_invariants=False
    )


def broken_scipy(form):
    matrix = scipy_coo(WEIGHT).asformat(form)
    matrix.indptr[3] = 10**6
    return matrix


BAD_GRAPHS = {
    "negative id": (lambda: gf.Graph(torch.tensor([[0], [-1]])), "id -1"),
    "id at N": (lambda: gf.Graph(torch.tensor([[0], [4]]), num_nodes=4), "id 4.*num_nodes"),
    "stray id": (lambda: gf.Graph(torch.tensor([[0], [10**12]])), "2\\^31"),
    "label": (
        lambda: gf.Graph(torch.tensor([[0], [214_328_887]])),
        "renumber.*num_nodes=214328888",
    ),
    "id that wraps": (lambda: gf.Graph(torch.tensor([[0], [2**32]]), num_nodes=4), "4294967296"),
    "huge N": (lambda: gf.Graph(EDGES, num_nodes=2**31), "2\\^31"),
    "negative N": (lambda: gf.Graph(EDGES, num_nodes=-1), "num_nodes"),
    "other N": (lambda: gf.Graph(coo(WEIGHT), num_nodes=N + 1), "num_nodes"),
    "float ids": (lambda: gf.Graph(EDGES.float()), "int32 or int64"),
    "pairs": (lambda: gf.Graph(EDGES.T), r"\[2, E\]"),
    "a batch": (lambda: gf.Graph(EDGES.expand(3, 2, E)), "batch of graphs"),
    "a dense matrix": (lambda: gf.Graph(torch.eye(3).long()), "to_sparse"),
    "networkx": (lambda: gf.Graph(pytest.importorskip("networkx").DiGraph()), "networkx DiGraph"),
    "a list": (lambda: gf.Graph([[0], [1]]), "got list"),
    "falling offsets": (lambda: gf.Graph(csr([0, 3, 2], [0, 1])), "malformed"),
    "long offsets": (lambda: gf.Graph(csr([0, 1, 9], [0, 1])), "malformed"),
    "falling CSC offsets": (lambda: gf.Graph(csr([0, 3, 2], [0, 1]).t()), "malformed.*decrease"),
    "long CSC offsets": (lambda: gf.Graph(csr([0, 1, 9], [0, 1]).t()), "malformed.*0 to 9"),
    "bad CSC row": (lambda: gf.Graph(csr([0, 1, 2], [0, -7]).t()), "id -7"),
    "scipy CSC offsets": (lambda: gf.Graph(broken_scipy("csc")), "malformed"),
    "bad column": (lambda: gf.Graph(csr([0, 1, 2], [0, 7])), "id 7"),
    "scipy offsets": (lambda: gf.Graph(broken_scipy("csr")), "malformed"),
    "short weights": (lambda: gf.Graph(EDGES, WEIGHT[1:]), "edge_weight.*shape"),
    "short new weights": (lambda: gf.Graph(EDGES).with_weights(WEIGHT[1:]), "edge_weight.*shape"),
    "weights twice": (lambda: gf.Graph(coo(WEIGHT), WEIGHT), "of its own"),
    "negative degree": (lambda: gf.Graph(EDGES, -WEIGHT), "negative degree.*normalization=None"),
    "negative degree, rw": (
        lambda: gf.Graph(EDGES, -WEIGHT, normalization="rw"),
        "negative degree",
    ),
    "new negative degree, rw": (
        lambda: gf.Graph(EDGES, normalization="rw").with_weights(-WEIGHT),
        "negative degree",
    ),
    "normalization": (lambda: gf.Graph(EDGES, normalization="row"), "'row'"),
}


@pytest.mark.parametrize(("build", "message"), BAD_GRAPHS.values(), ids=BAD_GRAPHS)
@pytest.mark.parametrize("builder", ["auto", "torch"])
def test_bad_graphs_are_refused(build, message, builder):
    with gf.use_backend(builder), pytest.raises((ValueError, TypeError), match=message):
        build()


def test_a_huge_id_is_taken_when_it_is_meant():
    assert gf.Graph(torch.tensor([[0], [214_328_887]]), num_nodes=214_328_888).num_edges == 1
