"""One kernel for every reduction over a layout. Where rows are cut, it runs on the pieces first."""

from typing import Literal, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from graphfuse._core.tensors import compute_dtype
from graphfuse._graph.structure import Adjacency
from graphfuse._ops.spmm.spec import count_heads

from ..core import runtime
from ..core.config import MAX_SLABS, VECTOR_BYTES, padded_width
from ..core.edge_loop import add_ways, by_way, fold
from ..core.gather import Terms, add_pieces, add_terms, read_term
from ..core.tiles import load_rows, store_rows
from ..graph import csr_and_weights
from ..graph.walk import Walk, deal, first_position, locate
from .maxima import Candidates, Shares, add_candidates, merge_ways, read_candidate, read_share


@runtime.kernel("x", "peaks", "tie_shares", "pieces", "piece_ties", "out", "out_peaks", "out_ties")
def spmm_kernel(
    x: tl.tensor,
    peaks: tl.tensor,
    tie_shares: tl.tensor,
    pieces: tl.tensor,
    piece_ties: tl.tensor,
    out: tl.tensor,
    out_peaks: tl.tensor,
    out_ties: tl.tensor,
    # The walk
    neighbours: tl.tensor,
    edge_bounds: tl.tensor,
    piece_bounds: tl.tensor,
    owners: tl.tensor,
    order: tl.tensor,
    shares: tl.tensor,
    num_places: tl.int64,
    num_shares: tl.int64,
    taken: tl.int64,
    piece: tl.int32,
    # The matrix
    weight: tl.tensor,  # [HEADS, E]
    row_scale: tl.tensor,
    col_scale: tl.tensor,
    sign: tl.float32,
    num_edges: tl.int64,
    first_slab: tl.int32,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,  # the columns of a head in what is read
    WIDTH: tl.constexpr,  # the columns of a head in what is written
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    SLABS: tl.constexpr = (PADDED + COLUMNS - 1) // COLUMNS
    STRIDE: tl.constexpr = HEADS * PADDED
    OUT_STRIDE: tl.constexpr = HEADS * WIDTH
    slab = first_slab + tl.program_id(1)
    head = slab // SLABS
    in_head = slab % SLABS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    column, offset = head * PADDED + in_head, head * WIDTH  # a slab may read into the next head
    if weight is not None:
        weight += head * num_edges
    zeros, signed = tl.full((WAYS * ROWS, COLUMNS), 0, REAL), tl.full((), sign, REAL)

    first = first_position(tl.program_id(0), shares, num_shares, taken, ROWS)
    end = first_position(tl.program_id(0) + 1, shares, num_shares, taken, ROWS)
    while first < end:
        position = first + tl.arange(0, ROWS)
        live = position < num_places
        place = locate(position, live, edge_bounds, piece, piece_bounds, owners, order)
        row = place.row
        if KIND == "max":
            state = zeros - float("inf"), zeros
            if pieces is not None:
                state = fold(
                    state, Candidates(pieces, piece_ties, 1.0, column, STRIDE), read_candidate,
                    add_candidates, place.pieces, NEIGHBOURS, WAYS,
                )  # fmt: skip
            state = fold(
                state, Candidates(x, None, signed, column, STRIDE), read_candidate,
                add_candidates, place.edges, NEIGHBOURS, WAYS, neighbours, weight,
            )  # fmt: skip
            peak, ties = merge_ways(state, WAYS)
            peak = tl.where(ties == ties, peak, ties)
            if out_peaks is not None:
                store_rows(out_peaks + offset, row, live, in_head, peak, OUT_STRIDE, None, WIDTH)
                store_rows(out_ties + offset, row, live, in_head, ties, OUT_STRIDE, None, WIDTH)
            value = tl.where(ties == 0, 0.0, peak * signed)
        else:
            total = add_pieces(zeros, pieces, column, place.pieces, STRIDE, NEIGHBOURS, WAYS)
            if KIND == "sum":
                total = fold(
                    total, Terms(x, column, STRIDE, col_scale, None, None), read_term, add_terms,
                    place.edges, NEIGHBOURS, WAYS, neighbours, weight,
                )  # fmt: skip
            else:
                has_edges = by_way(place.edges[1], WAYS) > 0
                own = load_rows(x, by_way(place.node, WAYS), has_edges, column, STRIDE) * signed
                total = fold(
                    total, Shares(own, peaks, tie_shares, column, STRIDE), read_share, add_terms,
                    place.edges, NEIGHBOURS, WAYS, neighbours, weight,
                )  # fmt: skip
            value = add_ways(total, WAYS)
            if row_scale is not None:
                value *= tl.load(row_scale + row, live, 0.0)[:, None]
        if out is not None:
            store_rows(out + offset, row, live, in_head, value, OUT_STRIDE, None, WIDTH)
        first += ROWS


class Reduction(NamedTuple):
    kind: Literal["sum", "max", "max gradient"]
    sign: float = 1.0
    row_scale: Tensor | None = None
    col_scale: Tensor | None = None
    peaks: Tensor | None = None  # what a maximum's gradient gathers
    tie_shares: Tensor | None = None
    out_peaks: Tensor | None = None  # what a maximum keeps
    out_ties: Tensor | None = None


def _padded(x: Tensor | None, heads: int, padded: int) -> Tensor | None:
    """`runtime.aligned` for each head, and to one width whatever the dtype."""
    if x is None or x.shape[1] == heads * padded:
        return x.clone() if x is not None and x.data_ptr() % VECTOR_BYTES else x
    return pad(x.unflatten(1, (heads, -1)), (0, padded - x.shape[1] // heads)).flatten(1)


def traverse(adjacency: Adjacency, transposed: bool, x: Tensor, reduction: Reduction) -> Tensor:
    """The reduction over each row of A or of its transpose, in the dtype of x."""
    heads, (num_columns, num_rows) = count_heads(adjacency), adjacency.structure.size
    if transposed:
        num_columns, num_rows = num_rows, num_columns
    out, width = x.new_empty(num_rows, x.shape[1]), x.shape[1] // heads
    if num_rows == 0:
        return out
    layout, weight = csr_and_weights(adjacency, transposed)
    padded = padded_width(width, x.element_size())
    gathered = x if reduction.peaks is None else reduction.peaks
    tile = runtime.tile_for("gather", gathered, num_columns, padded)
    slabs = heads * -(-padded // tile.columns)
    shared = {
        "x": _padded(x, heads, padded),
        "peaks": _padded(reduction.peaks, heads, padded),
        "tie_shares": _padded(reduction.tie_shares, heads, padded),
        "weight": weight,
        "col_scale": reduction.col_scale,
        "sign": reduction.sign,
        "num_edges": layout.edge_ids.shape[0],
        "KIND": reduction.kind,
        "HEADS": heads,
        "PADDED": padded,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "NEIGHBOURS": tile.neighbours,
        "WAYS": tile.ways,
        **tile.options,
    }

    def launch(walk: Walk, **own: Tensor | int | None) -> None:
        programs, dealt = deal(walk, tile.rows, runtime.tuning_on(x.device).launch_programs)
        for first in range(0, slabs, MAX_SLABS):
            grid = programs, min(slabs - first, MAX_SLABS)
            arguments = _ABSENT | shared | dealt | own | {"first_slab": first}
            runtime.launch(spmm_kernel, grid, x.device, **arguments)

    pieces = piece_ties = None
    if layout.pieces is not None:
        pieces = x.new_empty(layout.pieces.num_places, heads * padded, dtype=compute_dtype(x.dtype))
        if reduction.kind == "max":
            piece_ties = torch.empty_like(pieces)
            launch(layout.pieces, out_peaks=pieces, out_ties=piece_ties, WIDTH=padded)
        else:
            launch(layout.pieces, out=pieces, WIDTH=padded)
    launch(
        layout.rows,
        pieces=pieces,
        piece_ties=piece_ties,
        out=out,
        out_peaks=reduction.out_peaks,
        out_ties=reduction.out_ties,
        row_scale=reduction.row_scale,
        WIDTH=width,
    )
    return out


_ABSENT = dict.fromkeys(spmm_kernel.arg_names)  # a launch names only the pointers that it has
