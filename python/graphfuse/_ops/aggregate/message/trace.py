"""Recording a message: it is called once on stand-ins, and every op is noted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...._core import backends, compat
from .nodes import Node, aten, in_order, is_view, leaf
from .one_edge import ROWS, Function, counts_rows, items, mapped, refusal
from .recorder import Recorder, StandIn

Message = Callable[[Any, Any, Any], Any]
SIDES = ("source", "target", "edge")

Numbers = tuple[tuple[object, str], ...]  # ops, each with its numbers as text, where NaN equals NaN

_SCRIPTED = (
    "a message cannot use TorchScript code that has been run outside a message, since torch has "
    "then given it a backward of its own; call the Python function or module instead"
)
_FEW_NUMBERS = 16
_MOST_REMEMBERED = 4096
_independent_numbers: set[tuple[object, ...]] = set()


class Rows(StandIn):
    """A stand-in that will never have values."""

    __torch_function__ = compat.no_torch_function
    tracer: _Tracer

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        given = items((args, [*(kwargs or {}).values()]))
        tracer = next(x.tracer for x in given if isinstance(x, Rows))
        if tracer.is_open:  # autograd takes a view again after its base has been edited
            return tracer.__torch_dispatch__(op, types, args, kwargs)
        raise ValueError(
            f"{op} was given a tensor from inside a message of graphfuse.aggregate. Such a tensor "
            "holds no values, since nothing is stored for each edge; return it as a message instead"
        )

    def _read_in_python(self, *_: object, **__: object) -> NoReturn:
        raise refusal("a branch, or item()", "reads values in Python; use torch.where instead")

    __bool__ = item = tolist = numpy = _read_in_python

    def _go_past_the_recording(self, *_: object) -> NoReturn:
        raise NotImplementedError("a message can neither hook a gradient nor assign to `data`")

    register_hook = retain_grad = _go_past_the_recording
    data = property(Tensor.detach, _go_past_the_recording)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<a row of shape {list(self.shape[1:])} for each edge, in {self.dtype}>"


class _Tracer(Recorder[Rows], compat.DispatchMode):
    """As a mode, it also sees the ops that make a tensor from the count of rows alone."""

    def __init__(self, device: torch.device, rank: int) -> None:
        Recorder.__init__(self, Rows, ROWS, device, rank)
        compat.DispatchMode.__init__(self)
        self.is_open = True
        self.numbers_aside: list[tuple[object, str]] = []  # of the ops that are run at once

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports Dynamo, to keep it out of a call that it never sees

    def stand_in(self, node: Node, strides: Sequence[int] | None = None) -> Rows:
        x = super().stand_in(node, strides)
        x.tracer = self
        return x

    def node_of(self, x: object) -> Any:
        history = x.grad_fn if isinstance(x, Rows) and not x.is_tracked_view else None
        if isinstance(history, BackwardCFunction):
            raise NotImplementedError(
                f"a message cannot use {type(history).__name__.removesuffix('Backward')}, an "
                "autograd.Function with a backward of its own; write it in torch's ops, or call "
                "graphfuse.reference.aggregate"
            )
        if history is not None and "DifferentiableGraph" in history.name():
            raise NotImplementedError(_SCRIPTED)
        return super().node_of(x)

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if any(isinstance(x, Rows) or counts_rows(x) for x in items((args, [*kwargs.values()]))):
            return self.record(op, args, kwargs)
        self._check_not_an_edit(op, args)
        is_literal = op is aten.lift_fresh.default and args[0].numel() <= _FEW_NUMBERS
        given = args[0].flatten().tolist() if is_literal else (args, [*kwargs.values()])
        if own := [x for x in items(given) if type(x) in (int, float)]:
            self.numbers_aside.append((op, repr(own)))
        return op(*args, **kwargs)

    def _check_not_an_edit(self, op: Any, args: Sequence[Any]) -> None:
        """The recorded ops will run later, so they would see the new values."""
        if op._schema.is_mutable and isinstance(x := args[0], Tensor):
            used = (node.tensor for node in self.constants.values() if node.tensor is not None)
            if any(one.untyped_storage() is x.untyped_storage() for one in used):
                raise refusal(op, "changes a tensor that the message has used already")


def tensors_in(rows: object) -> list[Any]:
    return [x for x in items(rows) if x is not None]


def rebuilt(rows: Any, tensors: Iterator[Tensor]) -> Any:
    """The tuples of `rows`, with the next of `tensors` in place of each tensor."""
    if isinstance(rows, (tuple, list)):
        return getattr(type(rows), "_make", type(rows))([rebuilt(x, tensors) for x in rows])
    return None if rows is None else next(tensors)


def trace(message: Message, inputs: Sequence[object], device: torch.device, rank: int = 0) -> Any:
    """What `message` returns for the source, the target and the edge, with Nodes for tensors."""
    found, aside = _record(message, inputs, device, rank, ROWS)
    if not (numbers := _numbers(found)) + aside or (numbers, aside) in _independent_numbers:
        return found

    def again(rows: int) -> tuple[object, Numbers]:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return compat.fills_a_cache(_record)(message, inputs, device, rank, rows)

    # A number such as sqrt(len(x_j)) shows only by changing with the count of rows.
    on_more_rows, other_aside = again(2 * ROWS)
    pairs = [*zip(numbers, _numbers(on_more_rows), strict=False)]
    if other_aside != aside and again(ROWS)[1] == aside:  # else a cache or chance is the cause
        pairs += zip(aside, other_aside, strict=False)
    for (op, ours), (_, theirs) in pairs:
        if ours != theirs:
            raise refusal(op, "takes a number that depends on the count of edges, or on chance")
    if len(_independent_numbers) >= _MOST_REMEMBERED:
        _independent_numbers.clear()
    _independent_numbers.add((numbers, aside))
    return found


@backends.on_the_reference  # graphfuse's own functions then come apart into torch's ops
def _record(
    message: Message, inputs: Sequence[object], device: torch.device, rank: int, rows: int
) -> tuple[Any, Numbers]:
    tracer, is_tracked = _Tracer(device, rank), torch.is_grad_enabled()

    def stand_in(x: Tensor, side: str) -> Tensor:
        node = leaf(x, side)
        node.form = node.form._replace(shape=(rows, *x.shape[1:]))
        # Autograd would let nobody edit a leaf in place, so the stand-in is the copy of one.
        out = tracer.stand_in(node).requires_grad_(x.requires_grad and is_tracked)
        with tracer:
            out = out.clone() if out.requires_grad else out
        out.node = node  # type: ignore[attr-defined]
        return out

    def saved(x: Tensor) -> Tensor | None:
        """A stand-in is never differentiated, and one that saved itself would never be freed."""
        return None if isinstance(x, Rows) else x.detach()

    # In inference mode composite ops would arrive whole. A checkpoint's hooks must see no stand-in.
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(is_tracked),
        torch.autograd.graph.saved_tensors_hooks(saved, lambda x: x),
        torch.jit.optimized_execution(False),  # which would hide its ops from autograd
    ):
        stand_ins = [
            rebuilt(given, (stand_in(x, side) for x in tensors_in(given)))
            for given, side in zip(inputs, SIDES, strict=True)
        ]
        with tracer:
            found = message(*stand_ins)
        with torch.autocast(device.type, enabled=False):
            found = mapped(tracer.node_of, found)
    tracer.is_open = False
    return found, tuple(tracer.numbers_aside)


def _numbers(found: object) -> Numbers:
    """Of each recorded op that computes with numbers."""
    numbers = []
    for node in in_order(x for x in items(found) if isinstance(x, Node)):
        is_sized = is_view(node.op) or torch.Tag.pointwise not in getattr(node.op, "tags", ())
        kinds = (float,) if is_sized else (float, int)
        if own := [x for x in items((node.args, node.kwargs)) if type(x) in kinds]:
            numbers.append((node.op, repr(own)))
    return tuple(numbers)
