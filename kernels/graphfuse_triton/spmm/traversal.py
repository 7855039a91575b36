"""One kernel for every reduction over a layout. Where rows are cut, it runs on the pieces first."""

from typing import Literal, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from graphfuse._graph.structure import Adjacency
from graphfuse._ops.spmm.kernels import count_heads
from graphfuse._precision import compute_dtype

from ..core import runtime
from ..core.config import MAX_SLABS, VECTOR_BYTES, padded_width
from ..core.gather import gather
from ..core.runs import first_position
from ..core.tiles import store_rows
from ..graph import laid_out
from .maxima import gather_maxima, gather_shares, merge_maxima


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
    # The layout's rows,
    order: tl.tensor,
    shares: tl.tensor,
    edge_bounds: tl.tensor,
    piece_bounds: tl.tensor,
    # or its pieces
    skipped: tl.tensor,
    piece_nodes: tl.tensor,
    # The matrix
    sources: tl.tensor,
    weight: tl.tensor,  # [HEADS, E]
    row_scale: tl.tensor,
    col_scale: tl.tensor,
    sign: tl.float32,
    num_edges: tl.int64,
    num_rows: tl.int64,
    num_shares: tl.int64,
    taken: tl.int64,
    piece: tl.int32,
    first_slab: tl.int32,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,  # the columns of a head in what is read
    WIDTH: tl.constexpr,  # and in what is written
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
    zeros, signed = tl.full((ROWS, COLUMNS), 0, REAL), tl.full((), sign, REAL)

    first = first_position(tl.program_id(0), shares, num_shares, taken, ROWS)
    end = first_position(tl.program_id(0) + 1, shares, num_shares, taken, ROWS)
    while first < end:
        position = first + tl.arange(0, ROWS)
        live = position < num_rows
        row = position.to(tl.int32) if order is None else tl.load(order + position, live, 0)
        if skipped is not None:
            start = row * piece + tl.load(skipped + row, live, 0)
            length = tl.where(live, piece, 0)
        else:
            start = tl.load(edge_bounds + row, live, 0)
            length = tl.load(edge_bounds + row + 1, live, 0) - start
        if pieces is not None:
            first_piece = tl.load(piece_bounds + row, live, 0)
            count = tl.load(piece_bounds + row + 1, live, 0) - first_piece
            start, length = start + count * piece, length - count * piece

        if KIND == "max":
            peak, ties = gather_maxima(
                zeros, x, column, start, length, STRIDE, NEIGHBOURS, WAYS,
                signed, None, sources, weight,
            )  # fmt: skip
            if pieces is not None:
                other, other_ties = gather_maxima(
                    zeros, pieces, column, first_piece, count, STRIDE, NEIGHBOURS, WAYS,
                    1.0, piece_ties,
                )  # fmt: skip
                peak, ties = merge_maxima(peak, ties, other, other_ties)
            peak = tl.where(ties == ties, peak, ties)
            if out_peaks is not None:
                store_rows(out_peaks + offset, row, live, in_head, peak, OUT_STRIDE, None, WIDTH)
                store_rows(out_ties + offset, row, live, in_head, ties, OUT_STRIDE, None, WIDTH)
            value = tl.where(ties == 0, 0.0, peak * signed)
        else:
            value = zeros
            if pieces is not None:
                value = gather(value, pieces, column, first_piece, count, STRIDE, NEIGHBOURS, WAYS)
            if KIND == "sum":
                value = gather(
                    value, x, column, start, length, STRIDE, NEIGHBOURS, WAYS,
                    sources, weight, col_scale,
                )  # fmt: skip
            else:
                node = row if piece_nodes is None else tl.load(piece_nodes + row, live, 0)
                value = gather_shares(
                    value, x, node, column, start, length, STRIDE, NEIGHBOURS, WAYS,
                    signed, peaks, tie_shares, sources, weight,
                )  # fmt: skip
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
    layout, weight = laid_out(adjacency, transposed)
    padded, num_pieces = padded_width(width, x.element_size()), layout.lengths.num_pieces
    gathered = x if reduction.peaks is None else reduction.peaks
    tile = runtime.tile_for("gather", gathered, num_columns, padded)
    slabs, most_programs = (
        heads * -(-padded // tile.columns),
        runtime.tuning_on(x.device).launch_programs,
    )
    shared = {
        "x": _padded(x, heads, padded),
        "peaks": _padded(reduction.peaks, heads, padded),
        "tie_shares": _padded(reduction.tie_shares, heads, padded),
        "sources": layout.sources,
        "weight": weight,
        "col_scale": reduction.col_scale,
        "sign": reduction.sign,
        "num_edges": layout.sources.shape[0],
        "piece": layout.lengths.piece,
        "KIND": reduction.kind,
        "HEADS": heads,
        "PADDED": padded,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "NEIGHBOURS": tile.neighbours,
        "WAYS": tile.ways,
        **tile.options,
    }

    def launch(num_rows: int, num_shares: int, **own: Tensor | int | None) -> None:
        taken = tile.rows * (1 + num_shares // (tile.rows * most_programs))
        sizes = {"num_rows": num_rows, "num_shares": num_shares, "taken": taken}
        for first in range(0, slabs, MAX_SLABS):
            grid = (-(-num_shares // taken), min(slabs - first, MAX_SLABS))
            arguments = _ABSENT | shared | sizes | own | {"first_slab": first}
            runtime.launch(spmm_kernel, grid, x.device, **arguments)

    pieces = piece_ties = None
    if num_pieces:
        pieces = x.new_empty(num_pieces, heads * padded, dtype=compute_dtype(x.dtype))
        results: dict[str, Tensor] = {"out": pieces}
        if reduction.kind == "max":
            results = {"out_peaks": pieces, "out_ties": (piece_ties := torch.empty_like(pieces))}
        elif reduction.kind == "max gradient":
            assert layout.piece_bounds is not None
            ids, ends = torch.arange(num_pieces, device=x.device), layout.piece_bounds[1:]
            results["piece_nodes"] = torch.searchsorted(ends, ids, right=True, out_int32=True)
        launch(num_pieces, num_pieces, skipped=layout.skipped, WIDTH=padded, **results)
    order, shares = layout.row_order or (None, None)
    launch(
        num_rows,
        num_rows if shares is None else shares.shape[0] - 1,
        pieces=pieces,
        piece_ties=piece_ties,
        out=out,
        out_peaks=reduction.out_peaks,
        out_ties=reduction.out_ties,
        order=order,
        shares=shares,
        edge_bounds=layout.edge_bounds,
        piece_bounds=layout.piece_bounds,
        row_scale=reduction.row_scale,
        WIDTH=width,
    )
    return out


_ABSENT = dict.fromkeys(spmm_kernel.arg_names)  # a launch names only the pointers that it has
