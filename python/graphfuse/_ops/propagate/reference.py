"""The formulas in differentiable PyTorch, for `graphfuse.reference` and for second derivatives.

They share no arithmetic with the fused path.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _axes, _fx
from ..._graph import formats, intake
from ..._graph.edges import Edges
from ..._graph.options import Normalization, SelfLoops
from ..._precision import compute_dtype
from ..._public import public
from ..dropout.kernels import Epilogue
from ..norm import reference as resnorm
from ..norm.kernels import NormOptions
from .arguments import filter_of, own_batch, read_graph, refuses_misplaced_weights
from .schedule import Schedule, check_epilogue, check_every_step, check_pair


def formula(
    z: Tensor,
    h: Tensor,
    graph: Edges,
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
        values = entries if dropout_scales is None else entries * dropout_scales(step)
        messages = values[:, None] * z.index_select(-2, source).where(present[:, None], 0)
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


def polynomial(x: Tensor, graph: Edges, coefficients: Tensor) -> Tensor:
    """sum_k coefficients[k] P^k x, for a tensor whose rows broadcast against those of x."""
    wide = x.to(compute_dtype(x.dtype))
    *lower, top = coefficients.unbind()
    z = top * wide
    for factors in reversed(lower):
        z = formula(z, z, graph, Schedule([0.0, 1.0]), None, 1, None) + factors * wide
    return z.to(x.dtype)


def _propagation_matrix(graph: Edges, num_nodes: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """For the E edges and N added loops: source, target, whether P has it, its value. And deg."""
    (source, target), (normalization, loops, fill) = graph.pairs.long(), graph.rule
    nodes, edge_ids = (torch.arange(n, device=source.device) for n in (num_nodes, *source.shape))
    is_loop = source == target
    last_loop = torch.full_like(nodes, -1).scatter_reduce(
        0, source, edge_ids.where(is_loop, -1), "amax"
    )
    kept = torch.ones_like(is_loop)
    if loops in ("last", "replace"):
        kept = ~is_loop | (last_loop[source] == edge_ids) if loops == "last" else ~is_loop
    added = last_loop < 0
    if loops not in ("missing", "last"):
        added = nodes < 0 if loops == "none" else nodes >= 0
    present = torch.cat([kept, added])

    weight = torch.ones_like(source) if graph.weight is None else graph.weight
    weight = torch.cat([weight.to(dtype), torch.full_like(nodes, fill, dtype=dtype)])
    weight = weight.where(present, 0)  # not selected, so that no shape depends on values
    source, target = torch.cat([source, nodes]), torch.cat([target, nodes])
    degree = weight.new_zeros(num_nodes).scatter_add(0, target, weight)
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
@_fx.leaf
def gcn_plus_step(
    z: Tensor,
    h: Tensor,
    graph: Any,
    *,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    node_dim: int = -2,
) -> Tensor:
    """See `graphfuse.gcn_plus_step`."""
    check_pair(z, h)
    rows, start = _axes.as_rows("z", z, node_dim), _axes.as_rows("h", h, node_dim)
    schedule = Schedule.gcn_plus(1, alpha, beta, repulsion)
    return _axes.shaped_like(z, _iterate(rows, start, graph, schedule))


@public("graphfuse.reference")
@_fx.leaf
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
    node_dim: int = -2,
) -> Tensor:
    """See `graphfuse.gcn_plus`."""
    rows = _axes.as_rows("h", h, node_dim)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    return _axes.shaped_like(h, _iterate(rows, rows, graph, schedule, batch, batch_size))


@public("graphfuse.reference")
@_fx.leaf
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
    activation: str | None = None,
    dropout: float = 0.0,
    node_dim: int = -2,
) -> Tensor:
    """See `graphfuse.gcn_plus_resnorm`."""
    rows = _axes.as_rows("h", h, node_dim)
    options = NormOptions.of(e, gamma, eps, shift)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    check_epilogue(every_step, activation, dropout)
    epilogue = Epilogue.draw(h, activation, dropout)
    if every_step:
        check_every_step(rows)
    batch, batch_size = own_batch(graph, batch, batch_size)
    wide = rows.to(compute_dtype(h.dtype))
    z = _iterate(wide, wide, graph, schedule, batch, batch_size, options if every_step else None)
    if not every_step:
        z = resnorm.formula(
            z, *resnorm.checked_graphs(z, batch, batch_size), options, epilogue=epilogue
        )
    return _axes.shaped_like(h, z.to(h.dtype))


@public("graphfuse.reference")
@_fx.leaf
@refuses_misplaced_weights
def propagate(
    x: Tensor,
    graph: Any,
    coefficients: Sequence[float] | Tensor = (0.0, 1.0),
    *,
    edge_weight: Tensor | None = None,
    normalization: Normalization = ...,
    self_loops: SelfLoops = ...,
    node_dim: int = -2,
) -> Tensor:
    """See `graphfuse.propagate`."""
    rows = _axes.as_rows("x", x, node_dim)
    view = read_graph(_checked, rows, graph, edge_weight, normalization, self_loops)
    if isinstance(terms := filter_of(rows, coefficients), Tensor):
        return _axes.shaped_like(x, polynomial(rows, view, terms))
    return _axes.shaped_like(x, formula(rows, rows, view, terms, None, 1, None))


def _has_values() -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def _checked(x: Tensor, graph: object, need: intake.Need, edge_weight: object) -> Edges:
    edges = intake.as_given(x, graph, need, edge_weight)
    if _has_values():
        formats.check_ids(edges.pairs, edges.size)
    return edges


def _iterate(
    z: Tensor,
    h: Tensor,
    graph: Any,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    norm: NormOptions | None = None,
) -> Tensor:
    edges = read_graph(_checked, z, graph)
    schedule.check_normalization(edges.rule.normalization)
    if schedule.repels():
        batch, batch_size = own_batch(graph, batch, batch_size)
    batch, batch_size = resnorm.checked_graphs(z, batch, batch_size)
    if _has_values():
        largest = z.shape[-2] if batch is None else int(batch.bincount(minlength=1).max())
        schedule.check_size(largest)
    return formula(z, h, edges, schedule, batch, batch_size, norm)
