"""graphfuse::moments and graphfuse::resnorm, on x of shape [..., N, D]."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _formulas
from .._algorithms import norm as algorithm
from .._memory import as_matrix
from .._primitives import Norm, NormOptions, compute_dtype, total_dtype
from .library import Op, backend_on, differentiable_gradients


def per_row(x: Tensor, count: int) -> Tensor:
    """An empty [count, rows of x] table of statistics."""
    return x.new_empty(count, math.prod(x.shape[:-1]), dtype=compute_dtype(x.dtype))


def _like_first(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


def _moments(x: Tensor, eps: float, backend: str) -> Tensor:
    _checks.features("x", x)
    return backend_on(backend, x).moments(as_matrix(x), eps) if x.numel() else per_row(x, 2)


def _moments_backward(x: Tensor, grad: Tensor, moments: Tensor, backend: str) -> Tensor:
    if x.numel() == 0:
        return _like_first(x)
    d_x = algorithm.moments_backward(backend_on(backend, x), grad, as_matrix(x), moments)
    return d_x.view(x.shape)


moments = Op(
    "moments(Tensor x, float eps, str backend) -> Tensor", _moments, lambda x, *_: per_row(x, 2)
)
moments_backward = Op(
    "moments_backward(Tensor x, Tensor grad, Tensor moments, str backend) -> Tensor",
    _moments_backward,
    _like_first,
)


def _save_moments(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, ctx.eps, ctx.backend = inputs
    ctx.save_for_backward(x, output)


def _differentiate_moments(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    x, saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return differentiable_gradients(
            lambda x: torch.stack(_formulas.node_stats(x, ctx.eps)).flatten(1), [x], grad
        )
    return [moments_backward(x, grad, saved, ctx.backend)]


moments.define_gradient(_save_moments, _differentiate_moments)


def _resnorm_fake(
    x: Tensor, known: Tensor | None, fixed: Tensor | None, batch: Any, batch_size: int, *_: Any
) -> tuple[Tensor, ...]:
    summary = x.new_zeros(math.prod(x.shape[:-2]) * batch_size, 4, dtype=total_dtype(x.device))
    return _like_first(x), per_row(x, 2 if known is None else 0), summary, per_row(x, 3)


def _resnorm(
    x: Tensor,
    known: Tensor | None,
    fixed: Tensor | None,
    batch: Tensor | None,
    batch_size: int,
    *settings: Any,
) -> tuple[Tensor, ...]:
    _checks.features("x", x)
    if x.numel() == 0:
        return _resnorm_fake(x, known, fixed, batch, batch_size)
    backend, options = backend_on(settings[-1], x), NormOptions(*settings[:-1])
    groups = _checks.groups(x, batch, batch_size)
    out, norm, affine = algorithm.forward(backend, as_matrix(x), options, groups, known, fixed)
    computed = norm.moments if known is None else per_row(x, 0)
    return _with_shape(out, x), computed, norm.summary, affine


def _resnorm_backward(
    x: Tensor,
    grad: Tensor,
    moments: Tensor,
    summary: Tensor,
    affine: Tensor,
    fixed: bool,
    batch: Tensor | None,
    batch_size: int,
    *settings: Any,
) -> Tensor:
    if x.numel() == 0:
        return _like_first(x)
    backend, options = backend_on(settings[-1], x), NormOptions(*settings[:-1])
    norm = Norm(options, _checks.groups(x, batch, batch_size), moments, summary)
    d_x = algorithm.backward(backend, as_matrix(grad), as_matrix(x), norm, affine, fixed=fixed)
    return _with_shape(d_x, x)


def _with_shape(matrix: Tensor, like: Tensor) -> Tensor:
    # Not a view: autograd forbids changing a custom op's view outputs in place.
    return matrix if like.dim() == 2 else torch.ops.aten._unsafe_view(matrix, like.shape)


_SETTINGS = (
    "Tensor? batch, SymInt batch_size, float e, float gamma, float eps, bool shift, str backend"
)
# `known` is the moments of x, if an earlier kernel took them. Returns y, the moments if they were
# not known, the summary and the affine map.
resnorm = Op(
    f"resnorm(Tensor x, Tensor? known, Tensor? fixed, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _resnorm,
    _resnorm_fake,
)
resnorm_backward = Op(
    "resnorm_backward(Tensor x, Tensor grad, Tensor moments, Tensor summary, Tensor affine, "
    f"bool fixed, {_SETTINGS}) -> Tensor",
    _resnorm_backward,
    _like_first,
)


def _save_resnorm(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, known, fixed, batch, *ctx.settings = inputs
    _, computed, summary, affine = output
    ctx.mark_non_differentiable(computed, summary, affine)
    ctx.save_for_backward(x, computed if known is None else known, summary, affine, fixed, batch)


def _differentiate_resnorm(ctx: Any, grad: Tensor, *_: Any) -> Sequence[Tensor | None]:
    x, *statistics, fixed, batch = ctx.saved_tensors
    if torch.is_grad_enabled():
        batch_size, options = ctx.settings[0], NormOptions(*ctx.settings[1:-1])
        return differentiable_gradients(
            lambda x: _formulas.resnorm(x, batch, batch_size, options, fixed), [x], grad
        )
    return [resnorm_backward(x, grad, *statistics, fixed is not None, batch, *ctx.settings)]


resnorm.define_gradient(_save_resnorm, _differentiate_resnorm)
