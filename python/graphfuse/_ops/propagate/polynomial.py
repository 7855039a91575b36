"""graphfuse::polynomial: sum_k c_k P^k x, for coefficients that stay in a tensor and may be learnt.

The coefficients are [K + 1, C] in compute_dtype. x is [N, D], and its columns take the C of each
row in turn, so C divides D. With g_k = (P^T)^k g, the gradient is sum_k c_k g_k in x and
<g_k, x> in c_k: one sweep gives both, and no hop is stored.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks, _torch
from ..._graph import formats, snapshots
from ..._graph.edges import Edges
from ..._graph.groups import ONE_GROUP
from ..._graph.options import Rule
from ..._memory import as_matrix, empty
from ..._precision import compute_dtype
from ..library import Op, Outputs, differentiable_gradients
from . import ops, reference
from .kernels import Step
from .recurrence import Recurrence
from .schedule import Schedule
from .weight_gradient import WeightGradient

_ONE_HOP = Schedule([0.0, 1.0])


def _bind(x: Tensor, *inputs: Any) -> Recurrence:
    weight, edges, *rule, backend = inputs[-6:]
    return ops.bind(x, weight, edges, None, None, 1, *rule, *_ONE_HOP, None, backend)


def _check(x: Tensor, coefficients: Tensor, weight: Tensor | None, edges: Tensor, *_: Any) -> None:
    _checks.features("x", x)
    fits = x.dim() == coefficients.dim() == 2 and coefficients.numel() > 0
    if not fits or x.shape[1] % coefficients.shape[1]:
        raise ValueError(
            "this program was traced on [N, D] features and [K + 1, D] or [K + 1, 1] "
            f"coefficients, got {list(x.shape)} and {list(coefficients.shape)}"
        )
    formats.read_weighted(edges, weight)
    _checks.same_device("the graph", edges, "the feature tensor", x)
    _checks.same_device("coefficients", coefficients, "the feature tensor", x)


def _wide(x: Tensor) -> Tensor:
    return as_matrix(x.to(compute_dtype(x.dtype)))


def _scale(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    torch.mul(x.view(-1, len(factors)), factors, out=out.view(-1, len(factors)))
    return out


def _horner(hop: Recurrence, x: Tensor, coefficients: Tensor, *, keep: bool) -> Iterator[Tensor]:
    """c_K x, then P of that plus c_(K-1) x, and so on. Unless told to `keep`, it reuses them."""
    z, term, spare = _scale(x, coefficients[-1], empty(x)), empty(x), None
    yield z
    for k in reversed(range(len(coefficients) - 1)):
        out = empty(x) if keep or spare is None else spare
        hop.kernels.step(hop.operator(), Step(z, out, h=_scale(x, coefficients[k], term)))
        z, spare = out, z
        yield z


def _polynomial(hop: Recurrence, x: Tensor, coefficients: Tensor, *_: Any) -> Outputs:
    wide = _wide(x)
    # The host reads these for free, and one kernel call then takes all the steps. It would skip a
    # zero, and with it a NaN that the other way spreads.
    if x.is_cpu and coefficients.shape[1] == 1 < len(coefficients) and coefficients.all():
        out = hop.kernels.plan(hop.operator(), coefficients[:, 0].tolist(), None, wide)(wide)[0]
    else:
        (out,) = deque(_horner(hop, wide, coefficients, keep=False), maxlen=1)
    return (out.to(x.dtype),)


def _backward(
    hop: Recurrence, grad: Tensor, x: Tensor, coefficients: Tensor, *rest: Any
) -> Outputs:
    for_x, for_coefficients, for_weight, weight = rest[:4]
    (count, width), storage, x, grad = coefficients.shape, x.dtype, _wide(x), _wide(grad)
    kernels, operator = hop.kernels, hop.operator().transpose()
    states = list(_horner(hop, x, coefficients[1:], keep=True)) if for_weight and count > 1 else []
    collector = WeightGradient(hop) if for_weight else None
    d_x, d_coefficients = empty(x) if for_x else None, empty(coefficients)
    product, buffers = empty(x), (empty(x), empty(x))
    # One coefficient for all columns needs only each row's dot product, which a step can take.
    by_row = for_coefficients and width == 1
    ones = x.new_ones(len(x) if width == 1 else x.numel() // width)
    uncentered, dots = x.new_zeros(2, len(x)), None
    for k in range(count):
        if k:
            if collector is not None:
                collector.add(0, grad, states.pop())
            work = Step(grad, buffers[k % 2])
            work = work._replace(dot_x=x, dot_moments=uncentered) if by_row else work
            grad, (dots, _) = work.out, kernels.step(operator, work)
        if by_row:
            dots = hop.norm_kernels.row_dots(grad, x, uncentered) if dots is None else dots
            d_coefficients[k : k + 1] = kernels.column_sums(dots[1, :, None], ones, ONE_GROUP)
        elif for_coefficients:
            terms = torch.mul(grad, x, out=product).view(-1, width)
            d_coefficients[k : k + 1] = kernels.column_sums(terms, ones, ONE_GROUP)
        if d_x is not None and k:  # not addcmul, which may round each thread's tail differently
            d_x += _scale(grad, coefficients[k], product)
        elif d_x is not None:
            _scale(grad, coefficients[k], d_x)
    return (
        None if d_x is None else d_x.to(storage),
        d_coefficients if for_coefficients else None,
        None if collector is None else collector.result().to(weight.dtype),
    )


def _backward_fake(_: Tensor, x: Tensor, coefficients: Tensor, *rest: Any) -> Outputs:
    pairs = zip(rest[:3], (x, coefficients, rest[3]), strict=True)
    return tuple(like.new_empty(like.shape) if is_wanted else None for is_wanted, like in pairs)


_MATRIX = "Tensor? weight, Tensor edges, str? normalization, str loops, float fill, str backend"
polynomial = Op(
    f"polynomial(Tensor x, Tensor coefficients, {_MATRIX}) -> Tensor",
    _bind,
    _polynomial,
    lambda x, *_: (x.new_empty(x.shape),),
    _check,
    _torch.NOT_CAPTURABLE,  # as `ops.iterate` is
)
polynomial_backward = Op(
    "polynomial_backward(Tensor grad, Tensor x, Tensor coefficients, bool for_x, "
    f"bool for_coefficients, bool for_weight, {_MATRIX}) -> (Tensor, Tensor, Tensor)",
    _bind,
    _backward,
    _backward_fake,
    tags=_torch.NOT_CAPTURABLE,
)


def _formula(x: Tensor, coefficients: Tensor, weight: Any, edges: Tensor, *rest: Any) -> Tensor:
    per_column = coefficients.repeat(1, x.shape[1] // coefficients.shape[1])
    return reference.polynomial(x, Edges(edges, weight, rule=Rule(*rest[:3])), per_column)


def _save(ctx: Any, inputs: Sequence[Any], _: Outputs) -> None:
    x, coefficients, weight, edges, *ctx.settings = inputs
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in inputs[:3]]
    ctx.save_for_backward(x, coefficients, weight, edges)
    if ctx.binding is None and type(edges) is Tensor:  # the user's graph may be gone by backward
        ctx.held = snapshots.structure_of(edges, (x.shape[0], x.shape[0]))


def _differentiate(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    x, coefficients, weight, edges = ctx.saved_tensors
    rest = (ctx.held.edges if ctx.held else edges, *ctx.settings)
    if torch.is_grad_enabled():
        inputs = [x, coefficients, weight]
        return differentiable_gradients(lambda *given: _formula(*given, *rest), inputs, grad)
    found = polynomial_backward(
        grad, x, coefficients, *ctx.wanted, weight, *rest, binding=ctx.binding
    )
    return [one if is_wanted else None for one, is_wanted in zip(found, ctx.wanted, strict=True)]


polynomial.define_gradient(_save, _differentiate, inputs=(0, 1, 2))
polynomial.define_for_onnx(lambda *inputs: (_formula(*inputs),))
