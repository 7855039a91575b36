"""Recording a message: it is called on stand-ins that hold no values, and every op is noted.

Autograd and autocast run as usual above the recording. So casts are explicit in it, and a stand-in
without a `grad_fn` tells of a `detach` or of `no_grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...._core import backends, compat
from ...dropout.spec import draw_seed, on_rank
from .nodes import EDGE_IDS, Node, aten, call, cast, in_order, is_view, kept, leaf, results_of
from .one_edge import ROWS, Function, counts_rows, items, mapped, refusal

Message = Callable[[Any, Any, Any], Any]
SIDES = ("source", "target", "edge")

# What is tried in place of an op whose result is undefined, or that only a GPU has.
_SUBSTITUTES: dict[Function, Function] = {
    aten.empty_like.default: aten.zeros_like.default,
    aten.new_empty.default: aten.new_zeros.default,
    aten.empty.memory_format: lambda size, memory_format=None, **like: torch.zeros(size, **like),
    aten.cudnn_batch_norm.default: lambda *args: (*(y := aten.native_batch_norm(*args)), y[1]),
    aten.miopen_batch_norm.default: aten.native_batch_norm.default,
}
_MOST_REMEMBERED = 4096
_independent_numbers: set[tuple[object, ...]] = set()


class Rows(Tensor):
    """A stand-in. A view follows the writes to its `base`, and passes its own writes on."""

    __torch_function__ = compat.no_torch_function
    node: Node
    base: Rows | None
    base_node: Node  # the base's node, when `node` was last made from it
    is_tracked_view = False
    recorder: _Recorder

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        given = items((args, [*(kwargs or {}).values()]))
        recorder = next(x.recorder for x in given if isinstance(x, Rows))
        if recorder.is_open:  # autograd takes a view again after its base has been edited
            return recorder.__torch_dispatch__(op, types, args, kwargs)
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


@dataclass(frozen=True)
class _OnACopy:
    """An op that works in place, as one that does not."""

    op: Function

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        return self.op(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)

    def __str__(self) -> str:
        return str(self.op)


@dataclass(frozen=True)
class _WrittenThrough:
    """A tensor after a write to one of its views."""

    view: Function

    def __call__(self, value: Tensor, base: Tensor, *args: object, **kwargs: object) -> Tensor:
        base = base.clone(memory_format=torch.contiguous_format)
        (view := self.view(base, *args, **kwargs)).copy_(value.view_as(view))
        return base


class _Recorder(compat.DispatchMode):
    def __init__(self, device: torch.device, rank: int) -> None:
        super().__init__()
        self._device, self._rank, self.is_open = device, rank, True
        self._constants: dict[int, Node] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports Dynamo, to keep it out of a call that it never sees

    def stand_in(self, node: Node, strides: Sequence[int] | None = None) -> Rows:
        x = compat.without_storage(Rows, node.shape, strides, dtype=node.dtype, device=self._device)
        x.node, x.base, x.recorder = node, None, self
        return x

    def node_of(self, x: object) -> Any:
        if not isinstance(x, Rows):
            if isinstance(x, Tensor) and id(x) not in self._constants:
                self._constants[id(x)] = leaf(x)
            return self._constants[id(x)] if isinstance(x, Tensor) else x
        # Asking a view for its `grad_fn` here could make autograd replay it, with autograd off.
        history = (x.requires_grad or None) if x.is_tracked_view else x.grad_fn
        if isinstance(history, BackwardCFunction):
            raise NotImplementedError(
                f"a message cannot use {type(history).__name__.removesuffix('Backward')}, an "
                "autograd.Function with a backward of its own; write it in torch's ops, or call "
                "graphfuse.reference.aggregate"
            )
        if x.base is not None and (base := self.node_of(x.base)) is not x.base_node:
            assert x.node.op is not None
            x.node = call(x.node.op, base, *x.node.args[1:], **dict(x.node.kwargs))
            x.base_node = base
        if x.node.needs_grad and history is None:
            return call(aten.detach.default, x.node)
        return x.node

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        given = list(items((args, tuple(kwargs.values()))))
        if not any(isinstance(x, Rows) or counts_rows(x) for x in given):
            self._check_not_an_edit(op, args)
            return op(*args, **kwargs)
        nodes = mapped(self.node_of, args)
        named = {name: mapped(self.node_of, value) for name, value in kwargs.items()}
        if op is aten.bernoulli_.float:
            return self._write(args[0], self._mask(nodes[0], 1 - (*args, 0.5)[1]))
        if op is aten.native_dropout.default:
            x, p, is_training = nodes
            mask = self._mask(x, p := 0.0 if is_training is False else p)
            out = call(aten.mul.Tensor, x, call(aten.div.Tensor, mask, 1 - p or 1.0))
            return self.stand_in(out), self.stand_in(cast(mask, torch.bool))
        if torch.Tag.nondeterministic_seeded in op.tags and not _drops_nothing(op, args, kwargs):
            raise refusal(op, "draws random numbers, which only dropout may")
        if op is aten.embedding.default and (*args, False, False)[3] is True:
            raise refusal(op, "counts the edges, to scale_grad_by_freq")
        if op._schema.is_mutable:
            if not isinstance(args[0], Rows) or "out" in kwargs:
                raise refusal(op, "writes to a tensor from outside, or to `out`")
            if torch.Tag.inplace_view in op.tags:
                raise NotImplementedError(f"a message cannot change a shape in place, as {op} does")
            out = call(_out_of_place(op), *nodes, **named)
            return self._write(args[0], cast(out, args[0].dtype))
        outs = self._results(op, args, results_of(_SUBSTITUTES.get(op, op), nodes, named), kwargs)
        is_one = len(returns := op._schema.returns) == 1 and str(returns[0].type) == "Tensor"
        return outs[0] if is_one else outs if len(returns) == 1 else tuple(outs)

    def _results(
        self, op: Any, args: Sequence[Any], nodes: list[Node], kwargs: dict[str, Any]
    ) -> list[Tensor]:
        if not op.is_view:
            return [
                self.stand_in(node) if node.form.outer else torch.empty(node.shape)
                for node in nodes
            ]
        # The strides decide whether a later `reshape` or `contiguous` is a view too.
        base, outs = args[0], []
        like = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
        for node, view in zip(nodes, items(op(like, *args[1:], **kwargs)), strict=True):
            if not isinstance(view, Tensor) or view.shape != node.shape:
                raise refusal(op, "selects some of the edges")
            outs.append(out := self.stand_in(node, view.stride()))
            if isinstance(base, Rows):
                out.base, out.base_node = base, node.args[0]
                out.is_tracked_view = torch.is_grad_enabled()
        return list(outs)

    def _write(self, x: Rows, node: Node, is_tracked: bool = True) -> Rows:
        """`node_of` will take a view from its new base. An untracked edit keeps the gradient."""
        is_tracked = is_tracked and torch.is_grad_enabled()
        if (base := x.base) is not None:
            view = x.node
            assert view.op is not None
            whole = call(
                _WrittenThrough(view.op), node, x.base_node, *view.args[1:], **dict(view.kwargs)
            )
            self._write(base, whole, is_tracked and view.op is not aten.detach.default)
        elif is_tracked or x.grad_fn is None:
            x.node = node
        else:
            zero = call(aten.sub.Tensor, x.node, call(aten.detach.default, x.node))
            x.node = call(aten.add.Tensor, call(aten.detach.default, node), zero)
        return x

    def _mask(self, like: Node, p: float) -> Node:
        seed = on_rank(draw_seed(torch.empty(0, device=self._device)), self._rank)
        return Node(like.form, EDGE_IDS.sides, False, kept, (EDGE_IDS, leaf(seed), p, like.form))

    def _check_not_an_edit(self, op: Any, args: Sequence[Any]) -> None:
        """The recorded ops will run later, so they would see the new values."""
        if op._schema.is_mutable and isinstance(x := args[0], Tensor):
            used = (node.tensor for node in self._constants.values() if node.tensor is not None)
            if any(one.untyped_storage() is x.untyped_storage() for one in used):
                raise refusal(op, "changes a tensor that the message has used already")


def _drops_nothing(op: Any, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether an op that can drop, such as attention, is told not to."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return (defaults | dict(zip(defaults, args, strict=False)) | kwargs).get("dropout_p") == 0


def _out_of_place(op: Any) -> Function:
    """torch's own twin of a pointwise op, which the kernels may know."""
    packet = getattr(aten, op.__name__.partition(".")[0].removesuffix("_"), None)
    kinds = [argument.type for argument in op._schema.arguments]
    for twin in [getattr(packet, name) for name in packet.overloads()] if packet else ():
        is_alike = [argument.type for argument in twin._schema.arguments] == kinds
        if is_alike and torch.Tag.pointwise in twin.tags and not twin._schema.is_mutable:
            return twin
    return _OnACopy(op)


