"""Bad input on one rank raises on all, and what is not supported is refused."""

import copy
import datetime
import os
import pickle
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from rank_pool import PATIENCE, RankPool

import graphfuse as gf
from graphfuse._graph import formats
from graphfuse.distributed import ShardedGraph

RING = torch.stack([torch.arange(9), torch.arange(1, 10) % 9])
ONES = torch.ones(9)
GOOD = {"adjacency": RING, "edge_weight": ONES, "num_nodes": 9, "boundaries": (0, 3, 6, 9)}

BAD_BUILDS = {
    "id too large": ({"adjacency": RING + 1}, ValueError, "node id 9"),
    "negative id": ({"adjacency": RING - 1}, ValueError, "node id -1"),
    "float ids": ({"adjacency": RING.float()}, TypeError, "int32 or int64"),
    "no edges object": ({"adjacency": None}, TypeError, "got NoneType"),
    "short weights": ({"edge_weight": ONES[1:]}, ValueError, "one value for each edge"),
    "no weights": ({"edge_weight": None}, ValueError, r"ranks \[1\] lack it"),
    "learnt weights": ({"edge_weight": ONES.clone().requires_grad_()}, ValueError, "no gradient"),
    # Found only by the node's owner, rank 2, after the edges have moved.
    "negative degree": ({"edge_weight": ONES.where(RING[1] != 7, -9)}, ValueError, "negative deg"),
    "other size": ({"num_nodes": 10, "boundaries": (0, 3, 6, 10)}, ValueError, r"\[9, 10, 9\]"),
    "size against boundaries": ({"num_nodes": 10}, ValueError, "num_nodes says 10"),
    "other boundaries": ({"boundaries": (0, 4, 6, 9)}, ValueError, "boundaries must be the same"),
    "falling boundaries": ({"boundaries": (0, 6, 3, 9)}, ValueError, "never falling"),
    "too few boundaries": ({"boundaries": (0, 9)}, ValueError, "4 node ids for 3 ranks"),
    "float boundaries": ({"boundaries": torch.tensor([0.0, 3, 6, 9])}, TypeError, "an integer"),
    "other normalization": ({"normalization": "rw"}, ValueError, "normalization must be the same"),
    "unknown normalization": ({"normalization": "row"}, ValueError, "got 'row'"),
    "other loops": ({"self_loops": False}, ValueError, "self_loops must be the same"),
}
BAD_CALLS = {
    "all rows": ({"h": torch.ones(9, 4)}, "9 rows, but this rank owns 3"),
    "other width": ({"h": torch.ones(3, 5)}, r"shape.*\[\[4\], \[5\], \[4\]\]"),
    "other dtype": ({"h": torch.ones(3, 4).double()}, "dtype must be the same"),
    "gradient": ({"h": torch.ones(3, 4, requires_grad=True)}, "need a gradient must be the same"),
    "other K": ({"K": 3}, "K must be the same"),
    "other alpha": ({"alpha": 1.0}, "alpha must be the same"),
    "batch": ({"batch": torch.zeros(3, dtype=torch.int64)}, "batch is not supported"),
    "beta above 1/N of the whole graph": ({"beta": 0.2}, "N = 9"),
}


@pytest.fixture(scope="module")
def pool():
    with RankPool() as pool:
        yield pool


def build(**options):
    """Each rank gives the whole ring, and an edge of weight 0 that makes its part distinct."""
    given = GOOD | options
    if given["adjacency"] is RING and given["edge_weight"] is not None:
        given["adjacency"] = torch.cat([RING, torch.tensor([[dist.get_rank()], [5]])], 1)
        given["edge_weight"] = torch.cat([given["edge_weight"], torch.zeros(1)])
    return ShardedGraph(**given)


def assert_still_in_step(graph):
    ones = torch.ones(3, 4)
    torch.testing.assert_close(gf.propagate(ones, graph), ones)


def run_bad_build(group, name):
    change, kind, message = BAD_BUILDS[name]
    with pytest.raises(kind, match=message):
        build(**change if group.rank() == 1 else {})
    assert_still_in_step(build())


