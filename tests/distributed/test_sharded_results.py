"""A ShardedGraph gives the single-process reference's outputs and gradients."""

import functools
from unittest import mock

import pytest
import torch
from rank_pool import RankPool, compare, own_rows, recorded_collectives, whole

import graphfuse as gf
import synthetic
from graphfuse.distributed import ShardedGraph
from support import DTYPES, assert_close, features, random_edges

N = 41
LAYOUTS = {
    "2 balanced": (2, None),
    "2 uneven": (2, (0, 2, N)),
    "2 with an empty shard": (2, (0, 0, N)),
    "3 balanced": (3, None),
    "3 with an empty shard": (3, (0, 9, 9, N)),
}
CALLS = {
    "gcn_plus": lambda f, g, x: f.gcn_plus(x, g, K=4),
    "beta": lambda f, g, x: f.gcn_plus(x, g, K=3, alpha=2.0, beta=0.3 / N),
    "last step": lambda f, g, x: f.gcn_plus_resnorm(x, g, K=3, repulsion=0.3),
    "every step": lambda f, g, x: f.gcn_plus_resnorm(x, g, K=3, repulsion=0.3, every_step=True),
    "propagate": lambda f, g, x: f.propagate(x, g, (0.5, 0.0, -1.0, 2.0)),
    "no steps": lambda f, g, x: f.gcn_plus_resnorm(x, g, K=0, every_step=True),
    "spmm sum": lambda f, g, x: f.spmm(g, x),
    "spmm mean": lambda f, g, x: f.spmm(g, x, "mean"),
}


@pytest.fixture(scope="module")
def pool():
    with RankPool() as pool:
        yield pool


def both_graphs(group, edges, weight=None, boundaries=None, num_nodes=N, **options):
    """The ShardedGraph, from edges dealt out like cards, and the whole Graph."""
    mine = slice(group.rank(), None, group.size())
    sharded = ShardedGraph(
        edges[:, mine],
        None if weight is None else weight[mine],
        num_nodes=num_nodes,
        boundaries=boundaries,
        process_group=group,
        **options,
    )
    return sharded, gf.Graph(edges, weight, num_nodes=num_nodes, **options)


def check(group, graphs, call, *inputs):
    sharded, single = graphs
    ours, exact = (
        functools.partial(call, gf, sharded),
        functools.partial(call, gf.reference, single),
    )
    compare(group, sharded.boundaries, ours, exact, *inputs)


def weighted_graphs(group, boundaries=None, **options):
    return both_graphs(group, random_edges(N, 160), 0.5 + torch.rand(160), boundaries, **options)


def run_calls(group, boundaries, names, shape=(N, 5), dtype=torch.float64):
    graphs = weighted_graphs(group, boundaries)
    for name in names:
        check(group, graphs, CALLS[name], features(*shape, dtype=dtype))


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_directed_weighted_graph(pool, layout, backend):
    size, boundaries = LAYOUTS[layout]
    pool.run(size, run_calls, boundaries, list(CALLS), backend=backend)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton does not interpret beside a GPU")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_triton_interpreter(pool, backend):
    pool.run(3, run_calls, (0, 9, 9, N), ["every step"], backend=backend)


@pytest.mark.parametrize("layout", ["2 uneven", "3 with an empty shard"])
def test_leading_dimensions(pool, layout):
    size, boundaries = LAYOUTS[layout]
    names = [name for name in CALLS if "spmm" not in name]
    pool.run(size, run_calls, boundaries, names, (2, N, 4))
    pool.run(size, run_calls, boundaries, names, (0, N, 4))


def run_in_slabs(group):
    with mock.patch("graphfuse.distributed._propagate.SLAB_BYTES", 1):
        run_calls(group, (0, 9, 9, N), list(CALLS), (N, 35))
        graph, _ = weighted_graphs(group)
        with recorded_collectives() as calls:
            gf.propagate(features(N, 35, dtype=torch.float64)[graph.own_nodes], graph)
    first, second, third = (size for name, size in calls if name == "all_to_all_single")
    assert first == second == third / 3 * 16 > 0  # 16, 16 and 3 columns


