"""Running a Recurrence, optionally with ResNorm after every step, and its adjoint."""

from typing import NamedTuple

from torch import Tensor

from .. import _memory
from .._primitives import (
    Backend,
    DotsWith,
    MomentsOf,
    Norm,
    NormOptions,
    Operator,
    StepResult,
    compute_dtype,
)
from . import norm as resnorm
from .recurrence import Recurrence
from .weight_gradient import WeightGradient


class History(NamedTuple):
    """What each step left behind. The states are not normalised: the next step does that."""

    states: Tensor  # [K, N, D]
    norms: list[Norm]  # empty without ResNorm


def linear(recurrence: Recurrence, z: Tensor, h: Tensor | None, eps: float | None) -> StepResult:
    """Z_K, and with `eps` its moments. H is Z unless given. Memory does not grow with K."""
    backend = recurrence.backend
    if recurrence.steps and h is None and recurrence.is_polynomial:
        return backend.iterate(recurrence.operator(), z, recurrence.polynomial(), eps)
    if recurrence.steps:
        out, _ = stepwise(recurrence, z, h, None, keep=False)
    else:
        out = z * recurrence.schedule.coefficients[0]
    return StepResult(out, None if eps is None else backend.moments(out, eps))


def stepwise(
    recurrence: Recurrence, z: Tensor, h: Tensor | None, options: NormOptions | None, *, keep: bool
) -> tuple[Tensor, History | None]:
    """Z_K for K >= 1, one gather per step, and with `keep` the History."""
    backend, groups, steps = recurrence.backend, recurrence.groups, recurrence.steps
    *gains, start = recurrence.schedule.coefficients
    h, tau = z if h is None else h, recurrence.tau
    if isinstance(tau, Tensor):
        h, tau = (h * tau[:, None]).to(h.dtype), 1.0
    epilogue = None
    if options is not None:
        wants_sums = recurrence.repels and groups.ids is None
        epilogue = MomentsOf(options.eps, options.e + options.gamma if wants_sums else None)

    states = _memory.empty(z, (steps if keep else min(steps, 2), *z.shape))
    norms: list[Norm] = []
    last, affine = StepResult(z if start == 1 else z * start), None
    for step, gain in enumerate(reversed(gains)):
        operator = recurrence.operator(step)
        is_result = step == steps - 1 and options is None and not keep
        last = backend.step(
            operator,
            last.out,
            affine=affine,
            sums=_column_sums(backend, operator, last, affine, norms),
            h=h if gain else None,
            h_gain=gain * tau,
            epilogue=epilogue,
            out=None if is_result else states[step % len(states)],
        )
        if options is not None and last.stats is not None:
            norm = Norm(options, groups, last.stats, backend.summarize(last.stats, groups))
            norms = [*norms, norm] if keep else [norm]
            affine = backend.forward_affine(norm)
    out = last.out if affine is None else backend.affine(last.out, affine)
    return out, History(states, norms) if keep else None


def _column_sums(
    backend: Backend,
    operator: Operator,
    last: StepResult,
    affine: Tensor | None,
    norms: list[Norm],
) -> Tensor | None:
    if operator.right is None:
        return None
    if last.centered_sums is None:
        return backend.column_sums(last.out, operator.right, operator.groups, affine)
    # The last epilogue summed the centred rows, up to the factor avg^gamma that it could not know.
    # That leaves the rows' means, which needs no pass over the features.
    options, _, moments, summary = norms[-1]
    total, _, _, rows = summary[0]
    of_means = backend.column_sums(moments[0, :, None], operator.right, operator.groups, affine)
    return last.centered_sums * ((total / rows) ** options.gamma / rows) + of_means


def backward(
    recurrence: Recurrence,
    grad: Tensor,
    *,
    separate_h: bool,
    first: Tensor | None = None,
    history: History | None = None,
    weight_gradient: WeightGradient | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients in Z and, if it was separate, in H.

    ResNorm needs the `history`. So does `weight_gradient`, which also needs Z as `first`.
    """
    backend, steps = recurrence.backend, recurrence.steps
    *gains, start = recurrence.schedule.coefficients
    if steps and history is None and not separate_h and recurrence.is_polynomial:
        transposed = recurrence.operator().transpose()
        return backend.iterate(transposed, grad, recurrence.polynomial(), None).out, None

    norms = history.norms if history else []
    d_h = _memory.empty(grad, grad.shape, compute_dtype(grad.dtype)).zero_()
    buffers = [_memory.empty(grad, grad.shape) for _ in range(min(steps + bool(norms), 2))]
    affine = backend.forward_affine(norms[-1]) if norms else None
    dots = None
    for turn, step in enumerate(reversed(range(steps))):
        if history and affine is not None:  # every gain is 1 under ResNorm
            state, own = history.states[step], buffers[(turn + 1) % 2]
            grad = resnorm.backward(
                backend, grad, state, norms[step], affine, dots=dots, total=d_h, out=own
            )
        elif gains[turn]:
            d_h.add_(grad, alpha=gains[turn])

        source, epilogue, affine = first, None, None
        if history and step:
            source = history.states[step - 1]
            if norms:
                affine = backend.forward_affine(norms[step - 1])
                epilogue = DotsWith(source, norms[step - 1].moments[0])
        if weight_gradient is not None and source is not None:
            if affine is not None:
                source = backend.affine(source, affine)
            weight_gradient.add(step, grad, source if step or start == 1 else source * start)

        operator = recurrence.operator(step).transpose()
        sums = _column_sums(backend, operator, StepResult(grad), None, norms)
        grad, dots, _ = backend.step(
            operator, grad, sums=sums, epilogue=epilogue, out=buffers[turn % 2]
        )

    tau = recurrence.tau
    d_h *= tau[:, None] if isinstance(tau, Tensor) else tau
    if separate_h:
        return grad if steps and start == 1 else grad * start, d_h.to(grad.dtype)
    return d_h.add_(grad, alpha=start).to(grad.dtype), None
