"""The one loop that gathers and adds rows, and the sums that need nothing else."""

import triton
import triton.language as tl
from torch import Tensor

from . import runtime
from .config import piece_length
from .runs import Runs, group_runs, locate_run
from .tiles import load_rows, store_rows


@triton.jit
def gather(
    total: tl.tensor,  # [R, C]
    x: tl.tensor,
    column: tl.tensor,  # [1, C]
    first_run: tl.tensor,
    num_runs: tl.tensor,
    num_items: tl.tensor,
    bounds: tl.tensor,
    span: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    affine: tl.tensor,
    num_nodes: tl.tensor,
    STRIDE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> tl.tensor:
    """total[r] + sum of weight[e] * scale[j] * affine(x)[j], j = ids[e], over run first_run + r.

    Each of `ids`, `weight`, `scale` and `affine` may be None, and then costs nothing.
    """
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    # The tile is [B * R, C] so that a row's B neighbours land in one thread's registers. Given
    # [B, R, C], Triton 3.6 spreads them over a warp and shuffles on every iteration.
    lane = tl.arange(0, NEIGHBOURS * ROWS)
    start, length = locate_run(first_run + lane % ROWS, num_runs, num_items, bounds, span)
    longest = tl.max(length)
    start += lane // ROWS
    length -= lane // ROWS
    done = 0
    while done < longest:  # not `range`: Triton 3.6 cannot interpret one with a loaded bound
        live = done < length
        edge = start + done
        source = edge if ids is None else tl.load(ids + edge, live, 0)
        rows = load_rows(x, source, live, column, affine, num_nodes, STRIDE)
        if scale is not None:
            rows *= tl.load(scale + source, live, 0.0)[:, None]
        if weight is not None:
            rows *= tl.load(weight + edge, live, 0.0).to(rows.dtype)[:, None]
        total += tl.sum(tl.reshape(rows, (NEIGHBOURS, ROWS, COLUMNS)), 0)
        done += NEIGHBOURS
    return total


@runtime.kernel("x", "out")
def sum_runs_kernel(
    x: tl.tensor,
    out: tl.tensor,
    num_runs: tl.tensor,
    num_items: tl.tensor,
    bounds: tl.tensor,
    span: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    affine: tl.tensor,
    num_nodes: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = gather(
        tl.full((ROWS, COLUMNS), 0, out.dtype.element_ty), x, column,
        first, num_runs, num_items, bounds, span,
        ids, weight, scale, affine, num_nodes, STRIDE, NEIGHBOURS,
    )  # fmt: skip
    run = first + tl.arange(0, ROWS)
    store_rows(out, run, run < num_runs, column, total, STRIDE)


def sum_runs(
    x: Tensor,
    runs: Runs,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    affine: Tensor | None = None,
) -> Tensor:
    """[runs, D] in float32 or float64: `gather` over each run of a `runtime.aligned` x."""
    num_nodes, stride = x.shape
    out = x.new_empty(runs.num_runs, stride, dtype=runtime.compute_dtype(x))
    if runs.num_runs == 0:
        return out
    tile = runtime.tile_for("gather", num_nodes, stride, x.element_size())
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
        num_nodes=num_nodes,
        STRIDE=stride,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        NEIGHBOURS=tile.neighbours,
        **tile.options(),
    )
    return out


def column_sums(
    x: Tensor,
    scale: Tensor,
    group_ids: Tensor | None = None,
    num_groups: int = 1,
    affine: Tensor | None = None,
) -> Tensor:
    """[G, D]: the sum of scale[i] * affine(x)[i] over each group."""
    # torch adds up a single group's runs in parallel. With several, one lane adds each group's.
    tuning = runtime.tuning
    span = tuning.column_run if group_ids is None else piece_length(len(x), len(x), tuning)
    first, *rest = group_runs(group_ids, num_groups, len(x), span)
    sums = sum_runs(runtime.aligned(x), first, scale=scale, affine=affine)
    if rest:
        sums = sums.sum(0, keepdim=True) if group_ids is None else sum_runs(sums, rest[0])
    return sums[:, : x.shape[1]].contiguous()
