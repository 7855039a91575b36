"""A program as the source of a Triton kernel, whose combine goes into the one edge loop.

A value of any width is a tile [R, H, C] in which the axes that it lacks have size 1. So `repeat` is
free, and there may be at most two widths besides 1. `v<i>` is the value of instruction i, and
`p<k>` the pointer to operand k.
"""

import functools
import linecache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from graphfuse._ops.aggregate.message.program import SINKS, Instruction, Program, invariants

from ..core import runtime
from ..core.edge_loop import fold
from ..dropout import epilogue
from ..graph import walk
from . import device

_EXPRESSIONS = {
    "negate": "-{0}",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    **{name: f"tl.{name}({{0}})" for name in ("exp", "log", "sqrt")},
    **{name: f"{name}({{0}})" for name in ("expm1", "log1p", "sigmoid", "tanh", "normal_cdf")},
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "less": "({0} < {1}).to({0}.dtype)",
    "equal": "({0} == {1}).to({0}.dtype)",
    "gate": "tl.where({1} <= 0, 0.0, {0})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "repeat": "{0}",
}
_SCOPE = {
    **vars(device),
    **{name: getattr(epilogue, name) for name in ("normal_cdf", "drop", "load_mask")},
    **{name: getattr(walk, name) for name in ("first_position", "locate")},
    "fold": fold,
    "triton": triton,
    "tl": tl,
}
_WALK = ("neighbours", "edge_bounds", "piece_bounds", "owners", "order", "shares", "edge_ids")
_SOURCE = """
@triton.jit
def read(operands, other, edge, live):
    {shared}, = operands
    other, edge, live = by_lane(other.to(tl.int64)), by_lane(edge.to(tl.int64)), by_lane(live)
    {by_edge}
    return {read},


@triton.jit
def add(state, operands, reads):
    {state}, = state
    for number in tl.static_range(len(reads)):
        {read}, = reads[number]
        {add}
    return {state},


def run_program(
    {parameters},
    num_places: tl.int64, num_shares: tl.int64, taken: tl.int64, piece: tl.int32,
    ROWS: tl.constexpr, NEIGHBOURS: tl.constexpr,
):
    head = tl.arange(0, {padded_heads})[None, :, None]
    within = tl.arange(0, {padded_columns})[None, None, :]
    {once}
    first = first_position(tl.program_id(0), shares, num_shares, taken, ROWS)
    end = first_position(tl.program_id(0) + 1, shares, num_shares, taken, ROWS)
    while first < end:
        position = first + tl.arange(0, ROWS)
        is_place = position < num_places
        place = locate(position, is_place, edge_bounds, piece, piece_bounds, owners, order)
        node, row = by_lane(place.node.to(tl.int64)), by_lane(place.row.to(tl.int64))
        live = by_lane(is_place)
        {by_node}
        {state}, = fold(
            ({state},), ({shared},), read, add, place.edges, NEIGHBOURS, 1, neighbours, edge_ids
        )
        {after_node}
        first += ROWS
    {at_the_end}
"""
_INDENTS = {"by_edge": 1, "add": 2, "once": 1, "by_node": 2, "after_node": 2, "at_the_end": 1}