def tensors_in(rows: object) -> list[Any]:
    return [x for x in items(rows) if x is not None]


def rebuilt(rows: Any, tensors: Iterator[Tensor]) -> Any:
    """The tuples of `rows`, with the next of `tensors` in place of each tensor."""
    if isinstance(rows, (tuple, list)):
        return getattr(type(rows), "_make", type(rows))([rebuilt(x, tensors) for x in rows])
    return None if rows is None else next(tensors)


def trace(message: Message, inputs: Sequence[object], device: torch.device, rank: int = 0) -> Any:
    """What `message` returns for the source, the target and the edge, with Nodes for tensors."""
    found = _record(message, inputs, device, rank, ROWS)
    numbers = _numbers(found)
    if numbers and numbers not in _independent_numbers:
        # A number such as sqrt(len(x_j)) shows only by changing with the count of rows.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            again = compat.fills_a_cache(_record)(message, inputs, device, rank, 2 * ROWS)
        for (op, ours), (_, theirs) in zip(numbers, _numbers(again), strict=False):
            if ours != theirs:
                raise refusal(op, "takes a number that depends on the count of edges, or on chance")
        if len(_independent_numbers) >= _MOST_REMEMBERED:
            _independent_numbers.clear()
        _independent_numbers.add(numbers)
    return found


