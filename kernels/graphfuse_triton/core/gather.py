"""The one loop that gathers and adds rows, and the sums that need nothing else."""

import triton
import triton.language as tl
from torch import Tensor

from graphfuse._precision import compute_dtype

from . import runtime
from .runs import Runs, locate_run
from .tiles import load_rows, store_rows


@triton.jit
def by_way(per_row: tl.tensor, STEP: tl.constexpr, WAYS: tl.constexpr) -> tl.tensor:
    """Each row becomes WAYS rows, which take its edges in turn. Way w gets per_row + w * STEP."""
    ROWS: tl.constexpr = per_row.shape[0]
    return tl.reshape(per_row[None, :] + STEP * tl.arange(0, WAYS)[:, None], (WAYS * ROWS,))


@triton.jit
def gather(
    total: tl.tensor,  # [R, C]
    x: tl.tensor,
    column: tl.tensor,  # [1, C]
    start: tl.tensor,  # [R]
    length: tl.tensor,  # [R]
    STRIDE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
    ids: tl.tensor = None,
    weight: tl.tensor = None,
    scale: tl.tensor = None,
    affine: tl.tensor = None,
    num_sources: tl.tensor = None,
    EVICT_IDS: tl.constexpr = None,
) -> tl.tensor:
    """total + the sum of weight[e] * scale[j] * affine(x)[j], j = ids[e], over each row's edges e.

    An argument that is None costs nothing.
    """
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    longest, sums = tl.max(length), total
    if WAYS > 1:
        start, length = by_way(start, 1, WAYS), by_way(length, -1, WAYS)
        sums = tl.full((WAYS * ROWS, COLUMNS), 0, total.dtype)
    done = 0
    while done < longest:  # not `range`: older Tritons cannot interpret one with a loaded bound
        edge, left = start + done, length - done
        # Separate loads keep a row's neighbours in one thread's registers. One [B, R, C] load
        # would spread them over threads, which then meet at a barrier in every round.
        for i in tl.static_range(0, NEIGHBOURS * WAYS, WAYS):
            live = i < left
            source = edge + i
            if ids is not None:
                source = tl.load(ids + edge + i, live, 0, eviction_policy=EVICT_IDS)
            rows = load_rows(x, source, live, column, STRIDE, affine, num_sources)
            if scale is not None:
                rows *= tl.load(scale + source, live, 0.0)[:, None]
            if weight is not None:
                rows *= tl.load(weight + edge + i, live, 0.0).to(rows.dtype)[:, None]
            if i == 0:
                part = rows
            else:
                part += rows
        sums += part
        done += NEIGHBOURS * WAYS
    if WAYS > 1:
        sums = total + tl.sum(tl.reshape(sums, (WAYS, ROWS, COLUMNS)), 0)
    return sums


@runtime.kernel("x", "out")
def sum_runs_kernel(
    x: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    skipped: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    affine: tl.tensor,
    num_runs: tl.int64,
    num_items: tl.int64,
    span: tl.int64,
    num_sources: tl.int64,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, length = locate_run(run, num_runs, num_items, span, bounds, skipped)
    total = tl.full((ROWS, COLUMNS), 0, out.dtype.element_ty)
    total = gather(
        total, x, column, start, length, STRIDE, NEIGHBOURS, WAYS,
        ids, weight, scale, affine, num_sources,
    )  # fmt: skip
    store_rows(out, run, run < num_runs, column, total, STRIDE)


def sum_runs(
    x: Tensor,
    runs: Runs,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    affine: Tensor | None = None,
) -> Tensor:
    """[runs, D] in float32 or float64: `gather` over each run of a `runtime.aligned` x."""
    num_sources, stride = x.shape
    out = x.new_empty(runs.num_runs, stride, dtype=compute_dtype(x.dtype))
    tile = runtime.tile_for("gather", x, num_sources, stride)
    runtime.launch(
        sum_runs_kernel,
        tile.grid(runs.num_runs, stride),
        x.device,
        x=x,
        out=out,
        **runs._asdict(),
        weight=weight,
        scale=scale,
        affine=affine,
        num_sources=num_sources,
        STRIDE=stride,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        NEIGHBOURS=tile.neighbours,
        WAYS=tile.ways,
        **tile.options,
    )
    return out


def sum_levels(
    x: Tensor, levels: list[Runs], scale: Tensor | None = None, affine: Tensor | None = None
) -> Tensor:
    """`sum_runs` over each level of `split_runs` in turn."""
    sums = sum_runs(x, levels[0], None, scale, affine)
    return sum_runs(sums, levels[1]) if len(levels) > 1 else sums
