"""Fused ResNorm and GCN+ kernels for graph neural networks."""

from torch.nn import Module as _Module

from . import reference
from ._backends import backend_for, use_backend
from ._functional import gcn_plus, gcn_plus_resnorm, gcn_plus_step, node_stats, propagate, resnorm
from ._graph.graph import Graph
from ._modules import FusedGCNPlus, FusedResNorm

__version__ = "0.1.0"

__all__ = [
    "FusedGCNPlus",
    "FusedResNorm",
    "Graph",
    "accelerate",
    "backend_for",
    "gcn_plus",
    "gcn_plus_resnorm",
    "gcn_plus_step",
    "node_stats",
    "propagate",
    "reference",
    "resnorm",
    "use_backend",
]


def accelerate(model: _Module) -> _Module:
    """Swap the supported PyG layers of `model` for fused ones, in place, and return it.

    The layers keep their Parameters, so an existing optimiser goes on working.
    """
    from .pyg._accelerate import swap_layers  # PyG is optional, and slow to import

    return swap_layers(model)
