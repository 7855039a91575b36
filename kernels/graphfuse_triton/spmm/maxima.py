"""The loop of core/gather.py with two other combines: a maximum, and its gradient."""

import triton
import triton.language as tl

from ..core.gather import by_way
from ..core.tiles import load_rows


@triton.jit
def merge_maxima(
    peak: tl.tensor, ties: tl.tensor, value: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The peak and its ties, after `count` more of `value`.

    A NaN goes to `ties`, which is only multiplied and added to, and so keeps it.
    """
    is_higher = value > peak
    part = tl.where(value < peak, 0.0, tl.where(value == value, 1.0, value))
    return tl.where(is_higher, value, peak), ties * tl.where(is_higher, 0.0, 1.0) + count * part


@triton.jit
def gather_maxima(
    zeros: tl.tensor,  # [R, C]
    x: tl.tensor,
    column: tl.tensor,  # [1, C]
    start: tl.tensor,  # [R]
    length: tl.tensor,  # [R]
    STRIDE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
    sign: tl.tensor,
    counts: tl.tensor = None,
    ids: tl.tensor = None,
    weight: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The peak and ties of sign * x[j] * weight[e], j = ids[e], each taken counts[j] times."""
    ROWS: tl.constexpr = zeros.shape[0]
    COLUMNS: tl.constexpr = zeros.shape[1]
    longest = tl.max(length)
    if WAYS > 1:
        start, length = by_way(start, 1, WAYS), by_way(length, -1, WAYS)
    ties = tl.full((WAYS * ROWS, COLUMNS), 0, zeros.dtype)
    peak = tl.full((WAYS * ROWS, COLUMNS), float("-inf"), zeros.dtype)
    done = 0
    while done < longest:
        edge, left = start + done, length - done
        for i in tl.static_range(0, NEIGHBOURS * WAYS, WAYS):
            live = i < left
            source = edge + i
            if ids is not None:
                source = tl.load(ids + edge + i, live, 0)
            value = load_rows(x, source, live, column, STRIDE) * sign
            if weight is not None:
                value *= tl.load(weight + edge + i, live, 0.0).to(value.dtype)[:, None]
            if counts is not None:
                count = load_rows(counts, source, live, column, STRIDE)
            else:
                count = live.to(value.dtype)[:, None]
            peak, ties = merge_maxima(peak, ties, tl.where(live[:, None], value, peak), count)
        done += NEIGHBOURS * WAYS
    if WAYS > 1:
        peaks = tl.reshape(peak, (WAYS, ROWS, COLUMNS))
        peak = tl.max(peaks, 0)
        is_peak = (peaks == peak[None, :, :]).to(zeros.dtype)
        ties = tl.sum(tl.reshape(ties, (WAYS, ROWS, COLUMNS)) * is_peak, 0)
    return peak, ties


@triton.jit
def gather_shares(
    total: tl.tensor,  # [R, C]
    x: tl.tensor,
    node: tl.tensor,  # [R]
    column: tl.tensor,  # [1, C]
    start: tl.tensor,  # [R]
    length: tl.tensor,  # [R]
    STRIDE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
    sign: tl.tensor,
    peaks: tl.tensor,
    shares: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
) -> tl.tensor:
    """total + the sum of weight[e] * shares[i], i = ids[e], where x[node]'s message is a tie."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    longest, sums = tl.max(length), total
    if WAYS > 1:
        start, length = by_way(start, 1, WAYS), by_way(length, -1, WAYS)
        node = by_way(node, 0, WAYS)
        sums = tl.full((WAYS * ROWS, COLUMNS), 0, total.dtype)
    own = load_rows(x, node, length > 0, column, STRIDE) * sign
    done = 0
    while done < longest:
        edge, left = start + done, length - done
        for i in tl.static_range(0, NEIGHBOURS * WAYS, WAYS):
            live = i < left
            target = tl.load(ids + edge + i, live, 0)
            message, share = own, load_rows(shares, target, live, column, STRIDE)
            if weight is not None:
                factor = tl.load(weight + edge + i, live, 0.0).to(own.dtype)[:, None]
                message, share = own * factor, share * factor
            sums += tl.where(message < load_rows(peaks, target, live, column, STRIDE), 0.0, share)
        done += NEIGHBOURS * WAYS
    if WAYS > 1:
        sums = total + tl.sum(tl.reshape(sums, (WAYS, ROWS, COLUMNS)), 0)
    return sums
