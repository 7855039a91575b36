"""Which layout a call uses: a pure function of its sizes and the processor's caches.

It never depends on the thread count or on earlier calls, so neither does the order of summation.
The constants were measured on AMD Zen 3 and Zen 4 (32 KiB L1; 512 KiB and 1 MiB L2).
"""

import functools
from typing import NamedTuple

_PANEL_BYTES = 128  # two cache lines: wide enough to pay for each index, narrow enough to cache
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
    for budget, panel_bytes, segment in _block_choices(caches, steps):
        block_rows = min(budget // panel_bytes, 1 << 16)
        blocks = -(-num_sources // block_rows)
        if blocks > 1 and num_edges >= segment * blocks * num_targets:
            return Plan(block_rows=block_rows, panel_bytes=panel_bytes)
    matrix_bytes = num_targets * row_bytes
    is_worth_ordering = num_sources == num_targets and matrix_bytes * steps >= _LAST_LEVEL_BYTES
    return Plan(
        cluster_rows=_CLUSTER_ROWS if is_worth_ordering else 0,
        renumber=steps > 1,
        streams=matrix_bytes >= _LAST_LEVEL_BYTES,
    )


def _block_choices(caches: Caches, steps: int) -> list[tuple[int, int, int]]:
    """From the fastest on: a block's bytes, a panel's, and the least edges in a row and block.

    So many repay loading and storing the row's sum. A narrow panel has twice the rows in a block,
    but takes twice the packing, which one step does not repay.
    """
    l1, l2 = caches.l1 * 3 // 4, caches.l2 * 3 // 4
    last = (l2, _PANEL_BYTES // 2, 8) if steps > 1 else (l2, _PANEL_BYTES, 4)
    return [
        (l1, _PANEL_BYTES, 12),
        (caches.l2 // 2, _PANEL_BYTES, 16),
        (l2, _PANEL_BYTES, 12),
        last,
    ]
