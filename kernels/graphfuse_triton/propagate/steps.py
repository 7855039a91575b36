"""One step, K steps by Horner's rule, and the column sums that a rank-one term needs."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from graphfuse._core.tensors import rounding_adds_up
from graphfuse._graph.groups import ONE_GROUP, Groups
from graphfuse._ops.propagate.spec import Operator, Result, Step

from ..core import runtime
from ..core.gather import sum_levels, sum_runs
from ..core.runs import even_runs, group_runs
from ..graph import csr_and_weights
from .fused import fused_step


def step(operator: Operator, step: Step) -> tuple[Tensor | None, Tensor | None]:
    z, layout = runtime.aligned(step.z), csr_and_weights(operator.adjacency, operator.transposed)
    work = step if z is step.z else step._replace(z=z)
    return fused_step(operator, *layout, work, step.z.shape[1])


def plan(
    operator: Operator, coefficients: Sequence[float], eps: float | None, like: Tensor
) -> Callable[[Tensor], Result]:
    return functools.partial(_iterate, operator, coefficients, eps)


def _iterate(
    operator: Operator, coefficients: Sequence[float], eps: float | None, x: Tensor
) -> Result:
    """Between steps the rows are padded for 128-bit loads and already multiplied by `col_scale`, so
    an unweighted graph reads nothing for an edge but its source. Not so in float16, where
    dividing a hub's row by its degree would leave the range: there `col_scale` is gathered.
    """
    *gains, leading = coefficients
    width, right, prescale = x.shape[1], operator.right, x.dtype != torch.float16
    layout, weight = csr_and_weights(operator.adjacency, operator.transposed)
    h = z = runtime.aligned(x)
    sums = None if right is None else column_sums(h, right, ONE_GROUP)[:, :width].contiguous()
    dithers = x.element_size() == 2 and rounding_adds_up(operator.gain, len(gains))
    spare, undo = None, leading  # the state is undo * z
    for power in reversed(range(len(gains))):
        is_first, is_last, like = z is h, power == 0, h if power else x
        out = spare if spare is not None and spare.shape == like.shape else torch.empty_like(like)
        factor = _dither(power) if dithers else 1.0
        matrix, h_gain, ratio = operator, gains[power] * factor, undo * factor
        if ratio != 1:
            matrix = operator._replace(gain=operator.gain * ratio)
            sums = None if sums is None else sums * ratio
        moments, sums = fused_step(
            matrix,
            layout,
            weight,
            Step(z, out, None, sums, h if h_gain else None, h_gain, eps if is_last else None),
            width,
            loads_scaled=prescale and not is_first,
            stores_scaled=prescale and not is_last,
            sum_by=None if is_last else right,
        )
        z, spare, undo = out, None if is_first else z, 1 / factor
    return z, moments


def _dither(steps_left: int) -> float:
    """A factor in (1/2, 1] for a 16-bit state: another at each step, and 1 for the result.

    Near its limit a state changes by less than 16 bits resolve. On one fixed grid it would be
    rounded the same way at every step, and the errors would add up. On shifting grids they cancel,
    though values that one grid holds exactly are then rounded too.
    """
    golden_ratio = (1 + math.sqrt(5)) / 2
    return 0.5 ** (steps_left * golden_ratio % 1)


def column_sums(x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None) -> Tensor:
    (num_nodes, width), span = x.shape, runtime.tuning_on(x.device).column_run
    x = runtime.aligned(x)
    if groups.ids is None:  # torch adds up a single group's runs in parallel
        sums = sum_runs(x, even_runs(num_nodes, span), weights, affine).sum(0, keepdim=True)
    else:  # one lane adds up each group's runs, so there must not be too many
        levels = group_runs(groups, num_nodes, max(span, math.isqrt(num_nodes)))
        sums = sum_levels(x, levels, weights, affine)
    return sums[:, :width].contiguous()
