"""FusedResNorm and FusedGCNPlus, alone and inside PyG's models."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import graphfuse as gf
from support import assert_close, check_against_reference, features, random_edges

N, E, D = 20, 70, 6
NORM = {"e": 0.3, "gamma": 0.6, "eps": 1e-3}


class ReferenceNorm(torch.nn.Module):
    def forward(self, x, batch=None, batch_size=None):
        return gf.reference.resnorm(x, batch, batch_size)


def sample(num_nodes=N, device="cpu"):
    return features(num_nodes, D, dtype=torch.float64, device=device)


def nstd_summary(x):
    nstd = gf.reference.node_stats(x)[1]
    return torch.stack([nstd.mean(), nstd.max()])


def running(norm):
    return torch.stack([norm.running_avg_nstd, norm.running_max_nstd])


def small_graphs():
    return [Data(sample(n), random_edges(n, 3 * n, seed=n)) for n in (7, 1, 12, 5)]


@pytest.mark.parametrize("shift", [True, False])
def test_resnorm_module_is_the_function(shift):
    x, batch = sample(), torch.arange(N) % 3
    norm = gf.FusedResNorm(D, shift=shift, **NORM)
    assert_close(norm(x, batch, 4), gf.reference.resnorm(x, batch, shift=shift, **NORM))
    assert not norm.state_dict()


@pytest.mark.parametrize("where", ["nowhere", "last step", "every step"])
def test_gcn_plus_module_is_the_function(where):
    x, edges, weight = sample(), random_edges(N, E), torch.rand(E).double() + 1
    rule = {"normalization": "rw", "self_loops": False}
    options = {"K": 3, "alpha": 4.0, "beta": 0.01}
    graph = gf.Graph(edges, weight, num_nodes=N, **rule)
    if where == "nowhere":
        expected = gf.reference.gcn_plus(x, graph, **options)
    else:
        options["every_step"] = where == "every step"
        expected = gf.reference.gcn_plus_resnorm(x, graph, **options, **NORM)
        options["norm"] = gf.FusedResNorm(**NORM)
    assert_close(gf.FusedGCNPlus(**options, **rule)(x, edges, weight), expected)
    assert_close(gf.FusedGCNPlus(**options)(x, graph), expected)  # a Graph keeps its own rule


def test_repr_gives_the_teleport_probability():
    assert "alpha=9.0 (teleport 0.1)" in repr(gf.FusedGCNPlus(10))


def test_refusals():
    tracking = gf.FusedResNorm(track_running_stats=True)
    x, edges, batch = sample(), random_edges(N, E), torch.zeros(N, dtype=torch.int64)
    for error, message, attempt in [
        (ValueError, "in_channels is 4", lambda: gf.FusedResNorm(4)(x)),
        (ValueError, "momentum", lambda: gf.FusedResNorm(momentum=2)),
        (ValueError, "batch asks", lambda: tracking(x, batch)),
        (
            ValueError,
            "batch asks",
            lambda: gf.FusedGCNPlus(1, norm=tracking)(x, edges, None, batch),
        ),
        (ValueError, "one per step", lambda: gf.FusedGCNPlus(1, norm=tracking, every_step=True)),
        (ValueError, "needs a norm", lambda: gf.FusedGCNPlus(1, every_step=True)),
        (TypeError, "FusedResNorm", lambda: gf.FusedGCNPlus(1, norm=torch.nn.LayerNorm(D))),
        (ValueError, "dropout", lambda: gf.FusedGCNPlus(1, dropout=1.5)),
    ]:
        with pytest.raises(error, match=message):
            attempt()


# batch


@pytest.mark.parametrize("where", ["nowhere", "last step", "every step"])
@pytest.mark.parametrize("push", [{"beta": 0.05}, {"repulsion": 0.5}], ids=["beta", "repulsion"])
def test_a_batch_equals_each_graph_alone(where, push, device):
    norm = None if where == "nowhere" else gf.FusedResNorm()
    layer = gf.FusedGCNPlus(2, norm=norm, every_step=where == "every step", **push)
    data = next(iter(DataLoader(small_graphs()[:3], batch_size=3))).to(device)
    x = data.x.requires_grad_()
    together = layer(x, data.edge_index, None, data.batch)
    parts = x.split(data.ptr.diff().tolist())
    alone = torch.cat([layer(part, data[i].edge_index) for i, part in enumerate(parts)])
    assert_close(together, alone)
    grad = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(out, x, grad)[0] for out in (together, alone)))


# Running statistics


def test_running_stats_follow_the_batches_and_serve_evaluation(device):
    norm = gf.FusedResNorm(track_running_stats=True, momentum=0.25).to(device, torch.float64)
    first, second = sample(device=device), 3 * sample(N + 3, device)
    for x in (first, first[:0], second):
        assert torch.equal(norm(x), gf.resnorm(x))
    expected = 0.75 * nstd_summary(first) + 0.25 * nstd_summary(second)
    assert_close(running(norm), expected)
    assert norm.num_batches_tracked == 2

    def formula(x):
        mean, nstd = (value[:, None] for value in gf.reference.node_stats(x))
        return (x - (1 - nstd / expected[1]) * mean) * expected[0] ** 0.5 / nstd**0.6

    norm.eval()
    check_against_reference(lambda lib, x: norm(x) if lib is gf else formula(x), second)
    assert_close(norm(second[5:9]), norm(second)[5:9])
    assert_close(running(norm), expected)
    norm.reset_parameters()
    assert norm.num_batches_tracked == 0
    assert running(norm).tolist() == [1, 1]


def test_running_stats_inside_gcn_plus():
    inside, outside = (gf.FusedResNorm(track_running_stats=True).double() for _ in range(2))
    layer, edges = gf.FusedGCNPlus(2, norm=inside), random_edges(N, E)
    for training in (True, True, False):
        x = sample()
        expected = outside.train(training)(gf.gcn_plus(x, edges, K=2))
        assert_close(layer.train(training)(x, edges), expected)
    assert_close(running(inside), running(outside))


def test_running_stats_hold_no_autograd_history():
    norm = gf.FusedResNorm(track_running_stats=True)
    x = sample().requires_grad_()
    (norm(x) + norm(2 * x)).sum().backward()
    assert not running(norm).requires_grad


def test_an_overflowed_batch_leaves_the_running_stats_alone():
    """Loss scaling skips such a step, and training goes on."""
    norm, x = gf.FusedResNorm(track_running_stats=True).double(), sample()
    norm(x)
    assert norm(x.index_fill(0, torch.tensor([3]), torch.inf)).isnan().any()
    assert_close(running(norm), nstd_summary(x))


# Edge dropout


def test_each_step_drops_its_own_entries(device):
    """On a ring, each row of P has one entry, so a node's result shows which hops survived."""
    size, p = 3000, 0.25
    ring = torch.stack([torch.arange(size), torch.arange(size).roll(-1)]).to(device)
    layer = gf.FusedGCNPlus(2, alpha=3.0, self_loops=False, dropout=p)
    out = layer(torch.ones(size, 1, device=device), ring)[:, 0]
    # With tau = 1/4, a kept entry is 3/4 / (1 - p) = 1.
    last_kept, both_kept = out > 0.3, out > 1
    assert out.unique().tolist() == pytest.approx([0.25, 0.5, 1.5])
    assert last_kept.float().mean().item() == pytest.approx(1 - p, abs=0.03)
    # The first hop into a node's source, given that the last hop into that source was dropped:
    first_kept = both_kept[last_kept & ~last_kept.roll(1)]
    assert first_kept.float().mean().item() == pytest.approx(1 - p, abs=0.06)


