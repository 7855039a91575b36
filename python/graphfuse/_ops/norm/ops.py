"""graphfuse::moments and graphfuse::resnorm on x of shape [..., N, D], with their gradients.

ResNorm makes three passes over a matrix forward and five backward.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _checks
from ..._graph.groups import Groups, groups_of
from ..._memory import as_matrix, empty
from ..._precision import compute_dtype, total_dtype
from ..dropout.kernels import Epilogue
from ..dropout.ops import dropout_for_onnx
from ..library import Binding, Op, Outputs, bind_nothing, differentiable_gradients, like_first
from . import reference
from .kernels import Grad, Known, Norm, NormKernels, NormOptions, norm_kernels

_SETTINGS = (
    "Tensor? batch, SymInt batch_size, float e, float gamma, float eps, bool shift, str backend, "
    "str? activation=None, float dropout=0., Tensor? seed=None"
)


class Settings(NamedTuple):
    """The trailing arguments of both of ResNorm's ops."""

    batch: Tensor | None
    batch_size: int
    options: NormOptions
    backend: str
    epilogue: Epilogue

    @staticmethod
    def of(inputs: Sequence[Any]) -> "Settings":
        batch, batch_size, e, gamma, eps, shift, backend, *epilogue = inputs[-10:]
        options = NormOptions(e, gamma, eps, shift)
        return Settings(batch, batch_size, options, backend, Epilogue(*epilogue))


@dataclass
class NormBinding(Binding):
    kernels: NormKernels
    groups: Groups
    options: NormOptions
    epilogue: Epilogue
    spans_ranks: bool = False


def per_row(x: Tensor, count: int) -> Tensor:
    """An empty [count, rows of x] table."""
    return x.new_empty(count, math.prod(x.shape[:-1]), dtype=compute_dtype(x.dtype))


def _check(x: Tensor, *_: Any) -> None:
    _checks.features("x", x)


def _moments(_: Binding, x: Tensor, eps: float, backend: str) -> Outputs:
    return (norm_kernels(backend).moments(as_matrix(x), eps),)


def _moments_backward(
    _: Binding, x: Tensor, grad: Tensor, moments: Tensor, backend: str
) -> Outputs:
    """dx = d_mean / D + d_nstd * (x - mean) / (D * nstd)."""
    rows, out, (mean, nstd), (d_mean, d_nstd) = as_matrix(x), empty(x), moments, grad / x.shape[-1]
    slope = (d_nstd / nstd).masked_fill_(d_nstd == 0, 0)  # nstd may be 0 with eps = 0
    leftover = norm_kernels(backend).row_dots(rows, rows, moments)[2] / x.shape[-1]
    norm_kernels(backend).affine(rows, torch.stack([mean, slope, d_mean - slope * leftover]), out)
    return (out,)


def _moments_formula(x: Tensor, eps: float) -> Tensor:
    return torch.stack(reference.moments(x, eps)).flatten(1)


def _save_moments(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    x, ctx.eps, ctx.backend = inputs
    ctx.save_for_backward(x, *outputs)


def _differentiate_moments(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    x, saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return differentiable_gradients(lambda x: _moments_formula(x, ctx.eps), [x], grad)
    return moments_backward(x, grad, saved, ctx.backend)


moments = Op(
    "moments(Tensor x, float eps, str backend) -> Tensor",
    bind_nothing,
    _moments,
    lambda x, *_: (per_row(x, 2),),
    _check,
)
moments_backward = Op(
    "moments_backward(Tensor x, Tensor grad, Tensor moments, str backend) -> Tensor",
    bind_nothing,
    _moments_backward,
    like_first,
)
moments.define_gradient(_save_moments, _differentiate_moments)
moments.define_for_onnx(lambda x, eps, _: (_moments_formula(x, eps),))


def _resnorm(bound: NormBinding, x: Tensor, known: Any, fixed: Any, *_: Any) -> Outputs:
    out, summary = empty(x), None
    if fixed is not None:
        summary = x.new_ones(bound.groups.size, 4, dtype=total_dtype(x.device))
        summary[:, :2] = fixed
    start = Known(bound.options, bound.groups, known, summary, bound.epilogue)
    norm = bound.kernels.forward(as_matrix(x), out, start)
    return out, norm.moments if known is None else None, norm.summary, norm.affine


def _resnorm_fake(
    x: Tensor, known: Any, fixed: Any, batch: Any, batch_size: int, *_: Any
) -> Outputs:
    summary = x.new_empty(math.prod(x.shape[:-2]) * batch_size, 4, dtype=total_dtype(x.device))
    return *like_first(x), per_row(x, 2) if known is None else None, summary, per_row(x, 3)


def _resnorm_backward(bound: NormBinding, x: Tensor, grad: Tensor, *rest: Any) -> Outputs:
    (moments, summary, affine, is_fixed, *_), out = rest, empty(x)
    norm = Norm(bound.options, bound.groups, moments, summary, affine, bound.epilogue)
    shared = summary.new_zeros(bound.groups.size, 2) if is_fixed else None
    bound.kernels.backward(norm, Grad(as_matrix(grad), as_matrix(x), out, None, shared))
    return (out,)


def _save_resnorm(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    (x, known, fixed, batch, *ctx.settings, seed), (_, computed, *rest) = inputs, outputs
    ctx.save_for_backward(x, computed if known is None else known, *rest, fixed, batch, seed)


def _differentiate_resnorm(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    x, *statistics, fixed, batch, seed = ctx.saved_tensors
    settings = (batch, *ctx.settings, seed)
    if torch.is_grad_enabled():
        _, batch_size, options, _, epilogue = Settings.of(settings)
        return differentiable_gradients(
            lambda x: reference.formula(x, batch, batch_size, options, fixed, epilogue), [x], grad
        )
    return resnorm_backward(x, grad, *statistics, fixed is not None, *settings, binding=ctx.binding)


def _resnorm_for_onnx(x: Tensor, _: Any, fixed: Any, *settings: Any) -> Outputs:
    batch, batch_size, options, _, epilogue = Settings.of(settings)
    out = reference.formula(x, batch, batch_size, options, fixed)
    return *dropout_for_onnx(out, *epilogue), None, None, None


def _bind(x: Tensor, *inputs: Any) -> NormBinding:
    batch, batch_size, options, backend, epilogue = Settings.of(inputs)
    return NormBinding(norm_kernels(backend), groups_of(x, batch, batch_size), options, epilogue)


# `known` is the moments of x, if an earlier kernel took them. `fixed` = (avg, max) stands in for
# the summary of every group. Returns y, the moments if they were not known, and the rest of Norm.
resnorm = Op(
    f"resnorm(Tensor x, Tensor? known, Tensor? fixed, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _bind,
    _resnorm,
    _resnorm_fake,
    _check,
)
resnorm_backward = Op(
    "resnorm_backward(Tensor x, Tensor grad, Tensor moments, Tensor summary, Tensor affine, "
    f"bool fixed, {_SETTINGS}) -> Tensor",
    _bind,
    _resnorm_backward,
    like_first,
)
resnorm.define_gradient(_save_resnorm, _differentiate_resnorm)
resnorm.define_for_onnx(_resnorm_for_onnx)
