"""One propagation step, with everything that follows it fused into its epilogue.

y     = affine(z)
out_i = gain * (row_scale_i * sum_j A_ij col_scale_j y_j + diagonal_i y_i)
        + left_i * sums[group_i] + h_gain * h_i
"""

import triton.language as tl
from torch import Tensor

from graphfuse._ops.propagate.spec import Operator, Step

from ..core import runtime
from ..core.config import fits_cache
from ..core.edge_loop import add_ways, fold
from ..core.gather import Terms, add_pieces, add_terms, read_term
from ..core.tiles import load_rows, store_rows
from ..graph.layout import Csr
from ..graph.walk import deal, first_position, locate
from ..norm.row_stats import merge_slabs, new_slab_stats, store_row_stats
from .pieces import sum_pieces


@runtime.kernel("z", "pieces", "h", "sums", "out", "other", "out_sums")
def step_kernel(
    z: tl.tensor,
    affine: tl.tensor,
    pieces: tl.tensor,
    h: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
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
    # The operator
    weight: tl.tensor,
    row_scale: tl.tensor,
    source_scale: tl.tensor,  # col_scale, unless z carries it already
    carried_scale: tl.tensor,  # col_scale, if z carries it
    diagonal: tl.tensor,
    left: tl.tensor,
    group_ids: tl.tensor,
    # The epilogue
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
    num_sources: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    H_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
    EVICT_STREAMS: tl.constexpr,
    EVICT_IDS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = row_scale.dtype.element_ty
    slab = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = slab[None, :]
    column_total = tl.full((ROWS, COLUMNS), 0, REAL)

    first = first_position(tl.program_id(0), shares, num_shares, taken, ROWS)
    end = first_position(tl.program_id(0) + 1, shares, num_shares, taken, ROWS)
    while first < end:
        position = first + tl.arange(0, ROWS)
        live = position < num_places
        place = locate(position, live, edge_bounds, piece, piece_bounds, owners, order)
        lanes = tl.full((WAYS * ROWS, COLUMNS), 0, REAL)
        lanes = add_pieces(lanes, pieces, column, place.pieces, STRIDE, NEIGHBOURS, WAYS)
        lanes = fold(
            lanes, Terms(z, column, STRIDE, source_scale, affine, num_sources), read_term,
            add_terms, place.edges, NEIGHBOURS, WAYS, neighbours, weight, EVICT_IDS,
        )  # fmt: skip

        row = place.row
        value = add_ways(lanes, WAYS) * tl.load(row_scale + row, live, 0.0)[:, None]
        if diagonal is not None:
            loop = tl.load(diagonal + row, live, 0.0)
            has_loop = loop != 0  # a missing loop must not spread the row's own NaN
            if carried_scale is not None:
                loop /= tl.load(carried_scale + row, has_loop, 1.0)
            own = load_rows(z, row, has_loop, column, STRIDE, affine, num_sources)
            value += loop[:, None] * own
        value *= tl.full((), gain, REAL)
        if sums is not None:
            group = row * 0 if group_ids is None else tl.load(group_ids + row, live, 0)
            shared = load_rows(sums, group, live, column, WIDTH)
            value += tl.load(left + row, live, 0.0)[:, None] * shared
        if h is not None:
            initial = load_rows(h, row, live, column, H_STRIDE, EVICT=EVICT_STREAMS)
            value += tl.full((), h_gain, REAL) * initial

        if sum_by is not None:
            column_total += tl.load(sum_by + row, live, 0.0)[:, None] * value
        if out_scale is not None:
            value *= tl.load(out_scale + row, live, 0.0)[:, None]
        value = store_rows(out, row, live, column, value, OUT_STRIDE, EVICT_STREAMS)
        if stats is not None:
            mean, nstd = store_row_stats(
                stats, value, row, live, column, other, other_mean, eps, num_places, WIDTH, COLUMNS
            )
            if out_sums is not None and sum_by is None:
                exponent = tl.full((), power, REAL)
                factor = tl.where(exponent == 0, 1.0, tl.exp(-exponent * tl.log(nstd)))
                centered = (value - mean[:, None]) * factor[:, None]
                column_total += tl.where(live[:, None], centered, 0.0)
        first += ROWS

    if out_sums is not None:
        entry = out_sums + tl.program_id(0).to(tl.int64) * WIDTH + slab
        tl.store(entry, tl.sum(column_total, 0), slab < WIDTH)


def fused_step(
    operator: Operator,
    layout: Csr,
    weight: Tensor | None,
    step: Step,
    width: int,
    *,
    loads_scaled: bool = False,
    stores_scaled: bool = False,
    sum_by: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """`PropagateKernels.step`, with `weight` in the layout's order and z `runtime.aligned`.

    z, h and out may be padded beyond `width`. With `loads_scaled` z holds col_scale_j * z_j, and
    with `stores_scaled` so will out. With `sum_by`, it returns the sums of sum_by_i * out_i.
    """
    z, out, affine, sums, h, h_gain, eps, power, dot_x, dot_moments = step
    (num_sources, stride), out_stride, device = z.shape, out.shape[1], z.device
    source_scale = None if loads_scaled else operator.col_scale
    pieces = None
    if layout.pieces is not None:
        pieces = sum_pieces(z, layout.pieces, weight, source_scale, affine)

    tuning, whole_rows = runtime.tuning_on(device), power is not None
    tile = runtime.tile_for("gather_whole_rows" if whole_rows else "gather", z, num_sources, width)
    num_slabs = -(-width // tile.columns)
    sums_columns = sum_by is not None or (whole_rows and num_slabs == 1)
    height = max(tile.rows, tuning.rows_per_sum) if sums_columns else tile.rows
    programs, walk = deal(layout.rows, height, tuning.launch_programs)
    stats = out_sums = None
    if eps is not None or dot_x is not None:
        stats = new_slab_stats(out, num_slabs, eps)
    if sums_columns:
        out_sums = operator.row_scale.new_empty(programs, width)
    evict = None if fits_cache(num_sources, width, z.element_size(), tuning) else "evict_first"

    runtime.launch(
        step_kernel,
        (programs, num_slabs),
        device,
        z=z,
        affine=affine,
        pieces=pieces,
        h=h,
        sums=sums,
        out=out,
        **walk,
        weight=weight,
        row_scale=operator.row_scale,
        source_scale=source_scale,
        carried_scale=operator.col_scale if loads_scaled else None,
        diagonal=operator.diagonal,
        left=operator.left,
        group_ids=None if sums is None else operator.groups.ids,
        out_scale=operator.col_scale if stores_scaled else None,
        stats=stats,
        other=dot_x,
        other_mean=dot_moments,
        sum_by=sum_by,
        out_sums=out_sums,
        gain=float(operator.gain),
        h_gain=float(h_gain),
        eps=eps or 0.0,
        power=power or 0.0,
        num_sources=num_sources,
        WIDTH=width,
        STRIDE=stride,
        H_STRIDE=stride if h is None else h.shape[1],
        OUT_STRIDE=out_stride,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        NEIGHBOURS=tile.neighbours,
        WAYS=tile.ways,
        EVICT_STREAMS=evict if tuning.evict_streams else None,
        EVICT_IDS=evict if tuning.evict_ids else None,
        **tile.options,
    )
    return (
        None if stats is None else merge_slabs(stats, width, tile.columns, eps),
        None if out_sums is None else out_sums.sum(0, keepdim=True),
    )
