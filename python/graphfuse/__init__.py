"""Fused kernels for graph neural networks."""

from . import reference
from ._accelerate import accelerate
from ._backends import backend_for, use_backend
from ._graph.graph import Graph
from ._ops.attention.functions import dot_attention, gat, gatv2
from ._ops.dropout.functions import dropout
from ._ops.dropout.module import FusedDropout
from ._ops.edge_softmax.functions import edge_softmax
from ._ops.norm.functions import node_stats, resnorm
from ._ops.norm.module import FusedResNorm
from ._ops.propagate.functions import gcn_plus, gcn_plus_resnorm, gcn_plus_step, propagate
from ._ops.propagate.module import FusedGCNPlus
from ._ops.spmm.functions import spmm

__version__ = "0.2.0"

__all__ = [
    "FusedDropout",
    "FusedGCNPlus",
    "FusedResNorm",
    "Graph",
    "accelerate",
    "backend_for",
    "dot_attention",
    "dropout",
    "edge_softmax",
    "gat",
    "gatv2",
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
