"""Any MessagePassing layer, with its own code, on the passes behind `graphfuse.aggregate`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch_geometric.nn import MessagePassing, SoftmaxAggregation
from torch_geometric.typing import Adj, OptTensor

from .._core import backends, compat, outcomes
from .._core.extensions import Extension, extend
from .._core.public import public
from .._ops.aggregate.capture.capture import Capture
from .._ops.aggregate.capture.deferred import FEWEST_EDGES, Deferred, deferred_in
from .._ops.aggregate.capture.evaluation import Unfit
from . import _matrices, _obstacles

# How many elements a capture must save to repay its own cost, and that of a layout.
# The CPU's was measured. The GPU's is reasoned from an H100's bandwidth.
LEAST_ELEMENTS_ON_A_CPU, LEAST_ELEMENTS_ON_A_GPU = 1 << 20, 1 << 26
_LEAST_WIDTH = 16  # a narrower message costs as much


def capture(layer: MessagePassing) -> None:
    if getattr(vars(layer).get("propagate"), "__func__", None) is layer._jinja_propagate.__func__:
        del layer.propagate  # an explainer has left it there
    extend(layer, CapturedLayer)
    for module in layer.modules():
        if type(module) is SoftmaxAggregation:
            extend(module, CapturedSoftmax)


@public("graphfuse.pyg")
class CapturedLayer(Extension):
    """What `accelerate` adds to a layer that has no drop-in. It is named here for pickles."""

    def propagate(self: MessagePassing, /, *args: Any, **kwargs: Any) -> Any:
        run = super().propagate  # type: ignore[misc]
        if torch.compiler.is_compiling():
            return run(*args, **kwargs)
        return _captured(self, run, self._user_args, args, kwargs)

    def edge_updater(self: MessagePassing, /, *args: Any, **kwargs: Any) -> Any:
        run = super().edge_updater  # type: ignore[misc]
        if torch.compiler.is_compiling() or any(
            map(_obstacles.is_matrix, (*args, *kwargs.values()))
        ):
            return run(*args, **kwargs)
        return _captured(self, run, self._edge_user_args, args, kwargs)

    def __init_subclass__(cls, **kwargs: object) -> None:
        """PyG reads the signature of `message`, so each class gets a wrapper that has its own."""
        super().__init_subclass__(**kwargs)
        own = next(base for base in cls.__mro__[1:] if "message" in vars(base))

        @functools.wraps(own.message)  # type: ignore[attr-defined]
        def message(self: MessagePassing, /, *args: Any, **kwargs: Any) -> Any:
            run = super(cls, self).message  # type: ignore[misc]
            if torch.compiler.is_compiling() or not (given := deferred_in(args, kwargs)):
                return run(*args, **kwargs)
            return given[0].capture.values.with_what_it_keeps(lambda: run(*args, **kwargs))

        if "message" not in vars(cls):
            cls.message = message  # type: ignore[attr-defined]

    _jinja_propagate = propagate  # what PyG goes back to after an explainer

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG writes its generated methods into the class, which must be the layer's own."""
        self._as_it_was()._set_jittable_templates(raise_on_error)  # type: ignore[operator]

    def __setattr__(self, name: str, value: Any) -> None:
        """What a layer keeps is a real tensor, through which the gradient passes."""
        if isinstance(value, Deferred):
            with compat.without_subclass_functions():
                value = value.capture.values.given_out(value, f"the layer keeps `{name}`")
        super().__setattr__(name, value)


@public("graphfuse.pyg")
class CapturedSoftmax(Extension):
    """What `accelerate` adds to such a layer's SoftmaxAggregation. It is named here for pickles."""

    def forward(
        self: SoftmaxAggregation,
        x: Tensor,
        index: OptTensor = None,
        ptr: OptTensor = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        is_usual = ptr is None and dim_size and (self.channels == 1 or x.dim() == 2)
        if not torch.compiler.is_compiling() and isinstance(x, Deferred) and is_usual:
            score = x if isinstance(self.t, (int, float)) and self.t == 1 else x * self.t
            score = score.detach() if self.semi_grad and not self.learn else score
            with compat.without_subclass_functions(), contextlib.suppress(Unfit):
                if x.capture.can_record(deferred_in((score, x, index), {})):
                    return x.capture.scatters.softmax_sum(score, x, dim, index, dim_size)
        return super().forward(x, index, ptr, dim_size, dim)


def _captured(
    layer: MessagePassing,
    run: Callable[..., object],
    per_edge: Collection[str],
    args: Sequence[object],
    kwargs: dict[str, Any],
) -> object:
    """A layer may have a `propagate` of its own, with any signature."""
    named = dict(kwargs)
    graph, *others = args or [named.pop("edge_index", None)]
    edge_index, why = graph, _obstacle(layer, graph, [*others, *named.values()])
    if not why and _obstacles.is_matrix(graph) and layer.fuse:
        with _matrices.products_with(graph):
            return run(*args, **kwargs)
    if not why and not (type(graph) is Tensor and graph.layout == torch.strided):
        takes_size = not others and "size" in inspect.signature(run).parameters
        found = _matrices.as_edge_index(layer, graph, named) if takes_size else None
        why = None if found else "on this kind of graph, only PyG's sums and means are fused"
        edge_index, named = found or (graph, named)
    if why:
        outcomes.note(outcomes.AS_IT_WAS, why)
        return run(*args, **kwargs)

    def on_deferred(ends: Tensor, /, **given: object) -> object:
        return run(ends, *others, **given) if args else run(edge_index=ends, **given)

    return Capture(cast(Tensor, edge_index), graph).run(on_deferred, named, per_edge)


def _obstacle(layer: MessagePassing, graph: Adj, inputs: Sequence[object]) -> str | None:
    """What makes a call run as PyG would run it. The quickest checks come first."""
    if (found := _matrices.edges_of(graph)) is None:
        return "the graph is no edge_index of integers, and no sparse matrix"
    ids, num_edges = found
    if num_edges < FEWEST_EDGES or (
        backends.is_automatic() and _are_few(layer.node_dim, ids, num_edges, inputs)
    ):
        return _obstacles.TOO_SMALL
    if backends.is_reference():
        return "the back end is the reference"
    if why := _obstacles.in_hooks(layer):
        return why
    if compat.is_traced(ids) or compat.is_capturing(ids) or Proxy in map(type, inputs):
        return "the call is being traced"
    return None


def _are_few(axis: int, ids: Tensor, num_edges: int, inputs: Sequence[object]) -> bool:
    """The widest input is taken for the width of a message. A pass has its work on the nodes."""
    tensors = [y for x in inputs for y in (x if isinstance(x, (tuple, list)) else [x])]
    sizes = [(x.shape[axis % x.dim()], x.numel()) for x in tensors if _has_rows(x)]
    width = max(_LEAST_WIDTH, 0, *(count // rows for rows, count in sizes))
    num_nodes = min((rows for rows, _ in sizes if rows != num_edges), default=0)
    least = LEAST_ELEMENTS_ON_A_CPU if ids.is_cpu else LEAST_ELEMENTS_ON_A_GPU
    return max(num_edges - num_nodes, 0) * width < least


def _has_rows(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.dim() > 0 and x.numel() > 0
