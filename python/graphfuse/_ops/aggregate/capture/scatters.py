"""torch's and torch_scatter's scatters by one end of the edges, each as a pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core import checks
from ..message.nodes import Node, aten, call
from .deferred import Deferred, EdgeRecorder
from .evaluation import Evaluation, Unfit

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


class _Scattered(NamedTuple):
    message: Node  # with the edges first
    end: str
    axis: int  # where the edges were, and where the nodes will be


class Scatters:
    """A method has the arguments of the function that it is named after. It may raise Unfit."""

    def __init__(self, recorder: EdgeRecorder, evaluation: Evaluation) -> None:
        self._recorder, self._evaluation = recorder, evaluation

    def twin_of(
        self, function: object, args: Sequence[object], kwargs: dict[str, object]
    ) -> Callable[[], object] | None:
        """This call as a pass, if it is one of a scatter."""
        name: str = getattr(function, "__name__", "")
        twin: Callable[..., object]
        if name in ("scatter_max", "scatter_min") and function.__module__.endswith("torch_scatter"):
            twin = partial(self.scatter_extreme, name.removeprefix("scatter_"))
        elif (stem := name.removesuffix("_")) in _TORCHS and function in _both(name):
            twin = partial(getattr(self, stem), stem != name)
        else:
            return None
        try:
            inspect.signature(twin).bind(*args, **kwargs)
        except TypeError:
            return None
        return partial(twin, *args, **kwargs)

    def scatter_add(
        self, in_place: bool, input: Tensor, dim: int, index: Tensor, src: Tensor
    ) -> Tensor:
        return self.scatter_reduce(in_place, input, dim, index, src, "sum")

    def index_add(
        self, in_place: bool, input: Tensor, dim: int, index: Tensor, source: Tensor
    ) -> Tensor:
        return self.scatter_reduce(in_place, input, dim, index, source, "sum", is_by_rows=True)

    def scatter_reduce(
        self,
        in_place: bool,
        input: Tensor,
        dim: int,
        index: Tensor,
        src: Tensor,
        reduce: str,
        *,
        include_self: bool = True,
        is_by_rows: bool = False,
    ) -> Tensor:
        message, end, axis = self._scattered(src, dim, index, is_by_rows)
        if (how := _REDUCTIONS.get(reduce)) is None or (how == "mean" and include_self):
            raise Unfit(f"the reduction is {reduce!r}")
        is_alike = type(input) is Tensor and _rows_of(input, axis) == _rows_of(src, axis)
        if not is_alike:
            raise Unfit("the result's rows are unlike the messages")
        with self._evaluation.pass_over([message], end, input.shape[axis], how) as (reducer, ready):
            (out,) = reducer.reduce(ready, [how])
        if how == "sum" and include_self:
            return input.add_(out.movedim(0, axis)) if in_place else input + out.movedim(0, axis)
        has_edges = reducer.counts().view(-1, *[1] * (out.dim() - 1)) > 0
        out, is_replaced = out.movedim(0, axis), has_edges.movedim(0, axis)
        if include_self:
            if (input.requires_grad or out.requires_grad) and (is_replaced & (out == input)).any():
                raise Unfit("the initial value ties with a message")
            is_beyond = out > input if how == "max" else out < input
            is_replaced = is_replaced & (is_beyond | out.isnan())
        out = torch.where(is_replaced, out, input)
        return input.copy_(out) if in_place else out.contiguous()

    def scatter_extreme(
        self, how: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, count: int | None
    ) -> tuple[Tensor, ...]:
        """torch_scatter's `scatter_max` or `scatter_min`."""
        message, end, axis = self._scattered(src, dim, index, index.dim() == 1)
        if out is not None:
            raise Unfit(f"scatter_{how} is given `out`")
        count = self._evaluation.largest_id(end) + 1 if count is None else count
        with self._evaluation.pass_over([message], end, count, how) as (reducer, ready):
            found = reducer.first_extreme(ready[0], how)
        if found is None:
            raise Unfit(f"scatter_{how} meets values that are rounded, or not finite")
        return tuple(x.movedim(0, axis).contiguous() for x in found)

    def softmax_sum(
        self, score: Tensor, value: Tensor, dim: int, index: Tensor, count: int
    ) -> Tensor:
        """The sum of softmax(score) * value, in half the passes that its scatters would take."""
        scores, (values, end, axis) = (self._scattered(x, dim, index, True) for x in (score, value))
        messages = [scores.message, values]
        with self._evaluation.pass_over(messages, end, count, "softmax") as (reducer, ready):
            return reducer.softmax(*ready).movedim(0, axis).contiguous()

    def _scattered(self, src: Tensor, dim: int, index: Tensor, is_by_rows: bool) -> _Scattered:
        """`index` is a vector if the scatter `is_by_rows`, and else has the shape of `src`."""
        if not (isinstance(src, Deferred) and src.dtype in checks.FEATURE_DTYPES and src.numel()):
            raise Unfit("")
        message, axis, end = self._recorder.node_of(src), dim % src.dim(), None
        if isinstance(index, Deferred) and -src.dim() <= dim < src.dim():
            ids = self._recorder.node_of(index)
            is_fit = ids.shape == (message.shape[axis : axis + 1] if is_by_rows else message.shape)
            end = self._recorder.end_of(ids) if is_fit else None
        if axis:
            order = [axis, *(other for other in range(src.dim()) if other != axis)]
            message = call(aten.permute.default, message, order)
        if end is None or not message.has_edges_first:
            raise Unfit("the messages are not scattered by an end of the edges")
        return _Scattered(message, end, axis)


_TORCHS = ("scatter_add", "scatter_reduce", "index_add")


def _both(name: str) -> tuple[Any, Any]:
    return getattr(torch, name, None), getattr(Tensor, name)


def _rows_of(x: Tensor, axis: int) -> tuple[object, ...]:
    return x.dim(), x.shape[:axis], x.shape[axis + 1 :], x.dtype, x.device
