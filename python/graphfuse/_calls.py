"""Turning checked arguments into op calls, for the functions, the modules and the PyG layers."""

import torch
from torch import Tensor

from . import _backends, _checks
from ._algorithms.recurrence import Schedule
from ._graph.view import GraphView
from ._ops import iteration, norm
from ._primitives import NormOptions


def node_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    moments = norm.moments(x, eps, _backends.name_for(x.device)).view(2, *x.shape[:-1])
    # Copies, so that changing a result in place leaves what backward saved alone.
    return moments[0].to(x.dtype, copy=True), moments[1].to(x.dtype, copy=True)


def resnorm(
    x: Tensor,
    options: NormOptions,
    batch: Tensor | None = None,
    batch_size: int = 1,
    *,
    moments: Tensor | None = None,
    fixed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """ResNorm(x) and its `Norm.summary`. `fixed` = (avg, max) stands in for the measured ones."""
    backend = _backends.name_for(x.device)
    out, _, summary, _ = norm.resnorm(x, moments, fixed, batch, batch_size, *options, backend)
    return out, summary


def iterate(
    z: Tensor,
    graph: GraphView,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int = 1,
    *,
    h: Tensor | None = None,
    every_step: NormOptions | None = None,
    moments_eps: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Z_K of `schedule`. With `moments_eps`, also its moments where they come for free."""
    schedule.check_normalization(graph.rule.normalization)
    seed = None
    if schedule.dropout:
        seed = torch.randint(2**62, (), device=z.device)
    packed = None
    if every_step is not None:
        _checks.every_step_width(z)
        packed = [every_step.e, every_step.gamma, every_step.eps, float(every_step.shift)]
    problem = (graph.weight, graph.edges, batch, seed, batch_size, *graph.rule, *schedule, packed)
    learns_weight = graph.weight is not None and graph.weight.requires_grad
    keep = torch.is_grad_enabled() and (z.requires_grad or learns_weight)
    backend = _backends.name_for(z.device)

    def run(z: Tensor, h: Tensor | None, eps: float | None = None) -> tuple[Tensor, ...]:
        return iteration.iterate(z, h, eps, keep, *problem, backend)

    if z.dim() == 2:
        out, moments, *_ = run(z, h, moments_eps)
        return out, None if moments_eps is None else moments
    if every_step is not None and z.numel():  # statistics are per leading index
        return torch.stack([run(one, None)[0] for one in z.flatten(0, -3)]).view(z.shape), None
    # Columns are independent, so leading dimensions are just more of them.
    by_node = z.movedim(-2, 0)
    out = run(by_node.flatten(1), None if h is None else h.movedim(-2, 0).flatten(1))[0]
    return out.view(by_node.shape).movedim(0, -2).contiguous(), None


def iterate_resnorm(
    h: Tensor,
    graph: GraphView,
    schedule: Schedule,
    options: NormOptions,
    batch: Tensor | None,
    batch_size: int,
    *,
    fixed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`resnorm` after the last step of `iterate`."""
    z, moments = iterate(h, graph, schedule, batch, batch_size, moments_eps=options.eps)
    return resnorm(z, options, batch, batch_size, moments=moments, fixed=fixed)