class Grid(NamedTuple):
    heads: int
    columns: int

    @staticmethod
    def of(program: Program) -> "Grid | None":
        *heads, widest = sorted({one.width for one in program} - {1}) or [1]
        if len(heads) > 1 or (heads and widest % heads[0]):
            return None
        return Grid(heads[0], widest // heads[0]) if heads else Grid(1, widest)

    @property
    def padded(self) -> tuple[int, int]:
        return triton.next_power_of_2(self.heads), triton.next_power_of_2(self.columns)


@functools.lru_cache(maxsize=256)
def kernel_for(program: Program, by_source: bool, is_double: bool) -> Any:
    source = _Printer(program, by_source, is_double).source()
    # Triton reads a function's source, which it finds in this cache.
    name = f"<graphfuse program {abs(hash(source)):x}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {**_SCOPE, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    function = scope["run_program"]
    tables = [
        x for x, kind in function.__annotations__.items() if kind is tl.tensor and x[-1].isdigit()
    ]
    return runtime.kernel(*tables)(function)


class _Printer:
    def __init__(self, program: Program, by_source: bool, is_double: bool) -> None:
        self._program, self._real = program, "tl.float64" if is_double else "tl.float32"
        self._own, self._is_invariant = "source" if by_source else "target", invariants(program)
        grid = Grid.of(program)
        assert grid is not None
        self._grid = grid
        self._lines: dict[str, list[str]] = {part: [] for part in _INDENTS}
        operands = sorted({place for one in program for place in one.operands})
        self._pointers = [f"p{place}" for place in operands]
        self._numbers: list[str] = []
        self._shared, self._read = list(self._pointers), ["live"]
        self._state: list[str] = []

    def source(self) -> str:
        heads, columns = self._grid
        for width in {one.width for one in self._program}:
            column, inside = "head", f"head < {heads}"
            if width == 1:
                column, inside = "tl.full((1, 1, 1), 0, tl.int32)", "tl.full((1, 1, 1), 1, tl.int1)"
            elif width == heads * columns:
                column, inside = f"head * {columns} + within", f"({inside}) & (within < {columns})"
            self._once(f"column{width}", column)
            self._once(f"inside{width}", inside)
        for index, one in enumerate(self._program):
            (self._sink if one.op in SINKS else self._value)(index, one)
        if not self._state:  # the edge loop must carry something
            self._state = ["nothing"]
            self._lines["once"].append("nothing = tl.full((1,), 0, tl.int32)")
        parameters = [f"{name}: tl.tensor" for name in (*self._pointers, *_WALK)] + self._numbers
        lists = {"shared": self._shared, "read": self._read, "state": self._state}
        return _SOURCE.format(
            **{part: ("\n" + "    " * _INDENTS[part]).join(x) for part, x in self._lines.items()},
            **{part: ", ".join(dict.fromkeys(names)) for part, names in lists.items()},
            parameters=", ".join(parameters),
            padded_heads=self._grid.padded[0],
            padded_columns=self._grid.padded[1],
        )

    def _once(self, name: str, expression: str, part: str = "once") -> None:
        """What is computed outside the edge loop, and handed into it."""
        self._lines[part].append(f"{name} = {expression}")
        self._shared.append(name)

    def _load(self, pointer: str, row: str, width: int, live: str = "live & ") -> str:
        return f"tl.load({pointer} + {row} * {width} + column{width}, {live}inside{width}, 0.0)"

    def _store(self, pointer: str, row: str, width: int, value: str, live: str = "live & ") -> str:
        return (
            f"tl.store({pointer} + {row} * {width} + column{width}, {value}, {live}inside{width})"
        )

    def _sum(self, value: str, width: int, to_width: int) -> str:
        total = f"tl.where(inside{width}, {value}, 0.0)"
        for axis in (2, 1) if to_width == 1 else (2,):
            total = f"tl.sum({total}, {axis}, keep_dims=True)"
        return total

    def _feature(self, one: Instruction, feature: int) -> str:
        return f"tl.load(p{one.operands[0]} + edge * {one.rows} + {feature}, live, 0.0)"

    def _matrix_row(self, place: int, row: int, width: int) -> str:
        """A projection's matrix stays in registers."""
        if (name := f"p{place}_row{row}") not in self._shared:
            self._once(name, self._load(f"p{place}", str(row), width, ""))
        return name

    def _value(self, index: int, one: Instruction) -> None:
        name, width, args = f"v{index}", one.width, [f"v{arg}" for arg in one.args]
        pointer = f"p{one.operands[0]}" if one.operands else ""
        if one.op == self._own:
            return self._once(name, self._load(pointer, "node", width), "by_node")
        if one.op in ("source", "target", "edge"):
            value = self._load(pointer, "edge" if one.op == "edge" else "other", width)
        elif one.op == "constant":
            value = self._load(pointer, "0", width, "")
        elif one.op == "literal":
            value = f"tl.full((1, 1, 1), {float(one.value)!r}, {self._real})"
        elif one.op == "mask":
            self._numbers += [f"host_seed{index}: tl.int64", f"threshold{index}: tl.int32"]
            self._once(
                f"mask{index}", f"load_mask({pointer}, host_seed{index}, threshold{index}, 1.0)"
            )
            ones = f"tl.full((1, 1, 1), 1.0, {self._real})"
            value = f"drop({ones}, edge * {width} + column{width}, mask{index})"
        elif one.op == "look_up":
            value = self._load(pointer, f"{args[0]}.to(tl.int64)", width)
        elif one.op == "project":
            value = args[0]
            for feature in range(one.rows):
                row = self._matrix_row(one.operands[1], feature, width)
                self._lines["by_edge"].append(
                    f"{name} = tl.fma({self._feature(one, feature)}, {row}, {value})"
                )
                value = name
        elif one.op == "sum":
            value = self._sum(args[0], self._program[one.args[0]].width, width)
        else:
            value = _EXPRESSIONS[one.op].format(*args)
        if self._is_invariant[index]:
            self._once(name, value)
        else:
            self._lines["by_edge"].append(f"{name} = {value}")

    def _zeros(self, width: int, value: str = "0.0", real: str | None = None) -> str:
        heads, columns = self._grid.padded
        is_whole = width == self._grid.heads * self._grid.columns
        shape = (1, 1) if width == 1 else (heads, columns if is_whole else 1)
        return f"tl.full((ROWS, {shape[0]}, {shape[1]}), {value}, {real or self._real})"

    def _sink(self, index: int, one: Instruction) -> None:
        out, value, width = f"out{index}", f"v{one.args[0]}", one.width
        self._pointers.append(out)
        if one.op == "store":
            self._shared.append(out)
            self._lines["by_edge"].append(self._store(out, "edge", width, value))
        elif one.op == "dots":
            self._shared.append(out)
            for feature in range(one.rows):
                dot = self._sum(
                    f"{value} * {self._matrix_row(one.operands[0], feature, width)}", width, 1
                )
                self._lines["by_edge"].append(
                    f"tl.store({out} + edge * {one.rows} + {feature}, {dot}, live)"
                )
        else:
            self._read.append(value)
            (self._node_sink if one.op in ("add_up", "maximum") else self._total_sink)(index, one)

    def _node_sink(self, index: int, one: Instruction) -> None:
        """A walk of pieces writes to `out`. The walk of rows then finds those in `pieces`."""
        lines, value, width = self._lines, f"v{one.args[0]}", one.width
        state, ties, pieces = f"state{index}", f"ties{index}", f"pieces{index}"
        is_sum = one.op == "add_up"
        second = pieces if is_sum else f"piece_ties{index}"
        table = (
            f"({pieces}, {second}, column{width}, inside{width}, tl.full((), {width}, tl.int64))"
        )
        if is_sum:
            self._pointers.append(pieces)
            self._state.append(state)
            lines["by_node"].append(f"{state} = {self._zeros(width)}")
            lines["add"].append(f"{state} += tl.where(live, {value}, 0.0)")
            merged = (
                f"fold({state}.to(tl.float64), {table}, read_piece, add_piece, place.pieces, 1, 1)"
            )
            merge = f"{state} = {merged}.to({self._real})"
        else:
            self._pointers += [f"out_ties{index}", pieces, second]
            self._state += [state, ties]
            lowest = "-float('inf')"
            lines["by_node"] += [
                f"{state} = {self._zeros(width, lowest)}",
                f"{ties} = {self._zeros(width)}",
            ]
            offered = f"tl.where(live, {value}, {lowest}), live.to({self._real})"
            lines["add"].append(f"{state}, {ties} = offer({state}, {ties}, {offered})")
            merged = (
                f"fold(({state}, {ties}), {table}, read_piece, offer_piece, place.pieces, 1, 1)"
            )
            merge = f"{state}, {ties} = {merged}"
        lines["after_node"] += [f"if {pieces} is not None:", f"    {merge}"]
        lines["after_node"].append(self._store(f"out{index}", "row", width, state))
        if not is_sum:
            lines["after_node"].append(self._store(f"out_ties{index}", "row", width, ties))

    def _total_sink(self, index: int, one: Instruction) -> None:
        """Each lane keeps its own sums, and each program writes the sums over its lanes."""
        lines, value = self._lines, f"v{one.args[0]}"
        for row in range(one.rows):
            state, term, live = f"state{index}_{row}", value, "live"
            if one.op == "outer":
                lines["by_edge"].append(f"feature{index}_{row} = {self._feature(one, row)}")
                self._read.append(f"feature{index}_{row}")
                term = f"feature{index}_{row} * {value}"
            elif one.op == "scatter":
                self._read.append(f"v{one.args[1]}")
                live = f"live & (v{one.args[1]} == {row})"
            self._state.append(state)
            lines["once"].append(f"{state} = {self._zeros(one.width)}")
            lines["add"].append(f"{state} += tl.where({live}, {term}, 0.0)")
            place = f"(tl.program_id(0).to(tl.int64) * {one.rows} + {row})"
            total = f"tl.sum({state}, 0, keep_dims=True)"
            lines["at_the_end"].append(self._store(f"out{index}", place, one.width, total, ""))
