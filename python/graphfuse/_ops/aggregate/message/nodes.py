"""A message as a graph of torch's ops, which can be run again on any number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...dropout.spec import hashed, threshold
from .one_edge import ROWS, Form, Function, at, forms_of, items, mapped

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


@dataclass(eq=False)
class Node:
    """An op's result, or without an op a leaf: one of the inputs, or a tensor closed over."""

    form: Form
    sides: frozenset[str]  # which of "source", "target", "edge" and "id" it depends on
    needs_grad: bool = False
    op: Function | None = None
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    tensor: Tensor | None = None  # a leaf's values
    parents: list[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.parents = [x for x in items((self.args, self.kwargs)) if isinstance(x, Node)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.form.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def width(self) -> int:
        """The elements for one edge."""
        return math.prod(self.shape) // ROWS

    @property
    def has_edges_first(self) -> bool:
        return self.form.outer == 1 and self.shape[0] == ROWS

    @property
    def side(self) -> str | None:
        """The one input that it depends on, if there is just one."""
        return next(iter(self.sides)) if len(self.sides) == 1 else None

    def with_parents(self, function: Callable[[Node], Node]) -> Node:
        if (parents := [*map(function, self.parents)]) == self.parents:
            return self
        args, kwargs = mapped(
            lambda x: function(x) if isinstance(x, Node) else x, (self.args, self.kwargs)
        )
        return replace(self, sides=_sides_of(parents), args=args, kwargs=kwargs)


def _sides_of(parents: Iterable[Node]) -> frozenset[str]:
    return frozenset[str]().union(*(parent.sides for parent in parents))


EDGE_IDS = Node(Form((ROWS,), torch.int64, 1), frozenset(["edge", "id"]))


def leaf(x: Tensor, side: str | None = None) -> Node:
    """Without a side, x is a constant."""
    if side is None:
        return Node(Form(tuple(x.shape), x.dtype, None), frozenset(), x.requires_grad, tensor=x)
    return Node(
        Form((ROWS, *x.shape[1:]), x.dtype, 1), frozenset([side]), x.requires_grad, tensor=x
    )


def results_of(op: Function, args: Sequence[object], kwargs: dict[str, object]) -> list[Node]:
    """A Node for each of the op's results. Raises unless the op is a function of one edge."""
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ())

    def described(value: object) -> object:
        if not isinstance(value, Node):  # a number that changes in every call is one case
            return 0.5 if is_pointwise and type(value) is float else value
        is_index = value.form.outer is None and not value.form.is_continuous
        return value.tensor if is_index else value.form

    given = mapped(lambda x: x, (args, tuple(kwargs.items())))
    forms = forms_of(op, mapped(described, given))
    parents = [x for x in items(given) if isinstance(x, Node)]
    sides = _sides_of(parents)
    needs_grad = op is not aten.detach.default and any(parent.needs_grad for parent in parents)
    ops: list[Function] = [OneOutput(op, index) for index in range(len(forms))]
    ops = [op] if len(forms) == 1 else ops
    return [
        Node(form, sides, needs_grad and form.is_continuous, op, *given)
        for form, op in zip(forms, ops, strict=True)
    ]


def call(op: Function, *args: object, **kwargs: object) -> Node:
    return results_of(op, args, kwargs)[0]


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else call(aten._to_copy.default, node, dtype=dtype)


def uncast(node: Node) -> Node:
    """Less any casts between floating-point dtypes, such as autocast's.

    A cast from float64 stays. Nothing but the user asks for one, and so its rounding is meant.
    """
    if node.op is not aten._to_copy.default or not node.dtype.is_floating_point:
        return node
    is_rounded = (before := node.args[0].dtype) == torch.float64 != node.dtype
    return uncast(node.args[0]) if before.is_floating_point and not is_rounded else node


@dataclass(frozen=True)
class OneOutput:
    op: Function
    index: int

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        return self.op(*args, **kwargs)[self.index]

    def __str__(self) -> str:
        return str(self.op)


def is_view(op: object) -> bool:
    return getattr(op.op if isinstance(op, OneOutput) else op, "is_view", False)


def kept(ids: Tensor, seed: Tensor, p: float, form: Form) -> Tensor:
    """Dropout's mask as ones and zeros. Each edge has its own elements, in whichever chunk."""
    width = math.prod(form.shape) // ROWS
    columns = torch.arange(width, device=ids.device).view(form.outer or 1, 1, -1)
    return (hashed(seed, ids.long()[:, None] * width + columns) >= threshold(p)).to(form.dtype)


def in_order(nodes: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """They and all that they need, short of what is `known`. Each comes after its parents."""
    done: dict[Node, None] = {}
    stack = list(nodes)[::-1]
    while stack:
        missing = [x for x in stack[-1].parents if x not in done and x not in known]
        if stack[-1] in known or stack[-1] in done:
            stack.pop()
        elif missing:
            stack += missing[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def evaluate(nodes: Sequence[Node], values: dict[Node, Tensor], rows: int) -> list[Tensor]:
    """Runs torch's ops, and adds to `values`. A leaf that is not among those has its own tensor."""

    def value_of(x: object) -> object:
        return values[x] if isinstance(x, Node) else at(x, rows)

    for node in in_order(nodes, values):
        out = node.tensor
        if node.op is not None:
            args, kwargs = mapped(value_of, (node.args, node.kwargs))
            # The strides need not be those of the trace, and `squeeze` takes a lone edge away.
            out = (torch.reshape if node.op in _RESHAPES else node.op)(*args, **dict(kwargs))
            shape = tuple([at(size, rows) for size in node.shape])
            out = out if out.shape == shape else out.reshape(shape)
        assert out is not None
        values[node] = out
    return [values[node] for node in nodes]
