"""What ResNorm and its gradient need from all nodes of a graph, reduced in float64.

Each kernel gives one program a run of nodes. A graph too large for one run is reduced again by
the same kernel, reading the `records` of the first launch instead of nodes.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from . import runtime
from .norm_affine import grad_dot_output
from .runs import group_runs, locate_run


@runtime.kernel()
def summarize_kernel(
    moments: tl.tensor,
    records: tl.tensor,
    out: tl.tensor,
    num_runs: tl.int64,
    num_items: tl.int64,
    bounds: tl.tensor,
    skipped: tl.tensor,
    span: tl.int64,
    ids: tl.tensor,
    first_program: tl.int64,
    NODES: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) + first_program
    start, length = locate_run(run, num_runs, num_items, span, bounds, skipped)
    total = tl.full((NODES,), 0, tl.float64)
    peak, ties, rows = total, total, total
    done = 0
    while done < length:
        index = done + tl.arange(0, NODES)
        live = index < length
        item = start + index if ids is None else tl.load(ids + start + index, live, 0)
        if records is None:
            item_total = tl.load(moments + num_items + item, live, 0.0).to(tl.float64)
            item_peak = item_total
            item_ties = live.to(tl.float64)
            item_rows = item_ties
        else:
            item_total = tl.load(records + 4 * item, live, 0.0)
            item_peak = tl.load(records + 4 * item + 1, live, 0.0)
            item_ties = tl.load(records + 4 * item + 2, live, 0.0)
            item_rows = tl.load(records + 4 * item + 3, live, 0.0)
        total += item_total
        rows += item_rows
        ties = tl.where(item_peak > peak, 0.0, ties) + tl.where(item_peak >= peak, item_ties, 0.0)
        peak = tl.where(item_peak > peak, item_peak, peak)
        done += NODES

    # No NStd is negative, so the sum is NaN exactly when one of them is; `max` would drop it.
    run_total = tl.sum(total)
    run_peak = tl.where(run_total == run_total, tl.max(peak), run_total)
    tl.store(out + 4 * run, run_total)
    tl.store(out + 4 * run + 1, run_peak)
    tl.store(out + 4 * run + 2, tl.sum(tl.where(peak == run_peak, ties, 0.0)))
    tl.store(out + 4 * run + 3, tl.sum(rows))


@runtime.kernel()
def summarize_grad_kernel(
    moments: tl.tensor,
    affine: tl.tensor,
    dots: tl.tensor,
    records: tl.tensor,
    summary: tl.tensor,  # given to the last launch, whose runs are the groups
    out: tl.tensor,
    num_runs: tl.int64,
    num_items: tl.int64,
    bounds: tl.tensor,
    skipped: tl.tensor,
    span: tl.int64,
    ids: tl.tensor,
    first_program: tl.int64,
    gamma: tl.float64,
    SHIFT: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) + first_program
    start, length = locate_run(run, num_runs, num_items, span, bounds, skipped)
    through_scale = tl.full((NODES,), 0, tl.float64)
    through_shift = through_scale
    done = 0
    while done < length:
        index = done + tl.arange(0, NODES)
        live = index < length
        item = start + index if ids is None else tl.load(ids + start + index, live, 0)
        if records is None:
            q, p, _scale, offset = grad_dot_output(moments, affine, dots, item, live, num_items)
            through_scale += q
            through_shift += offset * p
        else:
            through_scale += tl.load(records + 2 * item, live, 0.0)
            through_shift += tl.load(records + 2 * item + 1, live, 0.0)
        done += NODES

    d_average, d_peak = tl.sum(through_scale), tl.sum(through_shift)
    if summary is not None:
        # A term that is switched off must not carry a NaN from one row to the others.
        record = summary + 4 * run
        exponent = tl.full((), gamma, tl.float64)
        d_average *= exponent * tl.load(record + 3) / tl.load(record)
        d_average = tl.where(exponent == 0, 0.0, d_average)
        d_peak = -d_peak / tl.load(record + 1) if SHIFT else tl.full((), 0, tl.float64)
    tl.store(out + 2 * run, d_average)
    tl.store(out + 2 * run + 1, d_peak)


def _reduce(
    kernel: Any,
    fields: int,
    moments: Tensor,
    group_ids: Tensor | None,
    num_groups: int,
    last: dict[str, Tensor],
    **arguments: Any,
) -> Tensor:
    """[G, fields]: run `kernel` over each level of runs, with the `last` arguments on the last."""
    num_nodes = moments.shape[1]
    levels = group_runs(
        group_ids, num_groups, num_nodes, runtime.tuning_on(moments.device).node_run
    )
    tile = runtime.tile_for("nodes", moments, num_nodes)
    records = None
    for runs in levels:
        out = moments.new_empty(runs.num_runs, fields, dtype=torch.float64)
        runtime.launch_in_parts(
            kernel,
            runs.num_runs,
            moments.device,
            moments=moments,
            records=records,
            out=out,
            **runs._asdict(),
            **(last if runs is levels[-1] else dict.fromkeys(last)),
            **arguments,
            NODES=tile.rows,
            **tile.options,
        )
        records = out
    return out


def summarize(moments: Tensor, group_ids: Tensor | None, num_groups: int) -> Tensor:
    """[G, 4]: the sum of the NStds, their max, the rows at that max, and all rows."""
    return _reduce(summarize_kernel, 4, moments, group_ids, num_groups, {})


def summarize_grad(
    moments: Tensor,
    summary: Tensor,
    group_ids: Tensor | None,
    affine: Tensor,
    dots: Tensor,
    gamma: float,
    shift: bool,
) -> Tensor:
    """[G, 2]: the gradient in the average NStd and in the largest."""
    return _reduce(
        summarize_grad_kernel,
        2,
        moments,
        group_ids,
        len(summary),
        {"summary": summary},
        affine=affine,
        dots=dots,
        gamma=float(gamma),
        SHIFT=shift,
    )
