"""Building a Graph, memory at large K, and whole training epochs."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric.nn import APPNP, GCN

import graphfuse as gf
from contenders import TELEPORT
from graphfuse._cli import peers
from graphfuse._cli.measure import forward_backward, relative_error
from harness import AGREEMENT, epoch_of, in_use, peak_of


@pytest.mark.parametrize("name", ["graphfuse", "PyG edge_index"])
def test_fresh_graph_on_every_call(harness, graphs, name):
    graph = graphs["minibatch"]
    edges = graph.edge_index[:, torch.randperm(graph.num_edges)]
    layer = gf.FusedGCNPlus(1) if name == "graphfuse" else APPNP(1, TELEPORT)
    inputs = graph.randn(128), graph.randn(128)
    expected = forward_backward(peers.gcn_plus_loop(graph.matrices, "sparse.mm", 1), *inputs)
    title = f"GCN+, a fresh edge_index of {graph.label} each call, D = 128, K = 1"
    harness.time_op(title, name, lambda h: layer(h, edges.clone()), inputs, expected, backward=True)


class AppnpModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 40))
        self.propagation = APPNP(10, TELEPORT)

    def forward(self, x, edge_index):
        return self.propagation(self.encoder(x), edge_index)


@pytest.mark.parametrize("name", ["graphfuse", "PyG edge_index"])
@pytest.mark.parametrize("kind", ["APPNP", "3-layer GCN"])
def test_epoch_after_accelerate(harness, graphs, kind, name):
    graph = graphs["arxiv"]
    torch.manual_seed(0)
    plain = (AppnpModel() if kind == "APPNP" else GCN(128, 256, 3, 40)).to(graphs.device)
    model = gf.accelerate(copy.deepcopy(plain)) if name == "graphfuse" else plain
    if name == "graphfuse":
        with torch.no_grad():
            x = graph.randn(128)
            error = relative_error(model(x, graph.edge_index), plain(x, graph.edge_index))
        assert error <= AGREEMENT[torch.float32]
    harness.time(
        f"Training epoch, {kind}, {graph.label}",
        name,
        epoch_of(model, graph.randn(128), graph.edge_index, 40),
    )


@pytest.mark.parametrize("name", ["graphfuse", "3 embedding_bag products"])
def test_graph_construction(harness, graphs, name):
    graph = graphs["proteins"]
    title = f"Graph from an unsorted edge_index, {graph.label}"
    if name != "graphfuse":
        multiply, x = peers.product(graph.matrices[0], "embedding_bag"), graph.randn(256)
        return harness.time(title, name, lambda: multiply(multiply(multiply(x))))
    edges, x = graph.edge_index[:, torch.randperm(graph.num_edges)], graph.randn(1)

    def build():
        """Layouts are built on first use, so this includes one narrow step in each direction."""
        built = gf.Graph(edges, num_nodes=graph.num_nodes)
        return built, forward_backward(lambda x: gf.propagate(x, built), x, x)[0]

    def check(result):
        assert relative_error(result[1], graph.matrices[0] @ x) <= AGREEMENT[torch.float32]

    before = in_use(graphs.device)
    kept = build()
    held = in_use(graphs.device) - before
    del kept
    return harness.time(title, name, build, check, held_bytes=held, edges=graph.num_edges)


@pytest.mark.parametrize("kind", ["GCN+ with D = 256, K = 32", "a 3-layer GCN epoch"])
def test_peak_memory(benchmark, graphs, kind):
    """One run each. The GCN's figure includes laying out its raw edge_index."""
    graph = graphs["proteins"]
    if kind.startswith("GCN+"):
        inputs, fused = (graph.randn(256), graph.randn(256)), graph.fused

        def run(K=32):
            forward_backward(lambda h: gf.gcn_plus(h, fused, K=K), *inputs)

        run(K=2)
    else:
        run = epoch_of(
            gf.accelerate(GCN(8, 256, 3, 112)).to(graphs.device),
            graph.randn(8),
            graph.edge_index,
            112,
        )
    benchmark.group = f"Memory: {kind}, {graph.label}"
    most = benchmark.pedantic(peak_of, (run, graphs.device), rounds=1)
    benchmark.extra_info.update(contender="graphfuse", peak_bytes=most)
