"""Every layout and instruction set of attention's C++, forced at small sizes."""

import pytest
import torch
from attention_cases import block, caller, check, each_kind, run, tensors

import graphfuse as gf
from support import check_against_reference

pytestmark = pytest.mark.usefixtures("cpp")
CPP = "graphfuse._ops.attention.cpp"
EVERYTHING = {"dropout": 0.2, "edge_dropout": 0.2, "return_weights": True}


@pytest.fixture(params=["rows", "streamed", "blocks"])
def layout(request, monkeypatch):
    monkeypatch.setattr(f"{CPP}.block_rows", lambda *_: 48 * (request.param == "blocks"))
    if request.param == "streamed":
        monkeypatch.setattr(f"{CPP}._LAST_LEVEL_BYTES", 0)


def with_hubs(size, num_edges):
    """A hub in each direction, longer than a batch and than a piece of a row."""
    edges = block(*size, num_edges)
    edges[0, : num_edges // 4], edges[1, -num_edges // 4 :] = 3, 5
    return edges


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_layout(isa, layout, kind, dtype):
    """Targets have many edges. With few, a gradient can cancel to nothing but rounding errors."""
    size = (100, 150) if dtype == torch.float32 else (300, 60)
    edges = with_hubs(size, 3000)
    check(kind, edges, tensors(kind, edges, 2, 32, None, size, dtype))
    check(kind, edges, tensors(kind, edges, 3, 7, 9, size, dtype), **EVERYTHING)


@each_kind
def test_every_tail(isa, kind):
    edges = block()
    for width in (2, 8, 15, 16, 17, 50, 64, 80, 150):
        check(kind, edges, tensors(kind, edges, 2, width, "raw" if width % 2 else None))


@each_kind
@pytest.mark.parametrize(
    ("heads", "width", "term", "dtype"),
    [
        (64, 1, None, torch.float32),
        (19, 3, "raw", torch.float64),
        (16, 4, None, torch.float32),
        (21, 2, 5, torch.float32),
        (8, 8, 3, torch.float32),
        (5, 7, "raw", torch.float64),
        (17, 6, None, torch.float32),
        (6, 5, 2, torch.float64),
    ],
    ids=str,
)
def test_many_narrow_heads(isa, layout, kind, heads, width, term, dtype):
    """All of a node's heads make one row, since so few columns can cancel entirely."""
    size = (100, 150) if dtype == torch.float32 else (300, 60)
    edges = with_hubs(size, 3000)
    inputs = tensors(kind, edges, heads, width, term, size, dtype)
    call = caller(kind, edges, **EVERYTHING if term else {})

    def on_rows(api, *rows):
        return call(api, *map(torch.Tensor.view_as, rows, inputs)).flatten(1)

    check_against_reference(on_rows, *(x.flatten(1) for x in inputs))


@each_kind
@pytest.mark.parametrize("shape", [(1, 3), (4, 1)], ids=["wide", "narrow"])
def test_a_row_whose_sums_are_set_aside(layout, kind, shape):
    size = (4000, 100)
    edges = with_hubs(size, 280_000)
    inputs = tensors(kind, edges, *shape, None, size, torch.float64)
    check(kind, edges, inputs)


@each_kind
@pytest.mark.parametrize(("heads", "width", "term"), [(2, 16, None), (2, 16, 2), (20, 2, 2)])
def test_bits_do_not_depend_on_the_thread_count(layout, set_threads, kind, heads, width, term):
    size, results = (6000, 6000), []
    edges = with_hubs(size, 40_000)
    inputs = tensors(kind, edges, heads, width, term, size)
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(run(gf, kind, edges.clone(), inputs, dropout=0.2))
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@each_kind
@pytest.mark.parametrize("shape", [(2, 5), (8, 2)], ids=["wide", "narrow"])
def test_threads_share_a_large_hub(cpp, set_threads, kind, shape):
    leaves, size, results = torch.arange(40_000), (40_000, 40_000), []
    spokes = torch.stack([leaves, torch.full_like(leaves, 7)])
    # Without its loop a leaf would have one edge, whose score has no gradient but rounding.
    edges = torch.cat([spokes, spokes.flip(0), leaves.expand(2, -1)], 1)
    inputs = tensors(kind, edges, *shape, 2, size, torch.float64)
    if kind != "dot_attention":
        # A target's gradient also cancels unless its scores lie on both sides of the kink.
        source, target = inputs[1:3] if kind == "gat" else inputs[:2]
        source.abs_().add_(2)[7].neg_()
        target.tanh_()
        inputs[3].mul_(0.1)
    check(kind, edges, inputs)
    for threads in (1, 3):
        set_threads(threads)
        results.append(run(gf, kind, edges, inputs, dropout=0.2))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("num_nodes", "num_edges", "is_blocked"),
    [(3000, 2 * 10**6, False), (170_000, 2 * 10**6, False), (130_000, 8 * 10**7, True)],
)
def test_only_large_dense_graphs_are_blocked(monkeypatch, num_nodes, num_edges, is_blocked):
    from graphfuse._ops.attention import cpp

    monkeypatch.setattr(cpp, "CACHES", cpp.CACHES._replace(l2=1 << 20))
    assert bool(cpp.block_rows((num_nodes, num_nodes), num_edges, 128)) == is_blocked