def test_dropout_is_seeded_and_the_same_on_every_back_end(device):
    x, edges = sample(device=device), random_edges(N, E, device=device)
    layer = gf.FusedGCNPlus(2, dropout=0.4)
    torch.manual_seed(1)
    first, second = layer(x, edges), layer(x, edges)
    assert not torch.allclose(first, second)
    torch.manual_seed(1)
    assert torch.equal(layer(x, edges), first)
    torch.manual_seed(1)
    with gf.use_backend("torch"):
        assert_close(first, layer(x, edges))
    assert torch.equal(layer.eval()(x, edges), gf.gcn_plus(x, edges, K=2))


@pytest.mark.parametrize("every_step", [True, False])
def test_backward_redraws_the_same_masks(every_step, device):
    layer = gf.FusedGCNPlus(
        2, repulsion=0.2, norm=gf.FusedResNorm(), every_step=every_step, dropout=0.4
    )
    edges = random_edges(N, E, device=device)

    def run(x, weight):
        torch.manual_seed(1)
        return layer(x, edges, weight)

    inputs = [sample(device=device), torch.rand(E, device=device).double() + 1]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True, check_undefined_grad=False)
    fused, plain = (
        torch.autograd.grad(run(*inputs).sin().sum(), inputs, create_graph=twice)
        for twice in (False, True)
    )
    for one, other in zip(fused, plain, strict=True):
        assert_close(one, other)


