"""Turning checked arguments into op calls, for the functions, the modules and the PyG layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _backends, _checks
from ._algorithms.recurrence import Schedule
from ._graph.normalization import Rule
from ._graph.view import DEFAULT_RULE, GraphView, laid_out
from ._ops import iteration, norm
from ._primitives import NormOptions


class Sharded:
    """What the calls here need of `graphfuse.distributed.ShardedGraph`, which they never import."""

    _iterate: Callable[..., Tensor]
    _resnorm: Callable[..., tuple[Tensor, Tensor]]


def graph_for(
    x: Tensor, graph: Any, edge_weight: Tensor | None = None, rule: Rule = DEFAULT_RULE
) -> GraphView | Sharded:
    if not isinstance(graph, Sharded):
        return laid_out(x, graph, edge_weight, rule)
    if edge_weight is not None:
        raise ValueError("edge_weight was given beside a ShardedGraph; build the graph with it")
    return graph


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
    graph: GraphView | Sharded,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int = 1,
    *,
    h: Tensor | None = None,
    every_step: NormOptions | None = None,
    moments_eps: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Z_K of `schedule`. With `moments_eps`, also its moments where they come for free."""
    learns_weight = (
        isinstance(graph, GraphView) and graph.weight is not None and graph.weight.requires_grad
    )
    if z.element_size() == 2 and h is None:
        # Outside one back-end call every step is rounded to the storage dtype. That adds up, and
        # ResNorm magnifies it.
        repels_per_graph = batch is not None and bool(schedule.beta or schedule.repulsion)
        is_stepwise = learns_weight or repels_per_graph or schedule.dropout > 0
        if every_step or (is_stepwise and len(schedule.coefficients) > 2):
            out, _ = iterate(z.float(), graph, schedule, batch, batch_size, every_step=every_step)
            return out.to(z.dtype), None
    if isinstance(graph, Sharded):
        return graph._iterate(z, h, schedule, batch, every_step), None
    schedule.check_normalization(graph.rule.normalization)
    seed = None
    if schedule.dropout:
        seed = torch.randint(2**62, (), device=z.device)
    packed = None
    if every_step is not None:
        _checks.every_step_width(z)
        packed = [every_step.e, every_step.gamma, every_step.eps, float(every_step.shift)]
    problem = (graph.weight, graph.edges, batch, seed, batch_size, *graph.rule, *schedule, packed)
    keep = torch.is_grad_enabled() and (z.requires_grad or learns_weight)
    keep = keep and not torch.jit.is_tracing()  # its check traces again, under no_grad
    backend = _backends.name_for(z.device)

    def run(z: Tensor, h: Tensor | None, eps: float | None = None) -> tuple[Tensor, ...]:
        return iteration.iterate(z, h, eps, keep, *problem, backend)

    if z.dim() == 2:
        out, moments, *_ = run(z, h, moments_eps)
        return out, None if moments_eps is None else moments
    one_by_one = every_step is not None  # statistics are per leading index
    return over_leading_dimensions(lambda z, h: run(z, h)[0], z, h, one_by_one=one_by_one), None


def over_leading_dimensions(
    run: Callable[[Tensor, Tensor | None], Tensor], z: Tensor, h: Tensor | None, *, one_by_one: bool
) -> Tensor:
    """Extend an iteration on [N, D] to [..., N, D]. `one_by_one` allows no separate h."""
    if one_by_one and 0 not in z.shape[:-2]:
        return torch.stack([run(one, None) for one in z.flatten(0, -3)]).view(z.shape)
    # Columns are independent, so leading dimensions are just more of them.
    by_node = z.movedim(-2, 0)
    out = run(by_node.flatten(1), None if h is None else h.movedim(-2, 0).flatten(1))
    return out.view(by_node.shape).movedim(0, -2).contiguous()


def iterate_resnorm(
    h: Tensor,
    graph: GraphView | Sharded,
    schedule: Schedule,
    options: NormOptions,
    batch: Tensor | None,
    batch_size: int,
    *,
    fixed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`resnorm` after the last step of `iterate`."""
    if h.element_size() == 2:  # smoothing flattens rows, so ResNorm would magnify their rounding
        out, summary = iterate_resnorm(
            h.float(), graph, schedule, options, batch, batch_size, fixed=fixed
        )
        return out.to(h.dtype), summary
    z, moments = iterate(h, graph, schedule, batch, batch_size, moments_eps=options.eps)
    if isinstance(graph, Sharded) and fixed is None and 0 not in z.shape[:-2]:
        return graph._resnorm(z, options)
    return resnorm(z, options, batch, batch_size, moments=moments, fixed=fixed)
