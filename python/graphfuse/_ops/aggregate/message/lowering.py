"""From Nodes to a program, if the kernels have all of their ops.

An op that is made of others is written so that its gradient at a kink is torch's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._core import checks
from .nodes import EDGE_IDS, Node, aten, evaluate, kept, uncast
from .program import Builder, Instruction, Program, Value
from .rewrites import MOST_NARROW

Number = Value | float
_MOST_TABLE_ROWS = 1 << 24  # an index is held in float32


class Lacking(Exception):
    """The kernels lack an op, or lack it for these arguments."""


def _require(condition: object) -> None:
    if not condition:
        raise Lacking


def _scaled(x: Value, factor: Number) -> Value:
    return x if factor == 1 else x * factor


def _clamp(x: Value, min: Number | None = None, max: Number | None = None) -> Value:
    x = x if min is None else (x < min).where(min, x)
    x = x if max is None else (x > max).where(max, x)
    for bound in (min, max):
        if isinstance(bound, Value):  # a NaN in it spreads
            x = bound.op("equal", bound).where(x, bound.op("detach"))
    return x


def _hardtanh(x: Value, min: Number = -1.0, max: Number = 1.0) -> Value:
    return ((x > min) * (x < max)).where(x, _clamp(x, min, max).op("detach"))


def _elu(x: Value, alpha: Number = 1.0, scale: Number = 1.0, input_scale: Number = 1.0) -> Value:
    below = _scaled((x > 0).where(0, x), input_scale).op("expm1")
    return _scaled((x > 0).where(x, _scaled(below, alpha)), scale)


def _softplus(x: Value, beta: Number = 1.0, threshold: Number = 20.0) -> Value:
    is_linear = (scaled := _scaled(x, beta)) > threshold
    return is_linear.where(x, is_linear.where(0, scaled).op("exp").op("log1p") / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return x * x.op("normal_cdf")
    return x * ((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)).op("sigmoid")


def _either(a: Value, b: Value) -> Value:
    return a.where(1, b.where(1, 0))


_COMPARISONS: dict[str, Callable[..., Value]] = {
    "lt": lambda a, b: a < b,
    "gt": lambda a, b: a > b,
    "le": lambda a, b: (a < b) + a.op("equal", b),
    "ge": lambda a, b: (a > b) + a.op("equal", b),
    "eq": lambda a, b: a.op("equal", b),
    "ne": lambda a, b: 1 - a.op("equal", b),
    "logical_not": lambda a: a.op("equal", 0),
    "bitwise_not": lambda a: a.op("equal", 0),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: a.where(b.where(1, 0), 0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], _either),
}
_ARITHMETIC: dict[str, Callable[..., Value]] = {
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "reciprocal": lambda a: a.like(1) / a,
    "rsqrt": lambda a: a.like(1) / a.op("sqrt"),
    "abs": lambda a: a * ((a > 0) - (a < 0)),
    "addcmul": lambda a, b, c, value=1: a + _scaled(b, value) * c,
    "where": lambda c, a, b: c.where(a, b),
    "masked_fill": lambda a, c, b: c.where(b, a),
    "maximum": lambda a, b: (a < b).where(b, (a > b).where(a, a * 0.5 + b * 0.5)),
    "minimum": lambda a, b: (a > b).where(b, (a < b).where(a, a * 0.5 + b * 0.5)),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda a, b: _clamp(a, None, b),
    "hardtanh": _hardtanh,
    **dict.fromkeys(["leaky_relu", "_prelu_kernel"], lambda a, k=0.01: (a > 0).where(a, a * k)),
    "elu": _elu,
    "softplus": _softplus,
    "silu": lambda a: a * a.op("sigmoid"),
    "gelu": _gelu,
    "expand": lambda a, *_, **__: a,
    "detach": lambda a: a.op("detach"),
    **{
        name: lambda a, name=name: a.op(name)
        for name in ("relu", "exp", "log", "log1p", "sqrt", "sigmoid", "tanh")
    },
}
_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda a: a,
    2: lambda a: a * a,
    3: lambda a: a * a * a,
    -1: lambda a: a.like(1) / a,
    -2: lambda a: a.like(1) / (a * a),
    0.5: lambda a: a.op("sqrt"),
    -0.5: lambda a: a.like(1) / a.op("sqrt"),
}
_SAME_ELEMENTS = ("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias")
_REARRANGING = ("slice", "select", "stack", "cat", "repeat")  # which may also leave all in place


def lowered(
    results: Sequence[Node], sinks: Sequence[str], dtype: torch.dtype, device: torch.device
) -> tuple[Program, list[Tensor]]:
    """The program and its operands, which follow from the leaves' tensors under autograd."""
    lowering = _Lowering(dtype, device)
    ends = [lowering.value_of(node) for node in results]
    tail = [Instruction(sink, x.width, (x.index,)) for sink, x in zip(sinks, ends, strict=True)]
    return (*lowering.builder.instructions, *tail), lowering.operands