def test_dropout_is_unbiased_and_reaches_the_added_loops():
    x, edges = sample().abs() + 1, random_edges(N, E)
    layer = gf.FusedGCNPlus(2, dropout=0.2)
    mean = sum(layer(x, edges) for _ in range(1000)) / 1000
    assert (mean / gf.gcn_plus(x, edges, K=2) - 1).abs().max() < 0.1
    assert_close(gf.FusedGCNPlus(2, dropout=1.0)(x, edges), x / 10)


# PyG's models


def run_model(model, data):
    graph = () if isinstance(model, pyg.MLP) else (data.edge_index,)
    return model(data.x, *graph, batch=data.batch)


@pytest.mark.parametrize("kind", [pyg.GCN, pyg.GAT, pyg.GraphSAGE, pyg.MLP])
def test_as_norm_in_pyg_models_with_data_loader_batches(kind):
    sizes = {"in_channels": D, "hidden_channels": 8, "out_channels": 3, "num_layers": 3}
    ours, exact = (kind(**sizes, norm=n).double() for n in (gf.FusedResNorm(8), ReferenceNorm()))
    exact.load_state_dict(ours.state_dict())
    graphs = small_graphs()
    data = next(iter(DataLoader(graphs, batch_size=len(graphs))))
    actual, expected = run_model(ours, data), run_model(exact, data)
    assert_close(actual, expected)
    assert_close(actual, torch.cat([run_model(ours, graph) for graph in graphs]))
    gradients = [
        torch.autograd.grad(out.sin().sum(), list(model.parameters()))
        for model, out in ((ours, actual), (exact, expected))
    ]
    assert_close(*map(torch.nn.utils.parameters_to_vector, gradients))


def test_each_layer_of_a_pyg_model_tracks_its_own_stats():
    model = pyg.GCN(D, 8, 3, norm=gf.FusedResNorm(track_running_stats=True)).double()
    model(sample(), random_edges(N, E))
    assert not torch.equal(running(model.norms[0]), running(model.norms[1]))
    model.reset_parameters()
    assert model.norms[0].num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore:.*will be duplicated")
def test_under_to_hetero():
    kinds = [("user", "likes", "item"), ("item", "reaches", "user")]
    ours, exact = (
        pyg.to_hetero(pyg.GraphSAGE(D, 8, 2, norm=norm), (["user", "item"], kinds)).double()
        for norm in (gf.FusedResNorm(), ReferenceNorm())
    )
    exact.load_state_dict(ours.state_dict())
    x = {"user": sample(), "item": sample(N + 4)}
    edges = {kind: random_edges(N, E, seed=seed) for seed, kind in enumerate(kinds)}
    actual, expected = ours(x, edges), exact(x, edges)
    for kind in x:
        assert_close(actual[kind], expected[kind])