@backends.on_the_reference  # graphfuse's own functions then come apart into torch's ops
def _record(
    message: Message, inputs: Sequence[object], device: torch.device, rank: int, rows: int
) -> Any:
    recorder, is_tracked = _Recorder(device, rank), torch.is_grad_enabled()

    def stand_in(x: Tensor, side: str) -> Tensor:
        node = leaf(x, side)
        node.form = node.form._replace(shape=(rows, *x.shape[1:]))
        # Autograd would let nobody edit a leaf in place, so the stand-in is the copy of one.
        out = recorder.stand_in(node).requires_grad_(x.requires_grad and is_tracked)
        with recorder:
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
    ):
        stand_ins = [
            rebuilt(given, (stand_in(x, side) for x in tensors_in(given)))
            for given, side in zip(inputs, SIDES, strict=True)
        ]
        with recorder:
            found = message(*stand_ins)
        with torch.autocast(device.type, enabled=False):
            found = mapped(recorder.node_of, found)
    recorder.is_open = False
    return found


def _numbers(found: object) -> tuple[tuple[object, str], ...]:
    """Each op that computes with numbers, and those as text, in which NaN equals NaN."""
    numbers = []
    for node in in_order(x for x in items(found) if isinstance(x, Node)):
        is_sized = is_view(node.op) or torch.Tag.pointwise not in getattr(node.op, "tags", ())
        kinds = (float,) if is_sized else (float, int)
        if own := [x for x in items((node.args, node.kwargs)) if type(x) in kinds]:
            numbers.append((node.op, repr(own)))
    return tuple(numbers)
