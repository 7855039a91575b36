"""The functions in plain PyTorch: the specification that the kernels are tested against.

Each has the signature of its fused twin. From a Graph they take only the edges as given, and they
keep an E x D tensor per step, so they suit small graphs.
"""

from ._ops.attention.reference import dot_attention, gat, gatv2
from ._ops.dropout.reference import dropout
from ._ops.edge_softmax.reference import edge_softmax
from ._ops.norm.reference import node_stats, resnorm
from ._ops.propagate.reference import gcn_plus, gcn_plus_resnorm, gcn_plus_step, propagate
from ._ops.spmm.reference import spmm

__all__ = [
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
    "resnorm",
    "spmm",
]
