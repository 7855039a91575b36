"""graphfuse::spmm, on [S, D] matrices, and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks, _torch
from ..._graph import cache, formats, snapshots
from ..._graph.structure import Size
from ..._memory import as_matrix
from ..._precision import compute_dtype
from ..library import Op, Outputs, differentiable_gradients
from . import reference
from .aggregation import SIGNS, Aggregation
from .arguments import checked_reduce

# The trailing arguments of both ops. Weights [E, H] cut the columns into H heads.
_PROBLEM = "Tensor? weight, Tensor edges, str reduce, str backend"


def _size(x: Tensor, num_targets: int | None) -> Size:
    return x.shape[0], x.shape[0] if num_targets is None else num_targets


def _bind(size: Size, dtype: torch.dtype, *problem: Any) -> Aggregation:
    weight, edges, reduce, backend = problem
    return Aggregation(backend, cache.adjacency_in_op(edges, weight, size), reduce, dtype)


def _bind_spmm(x: Tensor, num_targets: int | None, _: bool, *problem: Any) -> Aggregation:
    return _bind(_size(x, num_targets), x.dtype, *problem)


def _bind_backward(grad: Tensor, num_sources: int, *inputs: Any) -> Aggregation:
    return _bind((num_sources, grad.shape[0]), grad.dtype, *inputs[-4:])


def _check(x: Tensor, num_targets: int | None, _: bool, *problem: Any) -> None:
    weight, edges, reduce, _ = problem
    _checks.features("x", x)
    if x.dim() != 2:
        raise ValueError(f"this program was traced on [S, D] features, got {list(x.shape)}")
    _checks.count("num_targets", num_targets or 0)
    checked_reduce(reduce)
    formats.read(edges)
    _checks.same_device("the graph", edges, "the feature tensor", x)
    if weight is not None:
        heads = weight.shape[1] if weight.dim() == 2 else 0
        divides = heads > 0 and x.shape[1] % heads == 0
        formats.check_weight_form(weight, edges, heads if divides else None)


def _spmm(aggregation: Aggregation, x: Tensor, _: Any, keep: bool, *__: Any) -> Outputs:
    return aggregation.forward(as_matrix(x), keep)


def _spmm_fake(x: Tensor, num_targets: int | None, keep: bool, *problem: Any) -> Outputs:
    _, _, reduce, _ = problem
    out = x.new_empty(_size(x, num_targets)[1], x.shape[1])
    if not keep or reduce not in SIGNS:
        return out, None, None
    return out, *(torch.empty_like(out, dtype=compute_dtype(x.dtype)) for _ in range(2))


def _backward(aggregation: Aggregation, grad: Tensor, *inputs: Any) -> Outputs:
    _, for_x, for_weight, x, peaks, ties, weight = inputs[:7]
    if x is None:
        return aggregation.add_up(as_matrix(grad), True), None
    wanted = for_x, for_weight
    d_x, d_weight = aggregation.gradients(as_matrix(grad), as_matrix(x), (peaks, ties), *wanted)
    return d_x, None if d_weight is None else d_weight.view(weight.shape).to(weight.dtype)


def _backward_fake(grad: Tensor, *inputs: Any) -> Outputs:
    num_sources, for_x, for_weight, _, _, _, weight = inputs[:7]
    d_x = grad.new_empty(num_sources, grad.shape[1]) if for_x else None
    return d_x, weight.new_empty(weight.shape) if for_weight else None


# `num_targets` is None where T = S, since torch.jit.trace would freeze a number. With `keep`, a
# maximum also returns its peaks and ties: the result itself may be rounded to 16 bits, or be
# changed in place before backward. For the tags, see `iterate`.
spmm = Op(
    f"spmm(Tensor x, SymInt? num_targets, bool keep, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    _bind_spmm,
    _spmm,
    _spmm_fake,
    _check,
    _torch.NOT_CAPTURABLE,
)
# `x` is None where the gradient is linear in `grad` alone: a sum or a mean with fixed weights.
spmm_backward = Op(
    "spmm_backward(Tensor grad, SymInt num_sources, bool for_x, bool for_weight, Tensor? x, "
    f"Tensor? peaks, Tensor? ties, {_PROBLEM}) -> (Tensor, Tensor)",
    _bind_backward,
    _backward,
    _backward_fake,
    tags=_torch.NOT_CAPTURABLE,
)


def _spmm_for_onnx(x: Tensor, num_targets: int | None, _: bool, *problem: Any) -> Outputs:
    weight, edges, reduce, _ = problem
    weight, num_targets = None if weight is None else weight.detach(), _size(x, num_targets)[1]
    return reference.formula(x.detach(), edges, weight, num_targets, reduce), None, None


def _save_spmm(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    x, num_targets, keep, weight, edges, ctx.reduce, ctx.backend = inputs
    ctx.num_sources = x.shape[0]
    ctx.wanted = x.requires_grad, weight is not None and weight.requires_grad
    is_linear = ctx.reduce not in SIGNS and not ctx.wanted[1]
    kept = outputs[1:] if keep and ctx.reduce in SIGNS else (None, None)
    ctx.save_for_backward(None if is_linear else x, *kept, weight, edges)
    if ctx.binding is None and type(edges) is Tensor:  # the user's graph may be gone by backward
        ctx.held = snapshots.structure_of(edges, _size(x, num_targets))


def _differentiate_spmm(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    x, peaks, ties, weight, edges = ctx.saved_tensors
    if torch.is_grad_enabled() and x is not None:

        def formula(x: Tensor, weight: Tensor | None) -> Tensor:
            return reference.formula(x, edges, weight, grad.shape[0], ctx.reduce)

        return differentiable_gradients(formula, [x, weight], grad)
    # Saved-tensor hooks may hand back a copy of the edges, which has no layout.
    problem = (weight, ctx.held.edges if ctx.held else edges, ctx.reduce, ctx.backend)
    inputs = (ctx.num_sources, *ctx.wanted, x, peaks, ties, *problem)
    d_x, d_weight = spmm_backward(grad, *inputs, binding=ctx.binding)
    return d_x if ctx.wanted[0] else None, d_weight if ctx.wanted[1] else None


def _save_adjoint(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    grad, _, _, _, x, _, _, weight, edges, *ctx.settings = inputs
    ctx.num_targets, ctx.is_linear = grad.shape[0], x is None
    ctx.save_for_backward(weight, edges)


def _differentiate_adjoint(ctx: Any, x: Tensor) -> Sequence[Tensor | None]:
    """The adjoint of a linear map's adjoint is the map itself."""
    if not ctx.is_linear:
        raise RuntimeError("graphfuse::spmm_backward is differentiable only where it is linear")
    problem = (*ctx.saved_tensors, *ctx.settings)
    return spmm(x, ctx.num_targets, False, *problem, binding=ctx.binding)[0], None, None


spmm.define_gradient(_save_spmm, _differentiate_spmm, inputs=(0, 3))
spmm.define_for_onnx(_spmm_for_onnx)
spmm_backward.define_gradient(_save_adjoint, _differentiate_adjoint, inputs=(0, 4, 7))
