"""Running a Recurrence and its transpose one step at a time, on any back end."""

from typing import NamedTuple

from torch import Tensor

from ..._core.tensors import compute_dtype, empty
from ..norm.spec import Grad, Known, Norm
from .recurrence import Recurrence
from .spec import Operator, Step
from .weight_gradient import WeightGradient


class History(NamedTuple):
    """What each step left behind. A state is stored before its ResNorm, applied on loading."""

    states: Tensor  # [K, N, D]
    norms: list[Norm]  # empty without ResNorm


def stepwise(
    recurrence: Recurrence, z: Tensor, h: Tensor | None, *, keep: bool
) -> tuple[Tensor, History]:
    """Z_K for K >= 1, one gather per step. Without `keep` the History has only the last steps."""
    options, groups, steps = recurrence.every_step, recurrence.groups, recurrence.steps
    *gains, start = recurrence.schedule.coefficients
    h, tau = z if h is None else h, recurrence.tau
    if isinstance(tau, Tensor):
        h, tau = (h * tau[:, None]).to(h.dtype), 1.0
    eps = power = None
    if options is not None:
        eps = options.eps
        if recurrence.schedule.repels() and groups.ids is None:
            power = options.e + options.gamma

    states, result = empty(z, steps if keep else min(steps, 2), *z.shape), empty(z)
    norms: list[Norm] = []
    z, affine, centered_sums = z if start == 1 else z * start, None, None
    for step, gain in enumerate(reversed(gains)):
        operator = recurrence.operator(step)
        is_result = step == steps - 1 and options is None and not keep
        out = result if is_result else states[step % states.shape[0]]
        if centered_sums is None:
            sums = _column_sums(recurrence, operator, z, affine)
        else:
            sums = _complete_sums(recurrence, operator, centered_sums, norms[-1])
        work = Step(z, out, affine, sums, h if gain else None, gain * tau, eps, power)
        z, (moments, centered_sums) = out, recurrence.kernels.step(operator, work)
        if options is not None and moments is not None:
            norm = recurrence.norm_kernels.forward(z, None, Known(options, groups, moments))
            norms, affine = [*norms, norm] if keep else [norm], norm.affine
    if affine is not None:
        recurrence.norm_kernels.affine(z, affine, result)
    return z if affine is None else result, History(states, norms)


def _column_sums(
    recurrence: Recurrence, operator: Operator, z: Tensor, affine: Tensor | None = None
) -> Tensor | None:
    if operator.right is None:
        return None
    return recurrence.kernels.column_sums(z, operator.right, operator.groups, affine)


def _complete_sums(
    recurrence: Recurrence, operator: Operator, centered_sums: Tensor, norm: Norm
) -> Tensor:
    """The column means of ResNorm(z), without another pass over z.

    A normalised row is avg(s)^gamma * (z_i - m_i) / s_i^power, plus its own mean. The step has
    summed the first part, but for the factor avg(s)^gamma. The second is ResNorm applied to m_i.
    """
    total, _, _, rows = norm.summary[0]
    of_means = _column_sums(recurrence, operator, norm.moments[0, :, None], norm.affine)
    return centered_sums * ((total / rows) ** norm.options.gamma / rows) + of_means


def backward(
    recurrence: Recurrence,
    grad: Tensor,
    separate_h: bool,
    first: Tensor | None,
    history: History | None,
    weight_gradient: WeightGradient | None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients in Z and, if it was separate, in H.

    ResNorm needs the `history`. So does `weight_gradient`, which also needs Z as `first`.
    """
    kernels, norm_kernels, steps = recurrence.kernels, recurrence.norm_kernels, recurrence.steps
    *gains, start = recurrence.schedule.coefficients
    states, norms = (history.states.unbind(), history.norms) if history else ((), [])
    d_h = empty(grad, dtype=compute_dtype(grad.dtype)).zero_()
    buffers = [empty(grad) for _ in range(min(steps + bool(norms), 2))]
    dots = None
    for turn, step in enumerate(reversed(range(steps))):
        if norms:  # every gain is 1 under ResNorm
            own = buffers[(turn + 1) % 2]
            norm_kernels.backward(norms[step], Grad(grad, states[step], own, dots, total=d_h))
            grad = own
        elif gains[turn]:
            d_h.add_(grad, alpha=gains[turn])

        before = norms[step - 1] if norms and step else None
        if weight_gradient is not None and first is not None:
            source = states[step - 1] if step else first if start == 1 else first * start
            if before is not None:
                norm_kernels.affine(source, before.affine, source := empty(source))
            weight_gradient.add(step, grad, source)

        operator = recurrence.operator(step).transpose()
        work = Step(grad, buffers[turn % 2], sums=_column_sums(recurrence, operator, grad))
        if before is not None:
            work = work._replace(dot_x=states[step - 1], dot_moments=before.moments)
        grad, (dots, _) = work.out, kernels.step(operator, work)

    tau = recurrence.tau
    d_h *= tau[:, None] if isinstance(tau, Tensor) else tau
    if separate_h:
        return grad if steps and start == 1 else grad * start, d_h.to(grad.dtype)
    return d_h.add_(grad, alpha=start).to(grad.dtype), None
