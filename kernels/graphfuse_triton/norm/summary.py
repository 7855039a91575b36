"""What ResNorm and its gradient need from all nodes of a graph, reduced in float64.

A reduction reads a run of nodes, or the `records` that reductions of shorter runs have written.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfuse._graph.groups import Groups
from graphfuse._ops.norm.spec import Norm

from ..core import runtime
from ..core.runs import Runs, even_runs, group_runs, locate_run


@triton.jit
def reduce_nstds(
    moments: tl.tensor,
    records: tl.tensor,
    ids: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    num_nodes: tl.tensor,
    NODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sum of the NStds, their max, the rows at that max, and all rows."""
    total = tl.full((NODES,), 0, tl.float64)
    peak, ties, rows = total, total, total
    done = 0
    while done < length:
        index = done + tl.arange(0, NODES)
        live = index < length
        item = start + index if ids is None else tl.load(ids + start + index, live, 0)
        if records is None:
            item_total = tl.load(moments + num_nodes + item, live, 0.0).to(tl.float64)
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
    return run_total, run_peak, tl.sum(tl.where(peak == run_peak, ties, 0.0)), tl.sum(rows)


@triton.jit
def store_summary(
    record: tl.tensor, total: tl.tensor, peak: tl.tensor, ties: tl.tensor, rows: tl.tensor
) -> None:
    tl.store(record, total)
    tl.store(record + 1, peak)
    tl.store(record + 2, ties)
    tl.store(record + 3, rows)


