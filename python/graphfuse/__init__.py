"""Fused kernels for graph neural networks."""

import sys

from . import reference
from ._accelerate import accelerate
from ._core.backends import backend_for, describe_backends, use_backend
from ._graph.graph import Graph
from ._ops.aggregate.api import aggregate
from ._ops.attention.api import dot_attention, gat, gatv2
from ._ops.dropout.api import FusedDropout, dropout
from ._ops.dropout.calls import WithFusedDropout, traced_dropout  # noqa: F401  (for pickles)
from ._ops.edge_softmax.api import edge_softmax
from ._ops.norm.api import FusedResNorm, node_stats, resnorm
from ._ops.propagate.api import gcn_plus, gcn_plus_resnorm, gcn_plus_step, propagate
from ._ops.propagate.module import FusedGCNPlus
from ._ops.spmm.api import spmm
from ._summary import summary

# Pickles that version 0.1.0 wrote name the public functions by these modules.
sys.modules["graphfuse._functional"] = sys.modules["graphfuse._backends"] = sys.modules[__name__]

__version__ = "0.3.0"

__all__ = [
    "FusedDropout",
    "FusedGCNPlus",
    "FusedResNorm",
    "Graph",
    "accelerate",
    "aggregate",
    "backend_for",
    "describe_backends",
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
    "summary",
    "use_backend",
]
