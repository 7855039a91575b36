"""Tile shapes and grid sizes, as pure functions of the problem and a `Tuning`."""

import functools
import math
from typing import Literal, NamedTuple

VECTOR_BYTES = 16  # the widest load
MAX_SLABS = 65_535  # CUDA's limit on the second axis of a grid

Work = Literal["gather", "gather_whole_rows", "row_stats", "stream", "nodes"]


class Tuning(NamedTuple):
    """The defaults are reasoned from an H100's specification; they have not been timed."""

    warp_size: int = 32
    registers: int | None = 128  # without this limit, ptxas spills to use fewer
    launch_programs: int = 1 << 21  # HIP allows fewer than 2^32 threads along an axis of a grid
    widest: int = 1024  # columns that one program holds in registers
    fit: bool = False  # shrink tiles to the data, which would recompile for each N

    # The gather
    gather_threads: int = 128  # small programs, so that many share a multiprocessor
    gather_rows: int = 32  # at most: a tile runs for as long as its longest row
    neighbours: int = 4  # loads in flight for each thread: latency against registers
    ways: int = 1  # lanes that share a row's edges: fewer rounds for long rows, idle for short
    rows_per_sum: int = 16  # at least, for a program that writes a row of partial column sums

    # Attention
    head_threads: int = 32  # one warp, so that a score's sum needs no barrier
    head_programs: int = 1 << 14  # for a block of heads: some five times what a card holds at once
    term_elements: int = 1 << 24  # of the gradient in a projected edge term that exist at a time

    # Messages
    total_programs: int = 1 << 12  # that each write sums over all their edges: a card's worth

    # L2
    cache_bytes: int = 50 << 20  # on a GPU, replaced by the size that it reports
    slab_bytes: int = 128  # of a row, where slabs keep the gather in L2: one cache line
    row_bytes: int = 1024  # of a row, where the matrix fits L2 whole or not even as a slab
    evict_streams: bool = True  # H and the result leave L2 first, when not everything fits
    evict_ids: bool = False  # the ids too; off, since a line of ids serves several rounds

    # The layout
    small_edges: int = 1 << 19  # below this, ordering the rows costs more than a few steps gain
    uncut: int = 512  # a small graph with no row this long is spared the launch for pieces
    window: int = 4096  # rows that are sorted by length; wider would scatter their neighbours
    piece: int | None = None  # edges in a piece of a long row; None chooses from the graph

    # Passes over whole matrices, and over nodes
    stream_threads: int = 256
    stream_elements: int = 16  # for each thread: 16 rows to a program at D = 256
    stats_elements: int = 32  # in a program of one warp, so that there are not too many to start
    column_run: int = 64  # rows that one lane adds for a column sum: short, to fill the card
    node_run: int = 2048  # nodes that one program reduces


CUDA = Tuning()
ROCM = Tuning(warp_size=64, registers=None)  # on a GPU, with the warp size that it reports
# The interpreter's time goes by operations, not elements, so it gets few and large tiles.
INTERPRETER = Tuning(
    fit=True,
    gather_threads=1 << 16,
    gather_rows=1024,
    neighbours=1,
    ways=32,
    head_threads=1 << 16,
    cache_bytes=0,
    row_bytes=8192,
    small_edges=4096,
    piece=128,
    stream_threads=8192,
    stats_elements=4096,
    node_run=1 << 16,
)


class Tile(NamedTuple):
    rows: int
    columns: int
    neighbours: int
    ways: int
    options: dict[str, int]  # for the compiler

    def grid(self, num_rows: int, width: int) -> tuple[int, int]:
        """Row tiles vary fastest, so a card finishes one column slab before it starts the next."""
        return -(-num_rows // self.rows), -(-width // self.columns)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def padded_width(width: int, itemsize: int) -> int:
    """The row stride at which every row starts on a vector boundary. One column needs none."""
    vector = VECTOR_BYTES // itemsize
    return width if width == 1 else -(-width // vector) * vector


def fits_cache(num_rows: int, width: int, itemsize: int, tuning: Tuning) -> bool:
    """Whether L2 holds a matrix and a result of its size."""
    return 2 * num_rows * width * itemsize <= tuning.cache_bytes


@functools.lru_cache(maxsize=256)
def launch_config(
    work: Work, num_rows: int, width: int, itemsize: int, tuning: Tuning, activates: bool = False
) -> Tile:
    """The tile for one kind of work on a [num_rows, width] matrix.

    On a GPU `num_rows` only decides whether a gather runs in slabs, so a kernel has two forms
    however many graphs it meets. A pass that `activates` needs registers for the activation too.
    """
    narrowest = power_of_two(-(-width // MAX_SLABS))
    columns = max(min(power_of_two(width), tuning.widest), narrowest)
    neighbours = ways = 1
    if work == "nodes":
        threads = tuning.stream_threads
        rows = 2 * threads
    elif work in ("stream", "row_stats"):
        threads, elements = tuning.stream_threads, tuning.stream_elements
        if work == "row_stats":  # sums within one warp need no barrier
            threads, elements = tuning.warp_size, tuning.stats_elements
        # Each row brings scalars of its own and float64 takes two registers: fewer of either.
        if not tuning.fit:
            elements = min(elements, 4 * columns, max(16, columns // 4))
        elements //= 2 if itemsize == 8 else 1
        elements = max(1, elements // 2) if activates else elements
        threads = max(threads, columns // elements)  # a very wide row would spill from one warp
        rows = max(1, threads * elements // columns)
    else:
        columns = min(power_of_two(padded_width(width, itemsize)), tuning.widest)
        if work == "gather" or width > tuning.widest:
            slab_fits = num_rows * tuning.slab_bytes <= tuning.cache_bytes
            in_slabs = slab_fits and not fits_cache(num_rows, width, itemsize, tuning)
            span = tuning.slab_bytes if in_slabs else tuning.row_bytes
            columns = max(min(columns, span // itemsize), narrowest)
        neighbours, ways = tuning.neighbours, tuning.ways
        threads_per_row = max(1, columns * itemsize // VECTOR_BYTES) * ways
        rows = min(max(1, tuning.gather_threads // threads_per_row), tuning.gather_rows)
        threads = rows * threads_per_row
    if tuning.fit:
        rows = min(rows, power_of_two(num_rows))
    # Without fused multiply-adds, statistics see exactly what is stored.
    options = {"num_warps": min(max(1, threads // tuning.warp_size), 16), "enable_fp_fusion": False}
    if tuning.registers is not None:
        options["maxnreg"] = tuning.registers
    return Tile(rows, columns, neighbours, ways, options)


def piece_length(num_edges: int, longest: int, tuning: Tuning) -> int:
    """The most terms that one lane adds in sequence.

    Long enough that few rows are cut, short enough to leave thousands of tiles. Never far below the
    square root of the longest row, since one lane then adds all of that row's pieces.
    """
    by_size = min(max(power_of_two(num_edges >> 17), 64), 1024)
    return max(tuning.piece or by_size, power_of_two(math.isqrt(longest) // 4))
