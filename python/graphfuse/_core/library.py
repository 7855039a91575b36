"""Registering an op with torch.library, from a NamedTuple of its arguments.

Exported programs name the ops and their arguments. So a released op may only gain arguments, at
the end and with defaults.

`custom_op` would do, but it costs more for each call than all the steps on a small graph, and it
drops forward-mode tangents without a word.
"""

import typing
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

A = TypeVar("A", bound=NamedTuple)
Outputs = tuple[Tensor | None, ...]  # None for one that is not wanted

# torch.compile keeps forward and backward on disk, keyed on the forward calls alone. Each call
# carries this number, so raise it whenever an op's outputs or what its backward takes change.
REVISION = 1

_library = torch.library.Library("graphfuse", "DEF")
_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}


def schema_type(annotation: object) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return "str"
    if origin is Sequence:
        return f"{schema_type(parts[0])}[]"
    if type(None) in parts:
        return f"{schema_type(parts[0])}?"
    return _TYPES[typing.cast(type, annotation)]


def unless_absent(output: Tensor | None) -> Tensor | None:
    """A schema cannot return None, so an output that is not wanted has the shape [0]."""
    size = output.shape[0] if output is not None and output.dim() == 1 else None
    return None if isinstance(size, int) and size == 0 else output


def define(
    name: str,
    kind: type[A],
    num_outputs: int,
    tags: Sequence[torch.Tag],
    *,
    run: Callable[[A], Outputs],
    track: Callable[[A], Outputs],
    fake: Callable[[A], Outputs],
) -> Callable[..., Tensor | Sequence[Tensor]]:
    """The op graphfuse::name. `track` is its kernel for autograd, and `run` the one below that."""

    def kernel(function: Callable[[A], Outputs]) -> Callable[..., Tensor | tuple[Tensor, ...]]:
        def call(first: Tensor, *others: object, **_: int) -> Tensor | tuple[Tensor, ...]:
            outputs = function(kind(first, *others))  # type: ignore[call-overload]
            tensors = tuple(first.new_empty(0) if x is None else x for x in outputs)
            return tensors if num_outputs > 1 else tensors[0]

        return call

    defaults = {field: f"={value!r}" for field, value in kind._field_defaults.items()}
    arguments = ", ".join(
        f"{schema_type(annotation)} {field}{defaults.get(field, '')}"
        for field, annotation in kind.__annotations__.items()
    )
    schema = f"{name}({arguments}, *, int revision=0) -> ({', '.join(['Tensor'] * num_outputs)})"
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
    _library.impl(name, kernel(run), "CompositeExplicitAutograd")
    _library.impl(name, kernel(track), "Autograd")
    overload = getattr(torch.ops.graphfuse, name).default
    torch.library.register_fake(overload, kernel(fake), lib=_library)
    return overload