def test_large_halo_travels_in_slabs_of_columns(pool):
    pool.run(3, run_in_slabs)


def run_rule(group, normalization, self_loops, weighted):
    weight = torch.randn(160) if normalization is None else 0.5 + torch.rand(160)
    options = {"normalization": normalization, "self_loops": self_loops}
    graphs = both_graphs(group, random_edges(N, 160), weight if weighted else None, **options)
    for name in ["propagate"] if normalization is None else ["beta", "every step"]:
        check(group, graphs, CALLS[name], features(N, 3, dtype=torch.float64))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_normalizations(pool, normalization, self_loops, weighted):
    pool.run(3, run_rule, normalization, self_loops, weighted)


def run_deep(group, dtype):
    edges = synthetic.cora_like(0.1)
    num_nodes = int(edges.max()) + 1
    graphs = both_graphs(group, edges, num_nodes=num_nodes)
    x = features(num_nodes, 16, dtype=dtype)
    check(group, graphs, lambda f, g, x: f.gcn_plus(x, g, K=32, repulsion=0.3), x)
    check(group, graphs, lambda f, g, x: f.gcn_plus_resnorm(x, g, K=32), x)
    check(group, graphs, lambda f, g, x: f.gcn_plus_resnorm(x, g, K=32, every_step=True), x)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_32_steps_in_narrow_dtypes(pool, dtype):
    pool.run(2, run_deep, dtype)


def run_slow_convergence(group):
    edges = synthetic.arxiv_like(0.01)
    graph, single = both_graphs(group, edges, num_nodes=int(edges.max()) + 1)
    grad = (1 + torch.randn(graph.num_nodes, 16)).bfloat16()  # its smooth part decays slowly

    def gradient(functions, graph, grad):
        x = torch.zeros_like(grad, requires_grad=True)
        return torch.autograd.grad(functions.gcn_plus(x, graph, K=32, alpha=100.0), x, grad)[0]

    found = whole(gradient(gf, graph, grad[graph.own_nodes]), group)
    assert_close(found, gradient(gf.reference, single, grad.double()))


def test_bfloat16_does_not_stall_when_steps_are_small(pool):
    pool.run(3, run_slow_convergence)


def run_step(group):
    def call(f, graph, z, h):
        return f.gcn_plus_step(z, h, graph, repulsion=0.3)

    graphs = weighted_graphs(group, (0, 9, 9, N))
    check(group, graphs, call, features(N, 5), features(N, 5))
    check(group, graphs, call, features(2, N, 5), features(2, N, 5))


def test_one_step_with_its_own_h(pool):
    pool.run(3, run_step)


def run_module(group, every_step, with_group):
    sharded, single = weighted_graphs(group)
    norm = gf.FusedResNorm(e=0.3, process_group=group if with_group else None)
    module = gf.FusedGCNPlus(3, repulsion=0.2, norm=norm, every_step=every_step)
    exact = functools.partial(
        gf.reference.gcn_plus_resnorm,
        graph=single,
        K=3,
        repulsion=0.2,
        e=0.3,
        every_step=every_step,
    )
    compare(group, sharded.boundaries, lambda x: module(x, sharded), exact, features(N, 5))


@pytest.mark.parametrize("with_group", [False, True])
@pytest.mark.parametrize("every_step", [False, True])
def test_module(pool, every_step, with_group):
    pool.run(2, run_module, every_step, with_group)


def run_tie(group):
    # Two copies of one graph, one on each rank, so that every step's maximum is tied.
    edges, x = random_edges(10, 30), features(10, 4, dtype=torch.float64)
    sharded = ShardedGraph(edges + 10 * group.rank(), boundaries=(0, 10, 20), process_group=group)
    single = gf.Graph(torch.cat([edges, edges + 10], 1), num_nodes=20)
    check(group, (sharded, single), CALLS["every step"], torch.cat([x, x]))


