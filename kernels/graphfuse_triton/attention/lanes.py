"""How a grid's programs share the heads and the places of a walk."""

import triton
import triton.language as tl
from torch import Tensor

from ..core import runtime
from ..graph.walk import Walk, deal, first_position
from .config import HeadTile


def deal_lanes(
    walk: Walk, tile: HeadTile, heads: int, keeps_sums: bool = False
) -> tuple[int, int, dict[str, Tensor | int | None]]:
    """The programs for each block of heads, the number of blocks, and what the kernel is told.

    Programs that each keep sums for a weight's gradient are fewer, which bounds that memory.
    """
    tuning, blocks = runtime.tuning_on(walk.edge_bounds.device), -(-heads // tile.heads)
    in_all = tuning.head_programs if keeps_sums else tuning.launch_programs
    programs, dealt = deal(walk, tile.nodes, max(1, min(tuning.head_programs, in_all // blocks)))
    shape = {"WAYS": tile.ways, "NODES": tile.nodes, "BLOCK": tile.heads}
    return programs, blocks, dealt | shape | {"NEIGHBOURS": tile.neighbours, "programs": programs}


@triton.jit
def my_lanes(
    programs: tl.tensor, NODES: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's place within a tile, and its head.

    The grid finishes one block of heads before the next, whose columns can then stay in L2.
    """
    lane = tl.arange(0, NODES * BLOCK)
    return lane // BLOCK, tl.program_id(0) // programs * BLOCK + lane % BLOCK


@triton.jit
def my_positions(
    programs: tl.tensor,
    shares: tl.tensor,
    num_shares: tl.tensor,
    taken: tl.tensor,
    NODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first position of this program, and that of the next."""
    program = tl.program_id(0) % programs
    first = first_position(program, shares, num_shares, taken, NODES)
    return first, first_position(program + 1, shares, num_shares, taken, NODES)
