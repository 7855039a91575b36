"""What the launchers ask of a GPU: how many passes, how evenly shared, and never an answer."""

import pytest
import torch
import triton_cases as cases
from cards import best_card
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map_only
from triton_cases import CARD, DEVICE, TRITON, Problem, recorded_launches

import graphfuse as gf
from graphfuse._graph.groups import Groups
from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import ROCM
from support import random_edges

N, D, K = 203, 64, 5


@pytest.fixture(autouse=True)
def _as_on_a_card():
    with runtime.use_tuning(CARD), gf.use_backend("triton"):
        yield


def matrix_passes(launches):
    """For each launch that touches any, how many [N, D] matrices it reads or writes."""
    counts = [
        (launch.name, sum(getattr(a, "shape", None) == (N, D) for a in launch.arguments.values()))
        for launch in launches
    ]
    return [(name.removesuffix("_kernel"), count) for name, count in counts if count]


def forward_and_backward(function):
    """The passes of each, having checked that torch itself makes none in forward."""
    x = torch.randn(N, D, device=DEVICE, requires_grad=True)
    with (
        recorded_launches(run=False) as forward,
        profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled,
    ):
        y = function(x)
    on_matrices = {e.name for e in profiled.events() if [N, D] in e.input_shapes}
    free = ("empty", "view", "detach", "alias", "select", "as_strided", "reshape")
    free += ("fill_",)  # the tests' own poison; graphfuse would show as `zero_` or `full`
    assert [n for n in on_matrices if "aten::" in n and not any(f in n for f in free)] == []
    with recorded_launches(run=False) as backward:
        y.backward(torch.ones_like(y))
    return matrix_passes(forward), matrix_passes(backward)


@pytest.fixture
def graph():
    return gf.Graph(random_edges(N, 800, device=DEVICE), num_nodes=N)


def test_resnorm_makes_three_passes_forward_and_five_backward():
    forward, backward = forward_and_backward(gf.resnorm)
    assert forward == [("row_stats", 1), ("affine", 2)]
    assert backward == [("row_stats", 2), ("affine", 3)]


def test_an_epilogue_adds_neither_a_pass_nor_a_launch():
    def launched(**options):
        x = torch.randn(N, D, device=DEVICE, requires_grad=True)
        with recorded_launches(run=False) as launches:
            gf.resnorm(x, **options).backward(torch.ones_like(x))
        return [launch.name for launch in launches], matrix_passes(launches)

    assert launched(activation="gelu", dropout=0.5) == launched()


def test_dropout_is_one_launch_each_way():
    passes = forward_and_backward(lambda x: gf.dropout(x, activation="elu"))
    assert passes == ([("epilogue", 2)], [("epilogue", 3)])
    passes = forward_and_backward(lambda x: gf.dropout(x, activation="relu"))
    assert passes == ([("rectify", 2)], [("rectify", 2)])


@pytest.mark.parametrize("repulsion", [0.0, 0.5])
def test_gcn_plus_is_one_kernel_a_step(graph, repulsion):
    start = [("sum_runs", 1)] if repulsion else []  # the column mean of the input
    for passes in forward_and_backward(lambda x: gf.gcn_plus(x, graph, K=K, repulsion=repulsion)):
        assert passes == start + [("step", 3)] * K


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize("repulsion", [0.0, 0.5])
def test_resnorm_adds_no_pass_between_steps(graph, repulsion, every_step):
    forward, _ = forward_and_backward(
        lambda x: gf.gcn_plus_resnorm(x, graph, K=K, repulsion=repulsion, every_step=every_step)
    )
    start = [("sum_runs", 1)] if repulsion else []
    assert forward == start + [("step", 3)] * K + [("affine", 2)]


def assert_within_grid_limits(launches):
    assert launches
    for launch in launches:
        programs, slabs, *_ = *launch.grid, 1
        assert slabs <= 65_535, launch.name  # CUDA
        assert programs * launch.arguments["num_warps"] * ROCM.warp_size < 2**32, launch.name  # HIP