@pytest.mark.parametrize("name", BAD_BUILDS)
def test_bad_input_on_one_rank_raises_on_all(pool, name):
    pool.run(3, run_bad_build, name)


def run_whole_graph_on_every_rank(group):
    with pytest.raises(ValueError, match="gave the same edges, which would count twice"):
        ShardedGraph(RING[:, torch.arange(9).roll(group.rank())])
    assert_still_in_step(build())


def test_the_whole_graph_on_every_rank_is_refused(pool):
    pool.run(3, run_whole_graph_on_every_rank)


def run_batch(group):
    from torch_geometric.data import Batch, Data  # slow to import, and needed only here

    batch = Batch.from_data_list([Data(edge_index=RING, num_nodes=9)] * 2)
    with pytest.raises(ValueError, match="a batch of several"):
        ShardedGraph(batch if group.rank() == 0 else RING)
    assert_still_in_step(build())


def test_a_batch_of_graphs_is_refused(pool):
    pool.run(3, run_batch)


def run_stray_id(group):
    """Rank 0 has every edge but the one with the largest id."""
    far = torch.tensor([[group.rank()], [50]])
    with mock.patch.multiple(formats, _INFERRED_NODES=10, _INFERRED_NODES_PER_EDGE=10):
        assert ShardedGraph(RING if group.rank() == 0 else far).num_nodes == 51
        with pytest.raises(ValueError, match="id 500, but with 11 edges"):
            ShardedGraph(RING if group.rank() == 0 else far * 10)
    assert_still_in_step(build())


def test_the_limit_on_ids_counts_the_edges_of_all_ranks(pool):
    pool.run(3, run_stray_id)


def run_bad_call(group, name):
    change, message = BAD_CALLS[name]
    good = {"h": torch.ones(3, 4), "graph": build(), "K": 2}
    with pytest.raises(ValueError, match=message):
        gf.gcn_plus(**(good | change if group.rank() == 1 else good))
    assert_still_in_step(good["graph"])


@pytest.mark.parametrize("name", BAD_CALLS)
def test_call_that_is_wrong_on_one_rank_raises_on_all(pool, name):
    pool.run(3, run_bad_call, name)


