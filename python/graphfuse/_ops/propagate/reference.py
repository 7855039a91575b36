"""The formulas in differentiable PyTorch, for `graphfuse.reference` and for second derivatives.

They share no arithmetic with the fused path.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks
from ..._graph import formats
from ..._graph.view import GraphView, as_given
from ..._precision import compute_dtype
from ..._public import public
from ..norm import reference as resnorm
from ..norm.kernels import NormOptions
from .schedule import Schedule, check_every_step, check_pair


def formula(
    z: Tensor,
    h: Tensor,
    graph: GraphView,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    norm: NormOptions | None,
    dropout_scales: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """Z_K of `Schedule`, with `norm` after every step. Dropout scales edges, then added loops."""
    storage, num_nodes = z.dtype, z.shape[-2]
    z, h = z.to(compute_dtype(storage)), h.to(compute_dtype(storage))
    source, target, present, entries, degree = _propagation_matrix(graph, num_nodes, z.dtype)

    size: int | Tensor = max(num_nodes, 1)
    if batch is not None:
        size = resnorm.over_graph(z.new_ones(num_nodes, 1), batch, batch_size, "sum")
    alpha = schedule.alpha
    beta = schedule.repulsion / size if schedule.repulsion else schedule.beta

    *gains, start = schedule.coefficients
    z = start * z
    for step, gain in enumerate(reversed(gains)):
        values = entries if dropout_scales is None else entries * dropout_scales(step)[present]
        messages = values[:, None] * z.index_select(-2, source)
        new = torch.zeros_like(z).scatter_add(-2, target[:, None].expand_as(messages), messages)
        if alpha is not None:
            new = (alpha + beta) * new
        if schedule.repels():
            centered = z - resnorm.over_graph(z, batch, batch_size, "mean")
            new = new + beta * size * centered * _inverse_power(degree, 1.0)[:, None]
        if gain:
            new = new + gain * h
        z = new if alpha is None else new / (1 + alpha + beta)
        if norm is not None:
            z = resnorm.formula(z, batch, batch_size, norm)
    return z.to(storage)


def _propagation_matrix(graph: GraphView, num_nodes: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """P as (source, target, which of the E edges and N added loops it has, values), and deg."""
    (source, target), (normalization, loops, fill) = graph.edges.long(), graph.rule
    nodes, edge_ids = (torch.arange(n, device=source.device) for n in (num_nodes, len(source)))
    is_loop = source == target
    last_loop = torch.full_like(nodes, -1).scatter_reduce(
        0, source, edge_ids.where(is_loop, -1), "amax"
    )
    kept = torch.ones_like(is_loop)
    if loops in ("last", "replace"):
        kept = ~is_loop | ((last_loop[source] == edge_ids) & (loops == "last"))
    added = ((last_loop < 0) | (loops in ("replace", "add"))) & (loops != "none")
    present = torch.cat([kept, added])

    weight = torch.ones_like(source) if graph.weight is None else graph.weight
    weight = torch.cat([weight.to(dtype), torch.full_like(nodes, fill, dtype=dtype)])[present]
    source, target = torch.cat([source, nodes])[present], torch.cat([target, nodes])[present]
    degree = weight.new_zeros(num_nodes).index_add(0, target, weight)
    if normalization == "sym":
        scale = _inverse_power(degree, 0.5)
        weight = scale[target] * weight * scale[source]
    elif normalization == "rw":
        weight = _inverse_power(degree, 1.0)[target] * weight
    return source, target, present, weight, degree


def _inverse_power(degree: Tensor, power: float) -> Tensor:
    """deg^-power, and 0 with a zero gradient where deg is 0."""
    return (degree.where(degree != 0, 1.0) ** -power).where(degree != 0, 0.0)


@public("graphfuse.reference")
def gcn_plus_step(
    z: Tensor,
    h: Tensor,
    graph: Any,
    *,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
) -> Tensor:
    """See `graphfuse.gcn_plus_step`."""
    check_pair(z, h)
    return _iterate(z, h, graph, Schedule.gcn_plus(1, alpha, beta, repulsion))


@public("graphfuse.reference")
def gcn_plus(
    h: Tensor,
    graph: Any,
    *,
    K: int,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """See `graphfuse.gcn_plus`."""
    _checks.features("h", h)
    return _iterate(h, h, graph, Schedule.gcn_plus(K, alpha, beta, repulsion), batch, batch_size)


@public("graphfuse.reference")
def gcn_plus_resnorm(
    h: Tensor,
    graph: Any,
    *,
    K: int,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    e: float = 0.1,
    gamma: float = 0.5,
    eps: float = 1e-5,
    shift: bool = True,
    every_step: bool = False,
) -> Tensor:
    """See `graphfuse.gcn_plus_resnorm`."""
    _checks.features("h", h)
    options = NormOptions.of(e, gamma, eps, shift)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    if every_step:
        check_every_step(h)
        return _iterate(h, h, graph, schedule, batch, batch_size, options)
    wide = h.to(compute_dtype(h.dtype))
    z = _iterate(wide, wide, graph, schedule, batch, batch_size)
    return resnorm.resnorm(z, batch, batch_size, **options._asdict()).to(h.dtype)


@public("graphfuse.reference")
def propagate(x: Tensor, graph: Any, coefficients: Sequence[float] = (0.0, 1.0)) -> Tensor:
    """See `graphfuse.propagate`."""
    _checks.features("x", x)
    return _iterate(x, x, graph, Schedule.polynomial(coefficients))


def _iterate(
    z: Tensor,
    h: Tensor,
    graph: Any,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    norm: NormOptions | None = None,
) -> Tensor:
    edges = as_given(z, graph)
    schedule.check_normalization(edges.rule.normalization)
    batch_size = resnorm.checked_batch_size(z, batch, batch_size)
    if not torch.compiler.is_compiling():
        formats.check_ids(edges.edges, (z.shape[-2], z.shape[-2]))
        largest = z.shape[-2] if batch is None else int(batch.bincount(minlength=1).max())
        schedule.check_size(largest)
    return formula(z, h, edges, schedule, batch, batch_size, norm)
