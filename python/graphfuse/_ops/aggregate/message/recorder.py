"""Turning torch's ops on stand-ins, which hold no values, into Nodes.

Autograd and autocast run as usual above the recording. So casts are explicit in it, and a stand-in
without a `grad_fn` tells of a `detach` or of `no_grad`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...._core import compat
from ...dropout.spec import draw_seed, on_rank
from .nodes import EDGE_IDS, Node, aten, call, cast, kept, leaf, results_of
from .one_edge import Function, at, items, mapped, refusal

# What is tried in place of an op whose result is undefined, or that only a GPU has.
_SUBSTITUTES: dict[Function, Function] = {
    aten.empty_like.default: aten.zeros_like.default,
    aten.new_empty.default: aten.new_zeros.default,
    aten.empty.memory_format: lambda size, memory_format=None, **like: torch.zeros(size, **like),
    aten.cudnn_batch_norm.default: lambda *args: (*(y := aten.native_batch_norm(*args)), y[1]),
    aten.miopen_batch_norm.default: aten.native_batch_norm.default,
}


class StandIn(Tensor):
    """A view follows the writes to its `base`, and passes its own writes on."""

    node: Node
    base: StandIn | None = None
    base_node: Node  # the base's node, when `node` was last made from it
    is_tracked_view = False


S = TypeVar("S", bound=StandIn)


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


def _untracked_edit(x: Tensor, values: Tensor) -> Tensor:
    """The values, with the history of x."""
    (out := x.clone()).detach().copy_(values.detach())
    return out


class Recorder(Generic[S]):
    """Its stand-ins are of the class `kind`, and have so many `rows`."""

    def __init__(self, kind: type[S], rows: int, device: torch.device, rank: int = 0) -> None:
        self._kind, self.rows, self.device, self._rank = kind, rows, device, rank
        self.constants: dict[int, Node] = {}

    def stand_in(self, node: Node, strides: Sequence[int] | None = None) -> S:
        shape = [at(size, self.rows) for size in node.shape]
        x = compat.without_storage(self._kind, shape, strides, dtype=node.dtype, device=self.device)
        x.node = node
        return x

    def node_of(self, x: object) -> Any:
        if not isinstance(x, StandIn):
            if isinstance(x, Tensor) and id(x) not in self.constants:
                self.constants[id(x)] = leaf(x)
            return self.constants[id(x)] if isinstance(x, Tensor) else x
        if x.base is not None and (base := self.node_of(x.base)) is not x.base_node:
            assert x.node.op is not None
            x.node = call(x.node.op, base, *x.node.args[1:], **dict(x.node.kwargs))
            x.base_node = base
        # Asking a view for its `grad_fn` here could make autograd replay it, with autograd off.
        is_tracked = x.requires_grad if x.is_tracked_view else x.base is None and x.grad_fn
        return call(aten.detach.default, x.node) if x.node.needs_grad and not is_tracked else x.node

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """Stand-ins for the op's results. Raises unless it is a function of one edge."""
        nodes = mapped(self.node_of, args)
        named = {name: mapped(self.node_of, value) for name, value in kwargs.items()}
        if op is aten.bernoulli_.float:
            return self.write(args[0], self.mask(nodes[0], 1 - (*args, 0.5)[1]))
        if op is aten.native_dropout.default:
            x, p, is_training = nodes
            mask = self.mask(x, p := 0.0 if is_training is False else p)
            out = call(aten.mul.Tensor, x, call(aten.div.Tensor, mask, 1 - p or 1.0))
            return self.stand_in(out), self.stand_in(cast(mask, torch.bool))
        if torch.Tag.nondeterministic_seeded in op.tags and not _drops_nothing(op, args, kwargs):
            raise refusal(op, "draws random numbers, which only dropout may")
        if op is aten.embedding.default and (*args, False, False)[3] is True:
            raise refusal(op, "counts the edges, to scale_grad_by_freq")
        if op._schema.is_mutable:
            if not isinstance(args[0], StandIn) or "out" in kwargs:
                raise refusal(op, "writes to a tensor from outside, or to `out`")
            if torch.Tag.inplace_view in op.tags:
                raise NotImplementedError(f"a message cannot change a shape in place, as {op} does")
            out = self.results_of(_out_of_place(op), nodes, named)[0]
            return self.write(args[0], cast(out, args[0].dtype))
        found = self.results_of(_SUBSTITUTES.get(op, op), nodes, named)
        outs = self._views(op, args, kwargs, found) if op.is_view else self._new(found)
        is_one = len(returns := op._schema.returns) == 1 and str(returns[0].type) == "Tensor"
        return outs[0] if is_one else outs if len(returns) == 1 else tuple(outs)

    def results_of(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Node]:
        return results_of(op, args, kwargs)

    def _new(self, nodes: list[Node]) -> list[Tensor]:
        return [self.stand_in(x) if x.form.outer else torch.empty(x.shape) for x in nodes]

    def _views(
        self, op: Function, args: Sequence[Any], kwargs: dict[str, Any], nodes: list[Node]
    ) -> list[Tensor]:
        # The strides decide whether a later `reshape` or `contiguous` is a view too.
        base, outs = args[0], list[Tensor]()
        like = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
        for node, view in zip(nodes, items(op(like, *args[1:], **kwargs)), strict=True):
            shape = tuple([at(size, self.rows) for size in node.shape])
            if not isinstance(view, Tensor) or view.shape != shape:
                raise refusal(op, "selects some of the edges")
            outs.append(out := self.stand_in(node, view.stride()))
            if isinstance(base, StandIn):
                out.base, out.base_node = base, node.args[0]
                out.is_tracked_view = torch.is_grad_enabled()
        return outs

    def write(self, x: StandIn, node: Node, is_tracked: bool = True) -> StandIn:
        """`node_of` will take a view from its new base. An untracked edit keeps the gradient."""
        is_tracked = is_tracked and torch.is_grad_enabled()
        if (base := x.base) is not None:
            view = x.node
            assert view.op is not None
            if view.op is aten.detach.default and is_tracked and node.needs_grad:
                raise NotImplementedError(
                    "a message cannot give a detached tensor a gradient in place; clone it first"
                )
            whole = call(
                _WrittenThrough(view.op), node, x.base_node, *view.args[1:], **dict(view.kwargs)
            )
            self.write(base, whole, is_tracked and view.op is not aten.detach.default)
        elif is_tracked or x.grad_fn is None:
            x.node = node
        else:
            x.node = call(_untracked_edit, x.node, node)
        return x

    def mask(self, like: Node, p: float) -> Node:
        seed = on_rank(draw_seed(torch.empty(0, device=self.device)), self._rank)
        return Node(like.form, EDGE_IDS.sides, False, kept, (EDGE_IDS, leaf(seed), p, like.form))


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
