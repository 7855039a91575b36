"""Fused ResNorm and GCN+ kernels for graph neural networks."""

from torch.nn import Module as _Module

from . import reference
from ._backends import backend_for, use_backend
from ._graph.graph import Graph
from ._ops.dropout.functions import dropout
from ._ops.dropout.module import FusedDropout
from ._ops.norm.functions import node_stats, resnorm
from ._ops.norm.module import FusedResNorm
from ._ops.propagate.functions import gcn_plus, gcn_plus_resnorm, gcn_plus_step, propagate
from ._ops.propagate.module import FusedGCNPlus
from ._ops.spmm.functions import spmm

__version__ = "0.1.0"

__all__ = [
    "FusedDropout",
    "FusedGCNPlus",
    "FusedResNorm",
    "Graph",
    "accelerate",
    "backend_for",
    "dropout",
    "gcn_plus",
    "gcn_plus_resnorm",
    "gcn_plus_step",
    "node_stats",
    "propagate",
    "reference",
    "resnorm",
    "spmm",
    "use_backend",
]


def accelerate(model: _Module) -> _Module:
    """Swap the supported PyG layers of `model` for fused ones, in place, and return it.

    The layers keep their Parameters, so an existing optimiser goes on working. The logger
    "graphfuse" gets one summary of what was swapped, and of what was left and why.

    >>> from torch_geometric.nn import GCNConv
    >>> type(gf.accelerate(GCNConv(16, 8)))
    <class 'graphfuse.pyg.GCNConv'>
    """
    from .pyg._accelerate import swap_layers  # PyG is optional, and slow to import

    return swap_layers(model)
