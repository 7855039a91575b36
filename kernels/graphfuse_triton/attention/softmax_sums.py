"""The combines of an online softmax: each lane rescales its sums as its peak rises."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..core.edge_loop import Tiles, add_ways, by_way, split_ways
from ..core.tiles import load_rows, store_rows
from ..dropout.epilogue import drop
from .edges import Scoring, add_edge_term, add_product, load_source, remains, score_of


class Sums(NamedTuple):
    """With w = exp(score - peak). Those marked `up` take only positive scores, for the tilt."""

    peak: tl.tensor  # [R]
    total: tl.tensor  # [R]: of w
    weighted: tl.tensor  # [R, C]: of w k m
    total_up: tl.tensor
    weighted_up: tl.tensor


@triton.jit
def no_sums(zero: tl.tensor, COLUMNS: tl.constexpr) -> Sums:
    """The peak starts finite, so that a score of -inf has a weight of 0 and not NaN."""
    LARGEST: tl.constexpr = 1.7976931348623157e308 if zero.dtype == tl.float64 else 3.4028234e38
    zeros = tl.full((zero.shape[0], COLUMNS), 0, zero.dtype)
    return Sums(zero - tl.full((), LARGEST, zero.dtype), zero, zeros, zero, zeros)


@triton.jit
def summed_in(sums: Sums, DTYPE: tl.constexpr) -> Sums:
    """The peak keeps its dtype, since it is not a sum."""
    peak, total, weighted, total_up, weighted_up = sums
    return Sums(
        peak, total.to(DTYPE), weighted.to(DTYPE), total_up.to(DTYPE), weighted_up.to(DTYPE)
    )


@triton.jit
def _rescaled(sums: Sums, higher: tl.tensor) -> Sums:
    peak, total, weighted, total_up, weighted_up = sums
    by = tl.exp(peak - higher)
    return Sums(
        higher, total * by, weighted * by[:, None], total_up * by, weighted_up * by[:, None]
    )


@triton.jit
def merge_ways(sums: Sums, WAYS: tl.constexpr) -> Sums:
    if WAYS > 1:
        peak = tl.max(split_ways(sums.peak, WAYS), 0)
        _, total, weighted, total_up, weighted_up = _rescaled(sums, by_way(peak, WAYS))
        total, weighted = add_ways(total, WAYS), add_ways(weighted, WAYS)
        sums = Sums(peak, total, weighted, add_ways(total_up, WAYS), add_ways(weighted_up, WAYS))
    return sums


class Edges(NamedTuple):
    """For a target's edges, which are labelled with their ids if anything needs one."""

    scoring: Scoring
    b: tl.tensor  # the target's operand
    scores: tl.tensor  # where to store them, if they are wanted
    TILTS: tl.constexpr


@triton.jit
def read_edge(of: Edges, source: tl.tensor, edge: tl.tensor, live: tl.tensor) -> "Tiles":
    edge = source if edge is None else edge  # unused, but a result cannot hold None
    return load_source(of.scoring, source, live), edge.to(tl.int64), live


@triton.jit
def add_edges(sums: Sums, of: Edges, reads: "Tiles") -> Sums:
    scored = []
    higher = sums.peak
    for n in tl.static_range(len(reads)):
        at_source, edge, live = reads[n]
        message, a = add_edge_term(of.scoring, at_source, edge, live)
        score = score_of(of.scoring, a, of.b)[0]
        score = tl.where(remains(of.scoring, edge, live), score, float("-inf"))
        higher = tl.maximum(higher, score)
        scored += [(message, a, score, edge * of.scoring.HEADS + of.scoring.head, live)]

    peak, total, weighted, total_up, weighted_up = _rescaled(sums, higher)
    for n in tl.static_range(len(reads)):
        message, a, score, at_edge, live = scored[n]
        power = tl.exp(score - peak)
        weight = power if of.scoring.mask is None else drop(power, at_edge, of.scoring.mask)
        total, weighted = total + power, add_product(weighted, weight, message)
        if of.TILTS:
            is_up = a + of.b > 0
            total_up += tl.where(is_up, power, 0.0)
            weighted_up = add_product(weighted_up, tl.where(is_up, weight, 0.0), message)
        if of.scores is not None:
            tl.store(of.scores + at_edge, score, live)
    return Sums(peak, total, weighted, total_up, weighted_up)


class Pieces(NamedTuple):
    """Where the Sums of hubs' pieces are kept between the two walks."""

    numbers: tl.tensor  # [pieces, H, 3]: peak, total and total_up
    weighted: tl.tensor  # [pieces, H, PADDED]
    weighted_up: tl.tensor  # likewise, or None without a tilt
    head: tl.tensor
    column: tl.tensor
    HEADS: tl.constexpr
    PADDED: tl.constexpr


@triton.jit
def store_piece(to: Pieces, piece: tl.tensor, live: tl.tensor, sums: Sums) -> None:
    at = piece.to(tl.int64) * to.HEADS + to.head
    tl.store(to.numbers + 3 * at, sums.peak, live)
    tl.store(to.numbers + 3 * at + 1, sums.total, live)
    store_rows(to.weighted, at, live, to.column, sums.weighted, to.PADDED)
    if to.weighted_up is not None:
        tl.store(to.numbers + 3 * at + 2, sums.total_up, live)
        store_rows(to.weighted_up, at, live, to.column, sums.weighted_up, to.PADDED)


@triton.jit
def read_piece(of: Pieces, piece: tl.tensor, label: None, live: tl.tensor) -> Sums:
    at = piece.to(tl.int64) * of.HEADS + of.head
    peak = tl.load(of.numbers + 3 * at, live, float("-inf"))
    total = tl.load(of.numbers + 3 * at + 1, live, 0.0)
    weighted = load_rows(of.weighted, at, live, of.column, of.PADDED)
    total_up, weighted_up = total, weighted  # unused without a tilt
    if of.weighted_up is not None:
        total_up = tl.load(of.numbers + 3 * at + 2, live, 0.0)
        weighted_up = load_rows(of.weighted_up, at, live, of.column, of.PADDED)
    return Sums(peak, total, weighted, total_up, weighted_up)


@triton.jit
def add_piece_sums(sums: Sums, operands: Pieces, pieces: "Tiles") -> Sums:
    higher = sums.peak
    for n in tl.static_range(len(pieces)):
        higher = tl.maximum(higher, pieces[n][0])
    peak, total, weighted, total_up, weighted_up = _rescaled(sums, higher)
    for n in tl.static_range(len(pieces)):
        more = _rescaled(pieces[n], peak)
        total, weighted = total + more.total, weighted + more.weighted
        total_up, weighted_up = total_up + more.total_up, weighted_up + more.weighted_up
    return Sums(peak, total, weighted, total_up, weighted_up)
