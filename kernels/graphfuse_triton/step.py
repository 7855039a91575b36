"""One propagation step, with everything that follows it fused into its epilogue.

y     = affine(z)
out_i = gain * (row_scale_i * sum_j A_ij col_scale_j y_j + diagonal_i y_i)
        + left_i * sums[group_i] + h_gain * h_i
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from . import runtime
from .config import step_programs
from .gather import gather, sum_runs
from .layout import Layout
from .row_stats import merge_slabs, new_slab_stats, store_row_stats
from .runs import Runs
from .tiles import load_rows, store_rows


class Matrix(NamedTuple):
    """gain * (diag(row_scale) A diag(col_scale) + diag(diagonal)) + left right^T in each group."""

    layout: Layout
    weight: Tensor | None  # [E] in the layout's order
    gain: float
    row_scale: Tensor
    col_scale: Tensor
    diagonal: Tensor
    left: Tensor | None = None
    right: Tensor | None = None
    group_ids: Tensor | None = None


class Epilogue(NamedTuple):
    """What to do with each row of the result while it is in registers."""

    eps: float | None = None  # take its moments
    power: float | None = None  # and sum (out_i - mean_i) / nstd_i^power, if rows fit a program
    other: Tensor | None = None  # or take its dot products with other - other_mean
    other_mean: Tensor | None = None
    sum_by: Tensor | None = None  # sum sum_by_i * out_i
    prescale: bool = False  # store col_scale_i * out_i


@runtime.kernel("z", "pieces", "h", "sums", "out", "other", "out_sums")
def step_kernel(
    z: tl.tensor,
    affine: tl.tensor,
    pieces: tl.tensor,
    h: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_bounds: tl.tensor,
    hub_bounds: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    row_scale: tl.tensor,
    source_scale: tl.tensor,  # col_scale, unless z carries it already
    carried_scale: tl.tensor,  # col_scale, if z carries it
    diagonal: tl.tensor,
    left: tl.tensor,
    group_ids: tl.tensor,
    out_scale: tl.tensor,
    stats: tl.tensor,
    other: tl.tensor,
    other_mean: tl.tensor,
    sum_by: tl.tensor,
    out_sums: tl.tensor,  # [programs, D]: by `sum_by` if given, otherwise centered
    gain: tl.float64,
    h_gain: tl.float64,
    eps: tl.float64,
    power: tl.float64,
    num_nodes: tl.tensor,
    num_hubs: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    H_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = row_scale.dtype.element_ty
    slab = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = slab[None, :]
    column_total = tl.full((ROWS, COLUMNS), 0, REAL)

    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < num_nodes:
        value = tl.full((ROWS, COLUMNS), 0, REAL)
        if first < num_hubs:
            value = gather(
                value, pieces, column,
                first, num_hubs, None, hub_bounds, None,
                None, None, None, None, None, STRIDE, NEIGHBOURS,
            )  # fmt: skip
        value = gather(
            value, z, column,
            first, num_nodes, None, row_bounds, None,
            sources, weight, source_scale, affine, num_nodes, STRIDE, NEIGHBOURS,
        )  # fmt: skip

        position = first + tl.arange(0, ROWS)
        live = position < num_nodes
        row = tl.load(rows + position, live, 0)
        loop = tl.load(diagonal + row, live, 0.0)
        has_loop = loop != 0  # a missing loop must not spread the row's own NaN
        if carried_scale is not None:
            loop /= tl.load(carried_scale + row, has_loop, 1.0)
        value *= tl.load(row_scale + row, live, 0.0)[:, None]
        value += loop[:, None] * load_rows(z, row, has_loop, column, affine, num_nodes, STRIDE)
        value *= tl.full((), gain, REAL)
        if sums is not None:
            group = row * 0 if group_ids is None else tl.load(group_ids + row, live, 0)
            shared = load_rows(sums, group, live, column, None, num_nodes, WIDTH)
            value += tl.load(left + row, live, 0.0)[:, None] * shared
        if h is not None:
            own = load_rows(h, row, live, column, None, num_nodes, H_STRIDE)
            value += tl.full((), h_gain, REAL) * own

        if sum_by is not None:
            column_total += tl.load(sum_by + row, live, 0.0)[:, None] * value
        if out_scale is not None:
            value *= tl.load(out_scale + row, live, 0.0)[:, None]
        value = store_rows(out, row, live, column, value, OUT_STRIDE)
        if stats is not None:
            mean, nstd = store_row_stats(
                stats, value, row, live, column, other, other_mean, eps, num_nodes, WIDTH, COLUMNS
            )
            if out_sums is not None and sum_by is None:
                exponent = tl.full((), power, REAL)
                factor = tl.where(exponent == 0, 1.0, tl.exp(-exponent * tl.log(nstd)))
                centered = (value - mean[:, None]) * factor[:, None]
                column_total += tl.where(live[:, None], centered, 0.0)
        first += tl.num_programs(0) * ROWS

    if out_sums is not None:
        entry = out_sums + tl.program_id(0).to(tl.int64) * WIDTH + slab
        tl.store(entry, tl.sum(column_total, 0), slab < WIDTH)


def step(
    matrix: Matrix,
    z: Tensor,
    out: Tensor,
    width: int,
    epilogue: Epilogue,
    *,
    prescaled: bool = False,
    affine: Tensor | None = None,
    sums: Tensor | None = None,
    h: Tensor | None = None,
    h_gain: float = 1.0,
) -> tuple[Tensor | None, Tensor | None]:
    """Write the step to `out`; return the epilogue's [2, N] statistics and [1, D] column sums.

    `z` is `runtime.aligned`, and holds col_scale_j * z_j if `prescaled`. `h` and `out` may be
    padded beyond `width` too.
    """
    layout, (num_nodes, stride) = matrix.layout, z.shape
    source_scale = None if prescaled else matrix.col_scale
    cut = Runs(len(layout.piece_bounds) - 1, 0, layout.piece_bounds, ids=layout.sources)
    pieces = sum_runs(z, cut, matrix.weight, source_scale, affine)

    whole_rows = epilogue.power is not None
    tile = runtime.tile_for(
        "gather_whole_rows" if whole_rows else "gather", num_nodes, width, z.element_size()
    )
    programs = step_programs(
        num_nodes, layout.uncut_edges, layout.longest_uncut, tile, runtime.tuning
    )
    num_slabs = tile.grid(num_nodes, width)[1]
    stats = out_sums = None
    if epilogue.eps is not None or epilogue.other is not None:
        stats = new_slab_stats(z, num_slabs, epilogue.eps)
    if epilogue.sum_by is not None or (whole_rows and num_slabs == 1):
        out_sums = pieces.new_empty(programs, width)

    runtime.launch(
        step_kernel,
        (programs, num_slabs),
        z.device,
        z=z,
        affine=affine,
        pieces=pieces,
        h=h,
        sums=sums,
        out=out,
        rows=layout.rows,
        row_bounds=layout.row_bounds,
        hub_bounds=layout.hub_bounds,
        sources=layout.sources,
        weight=matrix.weight,
        row_scale=matrix.row_scale,
        source_scale=source_scale,
        carried_scale=matrix.col_scale if prescaled else None,
        diagonal=matrix.diagonal,
        left=matrix.left,
        group_ids=None if sums is None else matrix.group_ids,
        out_scale=matrix.col_scale if epilogue.prescale else None,
        stats=stats,
        other=epilogue.other,
        other_mean=epilogue.other_mean,
        sum_by=epilogue.sum_by,
        out_sums=out_sums,
        gain=float(matrix.gain),
        h_gain=float(h_gain),
        eps=epilogue.eps or 0.0,
        power=epilogue.power or 0.0,
        num_nodes=num_nodes,
        num_hubs=len(layout.hub_bounds) - 1,
        WIDTH=width,
        STRIDE=stride,
        H_STRIDE=stride if h is None else h.shape[1],
        OUT_STRIDE=out.shape[1],
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        NEIGHBOURS=tile.neighbours,
        **tile.options(),
    )
    return (
        None if stats is None else merge_slabs(stats, width, tile.columns, epilogue.eps),
        None if out_sums is None else out_sums.sum(0, keepdim=True),
    )
