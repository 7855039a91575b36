"""The functions in plain PyTorch: the specification that the kernels are tested against.

Each is its fused twin with the same checks, on the formula in that op's spec.py. The formulas take
only the edges as given from a Graph. They keep an E x D tensor per step, so they suit small graphs.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ._core.backends import on_the_reference
from ._core.public import leaf, public
from ._ops.aggregate import api as _aggregate
from ._ops.attention import api as _attention
from ._ops.dropout import api as _dropout
from ._ops.edge_softmax import api as _edge_softmax
from ._ops.norm import api as _norm
from ._ops.propagate import api as _propagate
from ._ops.spmm import api as _spmm

_P = ParamSpec("_P")
_T = TypeVar("_T")
__all__: list[str] = []


def _twin(function: Callable[_P, _T]) -> Callable[_P, _T]:
    __all__.append(function.__name__)
    return public(__name__)(leaf(on_the_reference(function)))


aggregate = _twin(_aggregate.aggregate)
dot_attention = _twin(_attention.dot_attention)
dropout = _twin(_dropout.dropout)
edge_softmax = _twin(_edge_softmax.edge_softmax)
gat = _twin(_attention.gat)
gatv2 = _twin(_attention.gatv2)
gcn_plus = _twin(_propagate.gcn_plus)
gcn_plus_resnorm = _twin(_propagate.gcn_plus_resnorm)
gcn_plus_step = _twin(_propagate.gcn_plus_step)
node_stats = _twin(_norm.node_stats)
propagate = _twin(_propagate.propagate)
resnorm = _twin(_norm.resnorm)
spmm = _twin(_spmm.spmm)
