"""Which layout a call uses: a pure function of its sizes and the processor's caches.

It never depends on the thread count or on earlier calls, so neither does the order of summation.
The constants were measured on AMD Zen 3 (32 KiB L1, 512 KiB L2).
"""

import functools
from typing import NamedTuple

_PANEL_BYTES = 128  # two cache lines: wide enough to pay for each index, narrow enough to cache
_L1_SEGMENT = 12  # edges per row and block that repay loading and storing the row's sum
_L2_SEGMENT = 3
_CLUSTER_ROWS = 128  # the smallest clusters; each level above is larger
_LAST_LEVEL_BYTES = 32 << 20  # a matrix that fits this cache gains nothing from order or streaming


class Caches(NamedTuple):
    l1: int
    l2: int


class Plan(NamedTuple):
    block_rows: int = 0  # sources in a block; 0 lays the graph out by rows
    cluster_rows: int = 0  # for a graph that is used often; 0 leaves the rows in their order
    renumber: bool = False  # for all steps on one panel, rather than one step on whole rows
    panel_bytes: int = _PANEL_BYTES
    streams: bool = False  # a step on whole rows writes them past the cache


@functools.lru_cache
def choose(
    size: tuple[int, int], num_edges: int, row_bytes: int, steps: int, caches: Caches
) -> Plan:
    num_sources, num_targets = size
    for budget, segment in ((caches.l1 * 3 // 4, _L1_SEGMENT), (caches.l2 * 3 // 4, _L2_SEGMENT)):
        block_rows = min(budget // _PANEL_BYTES, 1 << 16)
        blocks = -(-num_sources // block_rows)
        if blocks > 1 and num_edges >= segment * blocks * num_targets:
            return Plan(block_rows=block_rows)
    matrix_bytes = num_targets * row_bytes
    is_worth_ordering = num_sources == num_targets and matrix_bytes * steps >= _LAST_LEVEL_BYTES
    return Plan(
        cluster_rows=_CLUSTER_ROWS if is_worth_ordering else 0,
        renumber=steps > 1,
        streams=matrix_bytes >= _LAST_LEVEL_BYTES,
    )
