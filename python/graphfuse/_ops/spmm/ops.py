"""graphfuse::spmm, on [S, D] matrices, and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks, _torch
from ..._graph import cache, formats, snapshots
from ..._memory import as_matrix
from ..._precision import compute_dtype
from ..library import Op, Outputs, differentiable_gradients
from . import reference
from .aggregation import SIGNS, Aggregation
from .arguments import checked_reduce

# The trailing arguments of both ops. Weights [E, H] cut the columns into H heads.
_PROBLEM = (
    "Tensor? weight, Tensor edges, SymInt num_sources, SymInt num_targets, str reduce, str backend"
)


def _bind(matrix: Tensor, *inputs: Any) -> Aggregation:
    weight, edges, num_sources, num_targets, reduce, backend = inputs[-6:]
    adjacency = cache.adjacency_in_op(edges, weight, (num_sources, num_targets))
    return Aggregation(backend, adjacency, reduce, matrix.dtype)


def _check(x: Tensor, _: bool, *problem: Any) -> None:
    weight, edges, num_sources, num_targets, reduce, _ = problem
    _checks.features("x", x)
    if x.dim() != 2 or len(x) != num_sources:
        raise ValueError(
            f"this program was traced on [{num_sources}, D] features, got {list(x.shape)}"
        )
    _checks.count("num_targets", num_targets)
    checked_reduce(reduce)
    formats.read(edges)
    _checks.same_device("the graph", edges, "the feature tensor", x)
    if weight is not None:
        heads = weight.shape[1] if weight.dim() == 2 else 0
        formats.check_weight_form(
            weight, edges, heads if heads and x.shape[1] % heads == 0 else None
        )


def _spmm(aggregation: Aggregation, x: Tensor, keep: bool, *_: Any) -> Outputs:
    return aggregation.forward(as_matrix(x), keep)


def _spmm_fake(x: Tensor, keep: bool, *problem: Any) -> Outputs:
    *_, num_targets, reduce, _ = problem
    out = x.new_empty(num_targets, x.shape[1])
    if not keep or reduce not in SIGNS:
        return out, None, None
    return out, *(torch.empty_like(out, dtype=compute_dtype(x.dtype)) for _ in range(2))


def _backward(
    aggregation: Aggregation, grad: Tensor, for_x: bool, for_weight: bool, *inputs: Any
) -> Outputs:
    x, peaks, ties, weight = inputs[:4]
    if x is None:
        return aggregation.transposed(as_matrix(grad)), None
    wanted = for_x, for_weight
    d_x, d_weight = aggregation.gradients(as_matrix(grad), as_matrix(x), (peaks, ties), *wanted)
    return d_x, None if d_weight is None else d_weight.view(weight.shape).to(weight.dtype)


def _backward_fake(grad: Tensor, for_x: bool, for_weight: bool, *inputs: Any) -> Outputs:
    weight, _, num_sources, *_ = inputs[-6:]
    d_x = grad.new_empty(num_sources, grad.shape[1]) if for_x else None
    return d_x, weight.new_empty(weight.shape) if for_weight else None


# With `keep`, a maximum also returns its peaks and ties: the result itself may be rounded to 16
# bits, or be changed in place before backward. For the tags, see `iterate`.
spmm = Op(
    f"spmm(Tensor x, bool keep, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    _bind,
    _spmm,
    _spmm_fake,
    _check,
    _torch.NOT_CAPTURABLE,
)
# `x` is None where the gradient is linear in `grad` alone: a sum or a mean with fixed weights.
spmm_backward = Op(
    "spmm_backward(Tensor grad, bool for_x, bool for_weight, Tensor? x, Tensor? peaks, "
    f"Tensor? ties, {_PROBLEM}) -> (Tensor, Tensor)",
    _bind,
    _backward,
    _backward_fake,
    tags=_torch.NOT_CAPTURABLE,
)


def _save_spmm(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    x, keep, weight, edges, *ctx.settings = inputs
    num_sources, num_targets, reduce, _ = ctx.settings
    ctx.wanted = x.requires_grad, weight is not None and weight.requires_grad
    is_linear = reduce not in SIGNS and not ctx.wanted[1]
    kept = outputs[1:] if keep and reduce in SIGNS else (None, None)
    ctx.save_for_backward(None if is_linear else x, *kept, weight, edges)
    if ctx.binding is None and type(edges) is Tensor:  # the user's graph may be gone by backward
        ctx.held = snapshots.structure_of(edges, (num_sources, num_targets))


def _differentiate_spmm(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    x, peaks, ties, weight, edges = ctx.saved_tensors
    if torch.is_grad_enabled() and x is not None:
        _, num_targets, reduce, _ = ctx.settings
        return differentiable_gradients(
            lambda x, weight: reference.formula(x, edges, weight, num_targets, reduce),
            [x, weight],
            grad,
        )
    # Saved-tensor hooks may hand back a copy of the edges, which has no layout.
    inputs = (x, peaks, ties, weight, ctx.held.edges if ctx.held else edges, *ctx.settings)
    d_x, d_weight = spmm_backward(grad, *ctx.wanted, *inputs, binding=ctx.binding)
    return d_x if ctx.wanted[0] else None, d_weight if ctx.wanted[1] else None


def _save_adjoint(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    _, _, _, x, _, _, weight, edges, *ctx.settings = inputs
    ctx.is_linear = x is None
    ctx.save_for_backward(weight, edges)


def _differentiate_adjoint(ctx: Any, x: Tensor) -> Sequence[Tensor | None]:
    """The adjoint of a linear map's adjoint is the map itself."""
    if not ctx.is_linear:
        raise RuntimeError("graphfuse::spmm_backward is differentiable only where it is linear")
    return spmm(x, False, *ctx.saved_tensors, *ctx.settings, binding=ctx.binding)[0], None, None


spmm.define_gradient(_save_spmm, _differentiate_spmm, inputs=(0, 2))
spmm_backward.define_gradient(_save_adjoint, _differentiate_adjoint, inputs=(0, 3, 6))
