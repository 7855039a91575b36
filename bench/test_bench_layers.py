"""The drop-in layers where fusing gains least: small graphs, wide edge features, narrow heads."""

import copy
from functools import partial

import torch
from torch_geometric import nn as pyg

import graphfuse as gf
from harness import cases, on_edge_index

TOPIC = "layers"
WIDTH = 64
LAYERS = {
    "APPNP": lambda width: pyg.APPNP(2, 0.1),
    "ChebConv": lambda width: pyg.ChebConv(width, width, 3),
    "GATConv": lambda width: pyg.GATConv(width, width // 4, 4),
    "GATv2Conv": lambda width: pyg.GATv2Conv(width, width // 4, 4),
    "GCN2Conv": lambda width: pyg.GCN2Conv(width, 0.1),
    "GCNConv": lambda width: pyg.GCNConv(width, width),
    "GINConv": lambda width: pyg.GINConv(torch.nn.Linear(width, width)),
    "GraphConv": lambda width: pyg.GraphConv(width, width),
    "LGConv": lambda width: pyg.LGConv(),
    "MixHopConv": lambda width: pyg.MixHopConv(width, width // 2, [1, 2]),
    "SAGEConv": lambda width: pyg.SAGEConv(width, width),
    "SGConv": lambda width: pyg.SGConv(width, width, 2),
    "SSGConv": lambda width: pyg.SSGConv(width, width, 0.1, 3),
    "TAGConv": lambda width: pyg.TAGConv(width, width),
    "TransformerConv": lambda width: pyg.TransformerConv(width, width // 4, 4),
}


def step(layers, x, edges, *more, is_fresh=False):
    """The output, and the gradient in x. Those in the parameters are computed too."""
    h, edges = x, edges.clone() if is_fresh else edges
    for layer in layers:
        h = layer(h, x, edges) if isinstance(layer, pyg.GCN2Conv) else layer(h, edges, *more)
    leaves = [x, *layers.parameters(), *(one for one in more if one.requires_grad)]
    return h.detach(), torch.autograd.grad(h, leaves, x.detach(), allow_unused=True)[0]


def compare(harness, case, layers, num_nodes, num_edges, *more, **options):
    plain = torch.nn.ModuleList(layers).to(harness.device)
    x = torch.randn(num_nodes, WIDTH, device=harness.device, requires_grad=True)
    inputs = x, torch.randint(num_nodes, (2, num_edges), device=harness.device), *more
    ours, theirs = (
        partial(step, model, *inputs, **options)
        for model in (gf.accelerate(copy.deepcopy(plain)), plain)
    )
    harness.compare(TOPIC, case, ours, [on_edge_index(lambda: theirs)])


@cases("name num_edges", *((name, count) for name in LAYERS for count in (100, 1000, 5000)))
def test_a_fresh_small_graph(harness, name, num_edges):
    layers = [LAYERS[name](WIDTH) for _ in range(3)]
    case = f"3 x `{name}`, a fresh graph of {num_edges:,} edges"
    compare(harness, case, layers, num_edges // 4, num_edges, is_fresh=True)


@cases(
    "name features kind",
    *(
        (name, features, kind)
        for name in ("GATv2Conv", "TransformerConv")
        for features in (128, 768)
        for kind in ("fixed", "learnt")
    ),
)
def test_wide_edge_features(harness, name, features, kind):
    num_edges, layer = 500 if harness.toy else 50_000, getattr(pyg, name)
    attr = torch.randn(num_edges, features, device=harness.device, requires_grad=kind == "learnt")
    case = f"`{name}`, 4 heads of 16, {features} {kind} edge features, {num_edges:,} edges"
    compare(
        harness, case, [layer(WIDTH, 16, 4, edge_dim=features)], num_edges // 10, num_edges, attr
    )


@cases("name", "GATConv", "GATv2Conv", "TransformerConv")
def test_narrow_heads(harness, name):
    num_edges = 500 if harness.toy else 50_000
    case = f"`{name}`, 64 heads of 1, {num_edges:,} edges"
    compare(harness, case, [getattr(pyg, name)(WIDTH, 1, WIDTH)], num_edges // 5, num_edges)