@triton.jit
def grad_dot_output(
    moments: tl.tensor,
    affine: tl.tensor,
    dots: tl.tensor,
    node: tl.tensor,
    live: tl.tensor,
    num_nodes: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """q = sum(G * y), p = sum(G), and the forward scale and offset. Zero where not `live`."""
    mean = tl.load(moments + node, live, 0.0).to(tl.float64)
    center = tl.load(affine + node, live, 0.0).to(tl.float64)
    scale = tl.load(affine + num_nodes + node, live, 0.0).to(tl.float64)
    offset = tl.load(affine + num_nodes + num_nodes + node, live, 0.0).to(tl.float64)
    p = tl.load(dots + node, live, 0.0).to(tl.float64)
    centered = tl.load(dots + num_nodes + node, live, 0.0).to(tl.float64)
    return scale * centered + (scale * (mean - center) + offset) * p, p, scale, offset


@triton.jit
def reduce_grads(
    moments: tl.tensor,
    affine: tl.tensor,
    dots: tl.tensor,
    records: tl.tensor,
    ids: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    num_nodes: tl.tensor,
    NODES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums of q and of offset * p."""
    through_scale = tl.full((NODES,), 0, tl.float64)
    through_shift = through_scale
    done = 0
    while done < length:
        index = done + tl.arange(0, NODES)
        live = index < length
        item = start + index if ids is None else tl.load(ids + start + index, live, 0)
        if records is None:
            q, p, _scale, offset = grad_dot_output(moments, affine, dots, item, live, num_nodes)
            through_scale += q
            through_shift += offset * p
        else:
            through_scale += tl.load(records + 2 * item, live, 0.0)
            through_shift += tl.load(records + 2 * item + 1, live, 0.0)
        done += NODES
    return tl.sum(through_scale), tl.sum(through_shift)


@triton.jit
def shared_grads(
    through_scale: tl.tensor,
    through_shift: tl.tensor,
    record: tl.tensor,
    gamma: tl.tensor,
    SHIFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From a whole group's `reduce_grads`, the gradient in its average NStd and in its largest."""
    # A term that is switched off must not carry a NaN from one row to the others.
    exponent = tl.full((), gamma, tl.float64)
    d_average = through_scale * (exponent * tl.load(record + 3) / tl.load(record))
    d_peak = -through_shift / tl.load(record + 1) if SHIFT else tl.full((), 0, tl.float64)
    return tl.where(exponent == 0, 0.0, d_average), d_peak


@runtime.kernel()
def summarize_kernel(
    moments: tl.tensor,
    records: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    ids: tl.tensor,
    num_runs: tl.int64,
    num_items: tl.int64,
    span: tl.int64,
    first_program: tl.int64,
    NODES: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) + first_program
    start, length = locate_run(run, num_runs, num_items, span, bounds)
    total, peak, ties, rows = reduce_nstds(moments, records, ids, start, length, num_items, NODES)
    store_summary(out + 4 * run, total, peak, ties, rows)


@runtime.kernel()
def summarize_grad_kernel(
    moments: tl.tensor,
    affine: tl.tensor,
    dots: tl.tensor,
    records: tl.tensor,
    summary: tl.tensor,  # given where the runs are whole groups
    out: tl.tensor,
    bounds: tl.tensor,
    ids: tl.tensor,
    num_runs: tl.int64,
    num_items: tl.int64,
    span: tl.int64,
    first_program: tl.int64,
    gamma: tl.float64,
    SHIFT: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) + first_program
    start, length = locate_run(run, num_runs, num_items, span, bounds)
    first, second = reduce_grads(
        moments, affine, dots, records, ids, start, length, num_items, NODES
    )
    if summary is not None:
        first, second = shared_grads(first, second, summary + 4 * run, gamma, SHIFT)
    tl.store(out + 2 * run, first)
    tl.store(out + 2 * run + 1, second)


def _reduce(kernel: Any, fields: int, runs: Runs, moments: Tensor, **arguments: Any) -> Tensor:
    out = moments.new_empty(runs.num_runs, fields, dtype=torch.float64)
    tile = runtime.tile_for("nodes", moments, moments.shape[1])
    arguments.update(runs._asdict(), moments=moments, out=out, NODES=tile.rows, **tile.options)
    runtime.launch_in_parts(kernel, runs.num_runs, moments.device, **arguments)
    return out


def summarize_runs(runs: Runs, moments: Tensor, records: Tensor | None = None) -> Tensor:
    return _reduce(summarize_kernel, 4, runs, moments, records=records)


def summarize_grad_runs(
    runs: Runs, norm: Norm, dots: Tensor, records: Tensor | None = None, whole_groups: bool = False
) -> Tensor:
    return _reduce(
        summarize_grad_kernel,
        2,
        runs,
        norm.moments,
        affine=norm.affine,
        dots=dots,
        records=records,
        summary=norm.summary if whole_groups else None,
        gamma=float(norm.options.gamma),
        SHIFT=norm.options.shift,
    )


def partial_runs(moments: Tensor) -> Runs | None:
    """For one group, runs so few that any program can add up their records in one round.

    None if the nodes themselves are few enough that a launch would cost more than it saves.
    """
    num_nodes, tuning = moments.shape[1], runtime.tuning_on(moments.device)
    if num_nodes <= 4 * tuning.node_run:
        return None
    return even_runs(num_nodes, max(tuning.node_run, -(-num_nodes // (2 * tuning.stream_threads))))


def _levels(moments: Tensor, groups: Groups) -> list[Runs]:
    num_nodes = moments.shape[1]
    if groups.ids is not None:
        return group_runs(groups, num_nodes, runtime.tuning_on(moments.device).node_run)
    if first := partial_runs(moments):
        return [first, even_runs(first.num_runs, first.num_runs)]
    return [even_runs(num_nodes, num_nodes)]


def summarize(moments: Tensor, groups: Groups) -> Tensor:
    *first, last = _levels(moments, groups)
    return summarize_runs(last, moments, summarize_runs(first[0], moments) if first else None)


def summarize_grad(norm: Norm, dots: Tensor) -> Tensor:
    *first, last = _levels(norm.moments, norm.groups)
    records = summarize_grad_runs(first[0], norm, dots) if first else None
    return summarize_grad_runs(last, norm, dots, records, whole_groups=True)