def test_maximum_tied_across_ranks_at_every_step(pool):
    pool.run(2, run_tie)


def run_without_edges(group, num_nodes):
    graphs = both_graphs(group, torch.empty(2, 0, dtype=torch.int64), num_nodes=num_nodes)
    for name in ("last step", "every step"):
        check(group, graphs, CALLS[name], features(num_nodes, 4))
    return graphs[0].boundaries


@pytest.mark.parametrize(("num_nodes", "boundaries"), [(0, (0, 0, 0, 0)), (7, (0, 2, 4, 7))])
def test_graph_without_edges(pool, num_nodes, boundaries):
    assert pool.run(3, run_without_edges, num_nodes) == [boundaries] * 3


def run_lopsided_input(group):
    edges, weight = random_edges(N, 160), 0.5 + torch.rand(160)
    parts = [
        (edges[:, :100].int(), weight[:100].double()),
        (edges[:, :0], None),
        (edges[:, 100:], weight[100:]),
    ]
    with torch.inference_mode():
        sharded = ShardedGraph(*parts[group.rank()])
    single = gf.Graph(edges.clone(), weight.clone())
    assert (sharded.num_nodes, sharded.num_edges) == (single.num_nodes, 160)
    edges.zero_()  # the graph is a snapshot
    weight.zero_()
    check(group, (sharded, single), CALLS["every step"], features(single.num_nodes, 3))


def test_ranks_may_bring_different_dtypes_or_no_edges(pool):
    pool.run(3, run_lopsided_input)


def run_in_context(group):
    sharded, single = weighted_graphs(group)
    call = functools.partial(CALLS["last step"], gf, sharded)
    exact = functools.partial(CALLS["last step"], gf.reference, single)

    def strided_and_in_place(x):
        with torch.autocast("cpu"):
            return call(x.T.contiguous().T).mul_(2)

    compare(group, sharded.boundaries, strided_and_in_place, lambda x: 2 * exact(x), features(N, 5))
    compiled = torch.compile(lambda x: call(x * 2) + 1, backend="eager")
    compare(group, sharded.boundaries, compiled, lambda x: exact(x * 2) + 1, features(N, 5))
    x = features(N, 5)
    with torch.inference_mode():
        assert_close(whole(call(own_rows(x, sharded.boundaries, group)), group), exact(x.double()))


def test_autocast_strides_compile_and_inference_mode(pool):
    pool.run(2, run_in_context)


def run_balance(group):
    edges = synthetic.arxiv_like(0.02)
    num_nodes = int(edges.max()) + 1
    edges = edges[1].bincount().argsort(descending=True).argsort()[edges]  # hubs first
    graph, _ = both_graphs(group, edges, num_nodes=num_nodes)
    is_own = (edges >= graph.own_nodes.start) & (edges < graph.own_nodes.stop)
    assert graph.num_own_edges == is_own[1].sum()
    assert graph.num_halo_nodes == len(edges[0, is_own[1] & ~is_own[0]].unique())
    return graph.num_own_edges / graph.num_edges


@pytest.mark.parametrize("size", [2, 3])
def test_default_ranges_balance_the_edges(pool, size):
    assert pool.run(size, run_balance) == pytest.approx([1 / size] * size, abs=0.005)


def run_traffic(group):
    # 0 -> 1 -> ... -> 29, and 0 -> 25: the first rank shares two rows and the second one.
    edges = torch.tensor([[*range(29), 0], [*range(1, 30), 25]])
    graph, _ = both_graphs(group, edges, None, (0, 10, 20, 30), 30)
    x = torch.randn(10, 8, requires_grad=True)
    with recorded_collectives() as forward:
        out = gf.gcn_plus(x, graph, K=2)
    with recorded_collectives() as backward:
        out.sum().backward()
    return forward, backward


