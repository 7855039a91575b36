"""Attention's tile, as a pure function of the problem and a `Tuning`."""

import functools
from typing import NamedTuple

from ..core.config import VECTOR_BYTES, Tuning, fits_cache, padded_width, power_of_two

_SECTOR_BYTES = 32  # L2 delivers no fewer bytes at a time
_TILE_REGISTERS = 8  # for one thread and tile; a head that needs more takes further warps
_HELD_REGISTERS = 32  # for edge_proj, and as many for its gradient
_MOST_WARPS = 16


class Heads(NamedTuple):
    """The sizes that a kernel is compiled for."""

    number: int
    width: int
    itemsize: int  # of the value
    features: int = 0  # the rows of edge_proj
    has_wide_scores: bool = False  # a score sums over the columns, as in gatv2 and dot


class HeadTile(NamedTuple):
    """ways * nodes * heads lanes. Every pass of a call has the same columns in each thread, so all
    add up a score in the same order, and get the same bits."""

    ways: int  # lanes that share a node's edges
    nodes: int
    heads: int
    columns: int
    neighbours: int
    held: int  # the rows of edge_proj that stay in registers: all, or none
    options: dict[str, int]  # for the compiler

    @property
    def lanes(self) -> int:
        return self.ways * self.nodes * self.heads


@functools.lru_cache(maxsize=256)
def head_tile(heads: Heads, num_rows: int, num_gathered: int, tuning: Tuning) -> HeadTile:
    """On a GPU, the sizes of the graph only decide whether the heads are taken in slabs."""
    count, width, itemsize, features, has_wide_scores = heads
    columns, words = power_of_two(padded_width(width, itemsize)), max(1, itemsize // 4)
    elements = VECTOR_BYTES // (max(itemsize, 4) if features and has_wide_scores else itemsize)
    threads = min(columns * words // _TILE_REGISTERS, _MOST_WARPS * tuning.warp_size)
    threads = max(threads, tuning.head_threads, tuning.warp_size)
    elements = max(min(elements, columns), columns // threads)
    lanes = threads * elements // columns
    ways = min(tuning.ways, lanes)

    # Only narrow heads are worth a block that has idle lanes.
    head_bytes = columns * itemsize
    block = power_of_two(count) if tuning.fit else max(count & -count, _SECTOR_BYTES // head_bytes)
    slab_fits = num_gathered * max(tuning.slab_bytes, width * itemsize) <= tuning.cache_bytes
    if slab_fits and not fits_cache(num_gathered, count * width, itemsize, tuning):
        block = min(block, max(1, tuning.slab_bytes // head_bytes))
    block = min(block, power_of_two(count), lanes // ways)
    nodes = lanes // (ways * block)
    if tuning.fit:
        nodes = min(nodes, power_of_two(num_rows))

    # Each feature of an edge takes a register too, which limits gat's.
    feature_registers = words * (elements if has_wide_scores else 2)
    is_one_warp = threads <= max(tuning.head_threads, tuning.warp_size)
    held = features if is_one_warp and features * feature_registers <= _HELD_REGISTERS else 0
    is_heavy = features or elements * itemsize > VECTOR_BYTES
    neighbours = max(1, tuning.neighbours // 2) if is_heavy else tuning.neighbours
    # Without fused multiply-adds, the compiler cannot round a score differently in each kernel.
    warps = min(threads // tuning.warp_size, _MOST_WARPS)
    options = {"num_warps": warps, "enable_fp_fusion": False}
    if tuning.registers is not None:
        options["maxnreg"] = min(255, 2 * tuning.registers) if warps <= 8 else tuning.registers
    return HeadTile(ways, nodes, block, columns, neighbours, held, options)
