"""The device functions that printed kernels call. A tile is [R, H, C]: lanes, heads and columns."""

import triton
import triton.language as tl

from ..core.edge_loop import Tiles
from ..dropout.epilogue import expm1


@triton.jit
def by_lane(x: tl.tensor) -> tl.tensor:
    return x[:, None, None]


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    excess = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, excess, -excess) / (2 + excess)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    kept = (1 + x) - 1  # x / kept undoes the rounding of the sum
    return tl.where(kept == 0, x, tl.log(1 + x) * tl.where(kept == x, 1.0, x / kept))


@triton.jit
def offer(peak: tl.tensor, ties: tl.tensor, value: tl.tensor, count: tl.tensor) -> "Tiles":
    """Takes in a value that occurs `count` times. A NaN becomes the peak, and stays."""
    ties = tl.where(value > peak, count, tl.where(value == peak, ties + count, ties))
    return tl.where((value > peak) | (value != value), value, peak), ties


@triton.jit
def read_piece(table: "Tiles", piece: tl.tensor, _: None, live: tl.tensor) -> "Tiles":
    """`table` has the pointers to a hub's values and ties, the columns, their mask and count."""
    values, ties, column, inside, width = table
    at, mask = by_lane(piece.to(tl.int64)) * width + column, by_lane(live) & inside
    return tl.load(values + at, mask, 0.0), tl.load(ties + at, mask, 0.0), mask


@triton.jit
def add_piece(total: tl.tensor, _: "Tiles", reads: "Tiles") -> tl.tensor:
    return total + reads[0][0].to(tl.float64)


@triton.jit
def offer_piece(state: "Tiles", _: "Tiles", reads: "Tiles") -> "Tiles":
    value, count, mask = reads[0]
    return offer(state[0], state[1], tl.where(mask, value, -float("inf")), count)
