"""Graphs in each of PyG's formats, and the comparison of a fused layer with PyG's own."""

from copy import deepcopy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_coo_tensor

import graphfuse.pyg as fused
from support import assert_close, random_edges

N, E, D = 23, 90, 6
# The smallest arguments of each layer.
NORMALIZING = {
    "APPNP": {"K": 3, "alpha": 0.2},
    "GCNConv": {"in_channels": D, "out_channels": 4},
    "GCN2Conv": {"channels": D, "alpha": 0.2},
    "LGConv": {},
    "SGConv": {"in_channels": D, "out_channels": 4, "K": 2},
    "SSGConv": {"in_channels": D, "out_channels": 4, "alpha": 0.2, "K": 2},
    "TAGConv": {"in_channels": D, "out_channels": 4, "K": 2},
    "MixHopConv": {"in_channels": D, "out_channels": 2},
}
AGGREGATING = {
    "SAGEConv": {"in_channels": D, "out_channels": 4},
    "GraphConv": {"in_channels": D, "out_channels": 4},
    "GINConv": {"nn": torch.nn.Linear(D, 4), "eps": 0.3},
}
ATTENDING = {
    name: {"in_channels": D, "out_channels": 3, "heads": 2}
    for name in ("GATConv", "GATv2Conv", "TransformerConv")
}
WITHOUT_ATTENTION = (
    NORMALIZING | AGGREGATING | {"ChebConv": {"in_channels": D, "out_channels": 4, "K": 3}}
)
BASIC = WITHOUT_ATTENTION | ATTENDING
FORMATS = ["edge_index", "EdgeIndex", "coo", "csr", "SparseTensor"]


def edges(seed=0, device="cpu"):
    """With duplicate edges and some self loops, but no duplicate loops."""
    index = random_edges(N, E, seed=seed)
    index = torch.cat([index[:, index[0] != index[1]], torch.tensor([[2, 5], [2, 5]])], 1)
    return index.to(device)


def in_format(form, index, weight):
    """The trailing arguments of a layer's forward."""
    if form == "edge_index":
        return index, weight
    if form == "EdgeIndex":
        return EdgeIndex(index, sparse_size=(N, N)), weight
    if form == "SparseTensor":
        matrix = pytest.importorskip("torch_sparse").SparseTensor
        return (matrix(row=index[1], col=index[0], value=weight, sparse_sizes=(N, N)).coalesce(),)
    weight = torch.ones(index.shape[1], dtype=torch.float64) if weight is None else weight
    matrix = to_torch_coo_tensor(index.flip(0), weight, N)
    return (matrix if form == "coo" else matrix.to_sparse_csr(),)


def pair(name, dtype=torch.float64, device="cpu", **options):
    """Our layer and PyG's, with the same parameters, none of them zero."""
    ours, theirs = (getattr(m, name)(**deepcopy(BASIC[name] | options)) for m in (fused, pyg))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device, dtype), theirs.to(device, dtype)


def call(layer, x, *graph):
    if getattr(layer, "original_name", type(layer).__name__) == "GCN2Conv":
        return layer(x, x.cos(), *graph)
    if isinstance(layer, (pyg.SAGEConv, pyg.GINConv)) or type(layer).__name__ in ATTENDING:
        return layer(x, graph[0])  # they take no weights
    return layer(x, *graph)


def check_same(ours, theirs, x, index, weight=None, form="edge_index"):
    """Compares the outputs, and the gradients in x, the parameters and learnable weights."""
    leaf = x.detach().requires_grad_()
    leaves = [leaf, weight] if weight is not None and weight.requires_grad else [leaf]
    check_calls(ours, theirs, lambda m: call(m, leaf, *in_format(form, index, weight)), leaves)


def check_calls(ours, theirs, run, leaves):
    """Compares `run(layer)`, and its gradients in the `leaves` and the parameters."""
    results = []
    for layer in (ours, theirs):
        out = run(layer)
        inputs = [*leaves, *layer.parameters()]
        grad = torch.arange(out.numel()).view(out.shape).sin().to(out)
        grads = torch.autograd.grad(out, inputs, grad, materialize_grads=True)
        if type(theirs).__name__ in ATTENDING:
            # A softmax ignores a shift, so some are mere rounding, and need the others for scale.
            grads = [torch.cat([each.flatten() for each in grads])[None]]
        results.append([out, *grads])
    for position, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, what=f"gradient {position}" if position else "output")
