"""`AggregateKernels` in Triton. Each program is printed as a kernel, which is compiled once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphfuse._graph.structure import Adjacency
from graphfuse._ops.aggregate.message.program import SINKS, Program, output_shapes

from ..core import runtime
from ..core.config import VECTOR_BYTES, Tuning
from ..dropout.epilogue import mask_arguments
from ..graph import csr_and_weights
from ..graph.walk import Walk, deal
from .printer import Grid, kernel_for

_TOTALS = ("total", "outer", "scatter")
_REGISTERS = 96  # of a thread, for the tiles that live as long as the edge loop
_MOST_THREADS = 512


def _count_held(program: Program) -> int:
    """The tiles that live as long as the edge loop: matrices, constants and sums."""
    return sum(one.rows for one in program if one.op in ("project", "constant", *SINKS))


def accepts(program: Program, has_backward: bool) -> bool:
    """A lane holds whole rows, and in backward a sum for each row of every matrix and table."""
    if (grid := Grid.of(program)) is None:
        return False
    operations = {one.op for one in program}
    # The compiler may add up a sum in another order for backward, which then would find no ties.
    if has_backward and {"sum", "maximum"} <= operations:
        return False
    held = 2 * _count_held(program) + sum(one.rows for one in program if one.op == "look_up")
    heads, columns = grid.padded
    return held * -(-heads * columns // _MOST_THREADS) <= _REGISTERS


def _tile(program: Program, num_places: int, itemsize: int, tuning: Tuning) -> dict[str, int]:
    grid = Grid.of(program)
    assert grid is not None
    elements, per_thread = grid.padded[0] * grid.padded[1], VECTOR_BYTES // itemsize
    while per_thread > 1 and per_thread * itemsize // 4 * _count_held(program) > _REGISTERS:
        per_thread //= 2
    # One warp to a program if a row allows it, so that a sum over columns needs no barrier.
    threads = min(max(elements // per_thread, tuning.warp_size), _MOST_THREADS)
    rows = min(
        max(max(threads, tuning.head_threads) * per_thread // elements, 1), tuning.gather_rows
    )
    rows = min(rows, 1 << (num_places - 1).bit_length()) if tuning.fit else rows
    return {
        "ROWS": rows,
        "NEIGHBOURS": min(tuning.neighbours, 2),
        "num_warps": threads // tuning.warp_size,
    }


def run(
    program: Program,
    adjacency: Adjacency,
    by_source: bool,
    operands: Sequence[Tensor | None],
    dtype: torch.dtype,
) -> list[Tensor]:
    (layout, _), edges = csr_and_weights(adjacency, by_source), adjacency.structure.edges
    kernel, tuning = (
        kernel_for(program, by_source, dtype == torch.float64),
        runtime.tuning_on(edges.device),
    )
    sinks = {index: one for index, one in enumerate(program) if one.op in SINKS}
    # Without fused multiply-adds, backward forms the very messages that forward compared.
    shared: dict[str, object] = {"edge_ids": layout.edge_ids, "enable_fp_fusion": False}
    shared |= {f"p{place}": x for place, x in enumerate(operands) if x is not None}
    for index, one in enumerate(program):
        if one.op == "mask":
            mask = mask_arguments(one.value, operands[one.operands[0]], edges.device)
            shared[f"p{one.operands[0]}"] = mask["seed"]
            shared |= {f"{name}{index}": mask[name] for name in ("host_seed", "threshold")}

    def launch(walk: Walk, earlier: dict[int, list[Tensor]]) -> dict[int, list[Tensor]]:
        """Each sink's outputs. `earlier` has those of the walk of pieces, if there was one."""
        tile = _tile(program, walk.num_places, dtype.itemsize, tuning)
        keeps_totals = any(one.op in _TOTALS for one in sinks.values())
        most = tuning.total_programs if keeps_totals else tuning.launch_programs
        programs, arguments = deal(walk, tile["ROWS"], most)
        outputs = {}
        for index, one in sinks.items():
            shapes = output_shapes(one, walk.num_places, edges.shape[1])
            if one.op in ("store", "dots") and earlier:  # each walk fills in its own edges
                outputs[index] = earlier[index]
            else:
                parts = (programs,) if one.op in _TOTALS else ()
                outputs[index] = [edges.new_empty(*parts, *x, dtype=dtype) for x in shapes]
            arguments |= zip((f"out{index}", f"out_ties{index}"), outputs[index], strict=False)
            if one.op in ("add_up", "maximum"):
                pieces = earlier.get(index, [None] * len(shapes))
                arguments |= zip((f"pieces{index}", f"piece_ties{index}"), pieces, strict=False)
        runtime.launch(kernel, (programs, 1), edges.device, **shared, **arguments, **tile)
        return outputs

    of_pieces = {} if layout.pieces is None else launch(layout.pieces, {})
    outputs = launch(layout.rows, of_pieces)
    for index, one in sinks.items():
        if one.op in _TOTALS:
            parts = [*outputs[index], *of_pieces.get(index, ())]
            outputs[index] = [torch.cat(parts).sum(0, dtype=torch.float64).to(dtype)]
    return [x for own in outputs.values() for x in own]
