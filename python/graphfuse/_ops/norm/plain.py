"""`NormKernels` in plain PyTorch, for devices that have no kernels of their own."""

import torch
from torch import Tensor

from ..._core.tensors import compute_dtype, total_dtype
from ..._graph.groups import Groups
from ..dropout.plain import dropout
from .spec import Grad, Known, Norm


def widen(x: Tensor, affine: Tensor | None = None) -> Tensor:
    x = x.to(compute_dtype(x.dtype))
    if affine is None:
        return x
    center, scale, offset = affine.unsqueeze(-1)
    return (x - center).mul_(scale).add_(offset)


def group_sums(values: Tensor, groups: Groups) -> Tensor:
    # index_add, unlike sum, adds in an order that does not depend on the CPU thread count.
    values = values.to(total_dtype(values.device))
    ids = values.new_zeros(len(values), dtype=torch.int64) if groups.ids is None else groups.ids
    return values.new_zeros(groups.size, values.shape[1]).index_add_(0, ids, values)


def per_row(table: Tensor, groups: Groups) -> Tensor:
    return table if groups.ids is None else table[groups.ids]


def _power(base: Tensor, exponent: float) -> Tensor:
    # pow rounds the tail of each thread's share differently; exp and log do not.
    return (base.log() * exponent).exp() if exponent else torch.ones_like(base)


def moments(x: Tensor, eps: float) -> Tensor:
    x = widen(x)
    pivot = x[:, :1].nan_to_num(0.0, 0.0, 0.0)  # makes the mean of a constant row exact
    mean = pivot + (x - pivot).mean(1, keepdim=True)
    return torch.stack([mean[:, 0], ((x - mean).square_().mean(1) + eps).sqrt()])


def summarize(moments: Tensor, groups: Groups) -> Tensor:
    s = moments[1]
    if groups.ids is None:
        peak = s.amax(0, keepdim=True)
    else:
        peak = s.new_zeros(groups.size).scatter_reduce_(0, groups.ids, s, "amax")
    tied = (s == per_row(peak, groups)).to(s.dtype)
    total, ties, rows = group_sums(torch.stack([s, tied, torch.ones_like(s)], 1), groups).T
    return torch.stack([total, peak.to(total.dtype), ties, rows], 1)


def forward(x: Tensor, out: Tensor | None, known: Known) -> Norm:
    (e, gamma, eps, shift), groups, table, summary, epilogue = known
    m, s = table = moments(x, eps) if table is None else table
    summary = summarize(table, groups) if summary is None else summary
    total, peak, _, rows = per_row(summary, groups).T
    scale = (_power(total / rows, gamma) * _power(s.to(total.dtype), -(e + gamma))).to(s.dtype)
    center, offset = (m, scale * m * (s / peak.to(s.dtype))) if shift else [torch.zeros_like(m)] * 2
    maps = torch.stack([center, scale, offset])
    if out is not None and epilogue.is_identity():
        affine(x, maps, out)
    elif out is not None:
        dropout(epilogue, widen(x, maps), None, out)
    return Norm(known.options, groups, table, summary, maps, epilogue)


def affine(x: Tensor, affine: Tensor, out: Tensor) -> None:
    out.view_as(x).copy_(widen(x, affine))


def row_dots(grad: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    grad, centered = widen(grad), widen(x) - moments[0, :, None]
    return torch.stack([grad.sum(1), (centered * grad).sum(1), centered.sum(1)])


def _before_epilogue(norm: Norm, grad: Tensor, x: Tensor) -> Tensor:
    if norm.epilogue.is_identity():
        return grad
    normalized = widen(x, norm.affine)
    dropout(norm.epilogue, normalized, grad, out=normalized)
    return normalized


def grad_dots(norm: Norm, grad: Tensor, x: Tensor) -> Tensor:
    return row_dots(_before_epilogue(norm, grad, x), x, norm.moments)


def _grad_dot_output(norm: Norm, dots: Tensor) -> Tensor:
    center, scale, offset = norm.affine
    return scale * dots[1] + (scale * (norm.moments[0] - center) + offset) * dots[0]


def summarize_grad(norm: Norm, dots: Tensor) -> Tensor:
    (_, gamma, _, shift), (total, peak, _, rows) = norm.options, norm.summary.T
    terms = torch.stack([_grad_dot_output(norm, dots), norm.affine[2] * dots[0]], 1)
    sum_q, sum_shift = group_sums(terms, norm.groups).T
    # A term that is switched off must not carry a NaN from one row to the others.
    off = torch.zeros_like(total)
    d_avg = gamma * sum_q * rows / total if gamma else off
    return torch.stack([d_avg, -sum_shift / peak if shift else off], 1)


def backward(norm: Norm, work: Grad) -> None:
    (e, gamma, _, shift), groups, (m, s), summary, (_, scale, _), _ = norm
    grad, x, out, dots, shared, total = work
    grad = _before_epilogue(norm, grad, x)
    dots = row_dots(grad, x, norm.moments) if dots is None else dots
    _, peak, ties, rows = per_row(summary, groups).T
    d_avg, d_peak = per_row(summarize_grad(norm, dots) if shared is None else shared, groups).T
    d_mean = torch.zeros_like(m)
    d_nstd = d_avg / rows - (e + gamma) * _grad_dot_output(norm, dots) / s
    if shift:
        d_mean = -scale * (1 - s / peak) * dots[0]
        d_nstd += scale * m * dots[0] / peak + torch.where(s == peak, d_peak / ties, 0)
    slope = d_nstd / (x.shape[1] * s)
    through_stats = torch.stack([m, slope, (d_mean - slope * dots[2]) / x.shape[1]]).to(m.dtype)
    value = widen(x, through_stats).add_(scale[:, None] * widen(grad))
    out.view_as(x).copy_(value)
    if total is not None:
        total += value
