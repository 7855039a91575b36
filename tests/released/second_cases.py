"""What the second release could store beyond the first, and how each such thing is used."""

import torch
import torch_geometric.nn as pyg
from released_cases import EDGES, FILES, D, N, call, features, model, wave, weights, with_gradients

import graphfuse as gf

SECOND = FILES / "second"
TARGETS = 6
SEARCH = (
    "train --dataset ogbn-arxiv --model gcn --norm resnorm --hidden 4 --epochs 3 "
    "--dropout 0 --gamma 0.5"
)


# Graphs


def with_stored_zeros():
    """A SciPy matrix that stores more entries than it has nonzeros."""
    import scipy.sparse

    values = weights().detach().index_fill(0, torch.tensor([3, 6]), 0)
    return gf.Graph(scipy.sparse.coo_array((values, EDGES.flip(0)), shape=(N, N)))


GRAPHS = {
    "rectangular.pkl": lambda: gf.Graph(EDGES, num_nodes=(N, TARGETS)),
    "rectangular_weighted.saved": lambda: gf.Graph(
        EDGES, weights().detach(), num_nodes=(N, TARGETS)
    ),
    "named_options.pkl": lambda: gf.Graph(EDGES, num_nodes=N, normalization="rw", self_loops=True),
    "stored_zeros.pkl": with_stored_zeros,
}


def use_graph(graph):
    x, weight = features(), weights()
    results = [gf.spmm(graph, x, reduce) for reduce in ("sum", "mean", "max")]
    results.append(gf.spmm(graph.with_weights(weight), x))
    if "weighted=False" in repr(graph):
        scores = x[:, :1], x[: graph.num_targets, 1:2]
        results.append(gf.gat(x[:, None], *scores, graph)[:, 0])
    if graph.num_targets == N:
        results.append(gf.propagate(x, graph))
    sizes = torch.tensor([graph.num_sources, graph.num_targets, graph.num_edges])
    return {**with_gradients(torch.cat(results, 1), [x, weight]), "sizes": sizes}


# Modules and models

ATTENDING = {"in_channels": D, "out_channels": 2, "heads": 2, "edge_dim": 1}
MODULES = {
    "dropout": lambda: gf.FusedDropout(0.0, activation="elu"),
    "resnorm_activated": lambda: gf.FusedResNorm(activation="gelu"),
    "resnorm_of_graphs": lambda: gf.FusedResNorm(node_dim=-2),  # which was the default
    "resnorm_of_heads": lambda: gf.FusedResNorm(node_dim=0),
    "gcn_plus_of_heads": lambda: gf.FusedGCNPlus(2, norm=gf.FusedResNorm(), node_dim=0),
    "pyg_TAGConv": lambda: gf.pyg.TAGConv(D, 2, K=2),
    "pyg_ChebConv": lambda: gf.pyg.ChebConv(D, 2, K=3),
    "pyg_MixHopConv": lambda: gf.pyg.MixHopConv(D, 2),
    "pyg_SAGEConv": lambda: gf.pyg.SAGEConv(D, 2, aggr="max"),
    "pyg_GraphConv": lambda: gf.pyg.GraphConv(D, 2),
    "pyg_GINConv": lambda: gf.pyg.GINConv(torch.nn.Linear(D, 2), train_eps=True),
    "pyg_GATConv": lambda: gf.pyg.GATConv(**ATTENDING),
    "pyg_GATv2Conv": lambda: gf.pyg.GATv2Conv(**ATTENDING),
    "pyg_TransformerConv": lambda: gf.pyg.TransformerConv(**ATTENDING),
    "accelerated": lambda: gf.accelerate(pyg.GAT(D, 4, 2, act="tanh", heads=2), dropout=True),
    "GraphSAGE": lambda: model("GraphSAGE", norm="resnorm"),
    "APPNP": lambda: model("APPNP", K=2, norm="nodenorm"),
    "GATv2": lambda: model("GATv2", heads=2, norm="resnorm"),
    "GATv2_without_pyg": lambda: model("GATv2", heads=2),
}


def inputs_of(name, module):
    if "_of_" in name:
        x = (wave(N, 2, D) + 0.5).requires_grad_()
        return (x, EDGES) if isinstance(module, gf.FusedGCNPlus) else (x,)
    if isinstance(module, (gf.FusedDropout, gf.FusedResNorm)):
        return (features(),)
    if getattr(module, "edge_dim", None):
        return features(), EDGES, weights()[:, None]
    return features(), EDGES


def use_module(name, module):
    return call(module.train(), *inputs_of(name, module))


# Exported programs, which all take features, edges and weights


class Aggregation(torch.nn.Module):
    def forward(self, x, edges, weight):
        results = [
            gf.spmm(edges, x, reduce, edge_weight=weight, num_targets=TARGETS)
            for reduce in ("sum", "mean", "max", "min")
        ]
        learnt = gf.propagate(x, edges, x[:3].cos(), edge_weight=weight)
        activated = gf.dropout(x, 0.0, activation="relu") + gf.resnorm(x, activation="elu")
        return torch.cat([*results, learnt, activated])


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.with_loops = gf.pyg.GATv2Conv(D, D, edge_dim=1).double()

    def forward(self, x, edges, weight):
        heads, term = x[:, None], {"edge_attr": weight[:, None], "edge_proj": x[:1, None]}
        dot, returned = gf.dot_attention(heads, heads, heads, edges, return_weights=True, **term)
        results = [
            gf.gat(heads, x[:, :1], x[:TARGETS, 1:2], edges),
            gf.gatv2(heads, heads, x[:1], edges, **term),
            dot,
            gf.spmm(edges, heads, edge_weight=gf.edge_softmax(returned, edges, num_targets=N)),
        ]
        return torch.cat([*results, self.with_loops(x, edges, weight[:, None])[:, None]])


PROGRAMS = {
    f"{kind.__name__.lower()}_{backend}.pt2": kind
    for kind in (Aggregation, Attention)
    for backend in ("cpp", "torch")
}


def use_program(program):
    return call(program, features(), EDGES, weights())
