"""A training step of models as people write them, after `accelerate` and no other change."""

import copy
import runpy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import DeepGCNLayer, GCNConv, GENConv, MessagePassing, global_mean_pool
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import graphfuse as gf
from contenders import epoch_of, is_finite
from graphfuse._tools.cli.measure import calls_until_warm
from harness import agreeing_with, cases, on_edge_index, peer, quick

TOPIC = "models"


class OgbGcn(nn.Module):
    def __init__(self, **options):
        super().__init__()
        sizes = [(128, 256), (256, 256), (256, 40)]
        self.convs = nn.ModuleList(GCNConv(*size, **options) for size in sizes)
        self.norms = nn.ModuleList(nn.BatchNorm1d(256) for _ in sizes[1:])

    def forward(self, x, adjacency):
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = functional.dropout(functional.relu(norm(conv(x, adjacency))), 0.5, self.training)
        return self.convs[-1](x, adjacency)


class Deeper(nn.Module):
    def __init__(self, edge_dim):
        super().__init__()
        self.nodes, self.head = nn.Linear(10, 64), nn.Linear(64, 2)
        self.edges = nn.Identity() if edge_dim else nn.Linear(8, 64)
        self.layers = nn.ModuleList(
            DeepGCNLayer(
                GENConv(64, 64, learn_t=True, norm="layer", edge_dim=edge_dim),
                nn.LayerNorm(64),
                nn.ReLU(inplace=True),
                dropout=0.1,
            )
            for _ in range(3)
        )

    def forward(self, x, edge_index, edge_attr):
        (first, *others), edge_attr = self.layers, self.edges(edge_attr)
        x = first.conv(self.nodes(x), edge_index, edge_attr)
        for layer in others:
            x = layer(x, edge_index, edge_attr)
        return self.head(functional.dropout(first.act(first.norm(x)), 0.1, self.training))


class PageRank(MessagePassing):
    """GPR-GNN's propagation, with a learnt weight for each hop."""

    def __init__(self):
        super().__init__("add")
        self.weights = nn.Parameter(0.1 * 0.9 ** torch.arange(11))

    def forward(self, x, edge_index):
        edge_index, norm = gcn_norm(edge_index, num_nodes=len(x), dtype=x.dtype)
        out = x * self.weights[0]
        for weight in self.weights[1:]:
            x = self.propagate(edge_index, x=x, norm=norm)
            out = out + weight * x
        return out

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class GprGnn(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.first, self.second, self.hops = nn.Linear(features, 64), nn.Linear(64, 5), PageRank()

    def forward(self, x, edge_index):
        x = self.first(functional.dropout(x, 0.5, self.training)).relu()
        x = self.second(functional.dropout(x, 0.5, self.training))
        return self.hops(functional.dropout(x, 0.5, self.training), edge_index)


class BondConv(MessagePassing):
    """GIN as OGB's examples have it for molecules."""

    def __init__(self, width):
        super().__init__("add")
        self.bonds = nn.Embedding(5, width)
        steps = nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width), nn.ReLU()
        self.mlp = nn.Sequential(*steps, nn.Linear(2 * width, width))

    def forward(self, x, edge_index, bonds):
        return self.mlp(x + self.propagate(edge_index, x=x, edge_attr=self.bonds(bonds)))

    def message(self, x_j, edge_attr):
        return functional.relu(x_j + edge_attr)


