"""ResNorm and its gradient as a (center, scale, offset) for each node, computed in float64.

With m the mean of a row, s its NStd, and G the gradient in the output y:

    y  = (x - m) * a + a * m * s / max(s),    a = avg(s)^gamma / s^(e + gamma)
    dx = (x - m) * ds / (D * s) + dm / D + a * G

Both need sums over all nodes. For a single graph every program takes those sums itself, which costs
less than a launch that would take them once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfuse._graph.groups import Groups
from graphfuse._ops.norm.spec import Norm, NormOptions

from ..core import runtime
from . import summary as sums
from .summary import grad_dot_output, reduce_grads, reduce_nstds, shared_grads, store_summary


@triton.jit
def _load_nodes(
    moments: tl.tensor, group_ids: tl.tensor, num_nodes: tl.tensor, NODES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    node = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    live = node < num_nodes
    group = tl.full((), 0, tl.int64) if group_ids is None else tl.load(group_ids + node, live, 0)
    mean = tl.load(moments + node, live, 0.0).to(tl.float64)
    nstd = tl.load(moments + num_nodes + node, live, 1.0).to(tl.float64)
    return node, live, group, mean, nstd


@triton.jit
def _store_affine(
    out: tl.tensor,
    live: tl.tensor,
    center: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    num_nodes: tl.tensor,
) -> None:
    tl.store(out, center, live)
    tl.store(out + num_nodes, scale, live)
    tl.store(out + num_nodes + num_nodes, offset, live)


@runtime.kernel()
def forward_affine_kernel(
    moments: tl.tensor,
    records: tl.tensor,
    summary: tl.tensor,  # written with SUMMARIZE, otherwise read
    group_ids: tl.tensor,
    out: tl.tensor,
    gamma: tl.float64,
    power: tl.float64,  # e + gamma
    num_items: tl.int64,  # records, or without them nodes
    num_nodes: tl.int64,
    SUMMARIZE: tl.constexpr,
    SHIFT: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    node, live, group, mean, nstd = _load_nodes(moments, group_ids, num_nodes, NODES)
    if SUMMARIZE:
        total, peak, ties, rows = reduce_nstds(
            moments, records, None, 0, num_items, num_nodes, NODES
        )
        if tl.program_id(0) == 0:
            store_summary(summary, total, peak, ties, rows)
    else:
        record = summary + 4 * group
        total, peak, rows = tl.load(record), tl.load(record + 1), tl.load(record + 3)
    up, down = tl.full((), gamma, tl.float64), tl.full((), power, tl.float64)
    # x^0 is 1 even for a NaN.
    log_up = tl.where(up == 0, 0.0, up * tl.log(total / rows))
    scale = tl.exp(log_up - tl.where(down == 0, 0.0, down * tl.log(nstd)))
    if SHIFT:
        _store_affine(out + node, live, mean, scale, scale * mean * (nstd / peak), num_nodes)
    else:
        _store_affine(out + node, live, 0.0, scale, 0.0, num_nodes)


@runtime.kernel()
def backward_affine_kernel(
    moments: tl.tensor,
    records: tl.tensor,
    summary: tl.tensor,
    group_ids: tl.tensor,
    affine: tl.tensor,
    dots: tl.tensor,
    shared: tl.tensor,  # None to have it summed here
    out: tl.tensor,
    gamma: tl.float64,
    power: tl.float64,  # e + gamma
    width: tl.int64,
    num_items: tl.int64,  # records, or without them nodes
    num_nodes: tl.int64,
    SHIFT: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    node, live, group, mean, nstd = _load_nodes(moments, group_ids, num_nodes, NODES)
    record = summary + 4 * group
    if shared is None:
        through_scale, through_shift = reduce_grads(
            moments, affine, dots, records, None, 0, num_items, num_nodes, NODES
        )
        d_average, d_peak = shared_grads(through_scale, through_shift, record, gamma, SHIFT)
    else:
        d_average, d_peak = tl.load(shared + 2 * group), tl.load(shared + 2 * group + 1)
    q, p, scale, _offset = grad_dot_output(moments, affine, dots, node, live, num_nodes)
    d_nstd = d_average / tl.load(record + 3) - tl.full((), power, tl.float64) * q / nstd
    d_mean = tl.full((NODES,), 0, tl.float64)
    if SHIFT:
        peak = tl.load(record + 1)
        share_of_peak = d_peak / tl.load(record + 2)
        d_nstd += scale * mean * p / peak + tl.where(nstd == peak, share_of_peak, 0.0)
        d_mean = -scale * (1 - nstd / peak) * p
    slope = d_nstd / (width * nstd)
    # x - mean should sum to zero, but the mean was rounded.
    d_mean -= slope * tl.load(dots + num_nodes + num_nodes + node, live, 0.0).to(tl.float64)
    _store_affine(out + node, live, mean, slope, d_mean / width, num_nodes)


def _per_node(
    kernel: Any, options: NormOptions, moments: Tensor, records: Tensor | None, **arguments: Any
) -> Tensor:
    num_nodes = moments.shape[1]
    out, tile = moments.new_empty(3, num_nodes), runtime.tile_for("nodes", moments, num_nodes)
    runtime.launch(
        kernel,
        tile.grid(num_nodes, 1),
        moments.device,
        moments=moments,
        records=records,
        out=out,
        gamma=float(options.gamma),
        power=float(options.e + options.gamma),
        num_items=num_nodes if records is None else records.shape[0],
        num_nodes=num_nodes,
        **arguments,
        SHIFT=options.shift,
        NODES=tile.rows,
        **tile.options,
    )
    return out


def forward_affine(
    options: NormOptions, groups: Groups, moments: Tensor, summary: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`Norm.summary`, unless it is given, and `Norm.affine`."""
    records, summarizes = None, summary is None and groups.ids is None
    if summarizes:
        summary = moments.new_empty(1, 4, dtype=torch.float64)
        if runs := sums.partial_runs(moments):
            records = sums.summarize_runs(runs, moments)
    summary = sums.summarize(moments, groups) if summary is None else summary
    affine = _per_node(
        forward_affine_kernel,
        options,
        moments,
        records,
        summary=summary,
        group_ids=groups.ids,
        SUMMARIZE=summarizes,
    )
    return summary, affine


def backward_affine(norm: Norm, dots: Tensor, width: int, shared: Tensor | None) -> Tensor:
    records = None
    if shared is None and norm.groups.ids is not None:
        shared = sums.summarize_grad(norm, dots)
    elif shared is None and (runs := sums.partial_runs(norm.moments)):
        records = sums.summarize_grad_runs(runs, norm, dots)
    return _per_node(
        backward_affine_kernel,
        norm.options,
        norm.moments,
        records,
        summary=norm.summary,
        group_ids=norm.groups.ids,
        affine=norm.affine,
        dots=dots,
        shared=shared,
        width=width,
    )
