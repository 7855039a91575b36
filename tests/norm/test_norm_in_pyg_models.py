"""FusedResNorm as the `norm` of PyG's models."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import graphfuse as gf
from support import assert_close, features, random_edges

N, E, D = 20, 70, 6


class ReferenceNorm(torch.nn.Module):
    def forward(self, x, batch=None, batch_size=None):
        return gf.reference.resnorm(x, batch, batch_size)


def sample(num_nodes=N, device="cpu"):
    return features(num_nodes, D, dtype=torch.float64, device=device)


def running(norm):
    return torch.stack([norm.running_avg_nstd, norm.running_max_nstd])


def small_graphs():
    return [Data(sample(n), random_edges(n, 3 * n, seed=n)) for n in (7, 1, 12, 5)]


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
