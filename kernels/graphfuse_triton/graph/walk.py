"""Which edges each lane takes, and the one scheme for hubs.

A long row starts with pieces of one length, and keeps the rest of its edges. Every op first walks
the pieces, if there are any, and leaves each piece's state in scratch memory. It then walks the
rows, and each row adds its pieces' states, in order, to that of its own edges.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..core.edge_loop import Tiles


class Walk(NamedTuple):
    """What one launch visits: a layout's rows, or their pieces. Kernels take it by these names."""

    num_places: int  # the rows or the pieces
    neighbours: Tensor  # int32 [E]: the far end of each edge, row by row
    edge_bounds: Tensor  # int32 [T + 1]
    piece: int  # the edges in a piece
    piece_bounds: Tensor | None = None  # int32 [T + 1], if any row is cut
    owners: Tensor | None = None  # int32 [pieces]: each piece's row. Only a walk of pieces has it.
    # int32 [T]: the rows by falling length within windows, so that those of a tile are alike
    order: Tensor | None = None
    shares: Tensor | None = None  # int32 [U + 1]: cuts `order` into U parts of about equal work


def deal(walk: Walk, height: int, most_programs: int) -> tuple[int, dict[str, Tensor | int | None]]:
    """The number of programs, for tiles of `height` places; and what their kernel is told."""
    num_shares = walk.num_places if walk.shares is None else walk.shares.shape[0] - 1
    taken = height * -(-num_shares // (height * most_programs))
    return -(-num_shares // taken), {**walk._asdict(), "num_shares": num_shares, "taken": taken}


@triton.jit
def first_position(
    program: tl.tensor,
    shares: tl.tensor,
    num_shares: tl.tensor,
    taken: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """Where a program's tiles begin, when each program has `taken` shares of the places."""
    position = tl.minimum(program.to(tl.int64) * taken, num_shares)
    if shares is not None:
        position = tl.load(shares + position).to(tl.int64)
    return (position + HEIGHT - 1) // HEIGHT * HEIGHT


class Place(NamedTuple):
    """What the lanes at some positions of a walk have to do. Each tile is [R]."""

    node: tl.tensor  # whose edges these are
    row: tl.tensor  # of the result: the node's, or in a walk of pieces the piece's
    edges: Tiles  # the stretch of `neighbours`
    pieces: Tiles  # the stretch of the pieces' states to add


@triton.jit
def locate(
    position: tl.tensor,
    live: tl.tensor,
    edge_bounds: tl.tensor,
    piece: tl.tensor,
    piece_bounds: tl.tensor,
    owners: tl.tensor,
    order: tl.tensor,
) -> Place:
    row = position.to(tl.int32) if order is None else tl.load(order + position, live, 0)
    node = row if owners is None else tl.load(owners + position, live, 0)
    start = tl.load(edge_bounds + node, live, 0)
    first_piece = tl.full(row.shape, 0, tl.int32)
    num_pieces = first_piece
    if piece_bounds is not None:
        first_piece = tl.load(piece_bounds + node, live, 0)
    if owners is not None:
        start, length = start + (row - first_piece) * piece, tl.where(live, piece, 0)
    else:
        if piece_bounds is not None:
            num_pieces = tl.load(piece_bounds + node + 1, live, 0) - first_piece
            start += num_pieces * piece
        length = tl.load(edge_bounds + node + 1, live, 0) - start
    return Place(node, row, (start, length), (first_piece, num_pieces))
