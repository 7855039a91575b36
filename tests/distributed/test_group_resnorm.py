"""FusedResNorm(process_group=...) gives the single-process outputs and gradients."""

import copy
import functools
import io
import pickle

import pytest
import torch
from rank_pool import RankPool, compare, own_rows, recorded_collectives, whole
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import graphfuse as gf
from graphfuse.distributed import ShardedGraph
from support import DTYPES, assert_close, features, random_edges, seeded

N = 23
LAYOUTS = [(0, 1, N), (0, N, N), (0, 4, 15, N), (0, 0, 6, N)]


@pytest.fixture(scope="module")
def pool():
    with RankPool() as pool:
        yield pool


def check(group, boundaries, x, **options):
    norm = gf.FusedResNorm(process_group=group, **options)
    compare(group, boundaries, norm, functools.partial(gf.reference.resnorm, **options), x)


def run_plain(group, boundaries):
    for dtype in DTYPES:
        check(group, boundaries, features(N, 7, dtype=dtype))
    check(group, boundaries, features(2, 3, N, 7), node_dim=-2)
    check(group, boundaries, features(0, N, 7), node_dim=-2)
    check(group, boundaries, features(N, 7), e=0.5, gamma=0.0, shift=False)
    check(group, boundaries, features(N, 7), eps=0.0)


@pytest.mark.parametrize("boundaries", LAYOUTS, ids=str)
def test_uneven_and_empty_shards(pool, boundaries):
    pool.run(len(boundaries) - 1, run_plain, boundaries)


def run_tie(group):
    x = features(N, 7, dtype=torch.float64)
    x[1] = x[N - 1] = x[0]  # twice on the first rank, once on the last, and not between
    check(group, (0, 4, 15, N), x)


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_maximum_tied_across_ranks(pool, backend):
    pool.run(3, run_tie, backend=backend)


def run_dropout(group):
    """Returns the masks, which ranks with the same rows and the same seed must not share."""
    x, grad = features(N, 7, dtype=torch.float64).requires_grad_(), torch.randn(N, 7).double()
    fused = seeded(gf.FusedResNorm(process_group=group, activation="elu", dropout=0.5))(x)
    apart = nn.functional.elu(gf.FusedResNorm(process_group=group)(x)) * (fused != 0) * 2
    assert_close(fused, apart)
    assert_close(*(torch.autograd.grad(out, x, grad)[0] for out in (fused, apart)))
    return (fused == 0).flatten().tolist()


@pytest.mark.parametrize("backend", ["cpp", "torch"], indirect=True)
def test_activation_and_dropout_with_a_mask_for_each_rank(pool, backend):
    masks = torch.tensor(pool.run(3, run_dropout, backend=backend)).float()
    assert (masks.corrcoef() - torch.eye(3)).abs().max() < 0.35


def run_replicated(group):
    x, edges = features(N, 7), random_edges(N, 90)
    layers = (
        gf.FusedDropout(),
        gf.FusedResNorm(dropout=0.5),
        lambda x: gf.FusedGCNPlus(1, dropout=0.5)(x, edges),
    )
    return [seeded(layer)(x).tolist() for layer in layers]


def test_ranks_with_one_seed_draw_one_mask_unless_a_call_spans_them(pool):
    first, second = pool.run(2, run_replicated)
    assert first == second


def run_nan(group):
    x = features(N, 7)
    x[5, 2] = torch.nan
    return bool(gf.FusedResNorm(process_group=group)(own_rows(x, LAYOUTS[2], group)).isnan().all())


def test_nan_reaches_every_rank_as_it_reaches_every_row(pool):
    assert pool.run(3, run_nan) == [True] * 3


def run_counted(group):
    x = features(N, 64).requires_grad_()
    with recorded_collectives() as calls:
        gf.FusedResNorm(process_group=group)(x).sum().backward()
    return calls


def test_one_small_collective_each_way(pool):
    assert pool.run(2, run_counted) == [[("all_gather", 32), ("all_gather", 16)]] * 2


def run_tracking(group):
    shared = gf.FusedResNorm(track_running_stats=True, process_group=group)
    single = gf.FusedResNorm(track_running_stats=True)
    for x in (features(N, 7), 3 * features(N, 7)):
        shared(own_rows(x, LAYOUTS[3], group))
        single(x)
    torch.testing.assert_close(shared.state_dict(), single.state_dict())
    with recorded_collectives() as calls:
        out = shared.eval()(x)
    assert calls == []
    assert_close(out, single.eval()(x))


def test_running_statistics_are_global_and_evaluation_is_local(pool):
    pool.run(3, run_tracking)


def run_on_own_graphs(group):
    edges, x = random_edges(10, 30), features(20, 4)
    module = gf.FusedGCNPlus(2, norm=gf.FusedResNorm(process_group=group))
    union = torch.cat([edges, edges + 10], 1)
    exact = functools.partial(gf.reference.gcn_plus_resnorm, graph=union, K=2)
    compare(group, (0, 10, 20), lambda x: module(x, edges), exact, x)


def test_fused_norm_keeps_its_group_on_an_ordinary_graph(pool):
    pool.run(2, run_on_own_graphs)


def run_copies(group):
    model = nn.Sequential(gf.FusedResNorm(e=0.3, process_group=group))
    twin = copy.deepcopy(model)
    assert twin[0].process_group is group
    compare(group, LAYOUTS[0], twin, functools.partial(gf.reference.resnorm, e=0.3), features(N, 7))
    with pytest.raises(TypeError, match=r"cannot be pickled.*state_dict"):
        torch.save(model, io.BytesIO())
    twin[0].process_group = None
    assert pickle.loads(pickle.dumps(twin))[0].process_group is None
    assert model[0].process_group is group


def test_copies_share_the_group_and_pickling_is_refused(pool):
    pool.run(2, run_copies)


class Model(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.first, self.second = nn.Linear(5, 8), nn.Linear(8, 3)
        self.norm = gf.FusedResNorm(process_group=group)
        self.spread = gf.FusedGCNPlus(3, repulsion=0.2, norm=gf.FusedResNorm(), every_step=True)

    def forward(self, x, graph):
        return self.spread(self.second(self.norm(self.first(x)).tanh()), graph)


def train(model, x, graph, target, scale):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        ((model(x, graph) - target).square().sum() * scale / N).backward()
        optimizer.step()
    return model(x, graph)


def run_training(group, boundaries):
    edges, x, target = random_edges(N, 80), features(N, 5).double(), torch.randn(N, 3).double()
    single, shared = Model(None).double(), Model(group).double()
    shared.load_state_dict(single.state_dict())
    part = edges.tensor_split(group.size(), 1)[group.rank()]
    graph = ShardedGraph(part, boundaries=boundaries, process_group=group)
    own = graph.own_nodes

    wrapped = DistributedDataParallel(shared, process_group=group)
    out = train(wrapped, x[own], graph, target[own], group.size())  # DDP averages over the ranks
    assert_close(whole(out, group), train(single, x, edges, target, 1))
    for ours, theirs in zip(shared.parameters(), single.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("boundaries", [LAYOUTS[0], LAYOUTS[3]], ids=str)
def test_training_under_distributed_data_parallel(pool, boundaries):
    pool.run(len(boundaries) - 1, run_training, boundaries)


def test_process_group_must_be_a_group():
    with pytest.raises(TypeError, match=r"process_group must be .* got 'world'"):
        gf.FusedResNorm(process_group="world")