def run_bad_spmm(group):
    good = {"adjacency": build(), "x": torch.ones(3, 2, 4), "reduce": "mean"}
    for change, message in [
        ({"reduce": "max"}, "takes reduce='sum' or 'mean'"),
        ({"reduce": "sum"}, "reduce must be the same"),
        ({"x": torch.ones(9, 2, 4)}, "9 rows, but this rank owns 3"),
        ({"edge_weight": ONES}, "build the graph with it"),
        ({"num_targets": 9}, "this rank owns 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            gf.spmm(**(good | change if group.rank() == 1 else good))
    assert_still_in_step(good["adjacency"])


def test_spmm_that_is_wrong_on_one_rank_raises_on_all(pool):
    pool.run(3, run_bad_spmm)


def run_light_node(group):
    graph = build(edge_weight=ONES.where(RING[1] != 7, 0.1), self_loops=False)
    with pytest.raises(ValueError, match=r"smallest positive degree, 0\.3,"):
        gf.gcn_plus(torch.ones(3, 4), graph, K=2, repulsion=0.5)
    assert gf.gcn_plus(torch.ones(3, 4), graph, K=2, repulsion=0.25).isfinite().all()


def test_repulsion_is_bounded_by_the_smallest_degree_on_any_rank(pool):
    pool.run(3, run_light_node)


def run_refusals(group):
    graph, x = build(), torch.randn(3, 4, requires_grad=True)
    norm = gf.FusedResNorm(process_group=group)
    with pytest.raises(ValueError, match="dropout of edges is not supported"):
        gf.FusedGCNPlus(2, dropout=0.5)(x, graph)
    with pytest.raises(ValueError, match="edge_weight was given beside a ShardedGraph"):
        gf.FusedGCNPlus(2)(x, graph, ONES)
    with pytest.raises(ValueError, match="needs D >= 2"):
        gf.gcn_plus_resnorm(x[:, :1], graph, K=2, every_step=True)
    with pytest.raises(ValueError, match="must be 0 with normalization=None"):
        gf.gcn_plus(x, build(normalization=None), K=2, repulsion=0.1)
    with pytest.raises(ValueError, match="batch asks for statistics per graph"):
        norm(x, torch.zeros(3, dtype=torch.int64))
    with pytest.raises(ValueError, match="needs a ShardedGraph"):
        gf.FusedGCNPlus(2, norm=norm, every_step=True)(x, RING[:, :2])
    for out in (gf.propagate(x, graph), norm(x)):
        with pytest.raises(RuntimeError, match="second derivatives"):
            torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(TypeError, match="got ShardedGraph"):
        gf.reference.propagate(x, graph)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(graph)
    assert_still_in_step(copy.deepcopy(graph))


def test_what_is_not_supported_is_refused(pool):
    pool.run(3, run_refusals)


def run_two_groups(group):
    graph = ShardedGraph(RING[:, group.rank() :: group.size()], process_group=group)
    module = gf.FusedGCNPlus(2, norm=gf.FusedResNorm(process_group=dist.group.WORLD))
    with pytest.raises(ValueError, match=r"ranks \[0, 1, 2\], but .* over \[1, 2\]"):
        module(torch.ones(9, 4)[graph.own_nodes], graph)


def test_norm_and_graph_must_span_the_same_ranks(pool):
    pool.run(2, run_two_groups)


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedGraph(RING)


def run_with_a_lost_rank(group, dies):
    """Rank 0 is lost between forward and backward."""
    graph = ShardedGraph(RING[:, group.rank() :: group.size()], process_group=group)
    x = torch.randn(9, 4)[graph.own_nodes].requires_grad_()
    out = gf.gcn_plus(x, graph, K=2)
    dist.barrier(group)
    if group.rank() == 0:
        os._exit(1) if dies else time.sleep(3 * PATIENCE)
    # Only now, so that a slow machine cannot time out before the rank is lost.
    group.set_timeout(datetime.timedelta(seconds=2))
    with pytest.raises(RuntimeError) as raised:
        out.sum().backward()
    return str(raised.value)


@pytest.mark.parametrize("dies", [True, False], ids=["dies", "hangs"])
@pytest.mark.parametrize("size", [2, 3])
def test_lost_rank_ends_the_others_with_an_error(size, dies):
    with RankPool() as pool:
        _, *errors = pool.run(size, run_with_a_lost_rank, dies, doomed=0)
    for error in errors:
        assert re.search("(?i)timed out|timeout|by peer|broken pipe", error)


def run_what_it_cannot_take(group):
    graph, x = build(), torch.ones(3, 4)
    for message, options in [
        ("keeps its own, 'sym'", {"normalization": "rw"}),
        ("keeps its own, True", {"self_loops": False}),
        ("beside a ShardedGraph", {"edge_weight": ONES}),
        ("fixed coefficients", {"coefficients": torch.ones(2, requires_grad=True)}),
    ]:
        with pytest.raises(ValueError, match=message):
            gf.propagate(x, graph, **options)
    with pytest.raises(RuntimeError, match="a trace cannot record"):
        torch.jit.trace(gf.FusedResNorm(process_group=group), x)
    tensors = pytest.importorskip("torch.distributed._tensor")
    spread = tensors.DTensor.from_local(x, tensors.DeviceMesh.from_group(group, "cpu"))
    for call in (gf.resnorm, gf.node_stats, gf.FusedResNorm(), lambda x: gf.propagate(x, RING)):
        with pytest.raises(TypeError, match=r"DTensor.*process_group"):
            call(spread)
    assert_still_in_step(graph)


def test_options_traces_and_dtensors_that_cannot_span_ranks(pool):
    pool.run(3, run_what_it_cannot_take)
