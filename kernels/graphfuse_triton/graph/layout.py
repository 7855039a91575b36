"""The edges of a graph in the order that the kernels read them, built on the device.

A mini-batch graph is laid out for one use, so a small graph gets plain CSR: one wait for the
device, and one sort for each direction that is used. A large one has its rows ordered too.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.config import Tuning, piece_length
from .walk import Walk

_FEW_PIECES = 256


class Lengths(NamedTuple):
    """How one direction's edges fall into rows. A long row starts with full pieces, which are
    summed apart, and keeps the rest of its edges."""

    degree: Tensor  # int32 [1 + T]; the leading 0 starts the running sums
    pieces: Tensor  # the same for each row's pieces, unless `num_pieces` is 0
    piece: int  # the edges in a piece
    num_pieces: int
    most_pieces: int  # of one row


class Csr(NamedTuple):
    """CSR, with a row for each of T targets."""

    edge_ids: Tensor  # [E]: where each edge stood in the caller's list
    rows: Walk
    pieces: Walk | None  # None if no row is cut
    has_giant_hub: bool = False  # one whose pieces would drift if they were added in float32


def measure(edges: Tensor, num_sources: int, num_targets: int, tuning: Tuning) -> list[Lengths]:
    """The rows of A and of its transpose, for valid int32 edges. Waits for the device."""
    num_edges, sizes = edges.shape[1], (num_targets, num_sources)
    degrees, ones = edges.new_zeros(2, 1 + max(sizes)), edges.new_ones(1).expand(num_edges)
    degrees[0, 1:].index_add_(0, edges[1], ones)
    degrees[1, 1:].index_add_(0, edges[0], ones)
    found = edges.new_empty(2, 2)
    torch.amax(degrees, 1, out=found[0])
    piece, longest = 0, [0, 0]
    while piece < (piece := piece_length(num_edges, max(longest), tuning)):  # twice for a huge hub
        pieces = degrees // piece
        torch.sum(pieces, 1, dtype=torch.int32, out=found[1])
        longest, totals = found.tolist()
    uncut = tuning.uncut if num_edges < tuning.small_edges else 0
    counts = [total if most >= uncut else 0 for total, most in zip(totals, longest, strict=True)]
    return [
        Lengths(
            degrees[i, : 1 + rows], pieces[i, : 1 + rows], piece, counts[i], longest[i] // piece
        )
        for i, rows in enumerate(sizes)
    ]


def small_layout(sources: Tensor, targets: Tensor, lengths: Lengths) -> Csr:
    """Never waits for the device."""
    edge_ids = targets.argsort(stable=True)
    return _csr(lengths, sources.index_select(0, edge_ids), edge_ids)


def large_layouts(edges: Tensor, lengths: list[Lengths], tuning: Tuning) -> list[Csr]:
    """Both directions, which share memory if the pattern is symmetric. Waits for the device."""
    layouts: list[Csr] = []
    for sources, targets, rows in zip(edges, edges.unbind()[::-1], lengths, strict=True):
        # With sources ascending, rows that run together pass through the matrix together.
        edge_ids = targets.long().bitwise_left_shift_(32).add_(sources).argsort(stable=True).int()
        in_order = sources.index_select(0, edge_ids)
        is_mirror = bool(layouts) and rows.degree.equal(lengths[0].degree)
        if is_mirror and in_order.equal(layouts[0].rows.neighbours):
            layouts.append(layouts[0]._replace(edge_ids=edge_ids))
        else:
            layouts.append(_csr(rows, in_order, edge_ids, *_order_rows(rows, tuning)))
    return layouts


def _csr(
    lengths: Lengths,
    neighbours: Tensor,
    edge_ids: Tensor,
    order: Tensor | None = None,
    shares: Tensor | None = None,
) -> Csr:
    degree, pieces, piece, num_pieces, most_pieces = lengths
    edges = neighbours, degree.cumsum(0, dtype=torch.int32), piece
    piece_bounds = of_pieces = None
    if num_pieces:
        piece_bounds = pieces.cumsum(0, dtype=torch.int32)
        owners = torch.repeat_interleave(pieces[1:], output_size=num_pieces)
        of_pieces = Walk(num_pieces, *edges, piece_bounds, owners)
    rows = Walk(degree.shape[0] - 1, *edges, piece_bounds, order=order, shares=shares)
    return Csr(edge_ids, rows, of_pieces, most_pieces > _FEW_PIECES)


def _order_rows(lengths: Lengths, tuning: Tuning) -> tuple[Tensor, Tensor]:
    """A `Walk`'s order and shares.

    Neighbours in the caller's numbering tend to share sources, so rows move only within a window,
    and each program takes consecutive tiles.
    """
    kept, num_rows = lengths.degree[1:] % lengths.piece, len(lengths.degree) - 1
    window = torch.arange(num_rows, device=kept.device) // tuning.window
    order = (window * lengths.piece - kept).argsort(stable=True)
    work = pad((kept[order] + 1).cumsum(0), (1, 0))  # even an empty row has to be written
    total, longest = torch.stack([work[-1], kept.max()]).tolist()
    # A program takes one share for each row of its tile, and overshoots by at most one tile.
    # Shares of 0.4 longest rows therefore keep it within 3.5 times the mean.
    count = max(1, min(num_rows, 5 * total // (2 * longest + 2)))
    cuts = torch.arange(count + 1, device=kept.device) * total // count
    return order.int(), torch.searchsorted(work, cuts, out_int32=True)
