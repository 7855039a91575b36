"""Tile shapes and grid sizes, as pure functions of the problem and a `Tuning`."""

import math
from typing import Literal, NamedTuple

VECTOR_BYTES = 16  # the widest load
MAX_SLABS = 65_535  # CUDA's limit on the second axis of a grid

Work = Literal["gather", "gather_whole_rows", "stream", "nodes"]


class Tuning(NamedTuple):
    """The defaults are reasoned from an H100's specification; they have not been timed."""

    warp_size: int = 32
    gather_threads: int = 128  # small programs, so that many share a multiprocessor
    gather_rows: int = 32  # at most: a tile runs for as long as its longest row
    neighbours: int = 4  # loads in flight for each thread: latency against registers
    registers: int | None = 128  # unasked, ptxas spills to stay within fewer
    slab_bytes: int = 128  # of a row, where slabs keep the gather in L2: one cache line
    cache_bytes: int = 48 << 20  # L2
    row_bytes: int = 1024  # of a row, where the matrix fits L2 whole or not even as a slab
    widest: int = 1024  # columns that one program holds in registers
    piece: int | None = None  # rows with more edges are cut; None chooses from the graph
    min_programs: int = 256  # a small graph needs every multiprocessor more than it needs balance
    max_programs: int = 8192  # each program may write a row of partial column sums
    launch_programs: int = 1 << 21  # HIP allows fewer than 2^32 threads along an axis of a grid
    stream_threads: int = 256
    stream_elements: int = 16  # for each thread: 16 rows to a program at D = 256
    column_run: int = 64  # rows that one lane adds for a column sum: short, to fill the card
    node_run: int = 2048  # nodes that one program reduces
    fit: bool = False  # shrink tiles to the data, which would recompile for each N


CUDA = Tuning()
ROCM = Tuning(warp_size=64, registers=None)
# The interpreter's time goes by operations, not elements, so it gets few and large tiles.
INTERPRETER = Tuning(
    gather_threads=2048,
    gather_rows=1024,
    neighbours=16,
    cache_bytes=0,
    row_bytes=8192,
    min_programs=1,
    max_programs=2,
    stream_threads=8192,
    node_run=1 << 16,
    fit=True,
)


class Tile(NamedTuple):
    rows: int
    columns: int
    neighbours: int
    warps: int
    registers: int | None

    def options(self) -> dict[str, int]:
        """For the compiler. Without fused multiply-adds, statistics see exactly what is stored."""
        limit = {} if self.registers is None else {"maxnreg": self.registers}
        return {"num_warps": self.warps, "enable_fp_fusion": False, **limit}

    def grid(self, num_rows: int, width: int) -> tuple[int, int]:
        """Row tiles vary fastest, so a card finishes one column slab before it starts the next."""
        return -(-num_rows // self.rows), -(-width // self.columns)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def padded_width(width: int, itemsize: int) -> int:
    """The row stride at which every row starts on a vector boundary. One column needs none."""
    vector = VECTOR_BYTES // itemsize
    return width if width == 1 else -(-width // vector) * vector


def launch_config(work: Work, num_rows: int, width: int, itemsize: int, tuning: Tuning) -> Tile:
    """The tile for one kind of work on a [num_rows, width] matrix.

    On a GPU `num_rows` only decides whether a gather runs in slabs, so a kernel has two forms
    however many graphs it meets.
    """
    narrowest = _power_of_two(-(-width // MAX_SLABS))
    columns = max(min(_power_of_two(width), tuning.widest), narrowest)
    neighbours = 1
    if work == "nodes":
        threads = tuning.stream_threads
        rows = 2 * threads
    elif work == "stream":
        threads = tuning.stream_threads
        # Each row brings scalars of its own and float64 takes two registers: fewer of either.
        per_thread = min(tuning.stream_elements, 4 * columns) // (2 if itemsize == 8 else 1)
        rows = max(1, threads * per_thread // columns)
    else:
        columns = min(_power_of_two(padded_width(width, itemsize)), tuning.widest)
        if work == "gather" or width > tuning.widest:
            matrix_fits = 2 * num_rows * width * itemsize <= tuning.cache_bytes  # with its output
            slab_fits = num_rows * tuning.slab_bytes <= tuning.cache_bytes
            span = tuning.slab_bytes if slab_fits and not matrix_fits else tuning.row_bytes
            columns = max(min(columns, span // itemsize), narrowest)
        threads_per_row = max(1, columns * itemsize // VECTOR_BYTES)
        rows = min(max(1, tuning.gather_threads // threads_per_row), tuning.gather_rows)
        threads = rows * threads_per_row
        neighbours = tuning.neighbours
    if tuning.fit:
        rows = min(rows, _power_of_two(num_rows))
    warps = min(max(1, threads // tuning.warp_size), 16)
    return Tile(rows, columns, neighbours, warps, tuning.registers)


def piece_length(num_edges: int, longest: int, tuning: Tuning) -> int:
    """The most terms that one lane adds in sequence.

    Long enough that few rows are cut, short enough to leave thousands of tiles. Never below the
    square root of the longest row, which bounds the rounding drift of both levels of its sum.
    """
    if tuning.piece is not None:
        return tuning.piece
    by_size = min(max(_power_of_two(num_edges >> 15), 128), 1024)
    return max(by_size, _power_of_two(math.isqrt(longest)))


def step_programs(num_rows: int, num_edges: int, longest: int, tile: Tile, tuning: Tuning) -> int:
    """How many programs share the tiles of one slab, for rows that are not cut.

    Tiles are sorted by length and dealt round-robin, so no program exceeds the mean by more than
    the longest tile. A mean of 0.4 such tiles keeps the busiest within 3.5 times the mean.
    """
    tiles = -(-num_rows // tile.rows)
    balanced = 5 * num_edges // (2 * tile.rows * longest) if longest else tiles
    return min(max(balanced, tuning.min_programs, tiles // 64), tuning.max_programs, tiles)
