"""Two combines for the edge loop: a maximum with its count of ties, and its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..core.edge_loop import Tiles, split_ways
from ..core.tiles import load_rows


class Candidates(NamedTuple):
    """An item with the far end j offers sign * x[j] * its label, counts[j] times or else once."""

    x: tl.tensor
    counts: tl.tensor
    sign: tl.tensor
    column: tl.tensor  # [1, C]
    STRIDE: tl.constexpr


@triton.jit
def read_candidate(of: Candidates, j: tl.tensor, weight: tl.tensor, live: tl.tensor) -> "Tiles":
    value = load_rows(of.x, j, live, of.column, of.STRIDE) * of.sign
    if weight is not None:
        value *= weight.to(value.dtype)[:, None]
    if of.counts is not None:
        count = load_rows(of.counts, j, live, of.column, of.STRIDE)
    else:
        count = live.to(value.dtype)[:, None]
    return value, count, live


@triton.jit
def add_candidates(state: "Tiles", operands: Candidates, candidates: "Tiles") -> "Tiles":
    """The state is the peak and its ties.

    A NaN goes to the ties, which are only multiplied and added to, and so keep it.
    """
    peak, ties = state
    for n in tl.static_range(len(candidates)):
        value, count, live = candidates[n]
        value = tl.where(live[:, None], value, peak)
        is_higher = value > peak
        part = tl.where(value < peak, 0.0, tl.where(value == value, 1.0, value))
        ties = ties * tl.where(is_higher, 0.0, 1.0) + count * part
        peak = tl.where(is_higher, value, peak)
    return peak, ties


@triton.jit
def merge_ways(state: "Tiles", WAYS: tl.constexpr) -> "Tiles":
    """Each row's peak and ties, from those of its ways."""
    peak, ties = state
    if WAYS > 1:
        peaks = split_ways(peak, WAYS)
        peak = tl.max(peaks, 0)
        ties = tl.sum(split_ways(ties, WAYS) * (peaks == peak[None, :, :]).to(ties.dtype), 0)
    return peak, ties


class Shares(NamedTuple):
    """An edge to the target i gets shares[i] * its label, where its message ties with peaks[i]."""

    own: tl.tensor  # [R, C]: sign * x at each lane's source
    peaks: tl.tensor
    shares: tl.tensor
    column: tl.tensor  # [1, C]
    STRIDE: tl.constexpr


@triton.jit
def read_share(of: Shares, i: tl.tensor, weight: tl.tensor, live: tl.tensor) -> tl.tensor:
    message, share = of.own, load_rows(of.shares, i, live, of.column, of.STRIDE)
    if weight is not None:
        factor = weight.to(message.dtype)[:, None]
        message, share = message * factor, share * factor
    return tl.where(message < load_rows(of.peaks, i, live, of.column, of.STRIDE), 0.0, share)
