"""What every drop-in shares: the choice between the fused path and PyG's."""

import warnings
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj, OptTensor, SparseTensor

from .._core import compat, outcomes
from .._graph.graph import Graph
from . import _obstacles
from ._captured import CapturedLayer

_OBSERVED = "a tracer, a transform, a global hook or a kind of tensor follows the call"


class FusedLayer(MessagePassing):
    """Comes before the PyG layer among the bases. It adds no state, so `__class__` can be set.

    TorchScript compiles nothing of a `forward` past its opening `if torch.jit.is_scripting()`.
    """

    _reductions: tuple[str, ...] = ("sum",)
    _stages = _obstacles.STAGES
    _has_own_stage = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        original: Any = next(base for base in cls.__mro__ if _is_pygs(base))
        cls._pyg_class = original
        # TorchScript knows a method by its `__name__`, and does not look far for annotations.
        cls._pyg_forward = _renamed(original.forward, "_pyg_forward")
        cls.__annotations__ = {**original.__annotations__, **cls.__annotations__}
        cls._has_own_stage = False
        for caller, stages in cls._stages.items():
            if not all(_is_pygs(getattr(cls, name)) for name in (caller, *stages)):
                cls._has_own_stage = True  # PyG's generated caller may not fit that stage
                own = getattr(MessagePassing if _is_pygs(getattr(cls, caller)) else cls, caller)
                for prefix in ("", "_orig_", "_jinja_"):
                    setattr(cls, prefix + caller, own)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        # PyG generates a class's `propagate` for its first instance. This makes it do so for the
        # parent class only. If a drop-in had a generated `propagate` of its own, it would hand
        # explainers the parent's, which ignores their masks.
        MessagePassing.__init__(object.__new__(self._pyg_class))

    def __prepare_scriptable__(self) -> "FusedLayer":
        if getattr(self, "cached", False):  # PyG's forward would keep its first graph for good
            self.cached = False
        warnings.warn(
            f"under TorchScript, graphfuse's {type(self).__name__} is PyG's and runs unfused; "
            "torch.compile and torch.export keep the fused kernels",
            stacklevel=1,
        )
        return self

    def _obstacle(self, x: Tensor, adjacency: Adj, edge_weight: OptTensor) -> str | None:
        """What keeps this call off the fused path. A subclass's `_fuses` adds its own reasons."""
        return (
            _obstacles.in_layer(self, self._reductions)
            or _obstacles.in_features(x, self.node_dim)
            or _obstacles.in_graph(adjacency, edge_weight)
        )

    def _decide(self, obstacle: str | None, x: Tensor, adjacency: Adj, weight: OptTensor) -> bool:
        """Whether the fused path serves this call. Raises if neither path can."""
        is_matrix, is_graph = _obstacles.is_matrix(adjacency), isinstance(adjacency, Graph)
        if is_matrix and weight is not None:
            # PyG ignores such weights, and its own idiom relies on that.
            outcomes.note(outcomes.AS_IT_WAS, "it gets weights beside a sparse matrix")
            return False
        if self.flow != "source_to_target" and (is_matrix or is_graph):
            obstacle = f"flow is {self.flow!r}"
        if obstacle and is_graph:
            raise ValueError(
                f"this {type(self).__name__} cannot take a Graph, because {obstacle}; "
                "pass the edge_index instead"
            )
        is_eager_matrix = is_matrix and not obstacle and not torch.compiler.is_compiling()
        if is_eager_matrix and compat.is_capturing(x):
            obstacle = "a CUDA graph can hold no layout of a matrix that may change"
        # The ONNX file of PyG's maximum counts an initial 0 among the messages.
        needs_ours = self.aggr in ("max", "min") and compat.is_exporting_onnx()
        if not (obstacle or needs_ours) and isinstance(adjacency, (Tensor, SparseTensor)):
            obstacle = _OBSERVED if _obstacles.is_observed(x, weight) else None
        if obstacle and not isinstance(self, CapturedLayer):  # which tells of its own `propagate`
            outcomes.note(outcomes.AS_IT_WAS, obstacle)
        return not obstacle


def _is_pygs(value: object) -> bool:
    return value.__module__.startswith("torch_geometric.")


def _renamed(function: FunctionType, name: str) -> FunctionType:
    code, scope = function.__code__, function.__globals__
    copy = FunctionType(code, scope, name, function.__defaults__, function.__closure__)
    copy.__annotations__ = function.__annotations__
    return copy
