"""The primitives in plain PyTorch, for devices that have no kernels of their own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._primitives import (
    Adjacency,
    DotsWith,
    Groups,
    MomentsOf,
    Norm,
    Operator,
    StepResult,
    Structure,
    compute_dtype,
    total_dtype,
)

_PIECE = 256  # neighbours summed in one run: a hub summed in one would drift in float32
_CHUNK_ELEMENTS = 1 << 22  # bounds the per-edge temporaries of edge_dots


class _Layout(NamedTuple):
    order: Tensor  # [E] edge ids, by row
    columns: Tensor  # [E]
    piece_starts: Tensor  # the first edge of each piece
    row_starts: Tensor  # [N] the first piece of each row


def _layout(structure: Structure, transposed: bool) -> _Layout:
    def build() -> _Layout:
        columns, rows = structure.edges.unbind()[:: -1 if transposed else 1]
        order = rows.argsort(stable=True)
        degree = rows.bincount(minlength=structure.num_nodes)
        pieces = (degree + _PIECE - 1) // _PIECE
        row_starts = pieces.cumsum(0) - pieces
        starts = (degree.cumsum(0) - degree - row_starts * _PIECE).repeat_interleave(pieces)
        starts += _PIECE * torch.arange(len(starts), device=rows.device)
        return _Layout(order.int(), columns[order], starts.int(), row_starts)

    return structure.memo.remember(("torch", transposed), build)


def _gather(adjacency: Adjacency, transposed: bool, x: Tensor) -> Tensor:
    layout = _layout(adjacency.structure, transposed)
    if len(layout.columns) == 0:
        return torch.zeros_like(x)
    weight = None if adjacency.weight is None else adjacency.weight[layout.order].to(x.dtype)
    pieces = embedding_bag(
        layout.columns, x, layout.piece_starts, mode="sum", per_sample_weights=weight
    )
    every_piece = torch.arange(len(pieces), device=x.device)
    return embedding_bag(every_piece, pieces, layout.row_starts, mode="sum")


def _widen(x: Tensor, affine: Tensor | None = None) -> Tensor:
    x = x.to(compute_dtype(x.dtype))
    if affine is None:
        return x
    center, scale, offset = affine.unsqueeze(-1)
    return (x - center).mul_(scale).add_(offset)


def _store(value: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return value.to(dtype) if out is None else out.copy_(value)


def _group_sums(values: Tensor, groups: Groups) -> Tensor:
    # index_add, unlike sum, adds in an order that does not depend on the CPU thread count.
    values = values.to(total_dtype(values.device))
    ids = values.new_zeros(len(values), dtype=torch.int64) if groups.ids is None else groups.ids
    return values.new_zeros(groups.size, values.shape[1]).index_add_(0, ids, values)


def _per_row(table: Tensor, groups: Groups) -> Tensor:
    return table if groups.ids is None else table[groups.ids]


def _power(base: Tensor, exponent: float) -> Tensor:
    # pow rounds the tail of each thread's share differently; exp and log do not.
    return (base.log() * exponent).exp() if exponent else torch.ones_like(base)


def check_device(device: torch.device) -> None:
    """Every device will do."""


def prepare(structure: Structure) -> None:
    if structure.edges.device.type != "cpu":
        _layout(structure, transposed=False)
        _layout(structure, transposed=True)


def degrees(adjacency: Adjacency) -> Tensor:
    edges, num_nodes = adjacency.structure.edges, adjacency.structure.num_nodes
    ones = edges.new_ones(num_nodes, 1, dtype=total_dtype(edges.device))
    return _gather(adjacency, False, ones)[:, 0]


def iterate(
    operator: Operator, x: Tensor, coefficients: Sequence[float], eps: float | None
) -> StepResult:
    h = _widen(x)
    z = h * coefficients[-1]
    for gain in reversed(coefficients[:-1]):
        sums = None if operator.right is None else column_sums(z, operator.right, Groups())
        z = step(operator, z, sums=sums, h=h if gain else None, h_gain=gain).out
    z = z.to(x.dtype)
    return StepResult(z, None if eps is None else moments(z, eps))


def step(
    operator: Operator,
    z: Tensor,
    *,
    affine: Tensor | None = None,
    sums: Tensor | None = None,
    h: Tensor | None = None,
    h_gain: float = 1.0,
    epilogue: MomentsOf | DotsWith | None = None,
    out: Tensor | None = None,
) -> StepResult:
    source, diagonal = _widen(z, affine), operator.diagonal[:, None]
    value = _gather(operator.adjacency, operator.transposed, source * operator.col_scale[:, None])
    value *= operator.row_scale[:, None]
    value += (source * diagonal).masked_fill_(diagonal == 0, 0)
    value *= operator.gain
    if sums is not None and operator.left is not None:
        value += operator.left[:, None] * _per_row(sums, operator.groups)
    if h is not None:
        value += h_gain * _widen(h)
    out = _store(value, z.dtype, out)
    if isinstance(epilogue, MomentsOf):
        return StepResult(out, moments(out, epilogue.eps))
    return StepResult(out, None if epilogue is None else row_dots(out, *epilogue))


def column_sums(x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None) -> Tensor:
    return _group_sums(_widen(x, affine) * weights[:, None], groups).to(weights.dtype)


def edge_dots(edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    chunks = edges.split(max(1, _CHUNK_ELEMENTS // at_target.shape[1]), dim=1)
    return torch.cat([(_widen(at_target[t]) * _widen(at_source[s])).sum(1) for s, t in chunks])


def _scramble(bits: Tensor) -> Tensor:
    """A bijection on 32 bits, held in int64. The multiplier is small enough not to overflow."""
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def dropout_scales(seed: Tensor, stream: int, count: int, p: float, dtype: torch.dtype) -> Tensor:
    index = torch.arange(count, device=seed.device)
    key = _scramble(((seed >> 32) + stream) & 0xFFFFFFFF)
    bits = _scramble(_scramble(index ^ (seed & 0xFFFFFFFF)) ^ key)
    return ((bits >> 8) >= round(p * (1 << 24))).to(dtype) * (1 / (1 - p) if p < 1 else 0.0)


def moments(x: Tensor, eps: float) -> Tensor:
    x = _widen(x)
    pivot = x[:, :1].nan_to_num(0.0, 0.0, 0.0)  # makes the mean of a constant row exact
    mean = pivot + (x - pivot).mean(1, keepdim=True)
    return torch.stack([mean[:, 0], ((x - mean).square_().mean(1) + eps).sqrt()])


def row_dots(grad: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    grad, centered = _widen(grad), _widen(x) - mean[:, None]
    return torch.stack([grad.sum(1), (centered * grad).sum(1), centered.sum(1)])


def affine(
    x: Tensor,
    affine: Tensor,
    *,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    total: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    value = _widen(x, affine)
    if grad is not None and grad_scale is not None:
        value += grad_scale[:, None] * _widen(grad)
    if total is not None:
        total += value
    return _store(value, x.dtype, out)


def summarize(moments: Tensor, groups: Groups) -> Tensor:
    s = moments[1]
    if groups.ids is None:
        peak = s.amax(0, keepdim=True)
    else:
        peak = s.new_zeros(groups.size).scatter_reduce_(0, groups.ids, s, "amax")
    tied = (s == _per_row(peak, groups)).to(s.dtype)
    total, ties, rows = _group_sums(torch.stack([s, tied, torch.ones_like(s)], 1), groups).T
    return torch.stack([total, peak.to(total.dtype), ties, rows], 1)


def forward_affine(norm: Norm) -> Tensor:
    e, gamma, _, shift = norm.options
    m, s = norm.moments
    total, peak, _, rows = _per_row(norm.summary, norm.groups).T
    scale = (_power(total / rows, gamma) * _power(s.to(total.dtype), -(e + gamma))).to(s.dtype)
    if not shift:
        return torch.stack([torch.zeros_like(m), scale, torch.zeros_like(m)])
    return torch.stack([m, scale, scale * m * (s / peak.to(s.dtype))])


def _grad_dot_output(norm: Norm, affine: Tensor, dots: Tensor) -> Tensor:
    center, scale, offset = affine
    return scale * dots[1] + (scale * (norm.moments[0] - center) + offset) * dots[0]


def summarize_grad(norm: Norm, affine: Tensor, dots: Tensor) -> Tensor:
    _, gamma, _, shift = norm.options
    terms = torch.stack([_grad_dot_output(norm, affine, dots), affine[2] * dots[0]], 1)
    sum_q, sum_shift = _group_sums(terms, norm.groups).T
    total, peak, _, rows = norm.summary.T
    # A term that is switched off must not carry a NaN from one row to the others.
    off = torch.zeros_like(total)
    d_avg = gamma * sum_q * rows / total if gamma else off
    return torch.stack([d_avg, -sum_shift / peak if shift else off], 1)


def backward_affine(norm: Norm, affine: Tensor, dots: Tensor, shared: Tensor, width: int) -> Tensor:
    e, gamma, _, shift = norm.options
    m, s = norm.moments
    _, peak, ties, rows = _per_row(norm.summary, norm.groups).T
    d_avg, d_peak = _per_row(shared, norm.groups).T
    d_mean = torch.zeros_like(m)
    d_nstd = d_avg / rows - (e + gamma) * _grad_dot_output(norm, affine, dots) / s
    if shift:
        d_mean = -affine[1] * (1 - s / peak) * dots[0]
        d_nstd += affine[1] * m * dots[0] / peak + torch.where(s == peak, d_peak / ties, 0)
    slope = d_nstd / (width * s)
    return torch.stack([m, slope.to(m.dtype), ((d_mean - slope * dots[2]) / width).to(m.dtype)])
