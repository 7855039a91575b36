"""Which edges each lane takes.

One launch walks the pieces of long rows and what is left of every row. A lane that has only a part
of its row writes to scratch memory, and a small second launch combines each hub's parts in order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfuse._graph.structure import Adjacency

from ..core import runtime
from ..core.runs import first_position
from ..graph import laid_out
from ..graph.layout import Csr
from .config import HeadTile


class Stretches(NamedTuple):
    """Stretch n is the items from starts[n] up to ends[n], which belong to nodes[n]."""

    starts: Tensor
    ends: Tensor
    nodes: Tensor | None = None  # None for n itself
    shares: Tensor | None = None  # as in `RowOrder`


class Walk(NamedTuple):
    layout: Csr
    edges: Stretches
    parts: Tensor | None = None  # for each stretch, its row of scratch; -1 if it is a whole row
    hubs: Stretches | None = None  # of rows of scratch; one for each piece, so most are empty

    @property
    def num_parts(self) -> int:
        return 2 * self.layout.lengths.num_pieces


def walk_of(adjacency: Adjacency, transposed: bool) -> Walk:
    """Never waits for the device."""
    layout, _ = laid_out(Adjacency.of(adjacency.structure), transposed)
    return adjacency.structure.memo.remember(("triton walk", transposed), lambda: _build(layout))


def _build(layout: Csr) -> Walk:
    order, shares = layout.row_order or (None, None)

    def in_order(per_row: Tensor) -> Tensor:
        return per_row if order is None else per_row.index_select(0, order)

    starts, ends = layout.edge_bounds[:-1], layout.edge_bounds[1:]
    if layout.piece_bounds is None or layout.skipped is None:
        return Walk(layout, Stretches(in_order(starts), in_order(ends), order, shares))

    # A row with the pieces from a up to b has the parts from 2 a to a + b, the last for its rest.
    *_, length, num_pieces = layout.lengths
    a, b = layout.piece_bounds[:-1], layout.piece_bounds[1:]
    piece, row = (torch.arange(n, dtype=a.dtype, device=a.device) for n in (num_pieces, len(a)))
    hub = torch.searchsorted(b, piece, right=True, out_int32=True)
    rests = [starts.add(b - a, alpha=length), ends, row, (a + b).masked_fill_(a == b, -1)]
    first, last = (x.index_select(0, hub) for x in (a, b))
    piece_starts, part = layout.skipped.add(piece, alpha=length), first + piece
    pieces = [piece_starts, piece_starts + length, hub, part]
    starts, ends, nodes, parts = (
        torch.cat([x, in_order(y)]) for x, y in zip(pieces, rests, strict=True)
    )
    shares = None if shares is None else torch.cat([piece, shares + num_pieces])
    hubs = Stretches(part, (first + last + 1).where(piece == first, part), hub)
    return Walk(layout, Stretches(starts, ends, nodes, shares), parts, hubs)


def deal(
    stretches: Stretches, tile: HeadTile, heads: int, keeps_sums: bool = False
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid, and the arguments of `my_lanes`, `my_stretches` and `locate`.

    Programs that each keep sums for a weight's gradient are fewer, which bounds that memory.
    """
    tuning, blocks = runtime.tuning_on(stretches.starts.device), -(-heads // tile.heads)
    count, shares = stretches.starts.shape[0], stretches.shares
    num_shares = count if shares is None else shares.shape[0] - 1
    in_all = tuning.head_programs if keeps_sums else tuning.launch_programs
    most = max(1, min(tuning.head_programs, in_all // blocks))
    taken = tile.nodes * -(-num_shares // (tile.nodes * most))
    programs = -(-num_shares // taken)
    return (programs * blocks, 1), {
        **stretches._asdict(),
        "num_stretches": count,
        "num_shares": num_shares,
        "taken": taken,
        "programs": programs,
        "WAYS": tile.ways,
        "NODES": tile.nodes,
        "BLOCK": tile.heads,
        "NEIGHBOURS": tile.neighbours,
    }


@triton.jit
def my_lanes(
    programs: tl.tensor, WAYS: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's way, place among the tile's nodes, and head.

    The grid finishes one block of heads before the next, whose columns can then stay in L2.
    """
    lane = tl.arange(0, WAYS * NODES * BLOCK)
    head = tl.program_id(0) // programs * BLOCK + lane % BLOCK
    return lane // (NODES * BLOCK), lane // BLOCK % NODES, head


@triton.jit
def my_stretches(
    programs: tl.tensor,
    shares: tl.tensor,
    num_shares: tl.tensor,
    taken: tl.tensor,
    NODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    program = tl.program_id(0) % programs
    first = first_position(program, shares, num_shares, taken, NODES)
    return first, first_position(program + 1, shares, num_shares, taken, NODES)


@triton.jit
def locate(
    stretch: tl.tensor,
    exists: tl.tensor,
    way: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    nodes: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's node, its first item, and how far it is from there to the end."""
    node = stretch if nodes is None else tl.load(nodes + stretch, exists, 0).to(tl.int64)
    start = tl.load(starts + stretch, exists, 0)
    return node, start + way, tl.load(ends + stretch, exists, 0) - start - way


@triton.jit
def read_edge(
    neighbours: tl.tensor,
    edge_ids: tl.tensor,
    slot: tl.tensor,
    AHEAD: tl.constexpr,
    live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """An edge's other end, and given `edge_ids`, where it stood in the caller's list."""
    other = tl.load(neighbours + slot + AHEAD, live, 0).to(tl.int64)
    edge = other if edge_ids is None else tl.load(edge_ids + slot + AHEAD, live, 0)
    return other, edge.to(tl.int64)


@triton.jit
def over_ways(x: tl.tensor, WAYS: tl.constexpr, MAXIMUM: tl.constexpr = False) -> tl.tensor:
    """Gives every way the sum or maximum over all ways, for x of shape [R] or [R, C]."""
    if WAYS > 1:
        ways = tl.reshape(x, (WAYS, x.numel // WAYS))
        combined = tl.max(ways, 0) if MAXIMUM else tl.sum(ways, 0)
        x = tl.reshape(tl.broadcast_to(combined[None, :], ways.shape), x.shape)
    return x
