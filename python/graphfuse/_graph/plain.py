"""A graph as `embedding_bag` reads it, for devices that have no kernels of their own."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._precision import total_dtype
from .structure import Adjacency, Structure, count_passes

_PIECE = 256  # neighbours summed in one run: a hub summed in one would drift in float32


class _Bags(NamedTuple):
    order: Tensor  # [E] edge ids, by row
    columns: Tensor  # [E]
    piece_starts: Tensor  # the first edge of each piece
    row_starts: Tensor  # the first piece of each row


def _bags(structure: Structure, transposed: bool) -> _Bags:
    def build() -> _Bags:
        columns, rows, _, num_rows = structure.ends(transposed)
        order, degree = rows.argsort(stable=True), rows.bincount(minlength=num_rows)
        pieces = (degree + _PIECE - 1) // _PIECE
        row_starts = pieces.cumsum(0) - pieces
        starts = (degree.cumsum(0) - degree - row_starts * _PIECE).repeat_interleave(pieces)
        starts += _PIECE * torch.arange(len(starts), device=rows.device)
        return _Bags(order.int(), columns[order], starts.int(), row_starts)

    return structure.memo.remember(("torch", transposed), build)


def multiply(adjacency: Adjacency, transposed: bool, x: Tensor) -> Tensor:
    """A x, or A^T x."""
    adjacency.structure.passes[transposed] += count_passes(x)
    bags = _bags(adjacency.structure, transposed)
    weight = None if adjacency.weight is None else adjacency.weight[bags.order].to(x.dtype)
    return _sum_bags(bags, bags.columns, x, weight)


def sum_by_row(structure: Structure, transposed: bool, by_edge: Tensor) -> Tensor:
    """The rows of `by_edge`, [E, D], added up at each edge's target, or else at its source."""
    bags = _bags(structure, transposed)
    return _sum_bags(bags, bags.order, by_edge, None)


def _sum_bags(bags: _Bags, ids: Tensor, x: Tensor, weight: Tensor | None) -> Tensor:
    *_, piece_starts, row_starts = bags
    if len(ids) == 0:
        return x.new_zeros(len(row_starts), x.shape[1])
    pieces = embedding_bag(ids, x, piece_starts, mode="sum", per_sample_weights=weight)
    return embedding_bag(torch.arange(len(pieces), device=x.device), pieces, row_starts, mode="sum")


def prepare(structure: Structure) -> None:
    for transposed in () if structure.edges.is_cpu else (False, True):
        _bags(structure, transposed)


def degrees(adjacency: Adjacency) -> Tensor:
    edges, (num_sources, _) = adjacency.structure.edges, adjacency.structure.size
    ones = edges.new_ones(num_sources, 1, dtype=total_dtype(edges.device))
    return multiply(adjacency, False, ones)[:, 0]
