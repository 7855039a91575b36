"""`NormKernels` on the CPU: allocate the result, and call csrc/norm/."""

import torch
from torch import Tensor

from ..._core.cpp import kernel
from ..._core.tensors import compute_dtype, empty
from ..._graph.groups import Groups
from ..dropout.cpp import fields
from .spec import Grad, Known, Norm

_forward, _backward, _affine = map(kernel, ["norm_forward", "norm_backward", "affine"])
_moments, _row_dots, _grad_dots = map(kernel, ["moments", "row_dots", "grad_dots"])
_summarize, _summarize_grad = map(kernel, ["summarize", "summarize_grad"])


def _fields(norm: Norm) -> tuple[object, ...]:
    (e, gamma, _, shift), groups, moments, summary, affine, _ = norm
    return moments, groups.ids, groups.size, summary, affine, e, gamma, shift


def forward(x: Tensor, out: Tensor | None, known: Known) -> Norm:
    options, groups, moments, summary, epilogue = known
    shape, dtype = x.shape, compute_dtype(x.dtype)
    is_known = moments is not None, summary is not None
    moments = empty(x, 2, shape[0], dtype=dtype) if moments is None else moments
    summary = empty(x, groups.size, 4, dtype=torch.float64) if summary is None else summary
    norm = Norm(options, groups, moments, summary, empty(x, 3, shape[0], dtype=dtype), epilogue)
    _forward(shape, x.dtype, *_fields(norm), *fields(epilogue), options.eps, *is_known, x, out)
    return norm


def backward(norm: Norm, work: Grad) -> None:
    grad, x, out, dots, shared, total = work
    _backward(
        x.shape, x.dtype, *_fields(norm), *fields(norm.epilogue), dots, shared, grad, x, total, out
    )


def moments(x: Tensor, eps: float) -> Tensor:
    _moments(x.shape, x.dtype, x, eps, out := empty(x, 2, len(x), dtype=compute_dtype(x.dtype)))
    return out


def summarize(moments: Tensor, groups: Groups) -> Tensor:
    out = empty(moments, groups.size, 4, dtype=torch.float64)
    _summarize((moments.shape[1], 1), moments.dtype, moments, groups.ids, groups.size, out)
    return out


def affine(x: Tensor, affine: Tensor, out: Tensor) -> None:
    _affine(x.shape, x.dtype, x, affine, out)


def row_dots(grad: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    _row_dots(x.shape, x.dtype, grad, x, moments, out := empty(moments, 3, len(x)))
    return out


def grad_dots(norm: Norm, grad: Tensor, x: Tensor) -> Tensor:
    out = empty(norm.affine)
    _grad_dots(x.shape, x.dtype, norm.moments, norm.affine, *fields(norm.epilogue), grad, x, out)
    return out


def summarize_grad(norm: Norm, dots: Tensor) -> Tensor:
    out = empty(norm.summary, norm.groups.size, 2)
    _summarize_grad((dots.shape[1], 1), dots.dtype, *_fields(norm), dots, out)
    return out