def test_only_boundary_rows_travel(pool):
    row = 8 * 4
    for (forward, backward), shared, halo in zip(
        pool.run(3, run_traffic), (2, 1, 0), (0, 1, 2), strict=True
    ):
        assert forward == [("all_gather", 8), *[("all_to_all_single", shared * row)] * 2]
        assert backward == [("all_to_all_single", halo * row)] * 2


def run_residual(group):
    graph, _ = weighted_graphs(group)
    x = features(N, 4, dtype=torch.float64)[graph.own_nodes].requires_grad_()
    h = x * 1
    h += gf.gcn_plus_resnorm(h, graph, K=2, every_step=True)
    apart = x + gf.gcn_plus_resnorm(x, graph, K=2, every_step=True)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (h, apart)))


def test_the_input_may_be_added_to_in_place(pool):
    pool.run(2, run_residual)


def run_hooked_norm(group):
    (sharded, single), norm, seen = weighted_graphs(group), gf.FusedResNorm(), []
    norm.register_forward_hook(lambda *_: seen.append(1))
    layer = gf.FusedGCNPlus(2, norm=norm, every_step=True)

    def call(lib, graph, x):
        return (
            layer(x, graph) if lib is gf else lib.gcn_plus_resnorm(x, graph, K=2, every_step=True)
        )

    check(group, (sharded, single), call, features(N, 5, dtype=torch.float64))
    assert (len(seen), norm.process_group) == (2, None)


def test_a_norm_with_a_hook_still_covers_the_whole_graph(pool):
    pool.run(2, run_hooked_norm)


def run_half_precision_spmm(group):
    """Each rank's part of the sum is past float16's range, but the whole is not."""
    edges = torch.tensor([[0, 1, 2, 3], [0, 0, 0, 0]])
    graph, _ = both_graphs(group, edges, None, (0, 2, 4), num_nodes=4)
    x = torch.tensor([[60_000.0], [60_000], [-60_000], [-59_008]], dtype=torch.float16)
    assert whole(gf.spmm(graph, x[graph.own_nodes]), group).flatten().tolist() == [992, 0, 0, 0]


def test_spmm_adds_the_ranks_parts_in_float32(pool):
    pool.run(2, run_half_precision_spmm)


def run_messages_and_attention(group, boundaries):
    torch.manual_seed(0)
    edges, mine = random_edges(N, 200), slice(group.rank(), None, group.size())
    sharded, _ = both_graphs(group, edges, None, boundaries)
    own, rows = sharded.own_nodes, [features(count, 4, dtype=torch.float64) for count in (N, 200)]

    def run(api, graph, x, e):
        outs = api.aggregate(
            graph, lambda a, b, e: (a * b + e).tanh(), ("mean", "max"), source=x, target=x, edge=e
        )
        heads, term = x.unflatten(1, (2, 2)), e.unflatten(1, (2, 2))
        out, weights = api.dot_attention(
            heads, heads.sin(), heads.cos(), graph, edge_attr=term, return_weights=True
        )
        found = torch.cat([*outs, out.flatten(1)], 1), weights
        return *found, *torch.autograd.grad(sum(y.square().sum() for y in found), (x, e))

    parts = [x[part].requires_grad_() for x, part in zip(rows, (own, mine), strict=True)]
    expected = run(gf.reference, edges, *(x.requires_grad_() for x in rows))
    for found, all_rows, part in zip(
        run(gf, sharded, *parts), expected, [own, mine] * 2, strict=True
    ):
        torch.testing.assert_close(found, all_rows[part], rtol=1e-11, atol=1e-11)
    with pytest.raises(ValueError, match="pass a row for each"):
        gf.aggregate(sharded, lambda a, b, e: e, edge=parts[1][group.rank() :])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_messages_and_attention_with_edge_features(pool, layout):
    size, boundaries = LAYOUTS[layout]
    pool.run(size, run_messages_and_attention, boundaries)
