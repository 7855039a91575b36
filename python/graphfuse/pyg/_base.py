"""What the layers share: choosing between the fused path and PyG's, and PyG's rules for graphs."""

from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing, SumAggregation
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from .. import _checks, _torch
from .._graph.graph import Graph
from .._graph.normalization import Rule
from .._graph.view import GraphView, laid_out
from .._ops.propagate import calls
from .._ops.propagate.schedule import Schedule
from . import _results

_STAGES = ("message", "aggregate", "message_and_aggregate", "update")
_HOOKS = tuple(
    f"_{stage}_forward_{kind}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate")
    for kind in ("pre_hooks", "hooks")
)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` would miss the call if `module` were bypassed."""
    return _torch.has_hooks(module) or "forward" in module.__dict__


def sums(layer: MessagePassing) -> bool:
    """PyG reduces an edge_index with `aggr_module`, but a matrix by the name in `aggr`."""
    names = ("add", "sum", "SumAggregation()")
    return type(layer.aggr_module) is SumAggregation and layer.aggr in names


def needs_messages(layer: MessagePassing) -> str | None:
    """What about a layer calls for per-edge messages, whatever its input."""
    if layer.explain:
        return "an explainer is attached"
    if not sums(layer):
        return f"aggr is {layer.aggr!r}"
    if any(len(getattr(layer, hooks)) for hooks in _HOOKS) or is_watched(layer.aggr_module):
        return "it has message-passing hooks"
    if getattr(layer, "_has_own_stage", False) or any(name in layer.__dict__ for name in _STAGES):
        return "a stage of its message passing is overridden"
    if "propagate" in layer.__dict__ and not _is_pygs(layer.propagate):  # explainers leave PyG's
        return "its propagate is overridden"
    return None


def _is_pygs(method: Any) -> bool:
    # Through `__func__`, since torch 2.11 cannot compile a bound method's `__module__`.
    module = method.__func__.__module__ if isinstance(method, MethodType) else ""
    return module.startswith("torch_geometric.")


class FusedLayer(MessagePassing):
    """Comes before the PyG layer among the bases. It adds no state, so `__class__` can be set."""

    _has_own_stage = False

    # PyG generates a `propagate` for each class, for TorchScript. A subclass takes its parent's
    # for the original, and explainers would then be given one that ignores their masks.
    propagate = _orig_propagate = _jinja_propagate = MessagePassing.propagate

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._has_own_stage = cls.propagate is not MessagePassing.propagate or any(
            not getattr(cls, name).__module__.startswith("torch_geometric.") for name in _STAGES
        )
        cls._orig_propagate = cls._jinja_propagate = cls.propagate

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"graphfuse.pyg.{type(self).__name__} does not support TorchScript; "
            "use torch.compile or torch.export"
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _results.forget(self)

    def _fuses(self, x: Tensor, adjacency: Any, edge_weight: Tensor | None) -> bool:
        """Whether the fused path can serve this call. Raises if neither path can."""
        if edge_weight is not None and is_sparse(adjacency):
            raise ValueError(
                "edge_weight was given beside a sparse matrix, where PyG ignores it; put the "
                "weights in the matrix's values, or leave edge_weight out"
            )
        reason = needs_messages(self) or self._unusual(x, adjacency)
        if reason is not None and isinstance(adjacency, Graph):
            raise ValueError(
                f"this {type(self).__name__} cannot take a Graph, because {reason}; "
                "pass the edge_index instead"
            )
        return reason is None

    def _unusual(self, x: Any, adjacency: Any) -> str | None:
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() >= 2 and x.shape[-1]):
            return "x is not a floating-point tensor [..., N, D] with D >= 1"
        if self.node_dim not in (-2, x.dim() - 2):
            return f"node_dim is {self.node_dim}"
        is_transformed = not torch.compiler.is_compiling() and _torch.is_transformed()
        if is_transformed and not isinstance(adjacency, Graph):
            return "a torch.func transform or forward-mode AD is active"
        if isinstance(getattr(self, "alpha", None), Tensor):
            return "alpha is a tensor"
        if self.flow != "source_to_target" and (
            isinstance(adjacency, Graph) or is_sparse(adjacency)
        ):
            return f"flow is {self.flow!r}"
        sizes: tuple[int | None, ...] = ()
        if isinstance(adjacency, EdgeIndex):
            sizes = adjacency.sparse_size()
        elif is_sparse(adjacency):
            sizes = (adjacency.size(0), adjacency.size(1))
        if any(size is not None and size != x.shape[-2] for size in sizes):
            return "the adjacency is not [N, N]"
        return None

    def _options(self) -> tuple[bool, bool, bool]:
        """normalize, add_self_loops and improved, for layers that lack some of them too."""
        return (
            getattr(self, "normalize", True),
            getattr(self, "add_self_loops", False),
            getattr(self, "improved", False),
        )

    def _rule(self, adjacency: Any, edge_weight: Tensor | None) -> Rule:
        """What `gcn_norm` does to this format."""
        normalize, add_self_loops, improved = self._options()
        if not (normalize and add_self_loops):
            return Rule("sym" if normalize else None, "none")
        fill = 2.0 if improved else 1.0
        if is_sparse(adjacency):
            return Rule("sym", "replace" if isinstance(adjacency, SparseTensor) else "add", fill)
        return Rule("sym", "last", 1.0 if edge_weight is None else fill)

    def _view(self, x: Tensor, adjacency: Any, edge_weight: Tensor | None) -> GraphView:
        if isinstance(edge_weight, Tensor) and edge_weight.shape[1:] == (1,):
            edge_weight = edge_weight[:, 0]
        rule = self._rule(adjacency, edge_weight)
        return laid_out(x, adjacency, edge_weight, rule, reverse=self.flow != "source_to_target")

    def _weight_dtype(
        self, x: Tensor, adjacency: Any, edge_weight: Tensor | None
    ) -> torch.dtype | None:
        """The dtype of the factors by which PyG multiplies messages, if it does."""
        if getattr(self, "K", 1) == 0:
            return None
        if edge_weight is not None:
            return edge_weight.dtype
        return x.dtype if self._options()[0] and not is_sparse(adjacency) else None

    def _normalized(
        self, x: Tensor, adjacency: Any, edge_weight: Tensor | None
    ) -> tuple[Any, Tensor | None]:
        """The arguments of `propagate`. Never cached, so never stale."""
        normalize, add_self_loops, improved = self._options()
        if not normalize:
            return adjacency, edge_weight
        size = x.size(self.node_dim)
        out = gcn_norm(adjacency, edge_weight, size, improved, add_self_loops, self.flow, x.dtype)
        return (out, None) if isinstance(adjacency, SparseTensor) else out

    def _fused(
        self, x: Tensor, adjacency: Any, edge_weight: Tensor | None, schedule: Schedule
    ) -> Tensor:
        graph = self._view(x, adjacency, edge_weight)
        return run(x, graph, schedule, self._weight_dtype(x, adjacency, edge_weight))


def run(
    x: Tensor, graph: GraphView, schedule: Schedule, weight_dtype: torch.dtype | None
) -> Tensor:
    """`schedule` on x, in the dtype that PyG's messages would have. The result is a new tensor."""
    _checks.features("x", x)
    if weight_dtype is not None and weight_dtype != x.dtype:
        x = x.to(torch.promote_types(x.dtype, weight_dtype))
    return calls.apply(x, graph, schedule)[0]
