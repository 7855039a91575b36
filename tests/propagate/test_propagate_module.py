"""FusedGCNPlus."""

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import graphfuse as gf
from support import assert_close, features, random_edges

N, E, D = 20, 70, 6
NORM = {"e": 0.3, "gamma": 0.6, "eps": 1e-3}


def sample(num_nodes=N, device="cpu"):
    return features(num_nodes, D, dtype=torch.float64, device=device)


def running(norm):
    return torch.stack([norm.running_avg_nstd, norm.running_max_nstd])


def small_graphs():
    return [Data(sample(n), random_edges(n, 3 * n, seed=n)) for n in (7, 1, 12, 5)]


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
    assert_close(gf.FusedGCNPlus(**options, **rule)(x, graph), expected)


def test_repr_gives_the_teleport_probability():
    assert "alpha=9.0 (teleport 0.1)" in repr(gf.FusedGCNPlus(10))


def test_refusals():
    tracking = gf.FusedResNorm(track_running_stats=True)
    x, edges, batch = sample(), random_edges(N, E), torch.zeros(N, dtype=torch.int64)
    for error, message, attempt in [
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


def test_running_stats_inside_gcn_plus():
    inside, outside = (gf.FusedResNorm(track_running_stats=True).double() for _ in range(2))
    layer, edges = gf.FusedGCNPlus(2, norm=inside), random_edges(N, E)
    for training in (True, True, False):
        x = sample()
        expected = outside.train(training)(gf.gcn_plus(x, edges, K=2))
        assert_close(layer.train(training)(x, edges), expected)
    assert_close(running(inside), running(outside))