class Molecules(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.atoms, self.head = nn.Embedding(20, width), nn.Linear(width, 2)
        self.convs = nn.ModuleList(BondConv(width) for _ in range(5))

    def forward(self, atoms, edge_index, bonds, batch):
        x = self.atoms(atoms)
        for conv in self.convs:
            x = functional.dropout(conv(x, edge_index, bonds).relu(), 0.5, self.training)
        return self.head(global_mean_pool(x, batch))


def compare(harness, case, plain, batches, on_csr=None, **facts):
    """`on_csr` is the same model for a matrix, and its batches."""
    fused = gf.accelerate(copy.deepcopy(plain.to(harness.device)), dropout=True)

    def logits(model, batches):
        with torch.no_grad():  # the masks differ, so the models are compared with dropout off
            return model.eval()(*next(iter(batches()))[:-1])

    def rival(model, batches):
        model.to(harness.device).load_state_dict(plain.state_dict())
        agreeing_with([logits(model, batches)])([logits(fused, own_batches)])
        epoch = epoch_of(copy.deepcopy(model), batches)
        return lambda: epoch

    own_batches = batches
    rivals = [
        on_edge_index(rival(plain, batches)),
        *[peer("PyG, CSR", rival(*x)) for x in on_csr or ()],
    ]
    harness.compare(TOPIC, case, epoch_of(fused, batches), rivals, check=is_finite, **facts)


def labels(graph, classes):
    return torch.randint(classes, (graph.num_nodes,), device=graph.edge_index.device)


@cases("graph", quick("arxiv"))
def test_ogbs_gcn(harness, graph):
    x, y = graph.randn(128), labels(graph, 40)
    compare(
        harness,
        f"OGB's 3-layer GCN, {graph.label}",
        OgbGcn(cached=True),
        lambda: [(x, graph.edge_index, y)],
        [(OgbGcn(normalize=False), lambda: [(x, graph.matrices[0], y)])],
        warm_calls=calls_until_warm(256),
        weighs=True,
        charted=True,
    )


@cases("graph edge_dim", ("tolokers", None), quick("tolokers", 8))
def test_deepergcn(harness, graph, edge_dim):
    attr = torch.rand(graph.num_edges, 8, device=harness.device)
    batch = graph.randn(10), graph.edge_index, attr, labels(graph, 2)
    where = "in each layer" if edge_dim else "before the layers"
    case = f"3-layer DeeperGCN, edges encoded {where}, {graph.label}"
    compare(harness, case, Deeper(edge_dim), lambda: [batch], weighs=True, charted=True)


@cases("graph", "physics")
def test_gpr_gnn(harness, graph):
    """Physics has 8,415 features, of which one in 250 is not 0."""
    features = 50 if harness.toy else 8415
    batch = (graph.randn(features) > 2.65).float(), graph.edge_index, labels(graph, 5)
    case = f"GPR-GNN, {graph.label}"
    compare(harness, case, GprGnn(features), lambda: [batch], weighs=True, charted=True)


@cases("width", 64, 300, 600)
def test_molecules(harness, width):
    """Each molecule is a chain of 25 atoms, with three rings. Every step has a new graph."""

    def molecules():
        atoms = torch.arange(64 * 25).view(64, 25)
        starts = atoms.gather(1, torch.randint(20, (64, 3))).flatten()
        ends = atoms[:, :-1].flatten(), starts, atoms[:, 1:].flatten(), starts + 5
        bonds = torch.cat(ends).view(2, -1)
        edges, kinds = torch.cat([bonds, bonds.flip(0)], 1), torch.randint(5, (2 * bonds.shape[1],))
        parts = atoms.flatten() % 20, edges, kinds, atoms.flatten() // 25, torch.randint(2, (64,))
        return [part.to(harness.device) for part in parts]

    batches = [molecules() for _ in range(1 if harness.toy else 4)]
    compare(
        harness,
        f"OGB's 5-layer GIN of width {width}, 4 batches of 64 molecules",
        Molecules(width),
        lambda: ((atoms, edges.clone(), *rest) for atoms, edges, *rest in batches),
    )


@cases("graph layers checkpoints", ("proteins", 3, False), ("proteins", 28, True))
def test_memory_of_the_recipe(harness, graph, layers, checkpoints):
    """The first step on a plain edge_index, so the layouts count."""
    graph.forget()
    recipe = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "deepergcn.py"))
    model = recipe["DeeperGCN"](layers, 112, checkpoints=checkpoints)
    model = gf.accelerate(model.to(harness.device), dropout=True)
    attr = torch.rand(graph.num_edges, 8, device=harness.device)
    batch = graph.randn(8), graph.edge_index.view(2, -1), attr, labels(graph, 112)
    case = f"{layers}-layer DeeperGCN with ResNorm{', checkpointed' * checkpoints}"
    harness.weigh(
        f"{case}: a first step, {graph.label}", epoch_of(model, lambda: [batch]), is_finite
    )