# Leading dimensions become columns, so rows of millions are a batch of small graphs away.
@pytest.mark.parametrize("width", [2**21, 2**26 + 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_grids_hold_very_wide_rows(width, dtype):
    operator = Problem(20, 1, dtype).operator(rank_one=True)
    x = torch.empty(20, width, dtype=dtype, device="meta")
    with recorded_launches(run=False) as launches:
        TRITON.iterate(operator, x, [0.1, 0.1, 0.8], 1e-5)
        TRITON.affine(x, TRITON.norm.moments(x, 1e-5))
    assert_within_grid_limits(launches)


def test_grids_hold_very_many_edges_and_graphs():
    x, ids = torch.empty(2**25, 1024, device="meta"), torch.empty(2**25, device="meta").long()
    edges = torch.empty(2, 2**31 - 1, dtype=torch.int32, device="meta")
    with runtime.use_tuning(ROCM), recorded_launches(run=False) as launches:
        TRITON.propagate.edge_dots(edges, x, x)
        TRITON.norm.summarize(TRITON.norm.moments(x, 1e-5), Groups(ids, len(ids)))
    assert_within_grid_limits(launches)


def test_attention_shares_a_hub_among_programs():
    edges = torch.stack([torch.arange(100_000), torch.zeros(100_000, dtype=torch.int64)])
    value = torch.empty(100_000, 4, 32, device=DEVICE)
    with recorded_launches(run=False) as launches:
        gf.dot_attention(value[:1], value, value, edges.to(DEVICE))
    pieces, rows = (launch.arguments for launch in launches)
    assert (pieces["num_places"], pieces["piece"], rows["num_places"]) == (781, 128, 1)
    assert pieces["taken"] == pieces["NODES"]  # one tile for each program


@pytest.mark.parametrize("call", cases.CALLS)
def test_nothing_is_read_back_once_the_layout_exists(call):
    # A meta tensor has no values, so whatever would wait for a GPU raises here.
    measured = dict(Problem(3000, 1, torch.float32).structure.memo)
    problem = Problem(3000, 47, torch.float32, "meta")
    problem.structure.memo.update(tree_map_only(torch.Tensor, lambda t: t.to("meta"), measured))
    with recorded_launches(run=False) as launches:
        results = call(TRITON, problem)
    assert launches
    assert all(result.is_meta for result in results)


def test_a_training_step_reads_nothing_back_once_the_graph_exists(graph):
    x = torch.randn(N, D, device=DEVICE, requires_grad=True)
    weight = torch.ones(graph.num_edges, device=DEVICE, requires_grad=True)
    batch = torch.randint(3, (N,), device=DEVICE)
    tracked = gf.FusedResNorm(track_running_stats=True).to(DEVICE)
    layer = gf.FusedGCNPlus(2, repulsion=0.5, norm=gf.FusedResNorm(), every_step=True, dropout=0.1)
    with best_card() as card, recorded_launches(run=False), card.waits(0):
        y = gf.FusedGCNPlus(2, repulsion=0.5, norm=tracked)(x, graph)
        y = layer(layer(y, graph), graph.with_weights(weight), None, batch, 3)
        y = gf.spmm(graph, gf.spmm(graph, y, "mean"), "max", edge_weight=weight)
        y, attr, proj = y.view(N, 4, -1), weight[:, None], x[:1].view(1, 4, -1)
        y = gf.gat(y, y[..., 0], y[..., 1], graph, dropout=0.1, edge_dropout=0.1)
        y, weights = gf.dot_attention(
            y, y, y, graph, edge_attr=attr, edge_proj=proj, return_weights=True
        )
        y = gf.spmm(graph, y, edge_weight=gf.edge_softmax(weights, graph))
        y.backward(torch.ones_like(y))
