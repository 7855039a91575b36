"""The maths in plain, differentiable PyTorch, sharing no arithmetic with the fused path.

It serves the reference, and second derivatives.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ._algorithms.recurrence import Schedule
from ._graph.view import GraphView
from ._primitives import NormOptions, compute_dtype


def node_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Mean and NStd, each [..., N, 1]."""
    x = x.to(compute_dtype(x.dtype))
    mean = x.mean(-1, keepdim=True)
    return mean, ((x - mean).square().mean(-1, keepdim=True) + eps).sqrt()


def resnorm(
    x: Tensor,
    batch: Tensor | None,
    batch_size: int,
    options: NormOptions,
    fixed: Tensor | None = None,
) -> Tensor:
    e, gamma, eps, shift = options
    mean, nstd = node_stats(x, eps)
    if fixed is None:
        average, peak = (_over_graph(nstd, batch, batch_size, how) for how in ("mean", "amax"))
    else:
        average, peak = fixed.to(nstd.dtype)
    shifted = x - (1 - nstd / peak) * mean if shift else x
    return (shifted * average**gamma / nstd ** (e + gamma)).to(x.dtype)


def iterate(
    z: Tensor,
    h: Tensor,
    graph: GraphView,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int = 1,
    norm: NormOptions | None = None,
    dropout_scales: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """Z_K of `Schedule`, with `norm` after every step. Dropout scales edges, then added loops."""
    storage, num_nodes = z.dtype, z.shape[-2]
    z, h = z.to(compute_dtype(storage)), h.to(compute_dtype(storage))
    source, target, present, entries, degree = _propagation_matrix(graph, num_nodes, z.dtype)

    size: int | Tensor = max(num_nodes, 1)
    if batch is not None:
        size = _over_graph(z.new_ones(num_nodes, 1), batch, batch_size, "sum")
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
        if schedule.beta or schedule.repulsion:
            centered = z - _over_graph(z, batch, batch_size, "mean")
            new = new + beta * size * centered * _inverse_power(degree, 1.0)[:, None]
        if gain:
            new = new + gain * h
        z = new if alpha is None else new / (1 + alpha + beta)
        if norm is not None:
            z = resnorm(z, batch, batch_size, norm)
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


def _over_graph(x: Tensor, batch: Tensor | None, batch_size: int, how: str) -> Tensor:
    """Reduce [..., N, C] over the nodes of each graph. The result broadcasts against x."""
    if x.numel() == 0:
        return x
    if batch is None:
        return getattr(x, how)(-2, keepdim=True)
    index = batch.long()[:, None].expand_as(x)
    table = x.new_zeros(*x.shape[:-2], batch_size, x.shape[-1])
    return table.scatter_reduce(-2, index, x, how, include_self=False).gather(-2, index)
