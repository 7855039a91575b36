"""The edges of a graph in the order that the kernels read them, built on the device.

A mini-batch graph is laid out for one use, so a small graph gets plain CSR: one wait for the
device, and one sort for each direction that is used. A large one also gets a `RowOrder`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.config import Tuning, piece_length


class Lengths(NamedTuple):
    """How one direction's edges fall into rows. A long row starts with full pieces, which are
    summed apart, and keeps the rest of its edges."""

    degree: Tensor  # int32 [T]
    edge_bounds: Tensor  # int32 [T + 1]
    piece_bounds: Tensor  # int32 [T + 1]: the pieces of each row
    piece: int  # the edges in a piece
    num_pieces: int


class RowOrder(NamedTuple):
    """The order in which rows are visited, and how programs share them."""

    order: Tensor  # int32 [T]: by falling length within windows, so a tile's rows are alike
    shares: Tensor  # int32 [U + 1]: cuts `order` into U stretches of about equal work


class Csr(NamedTuple):
    """CSR, with a row for each of T targets."""

    lengths: Lengths
    sources: Tensor  # int32 [E]
    edge_ids: Tensor  # [E]: where each edge stood in the caller's list
    skipped: Tensor | None  # int32 [pieces], if any: piece p starts at p * piece + skipped[p]
    row_order: RowOrder | None  # None for the natural order, with each row a share


def measure(edges: Tensor, num_sources: int, num_targets: int, tuning: Tuning) -> list[Lengths]:
    """The rows of A and of its transpose, for valid int32 edges. Waits for the device."""
    num_edges, sizes = edges.shape[1], (num_targets, num_sources)
    degrees = edges.new_zeros(2, 1 + max(sizes))  # the first column stays 0, to start the bounds
    ones = edges.new_ones(1).expand(num_edges)
    degrees[0, 1:].index_add_(0, edges[1], ones)
    degrees[1, 1:].index_add_(0, edges[0], ones)
    edge_bounds = degrees.cumsum(1, dtype=torch.int32)
    # No row of a small graph is long enough to lengthen the pieces, so there is no need to ask.
    longest = 0 if num_edges < tuning.small_edges else int(degrees.max())
    piece = piece_length(num_edges, longest, tuning)
    piece_bounds = (degrees // piece).cumsum(1, dtype=torch.int32)
    parts = zip(
        sizes, degrees, edge_bounds, piece_bounds, piece_bounds[:, -1].tolist(), strict=True
    )
    return [
        Lengths(degree[1 : rows + 1], by_edge[: rows + 1], by_piece[: rows + 1], piece, num_pieces)
        for rows, degree, by_edge, by_piece, num_pieces in parts
    ]


def small_layout(sources: Tensor, targets: Tensor, lengths: Lengths) -> Csr:
    """Never waits for the device."""
    edge_ids = targets.argsort(stable=True)
    return Csr(lengths, sources.index_select(0, edge_ids), edge_ids, _skipped(lengths), None)


def large_layouts(edges: Tensor, lengths: list[Lengths], tuning: Tuning) -> list[Csr]:
    """Both directions, which share memory if the pattern is symmetric. Waits for the device."""
    layouts: list[Csr] = []
    for sources, targets, rows in zip(edges, edges.unbind()[::-1], lengths, strict=True):
        # With sources ascending, rows that run together pass through the matrix together.
        edge_ids = targets.long().bitwise_left_shift_(32).add_(sources).argsort(stable=True).int()
        in_order = sources.index_select(0, edge_ids)
        if layouts and rows.degree.equal(lengths[0].degree) and in_order.equal(layouts[0].sources):
            layouts.append(layouts[0]._replace(edge_ids=edge_ids))
        else:
            layouts.append(Csr(rows, in_order, edge_ids, _skipped(rows), _order_rows(rows, tuning)))
    return layouts


def _skipped(lengths: Lengths) -> Tensor | None:
    degree, edge_bounds, piece_bounds, piece, num_pieces = lengths
    if num_pieces == 0:
        return None
    kept_before = edge_bounds[:-1].sub(piece_bounds[:-1], alpha=piece)
    return kept_before.repeat_interleave(degree // piece, output_size=num_pieces)


def _order_rows(lengths: Lengths, tuning: Tuning) -> RowOrder:
    """Neighbours in the caller's numbering tend to share sources, so rows move only within a
    window, and each program takes consecutive tiles."""
    kept, num_rows = lengths.degree % lengths.piece, len(lengths.degree)
    window = torch.arange(num_rows, device=kept.device) // tuning.window
    order = (window * lengths.piece - kept).argsort(stable=True)
    work = pad((kept[order] + 1).cumsum(0), (1, 0))  # even an empty row has to be written
    total, longest = torch.stack([work[-1], kept.max()]).tolist()
    # A program takes one share for each row of its tile, and overshoots by at most one tile.
    # Shares of 0.4 longest rows therefore keep it within 3.5 times the mean.
    count = max(1, min(num_rows, 5 * total // (2 * longest + 2)))
    cuts = torch.arange(count + 1, device=kept.device) * total // count
    return RowOrder(order.int(), torch.searchsorted(work, cuts, out_int32=True))
