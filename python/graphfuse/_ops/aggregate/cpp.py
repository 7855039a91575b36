"""`AggregateKernels` on the CPU: encode the program, allocate its outputs, call csrc/aggregate/."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core import cpp
from ..._core.tensors import empty
from ..._graph.cpp import layout_of
from ..._graph.structure import Adjacency
from .message.program import ELEMENTWISE, OPERATIONS, SINKS, Program, invariants, output_shapes

_aggregate = cpp.kernel("aggregate")
_MOST_TABLE_ELEMENTS = 1 << 16  # each thread keeps a table's gradient, and empties it often


class _Instruction(ctypes.Structure):
    """`Instruction` of csrc/aggregate/api.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("operation", "width", "rows")),
        ("arguments", ctypes.c_int64 * 3),
        ("operands", ctypes.c_int64 * 2),
        *((name, ctypes.c_int64) for name in ("output", "slot", "is_invariant")),
        ("value", ctypes.c_double),
    )


cpp.check_size(_Instruction, "instruction_size")


def accepts(program: Program, has_backward: bool) -> bool:
    return not has_backward or all(
        one.rows * one.width <= _MOST_TABLE_ELEMENTS for one in program if one.op == "look_up"
    )


def run(
    program: Program,
    adjacency: Adjacency,
    by_source: bool,
    operands: Sequence[Tensor | None],
    dtype: torch.dtype,
) -> list[Tensor]:
    structure = adjacency.structure
    num_nodes, num_edges = structure.size[not by_source], structure.edges.shape[1]
    outputs = [
        empty(structure.edges, *shape, dtype=dtype)
        for sink in program
        if sink.op in SINKS
        for shape in output_shapes(sink, num_nodes, num_edges)
    ]
    tensors = (ctypes.c_void_p * (len(operands) + len(outputs)))(
        *map(cpp.address, (*operands, *outputs))
    )
    layout, widest = (
        layout_of(structure, by_source, (0, 0, False), True),
        max(x.width for x in program),
    )
    code = _encoded(program, len(operands))
    _aggregate((num_nodes, widest), dtype, layout, by_source, code, len(program), tensors)
    return outputs


@functools.lru_cache(maxsize=256)
def _encoded(program: Program, first_output: int) -> ctypes.Array[_Instruction]:
    code, output = (_Instruction * len(program))(), first_output
    slots, is_invariant = _slots(program), invariants(program)
    for index, (op, width, args, operands, rows, value) in enumerate(program):
        places = output, slots[index], is_invariant[index]
        code[index] = _Instruction(
            OPERATIONS.index(op), width, rows, args, operands, *places, value
        )
        output += (op in SINKS) + (op == "maximum")
    return code


def _slots(program: Program) -> list[int]:
    """Where each value lies. The fewer slots a tile touches, the more of them stay in L1."""
    last_use = {arg: index for index, one in enumerate(program) for arg in one.args}
    is_invariant, slots = invariants(program), list[int]()
    free: list[int] = []
    for index, one in enumerate(program):
        dying = [
            slots[arg] for arg in set(one.args) if last_use[arg] == index and not is_invariant[arg]
        ]
        if one.op in ELEMENTWISE:  # which may overwrite its arguments
            free, dying = free + dying, []
        reuses = free and not is_invariant[index]
        slots.append(0 if one.op in SINKS else free.pop() if reuses else max(slots, default=-1) + 1)
        free += dying
    return slots
