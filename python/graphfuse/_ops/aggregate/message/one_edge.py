"""Whether an op is a function of one edge, and the shapes of its results.

No list of ops is kept. An op is tried on a few random rows, and again on some of those in another
order. It passes if the second result is the same selection from the first.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core import compat

# A message is traced on this many rows. It is a prime that no other size is likely to be a multiple
# of, so the edge axis is known by its size, even where E equals D or a reshape has merged it.
ROWS = 1_000_003
_TRIED, _CHOSEN = 11, [9, 2, 10, 0, 5]

Function = Callable[..., Any]


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # In row-major order the elements are [outer, ROWS, inner]. None without an edge axis.
    outer: int | None

    @property
    def is_continuous(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


def mapped(function: Function, value: object) -> Any:
    """`function` of each item in nested lists and tuples, as nested tuples."""
    if isinstance(value, (list, tuple)) and not isinstance(value, Form):
        return tuple([mapped(function, item) for item in value])
    return function(value)


def items(value: object) -> Iterator[object]:
    if isinstance(value, (list, tuple)) and not isinstance(value, Form):
        for item in value:
            yield from items(item)
    else:
        yield value


def counts_rows(value: object) -> bool:
    return type(value) is int and value != 0 and value % ROWS == 0


def at(value: Any, rows: int) -> Any:
    """A traced size or count, for so many rows."""
    return value // ROWS * rows if counts_rows(value) else value


def refusal(op: object, reason: str) -> ValueError:
    return ValueError(f"a message must be a function of one edge, but {op} {reason}")


def forms_of(op: Function, arguments: tuple[object, ...]) -> tuple[Form, ...]:
    """Of each result. `arguments` is (args, the items of kwargs), with Forms for most tensors."""
    kinds = tuple(map(type, items(arguments)))  # 1 and 1.0 are equal keys, but promote differently
    has_values = any(issubclass(kind, Tensor) for kind in kinds)
    return (_tried.__wrapped__ if has_values else _tried)(op, arguments, kinds)


@functools.lru_cache(maxsize=4096)
@compat.fills_a_cache
@torch.no_grad()
def _tried(op: Function, arguments: tuple[object, ...], _: object) -> tuple[Form, ...]:
    # Integers may index a table that has a single row, or may divide.
    for integers in (range(2), range(1), range(1, 3)):
        try:
            results = _run_twice(op, arguments, integers)
            break
        except (IndexError, RuntimeError, ValueError) as error:
            failure = error
    else:
        raise ValueError(
            f"{op} fails in the message, which was tried on {_TRIED} and on {len(_CHOSEN)} edges: "
            f"{failure}. A message must be a function of one edge, so pass any tensor that has a "
            "row for each edge as `edge`"
        ) from failure
    if len(results[0]) != len(results[1]):
        raise refusal(op, "takes the edges apart")
    return tuple(_form(op, *pair) for pair in zip(*results, strict=True))


def _run_twice(op: Function, arguments: tuple[object, ...], integers: range) -> list[Any]:
    """On the CPU, where an index that is out of range does no harm."""

    def run(rows: int) -> list[object]:
        generator = torch.Generator().manual_seed(0)

        def sample(value: object) -> object:
            if not isinstance(value, Form):
                is_placed = isinstance(value, (Tensor, torch.device))
                return _on_the_cpu(value) if is_placed else at(value, rows)
            shape = [at(size, _TRIED) for size in value.shape]
            x = torch.rand(shape, generator=generator, device="cpu")
            x = x / 2 + 0.25 if value.is_continuous else (x * len(integers) + integers[0]).floor()
            if value.outer is not None and rows != _TRIED:
                x = _chosen(x, value.outer).reshape([at(size, rows) for size in value.shape])
            return x.to(value.dtype)

        args, kwargs = mapped(sample, arguments)
        return list(items(op(*args, **dict(kwargs))))

    return [run(_TRIED), run(len(_CHOSEN))]


def _on_the_cpu(value: object) -> object:
    return value.cpu() if isinstance(value, Tensor) else torch.device("cpu")


def _chosen(x: Tensor, outer: int) -> Tensor:
    return x.reshape(outer, _TRIED, x.numel() // (outer * _TRIED))[:, _CHOSEN]


def _form(op: Function, many: object, few: object) -> Form:
    if not (isinstance(many, Tensor) and isinstance(few, Tensor)):
        raise refusal(op, "reads values in Python; use torch.where in place of a branch")
    if many.shape == few.shape and many.numel() == 0:  # an output that the op does not use
        return Form(tuple(many.shape), many.dtype, None)
    axes = [axis for axis in range(many.dim()) if many.shape[axis] != few.shape[axis]]
    if len(axes) == 1 and many.shape[axes[0]] * len(_CHOSEN) == few.shape[axes[0]] * _TRIED:
        before, (size, *after) = many.shape[: axes[0]], many.shape[axes[0] :]
        merged = size // _TRIED
        for part in (part for part in range(1, merged + 1) if merged % part == 0):
            outer = max(math.prod(before) * part, 1)
            if _are_close(_chosen(many, outer).flatten(), few.flatten()):
                return Form((*before, merged * ROWS, *after), many.dtype, outer)
    raise refusal(op, "mixes, selects or counts the edges here")


def _are_close(a: Tensor, b: Tensor) -> bool:
    """A matrix product may round differently for another number of rows."""
    if a.is_complex():
        return _are_close(a.real + a.imag, b.real + b.imag)
    if not a.is_floating_point() or a.numel() == 0:
        return a.equal(b)
    error, size = max(4 * torch.finfo(a.dtype).eps, 1e-4), a.double().nan_to_num(0, 0, 0).abs()
    return a.allclose(b, rtol=error, atol=error * float(size.mean()), equal_nan=True)
