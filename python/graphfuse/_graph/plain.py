"""A graph as `embedding_bag` reads it, for devices that have no kernels of their own."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._core import compat
from .._core.tensors import empty, total_dtype
from . import formats
from .structure import Adjacency, Size, Structure, count_passes

_PIECE = 256  # neighbours summed in one run: a hub summed in one would drift in float32


class _Bags(NamedTuple):
    order: Tensor  # [E] edge ids, by row
    columns: Tensor  # [E]
    # Where each bag starts: among the edges, then among those bags, and so on. The last are rows.
    levels: list[Tensor]


def bags_of(structure: Structure, transposed: bool) -> _Bags:
    def build() -> _Bags:
        columns, rows, _, num_rows = structure.ends(transposed)
        order, counts, levels = rows.argsort(stable=True), rows.bincount(minlength=num_rows), []
        while num_rows and counts.max() > _PIECE:
            pieces = (counts + _PIECE - 1) // _PIECE
            starts = (_starts(counts) - _starts(pieces) * _PIECE).repeat_interleave(pieces)
            levels.append((starts + _PIECE * torch.arange(len(starts), device=rows.device)).int())
            counts = pieces
        return _Bags(order.int(), columns[order], [*levels, _starts(counts).int()])

    return structure.memo.remember(("torch", transposed), build)


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def multiply(adjacency: Adjacency, transposed: bool, x: Tensor) -> Tensor:
    """A x, or A^T x."""
    adjacency.structure.passes[transposed] += count_passes(x)
    bags = bags_of(adjacency.structure, transposed)
    weight = None if adjacency.weight is None else adjacency.weight[bags.order].to(x.dtype)
    return _sum_bags(bags, bags.columns, x, weight)


def sum_by_row(structure: Structure, transposed: bool, by_edge: Tensor) -> Tensor:
    """The rows of `by_edge`, [E, D], added up at each edge's target, or else at its source."""
    bags = bags_of(structure, transposed)
    return _sum_bags(bags, bags.order, by_edge, None)


def _sum_bags(bags: _Bags, ids: Tensor, x: Tensor, weight: Tensor | None) -> Tensor:
    if len(ids) == 0:
        return x.new_zeros(len(bags.levels[-1]), x.shape[1])
    sums = embedding_bag(ids, x, bags.levels[0], mode="sum", per_sample_weights=weight)
    for starts in bags.levels[1:]:
        in_order = torch.arange(len(sums), dtype=torch.int32, device=ids.device)
        sums = embedding_bag(in_order, sums, starts, mode="sum")
    return sums


def prepare(structure: Structure) -> None:
    for transposed in () if structure.edges.is_cpu else (False, True):
        bags_of(structure, transposed)


def degrees(adjacency: Adjacency) -> Tensor:
    edges, (num_sources, _) = adjacency.structure.edges, adjacency.structure.size
    ones = edges.new_ones(num_sources, 1, dtype=total_dtype(edges.device))
    return multiply(adjacency, False, ones)[:, 0]


def copy_edges(index: Tensor, size: Size | None) -> Structure:
    formats.check_counts(index.shape[1], size)
    is_loop = index[0] == index[1]
    size, (num_loops,) = formats.check_ids(index, size, is_loop.count_nonzero())
    edges = empty(index, dtype=torch.int32).copy_(index)
    has_loops = num_loops and size[0] == size[1]
    return Structure(edges, size, compat.true_positions(is_loop, num_loops) if has_loops else None)


def inverse_counts(structure: Structure, dtype: torch.dtype) -> Tensor:
    return degrees(Adjacency.of(structure)).to(dtype).clamp_min_(1).reciprocal_()