class _Lowering:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.builder, self._dtype, self._device = Builder(), dtype, device
        self.operands: list[Tensor] = []
        self._values: dict[Node, Value] = {}

    def value_of(self, node: Node) -> Value:
        if node not in self._values:
            try:
                _require(node.has_edges_first and node.width > 0 and node is not EDGE_IDS)
                self._values[node] = self._lower(node)
            except Lacking as lack:
                lack.args = lack.args or (f"the kernels lack {node.op or 'an empty row'}",)
                raise
        return self._values[node]

    def _lower(self, node: Node) -> Value:
        if not node.sides:
            return self._spread(node, node)
        if node.tensor is not None:
            return self._load(str(node.side), node.tensor)
        if node.op is kept:
            _, seed, p, _ = node.args
            return self._emit(Instruction("mask", node.width, value=p), seed.tensor)
        name, kwargs = getattr(node.op, "__name__", "").partition(".")[0], dict(node.kwargs)
        if name == "_to_copy" and node.dtype.is_floating_point:
            _require(node.args[0].dtype != torch.float64 or node.dtype == torch.float64)
            return self.value_of(node.args[0])
        if name in _SAME_ELEMENTS:
            return self.value_of(node.args[0])
        if name in _REARRANGING and [x.width for x in node.parents] == [node.width]:
            return self.value_of(node.parents[0])
        if node.dtype == torch.bool:  # large integers would not compare rightly as floats
            is_exact = all(x.dtype.is_floating_point or x.dtype == torch.bool for x in node.parents)
            _require(is_exact and name in _COMPARISONS)
            # The kernels do not round to 16 bits, so what torch finds equal might differ here.
            is_rounded = any(x.op and x.dtype.itemsize == 2 for x in node.parents)
            _require(len(node.parents) < 2 or not is_rounded)
            first, *others = node.args
            if others and isinstance(others[0], (int, float)) and first.dtype != torch.bool:
                others = [torch.tensor(others[0], dtype=first.dtype).item()]  # as torch rounds it
            return _COMPARISONS[name](*(self._spread(x, node) for x in (first, *others)))
        _require(node.dtype.is_floating_point and "rounding_mode" not in kwargs)
        if name in _ARITHMETIC:
            named = {key: self._spread(x, node) for key, x in kwargs.items()}
            return _ARITHMETIC[name](*(self._spread(x, node) for x in node.args), **named)
        if node.op is aten.pow.Tensor_Scalar and node.args[1] in _POWERS:
            return _POWERS[node.args[1]](self.value_of(node.args[0]))
        if name in ("sum", "mean", "linalg_vector_norm"):
            return self._reduce(name, node, *node.args)
        if name in ("mm", "addmm") and not kwargs:
            return self._product(node, *node.args[::-1])
        _require(name in ("embedding", "index", "index_select"))
        return self._look_up(name, node, *node.args)

    def _emit(self, instruction: Instruction, *tensors: Tensor) -> Value:
        places = range(len(self.operands), len(self.operands) + len(tensors))
        self.operands += tensors
        return self.builder.emit(instruction._replace(operands=tuple(places)))

    def _load(self, op: str, x: Tensor) -> Value:
        x = x if x.dim() == 2 else x.reshape(len(x), math.prod(x.shape[1:]))
        return self._emit(Instruction(op, x.shape[1]), x)

    def _spread(self, x: Any, like: Node) -> Any:
        """An argument that is a number or a tensor, broadcast to the shape of the result."""
        if isinstance(x, (int, float)):  # an operand, so that another number is the same program
            number = torch.full((1, 1), x, dtype=self._dtype, device=self._device)
            return self._load("constant", number).resized(like.width)
        if not isinstance(x, Node):
            return x
        if not x.sides:
            (row,) = evaluate([x], {}, 1)
            return self._load("constant", row.to(self._device).expand(1, *like.shape[1:]))
        _require(len(x.shape) == len(like.shape))
        sizes = [own for own, size in zip(x.shape, like.shape, strict=True) if size > 1]
        if sizes == sorted(sizes, key=lambda size: size == 1):  # only trailing axes are broadcast
            return self.value_of(x).resized(like.width)
        if x.tensor is None or x.side == "edge":
            raise Lacking
        return self._load(str(x.side), x.tensor.expand(-1, *like.shape[1:]))

    def _reduce(self, name: str, node: Node, x: Node, *rest: Any) -> Value:
        """Over the last axes."""
        order, given = (rest[0], rest[1]) if name == "linalg_vector_norm" else (2, rest[0])
        axes = sorted(axis % len(x.shape) for axis in given)
        _require(order == 2 and axes == list(range(axes[0], len(x.shape))))
        value = self.value_of(x)
        if name != "linalg_vector_norm":
            return _scaled(value.resized(node.width), node.width / x.width if name == "mean" else 1)
        is_zero = (square := (value * value).resized(node.width)).op("equal", 0)
        return is_zero.where(0, is_zero.where(1, square).op("sqrt"))

    def _product(self, node: Node, matrix: Node, x: Node, addend: Node | None = None) -> Value:
        if matrix.sides or matrix.tensor is None:
            raise Lacking
        zero = Instruction("literal", node.width)
        start = self.builder.emit(zero) if addend is None else self._spread(addend, node)
        if (features := uncast(x)).tensor is not None and features.side == "edge":
            _require(0 < x.width <= MOST_NARROW)
            project = Instruction("project", node.width, (start.index,), rows=x.width)
            return self._emit(project, features.tensor, matrix.tensor)
        _require(1 in matrix.shape)  # a dot product, or a multiple of one row
        row = self._load("constant", matrix.tensor.reshape(1, -1))
        return start + (self.value_of(x).resized(row.width) * row).resized(node.width)

    def _look_up(self, name: str, node: Node, table: Node, *rest: Any) -> Value:
        index, padding = rest[0], (*rest, -1)[1]
        if name != "embedding":
            _require(rest[0] == 0 if name == "index_select" else len(rest[0]) == 1)
            index, padding = rest[1] if name == "index_select" else rest[0][0], -1
        ids, rows = index.tensor, table.tensor
        if ids is None or rows is None or table.sides or index.width != 1:
            raise Lacking
        _require(0 < len(rows) <= _MOST_TABLE_ROWS and ids.dtype in checks.INDEX_DTYPES)
        _require(index.side == "edge")
        lowest = -len(rows) if name == "index" else 0
        checks.require(
            (ids >= lowest) & (ids < len(rows)),
            f"the message looks up an index that is outside its table of {len(rows)} rows",
        )
        rows = rows.reshape(len(rows), node.width)
        if padding >= 0:  # that row gets no gradient
            is_padding = torch.arange(len(rows), device=rows.device)[:, None] == padding
            rows = torch.where(is_padding, rows.detach(), rows)
        place = self._load("edge", ids.remainder(len(rows)).float())
        return self._emit(Instruction("look_up", node.width, (place.index,), rows=len(rows)), rows)
