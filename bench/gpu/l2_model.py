"""How often a step reads Z from memory, in a model of L2. No GPU is involved.

The model replays a real launch. RESIDENT programs run at once, each taking one round of neighbours
per tick, and a finished program's place goes to the next in the grid. Rows of Z, of H and of the
result and lines of ids all pass through one least-recently-used cache, whatever their hints.
"""

import heapq
import itertools
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CACHE_BYTES = 25 << 20  # one of the two halves of an H100's L2
RESIDENT = 132 * 8  # an H100's multiprocessors, with 8 programs each

Ints = NDArray[np.int64]


class Gather:
    """One slab of a launch that gathers: the step itself, or the sums of long rows' pieces."""

    def __init__(self, grid: tuple[int, int], arguments: dict[str, Any]) -> None:
        def ints(name: str, default_length: int = 0) -> Ints:
            given = arguments[name]
            return np.arange(default_length) if given is None else given.long().numpy()

        self.height, self.neighbours = arguments["ROWS"], arguments["NEIGHBOURS"]
        self.num_sources, is_step = arguments["num_sources"], "order" in arguments
        self.row_bytes = arguments["COLUMNS"] * arguments["out"].element_size()
        self.sources, bounds, piece = ints("neighbours"), ints("edge_bounds"), arguments["piece"]
        # For each row in order: its edges and its own row of Z. For each program: its first tile.
        if is_step:
            self.own = ints("order", arguments["num_places"])
            pieces = 0 if arguments["pieces"] is None else np.diff(ints("piece_bounds"))
            self.starts = (bounds[:-1] + pieces * piece)[self.own]
            self.lengths = bounds[1:][self.own] - self.starts
            shares = ints("shares", arguments["num_shares"] + 1)
            taken = np.minimum(np.arange(grid[0] + 1) * arguments["taken"], len(shares) - 1)
            self.first_tiles = -(-shares[taken] // self.height)
        else:
            self.own, owners = np.arange(0), ints("owners")
            in_row = np.arange(len(owners)) - ints("piece_bounds")[owners]
            self.starts = bounds[owners] + in_row * piece
            self.lengths = np.full_like(self.starts, piece)
            self.first_tiles = np.arange(grid[0] + 1)
        firsts = np.arange(0, len(self.lengths), self.height)
        self.tile_edges = np.add.reduceat(self.lengths, firsts)
        self.rounds = -(-np.maximum.reduceat(self.lengths, firsts) // self.neighbours)

    def program_edges(self) -> Ints:
        return np.diff(np.append(0, self.tile_edges.cumsum())[self.first_tiles])

    def slots(self) -> int:
        """The edges that all rounds could hold."""
        return int(self.rounds.sum()) * self.height * self.neighbours

    def reads_of_z(self) -> float:
        """Rows of Z that miss the cache, as a multiple of Z."""
        cache: OrderedDict[int, None] = OrderedDict()
        misses = 0
        for item in self._trace().tolist():
            if item in cache:
                cache.move_to_end(item)
                continue
            misses += item >= 0
            cache[item] = None
            if len(cache) * self.row_bytes > CACHE_BYTES:
                cache.popitem(last=False)
        return misses / self.num_sources

    def _trace(self) -> Ints:
        """Every access in order of time: a row of Z, or a negative number that never recurs."""
        lengths, durations = self.lengths, np.maximum(self.rounds, 1)
        tile = np.arange(len(lengths)) // self.height
        begins = self._start_ticks(durations)[tile]
        ends = begins + durations[tile] - 1
        place = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        gathered = self.sources[np.repeat(self.starts, lengths) + place]
        gathered_at = np.repeat(begins, lengths) + place // self.neighbours
        own_at = ends[: len(self.own)]
        streamed_at = np.concatenate([own_at, ends, gathered_at[:: self.row_bytes // 4]])
        items = np.concatenate([gathered, self.own, -1 - np.arange(len(streamed_at))])
        return items[np.concatenate([gathered_at, own_at, streamed_at]).argsort(kind="stable")]

    def _start_ticks(self, durations: Ints) -> Ints:
        elapsed = np.append(0, durations.cumsum())
        marks, free_at, delays = elapsed[self.first_tiles].tolist(), [0] * RESIDENT, []
        for begin, end in itertools.pairwise(marks):
            delays.append(free_at[0] - begin)
            heapq.heapreplace(free_at, free_at[0] + end - begin)
        return elapsed[:-1] + np.repeat(delays, np.diff(self.first_tiles))


def small_graphs(count: int = 20_000, size: int = 30) -> Tensor:
    """A mini-batch of molecule-sized graphs, with four neighbours to a node."""
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(count * size, (2 * count * size,), generator=generator)
    second = first // size * size + torch.randint(size, first.shape, generator=generator)
    return torch.stack([torch.cat([first, second]), torch.cat([second, first])])


def mesh(num_nodes: int = 500_000) -> Tensor:
    """Triangles over random points in a square, which are numbered strip by strip."""
    from scipy.spatial import Delaunay

    points = np.random.default_rng(0).random((num_nodes, 2))
    points = points[np.lexsort((points[:, 0], (points[:, 1] * num_nodes**0.5).astype(int)))]
    bounds, neighbours = Delaunay(points).vertex_neighbor_vertices
    return torch.from_numpy(np.stack([neighbours, np.arange(num_nodes).repeat(np.diff(bounds))]))
