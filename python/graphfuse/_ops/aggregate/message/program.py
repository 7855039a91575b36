"""The program form that the kernels run, and its derivative.

A program is a list of instructions. Each makes a value of `width` numbers for an edge, from the
earlier values `args` and from the call's tensors `operands`, which are all matrices.

    source, target, edge, constant   the operand's row for this edge; a constant has just one
    literal                          `value`
    mask                             0 with the probability `value`, else 1; the operand is a seed
    look_up                          row args[0] of a table of `rows` rows
    project                          args[0] + the edge's `rows` features @ a matrix
    repeat, sum                      each number several times in a row; the sums of such runs
    less, equal                      1 or 0
    gate                             args[0], but 0 where args[1] <= 0
    where                            args[1] where args[0] is not 0, else args[2]
    expm1                            for args[0] <= 0

A sink makes no value, but one of the outputs from args[0]:

    add_up, maximum   [nodes, width], over the edges of each node that is walked. A maximum has a
                      second output that counts its ties. It is -inf without edges, and keeps a NaN.
    store             [E, width]
    dots              [E, rows]: its product with each row of a matrix
    total             [1, width]: its sum over all edges
    outer             [rows, width]: the sum of the edge's features times it
    scatter           [rows, width]: its sums by the row args[1]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# In the order of csrc/aggregate/api.h.
LOADS = ("source", "target", "edge", "constant", "literal", "mask", "look_up", "project")
_UNARY = ("negate", "relu", "exp", "expm1", "log", "log1p", "sqrt", "sigmoid", "tanh", "normal_cdf")
ELEMENTWISE = (*_UNARY, "add", "subtract", "multiply", "divide", "less", "equal", "gate", "where")
SINKS = ("add_up", "maximum", "store", "dots", "total", "outer", "scatter")
OPERATIONS = (*LOADS, "repeat", "sum", *ELEMENTWISE, *SINKS)


class Instruction(NamedTuple):
    op: str
    width: int
    args: tuple[int, ...] = ()
    operands: tuple[int, ...] = ()
    rows: int = 1
    value: float = 0.0


Program = tuple[Instruction, ...]


class Builder:
    """Equal instructions are one. It also takes "detach", which stops a gradient."""

    def __init__(self, start: Program = ()) -> None:
        self.places = {instruction: index for index, instruction in enumerate(start)}
        self.instructions = list(start)

    def emit(self, instruction: Instruction) -> Value:
        index = self.places.setdefault(instruction, len(self.instructions))
        if index == len(self.instructions):
            self.instructions.append(instruction)
        return Value(self, index, instruction.width)


@dataclass(frozen=True)
class Value:
    builder: Builder
    index: int
    width: int

    def op(self, name: str, *others: Value | float) -> Value:
        """An elementwise operation on this value and on `others` of its width."""
        args = self.index, *(self.like(other).index for other in others)
        return self.builder.emit(Instruction(name, self.width, args))

    def like(self, other: Value | float) -> Value:
        if isinstance(other, Value):
            return other
        return self.builder.emit(Instruction("literal", self.width, value=other))

    def resized(self, width: int) -> Value:
        instruction = Instruction("repeat" if width > self.width else "sum", width, (self.index,))
        return self if width == self.width else self.builder.emit(instruction)

    def where(self, a: Value | float, b: Value | float) -> Value:
        return self.op("where", a, b)

    def __add__(self, other: Value | float) -> Value:
        return self.op("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.op("subtract", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self.op("multiply", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.op("divide", other)

    def __neg__(self) -> Value:
        return self.op("negate")

    def __lt__(self, other: Value | float) -> Value:
        return self.op("less", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.like(other) < self


# The gradients in the arguments, from the gradient g in the result y.
_PARTIALS: dict[str, Callable[..., Sequence[Value | None]]] = {
    "project": lambda g, y, a: [g],
    "repeat": lambda g, y, a: [g.resized(a.width)],
    "sum": lambda g, y, a: [g.resized(a.width)],
    "negate": lambda g, y, a: [-g],
    "relu": lambda g, y, a: [g.op("gate", a)],
    "exp": lambda g, y, a: [g * y],
    "expm1": lambda g, y, a: [g * a.op("exp")],
    "log": lambda g, y, a: [g / a],
    "log1p": lambda g, y, a: [g / (a + 1)],
    "sqrt": lambda g, y, a: [g / (y + y)],
    "sigmoid": lambda g, y, a: [g * y * (1 - y)],
    "tanh": lambda g, y, a: [g * (1 - y * y)],
    "normal_cdf": lambda g, y, a: [g * (a * a * -0.5).op("exp") * (2 * math.pi) ** -0.5],
    "add": lambda g, y, a, b: [g, g],
    "subtract": lambda g, y, a, b: [g, -g],
    "multiply": lambda g, y, a, b: [g * b, g * a],
    "divide": lambda g, y, a, b: [g / b, -(g / b * y)],
    "where": lambda g, y, c, a, b: [None, c.where(g, 0), c.where(0, g)],
}


@functools.lru_cache(maxsize=256)
def pruned(program: Program) -> Program:
    """Only what the sinks need, and without "detach"."""
    is_needed = [instruction.op in SINKS for instruction in program]
    for index in reversed(range(len(program))):
        for arg in program[index].args if is_needed[index] else ():
            is_needed[arg] = True
    places: dict[int, int] = {}
    kept: list[Instruction] = []
    for index, instruction in enumerate(program):
        if is_needed[index] and instruction.op == "detach":
            places[index] = places[instruction.args[0]]
        elif is_needed[index]:
            places[index] = len(kept)
            kept.append(instruction._replace(args=tuple(places[arg] for arg in instruction.args)))
    return tuple(kept)


class Walk(NamedTuple):
    """One pass of backward. Its outputs are the gradients in `operands`."""

    program: Program
    by_source: bool
    operands: list[int]


@functools.lru_cache(maxsize=256)
def derivative(
    program: Program, wanted: tuple[bool, ...], has_gradient: tuple[bool, ...]
) -> list[Walk]:
    """The walks that give the gradients in the `wanted` operands.

    Their operands are forward's, and then two for each of its sinks: the gradient, which for a
    maximum is each tie's share, and the peaks.
    """
    ends = [one for one in program if one.op in SINKS]
    builder = Builder(body := tuple(one for one in program if one.op not in SINKS))
    values = [Value(builder, index, one.width) for index, one in enumerate(body)]
    grads: dict[int, Value] = {}

    def pass_back(index: int, grad: Value | None) -> None:
        if grad is not None:
            grads[index] = grads[index] + grad if index in grads else grad

    for number, end in enumerate(ends):
        side = "edge" if end.op == "store" else "target"
        share, peak = (
            builder.emit(Instruction(side, end.width, operands=(len(wanted) + 2 * number + i,)))
            for i in (0, 1)
        )
        share = (values[end.args[0]] < peak).where(0, share) if end.op == "maximum" else share
        pass_back(end.args[0], share if has_gradient[number] else None)

    sinks: dict[str, dict[int, Instruction]] = {"source": {}, "target": {}, "any": {}}
    for index, one in reversed(list(enumerate(body))):
        if (grad := grads.get(index)) is None:
            continue
        if one.op in _PARTIALS:
            partials = _PARTIALS[one.op](grad, values[index], *(values[arg] for arg in one.args))
            for arg, partial in zip(one.args, partials, strict=True):
                pass_back(arg, partial)
        for operand, sink in _sinks_of(one, grad.index):
            if wanted[operand]:
                sinks.get(one.op, sinks["any"])[operand] = sink

    # The gradients in the edges and the constants can be taken on either walk.
    sinks["target" if sinks["target"] and not sinks["source"] else "source"] |= sinks.pop("any")
    return [
        Walk(pruned((*builder.instructions, *own.values())), side == "source", list(own))
        for side, own in sinks.items()
        if own
    ]


def _sinks_of(load: Instruction, grad: int) -> list[tuple[int, Instruction]]:
    """Each operand of a load, and the sink that makes its gradient. No other load has it."""
    sink = Instruction("", load.width, (grad,), rows=load.rows)
    if load.op == "project":
        features, matrix = load.operands
        dots = sink._replace(op="dots", operands=(matrix,))
        return [(features, dots), (matrix, sink._replace(op="outer", operands=(features,)))]
    if load.op == "look_up":
        return [(load.operands[0], sink._replace(op="scatter", args=(grad, *load.args)))]
    op = {"source": "add_up", "target": "add_up", "edge": "store", "constant": "total"}.get(load.op)
    return [(load.operands[0], sink._replace(op=op))] if op else []


def invariants(program: Program) -> list[bool]:
    """Whether each value is the same on every edge."""
    found: list[bool] = []
    for one in program:
        varies = one.op in ("source", "target", "edge", "mask", "project", *SINKS)
        found.append(not varies and all(found[arg] for arg in one.args))
    return found


def output_shapes(sink: Instruction, num_nodes: int, num_edges: int) -> list[tuple[int, int]]:
    if sink.op in ("add_up", "maximum"):
        return [(num_nodes, sink.width)] * (2 if sink.op == "maximum" else 1)
    if sink.op in ("store", "dots"):
        return [(num_edges, sink.width if sink.op == "store" else sink.rows)]
    return [(sink.rows, sink.width)]
