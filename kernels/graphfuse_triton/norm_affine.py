"""ResNorm and its gradient as a (center, scale, offset) for each node, computed in float64.

With m the mean of a row, s its NStd, and G the gradient in the output y:

    y  = (x - m) * a + a * m * s / max(s),    a = avg(s)^gamma / s^(e + gamma)
    dx = (x - m) * ds / (D * s) + dm / D + a * G
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import runtime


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
    summary: tl.tensor,
    group_ids: tl.tensor,
    out: tl.tensor,
    gamma: tl.float64,
    power: tl.float64,  # e + gamma
    num_nodes: tl.int64,
    SHIFT: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    node, live, group, mean, nstd = _load_nodes(moments, group_ids, num_nodes, NODES)
    record = summary + 4 * group
    average = tl.load(record) / tl.load(record + 3)
    up, down = tl.full((), gamma, tl.float64), tl.full((), power, tl.float64)
    # x^0 is 1 even for a NaN.
    log_up = tl.where(up == 0, 0.0, up * tl.log(average))
    scale = tl.exp(log_up - tl.where(down == 0, 0.0, down * tl.log(nstd)))
    if SHIFT:
        offset = scale * mean * (nstd / tl.load(record + 1))
        _store_affine(out + node, live, mean, scale, offset, num_nodes)
    else:
        _store_affine(out + node, live, 0.0, scale, 0.0, num_nodes)


@runtime.kernel()
def backward_affine_kernel(
    moments: tl.tensor,
    summary: tl.tensor,
    group_ids: tl.tensor,
    affine: tl.tensor,
    dots: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    power: tl.float64,  # e + gamma
    width: tl.int64,
    num_nodes: tl.int64,
    SHIFT: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    node, live, group, mean, nstd = _load_nodes(moments, group_ids, num_nodes, NODES)
    q, p, scale, _offset = grad_dot_output(moments, affine, dots, node, live, num_nodes)
    record = summary + 4 * group
    d_nstd = tl.load(shared + 2 * group) / tl.load(record + 3)
    d_nstd -= tl.full((), power, tl.float64) * q / nstd
    d_mean = tl.full((NODES,), 0, tl.float64)
    if SHIFT:
        peak = tl.load(record + 1)
        share_of_peak = tl.load(shared + 2 * group + 1) / tl.load(record + 2)
        d_nstd += scale * mean * p / peak + tl.where(nstd == peak, share_of_peak, 0.0)
        d_mean = -scale * (1 - nstd / peak) * p
    slope = d_nstd / (width * nstd)
    # x - mean should sum to zero, but the mean was rounded.
    d_mean -= slope * tl.load(dots + num_nodes + num_nodes + node, live, 0.0).to(tl.float64)
    _store_affine(out + node, live, mean, slope, d_mean / width, num_nodes)


def _per_node(kernel: Any, moments: Tensor, **arguments: Any) -> Tensor:
    num_nodes = moments.shape[1]
    out = moments.new_empty(3, num_nodes)
    tile = runtime.tile_for("nodes", moments, num_nodes)
    runtime.launch(
        kernel,
        tile.grid(num_nodes, 1),
        moments.device,
        moments=moments,
        out=out,
        num_nodes=num_nodes,
        **arguments,
        NODES=tile.rows,
        **tile.options,
    )
    return out


def forward_affine(
    moments: Tensor, summary: Tensor, group_ids: Tensor | None, e: float, gamma: float, shift: bool
) -> Tensor:
    """[3, N]: the map from x to y."""
    return _per_node(
        forward_affine_kernel,
        moments,
        summary=summary,
        group_ids=group_ids,
        gamma=float(gamma),
        power=float(e + gamma),
        SHIFT=shift,
    )


def backward_affine(
    moments: Tensor,
    summary: Tensor,
    group_ids: Tensor | None,
    affine: Tensor,
    dots: Tensor,
    shared: Tensor,
    width: int,
    power: float,
    shift: bool,
) -> Tensor:
    """[3, N]: the map from x to dx - a * G."""
    return _per_node(
        backward_affine_kernel,
        moments,
        summary=summary,
        group_ids=group_ids,
        affine=affine,
        dots=dots,
        shared=shared,
        power=float(power),
        width=width,
        SHIFT=shift,
    )
