"""The one loop over edges. What it computes is up to a combine, as in csrc/spmm/combines.h.

A combine is made of

    state       what a lane has gathered so far: a tile, or a tuple of tiles;
    operands    a NamedTuple of all else that it needs, such as pointers and constants;
    READ        (operands, other, label, live) -> what one edge loads, where `other` is its far end;
    ADD         (state, operands, reads) -> the state after one round, given a list of those loads.

Triton turns the constants of a tuple into tensors when the tuple is assigned to a name. So operands
are built in the call that takes them, and are then only passed on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

Tiles = Sequence[tl.tensor]  # quoted where it is used, since Triton evaluates annotations


@triton.jit
def fold(
    state: "Tiles",
    operands: "NamedTuple",
    READ: tl.constexpr,
    ADD: tl.constexpr,
    stretch: "Tiles",  # [R] each: a row's first item, and its number of items
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
    ids: tl.tensor = None,  # each item's far end; None for the item's own number
    labels: tl.tensor = None,  # one more number for each item, such as its weight
    EVICT_IDS: tl.constexpr = None,
) -> "Tiles":
    """`state` after every item of each row's stretch, in rounds of NEIGHBOURS items a lane.

    The state has a lane for each way of each row, as `by_way` orders them.
    """
    start, length = stretch
    done, longest = 0, tl.max(length)
    start, length = by_way(start, WAYS, 1), by_way(length, WAYS, -1)
    while done < longest:  # not `range`: older Tritons cannot interpret one with a loaded bound
        item, left = start + done, length - done
        # All of a round's loads come first, so that they are in flight together. Separate loads
        # keep a row's neighbours in one thread's registers. One [B, R, C] load would spread them
        # over threads, which would then meet at a barrier in every round.
        reads = []
        for ahead in tl.static_range(0, NEIGHBOURS * WAYS, WAYS):
            live = ahead < left
            if ids is None:
                other = item + ahead
            else:
                other = tl.load(ids + item + ahead, live, 0, eviction_policy=EVICT_IDS)
            label = None if labels is None else tl.load(labels + item + ahead, live, 0)
            reads += [READ(operands, other, label, live)]
        state = ADD(state, operands, reads)
        done += NEIGHBOURS * WAYS
    return state


@triton.jit
def by_way(per_row: tl.tensor, WAYS: tl.constexpr, STEP: tl.constexpr = 0) -> tl.tensor:
    """Each row becomes WAYS lanes, which take its items in turn. Way w gets per_row + w * STEP."""
    if WAYS > 1:
        ways = per_row[None, :] + STEP * tl.arange(0, WAYS)[:, None]
        per_row = tl.reshape(ways, (WAYS * per_row.shape[0],))
    return per_row


@triton.jit
def split_ways(lanes: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    """[WAYS * R] as [WAYS, R], or [WAYS * R, C] as [WAYS, R, C]."""
    if len(lanes.shape) == 1:
        ways = tl.reshape(lanes, (WAYS, lanes.shape[0] // WAYS))
    else:
        ways = tl.reshape(lanes, (WAYS, lanes.shape[0] // WAYS, lanes.shape[1]))
    return ways


@triton.jit
def add_ways(lanes: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    """Each row's sum over its ways."""
    if WAYS > 1:
        lanes = tl.sum(split_ways(lanes, WAYS), 0)
    return lanes
