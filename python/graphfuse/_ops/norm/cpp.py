"""`NormKernels` on the CPU: allocate the result, and call csrc/norm/."""

import torch
from torch import Tensor

from ..._backends.cpp import kernel
from ..._graph.groups import Groups
from ..._memory import empty
from ..._precision import compute_dtype
from .kernels import Norm, NormOptions

_moments, _row_dots = kernel("moments", "tdt"), kernel("row_dots", "tttt")
_summarize, _summarize_grad = kernel("summarize", "ttit"), kernel("summarize_grad", "ttitttddit")
_forward = kernel("forward_affine", "ttitiddit")
_backward = kernel("backward_affine", "ttitttdditt")
_affine = kernel("affine", "tttttt")


def moments(x: Tensor, eps: float) -> Tensor:
    out = empty(x, 2, x.shape[0], dtype=compute_dtype(x.dtype))
    _moments(x.shape, x.dtype, x, eps, out)
    return out


def summarize(moments: Tensor, groups: Groups) -> Tensor:
    out = empty(moments, groups.size, 4, dtype=torch.float64)
    _summarize((moments.shape[1], 0), moments.dtype, moments, groups.ids, groups.size, out)
    return out


def forward_affine(
    options: NormOptions, groups: Groups, moments: Tensor, summary: Tensor | None = None
) -> Norm:
    (e, gamma, _, shift), rows = options, moments.shape[1]
    table = empty(moments, groups.size, 4, dtype=torch.float64) if summary is None else summary
    inputs, out = (moments, groups.ids, groups.size, table), empty(moments, 3, rows)
    _forward((rows, 0), moments.dtype, *inputs, summary is None, e, gamma, shift, out)
    return Norm(options, groups, moments, table, out)


def row_dots(grad: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    out = empty(moments, 3, x.shape[0])
    _row_dots(x.shape, x.dtype, grad, x, moments, out)
    return out


def _terms(norm: Norm, dots: Tensor) -> tuple[object, ...]:
    (e, gamma, _, shift), groups, moments, summary, affine = norm
    return moments, groups.ids, groups.size, summary, affine, dots, e, gamma, shift


def summarize_grad(norm: Norm, dots: Tensor) -> Tensor:
    out = empty(norm.summary, norm.groups.size, 2)
    _summarize_grad((dots.shape[1], 0), dots.dtype, *_terms(norm, dots), out)
    return out


def backward_affine(norm: Norm, dots: Tensor, width: int, shared: Tensor | None = None) -> Tensor:
    out = empty(dots)
    _backward((dots.shape[1], width), dots.dtype, *_terms(norm, dots), shared, out)
    return out


def affine(
    x: Tensor,
    affine: Tensor,
    out: Tensor,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    _affine(x.shape, x.dtype, x, affine, grad, grad_scale, total, out)
