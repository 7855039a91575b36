"""The propagations. `graph` is a Graph, a ShardedGraph, or anything that Graph accepts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np
import torch
from torch import Tensor

from ..._core import backends, checks, compat
from ..._core.public import leaf, public
from ..._core.tensors import cast, compute_dtype, state_dtype
from ..._graph import formats, intake
from ..._graph.graph import Graph
from ..._graph.groups import graphs_of, groups_of
from ..._graph.options import Normalization, SelfLoops
from ..._graph.structure import Edges
from ..across_ranks import Iteration, NormGroup, Sharded
from ..dropout.spec import NO_EPILOGUE, Epilogue, at_step, draw_seed
from ..norm import api as resnorm
from ..norm.spec import NormOptions
from . import op, polynomial, spec
from .spec import Schedule, check_steps

P = ParamSpec("P")
_PLAUSIBLE_COEFFICIENTS = 256  # filters in use have some ten, and at the most about a hundred
_WORTH_A_CALL = 100_000  # elements, from which a matrix costs far more than the call on it


def _refuses_misplaced_weights(propagate: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """PyG's layers take the edge weights third, where `propagate` takes its coefficients."""

    @functools.wraps(propagate)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if len(args) == 3 and kwargs.get("edge_weight") is None:
            _check_not_weights(*args)
        return propagate(*args, **kwargs)

    return call


def _check_not_weights(x: object, graph: object, coefficients: object) -> None:
    if not isinstance(coefficients, (Tensor, np.ndarray)) or coefficients.ndim == 0:
        return
    count, advice = coefficients.shape[0], "pass edge weights as edge_weight=, or coefficients="
    if compat.surely(count > _PLAUSIBLE_COEFFICIENTS):
        raise ValueError(
            f"the third argument holds coefficients, but has {count} entries, as weights for each "
            f"of the edges would; {advice}"
        )
    if math.prod(coefficients.shape[1:]) == 1 and compat.surely(count == _count_edges(graph)):
        raise ValueError(
            f"the third argument holds coefficients, but has one entry for each of the {count} "
            f"edges; {advice}"
        )


def _count_edges(graph: Any) -> int:
    """`graph` is a Graph, a ShardedGraph or a raw graph."""
    return graph.num_edges if hasattr(graph, "_options") else formats.read(graph).pairs.shape[1]


@public()
@leaf
def gcn_plus_step(
    z: Tensor,
    h: Tensor,
    graph: object,
    *,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    node_dim: int = -2,
) -> Tensor:
    """((alpha + beta) P z + beta N (z - column_mean(z)) / deg + h) / (1 + alpha + beta).

    `z`, `h` and the result are [..., N, D]. The other arguments are those of `gcn_plus`.

    >>> h = torch.tensor([[0.0], [4.0]])
    >>> gf.gcn_plus_step(h, h, torch.tensor([[0, 1], [1, 0]]), alpha=1).flatten()
    tensor([1.0000, 3.0000])
    """
    op.check_pair(z, h)
    rows, start = checks.as_rows("z", z, node_dim), checks.as_rows("h", h, node_dim)
    schedule = Schedule.gcn_plus(1, alpha, beta, repulsion)
    graphs = groups_for(rows, graph, None, None, schedule.repels())
    return checks.shaped_like(z, apply(rows, graph_for(rows, graph), schedule, *graphs, h=start)[0])


@public()
@leaf
def gcn_plus(
    h: Tensor,
    graph: object,
    *,
    K: int,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    node_dim: int = -2,
) -> Tensor:
    """K rounds of `gcn_plus_step` from z = h, in memory that does not grow with K.

    Args:
        h: [..., N, D], as is the result.
        graph: a Graph, or anything that Graph accepts. It gives P and deg.
        alpha: the smoothing weight. At beta = 0 this is APPNP with teleport 1 / (1 + alpha).
        beta, repulsion: one of them: beta in [0, 1/N), or repulsion = beta * N in [0, 1).
        batch, batch_size: as in `resnorm`. N and the column mean are then per graph. A PyG Batch
            or a batched DGL graph brings its own.
        node_dim: the axis of the nodes, as in `resnorm`.

    >>> gf.gcn_plus(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), K=10).shape
    torch.Size([3, 16])
    """
    rows = checks.as_rows("h", h, node_dim)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    graphs = groups_for(rows, graph, batch, batch_size, schedule.repels())
    return checks.shaped_like(h, apply(rows, graph_for(rows, graph), schedule, *graphs)[0])


@public()
@leaf
def gcn_plus_resnorm(
    h: Tensor,
    graph: object,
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
    """`gcn_plus` with `resnorm` after the last step, or with `every_step` after each one.

    `h` and the result are [..., N, D], and the other arguments are those of the two functions.
    The teleport probability that matches `alpha` is 1 / (1 + alpha). `every_step` saves one matrix
    per step for backward, and excludes `activation` and `dropout`.

    >>> gf.gcn_plus_resnorm(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), K=10).shape
    torch.Size([3, 16])
    """
    rows = checks.as_rows("h", h, node_dim)
    options = NormOptions.of(e, gamma, eps, shift)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    graphs = groups_for(rows, graph, batch, batch_size, True)
    edges = graph_for(rows, graph)
    check_epilogue(every_step, activation, dropout)
    epilogue = Epilogue.draw(h, activation, dropout)
    out, _ = apply(
        rows, edges, schedule, *graphs, norm=options, every_step=every_step, epilogue=epilogue
    )
    return checks.shaped_like(h, out)


@public()
@leaf
@_refuses_misplaced_weights
def propagate(
    x: Tensor,
    graph: object,
    coefficients: Sequence[float] | Tensor = (0.0, 1.0),
    *,
    edge_weight: Tensor | None = None,
    normalization: Normalization = ...,
    self_loops: SelfLoops = ...,
    node_dim: int = -2,
) -> Tensor:
    """sum_k coefficients[k] * P^k x, where P is the graph's normalised adjacency.

    Args:
        x: [..., N, D], as is the result.
        graph: a Graph, or anything that Graph accepts.
        coefficients: K + 1 numbers, or a tensor [K + 1] or [K + 1, D], which may be learnt in
            memory that does not grow with K.
        edge_weight, normalization, self_loops: as in Graph. Where given, they hold over a Graph's
            own, and share its layout.

    >>> gf.propagate(torch.tensor([[0.0], [4.0]]), torch.tensor([[0, 1], [1, 0]])).flatten()
    tensor([2.0000, 2.0000])
    """
    rows = checks.as_rows("x", x, node_dim)
    edges = graph_for(rows, graph, edge_weight, normalization, self_loops)
    terms = _filter_of(rows, coefficients, may_wait=isinstance(edges, Sharded))
    if not isinstance(terms, Tensor):
        return checks.shaped_like(x, apply(rows, edges, terms)[0])
    if isinstance(edges, Sharded):
        raise ValueError(
            "a ShardedGraph takes K + 1 fixed coefficients, not learnable ones or one per column; "
            "call propagate(z, graph) for each hop, and sum the weighted hops"
        )
    return checks.shaped_like(x, _apply_filter(rows, edges, terms))


def _filter_of(
    x: Tensor, coefficients: Sequence[float] | Tensor, *, may_wait: bool = False
) -> Schedule | Tensor:
    """The Schedule of fixed numbers that the host has. Else [K + 1, 1] or [K + 1, D], for x."""
    if not isinstance(coefficients, Tensor) or coefficients.dim() == 0:
        return Schedule.polynomial(coefficients)
    shape, width = coefficients.shape, x.shape[-1]
    is_at_hand = (coefficients.is_cpu or x.is_cpu) and not compat.is_traced(coefficients)
    if (is_at_hand or may_wait) and not coefficients.requires_grad and math.prod(shape[1:]) == 1:
        return Schedule.polynomial(coefficients)
    if shape[0] == 0 or len(shape) > 2 or (len(shape) == 2 and shape[1] != 1 and shape[1] != width):
        raise ValueError(
            f"coefficients must have shape [K + 1] or [K + 1, D] with D = {width}, the features "
            f"of one node, got {list(shape)}"
        )
    if coefficients.is_complex():
        raise TypeError(f"coefficients must be real, got {coefficients.dtype}")
    if not torch.compiler.is_compiling():  # where K may be a symbol
        check_steps(shape[0] - 1)
    table = coefficients.to(compute_dtype(x.dtype))
    checks.features("coefficients", table := table[:, None] if len(shape) == 1 else table)
    if table.is_cpu and not table.requires_grad:
        return table.to(x.device, non_blocking=True)
    checks.same_device("coefficients", table, "the feature tensor", x)
    return table


def graph_for(
    x: Tensor,
    graph: object,
    edge_weight: Tensor | None = None,
    normalization: Normalization = ...,
    self_loops: SelfLoops = ...,
) -> Edges | Sharded:
    """The last three arguments hold over a Graph's own."""
    if isinstance(graph, Sharded) and not backends.is_reference():
        graph._check_options(edge_weight, normalization, self_loops)
        return graph
    replaces = edge_weight is not None and isinstance(graph, Graph)
    try:
        edges = intake.edges_for(x, graph, intake.Need.square(x), None if replaces else edge_weight)
    except ValueError as error:
        problem, _, _ = str(error).partition("; ")
        if x.dim() == 2 or "num_nodes" not in problem:
            raise
        # With more than two axes, the likely cure is `node_dim`.
        raise ValueError(f"{problem}; {checks.axis_advice(x)}") from None
    if replaces:
        edges = edges.with_weight(formats.given_weight(edge_weight, Edges(edges.pairs), graph))
    options = intake.options_of(graph)
    if options.normalization is options.self_loops is normalization is self_loops is ...:
        return edges
    rule = options.rule(normalization, self_loops)
    return edges if rule == edges.rule else edges._replace(rule=rule)


def groups_for(
    x: Tensor, graph: object, batch: Tensor | None, batch_size: int | None, is_per_graph: bool
) -> tuple[Tensor | None, int]:
    """If the result `is_per_graph`, a batch of graphs supplies the `batch` that a call lacks."""
    if batch is None and is_per_graph:
        batch, batch_size = intake.batch_of(graph) or (None, None)
    return (None, 1) if batch is None else graphs_of(x, batch, batch_size)


def check_every_step(h: Tensor) -> None:
    if h.shape[-1] == 1:
        raise ValueError(
            "every_step=True needs D >= 2, got D = 1: rows of one feature are constant, and "
            "ResNorm after every step makes those grow without bound; use every_step=False"
        )


def check_epilogue(every_step: bool, activation: str | None, dropout: float) -> None:
    if every_step and (activation is not None or dropout):
        raise ValueError(
            "activation and dropout follow the ResNorm after the last step, so every_step=True "
            "cannot take them; apply graphfuse.dropout(..., activation=...) to the result instead"
        )


@compat.untraced_on_old_torch
def apply(
    z: Tensor,
    graph: Edges | Sharded,
    schedule: Schedule,
    batch: Tensor | None = None,
    batch_size: int = 1,
    *,
    h: Tensor | None = None,
    seed: Tensor | None = None,
    norm: NormOptions | None = None,
    every_step: bool = False,
    fixed: Tensor | None = None,
    group: NormGroup | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> tuple[Tensor, Tensor | None]:
    """Z_K of `schedule` for checked arguments, with `norm` after the last step or `every_step`.

    `seed` is that of the edge dropout, and by default a new one. A norm after the last step takes
    the last keywords of `resnorm.apply`, and its summary is returned too.
    """
    storage, inner, last = z.dtype, norm if every_step else None, None if every_step else norm
    if inner is not None:
        check_every_step(z)
    if isinstance(graph, Sharded):
        run, group = graph._iteration(z, h, schedule, batch, inner), graph._group
        out, moments = _by_matrix(run, z, h, len(schedule.coefficients) - 1, inner, last)
    else:
        schedule.check_normalization(graph.rule.normalization)
        problem = z, graph, schedule, batch, batch_size, inner
        if (backend := backends.name_for(z.device)) == backends.REFERENCE:
            out, moments = _by_formula(*problem, h, seed), None
        elif inner is not None and z.dim() > 2 and _is_small(z):
            return _every_step_together(z, graph, schedule, batch, batch_size, inner), None
        else:
            learns = graph.weight is not None and graph.weight.requires_grad
            is_stepwise = (
                learns or schedule.dropout > 0 or (batch is not None and schedule.repels())
            )
            stores = len(schedule.coefficients) - 1 if is_stepwise else 1
            out, moments = _by_matrix(
                op.iteration(backend, *problem, seed), z, h, stores, inner, last
            )
    summary = None
    if last is not None:
        out, summary = resnorm.apply(
            out, last, batch, batch_size, known=moments, fixed=fixed, group=group, epilogue=epilogue
        )
    return cast(out, storage), summary


def _by_matrix(
    run: Iteration,
    z: Tensor,
    h: Tensor | None,
    stores: int,
    inner: NormOptions | None,
    last: NormOptions | None,
) -> tuple[Tensor, Tensor | None]:
    """`run` on [..., N, D], and with `last` perhaps the moments. It stores its state so often."""
    z = cast(z, state_dtype(z.dtype, stores=stores, normalized=(inner or last) is not None))
    if z.dim() == 2:
        out, moments, *_ = run(z, h, None if last is None else last.eps)
        return out, moments
    if inner is not None and 0 not in z.shape[:-2]:  # each leading index has its own statistics
        each = [run(one, None, None)[0] for one in z.flatten(0, -3)]
        return torch.stack(each).view(z.shape), None
    h = None if h is None else h.movedim(-2, 0).flatten(1)
    return _as_columns(lambda z: run(z, h, None)[0], z), None


def _as_columns(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """[B, N, D] runs as [N, B * D], since no step mixes columns."""
    if x.dim() == 2:
        return function(x)
    x = x.movedim(-2, 0)
    return function(x.flatten(1)).view(x.shape).movedim(0, -2).contiguous()


def _by_formula(
    z: Tensor,
    graph: Edges,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    norm: NormOptions | None,
    h: Tensor | None,
    seed: Tensor | None,
) -> Tensor:
    if not compat.is_recorded():
        groups_of(z, batch, batch_size)  # checks the ids
        schedule.check_size(
            z.shape[-2] if batch is None else int(batch.bincount(minlength=1).max())
        )
    seed = draw_seed(z) if seed is None and schedule.dropout else seed
    wide = z.to(compute_dtype(z.dtype))
    return spec.formula(
        wide, wide if h is None else h, graph, schedule, batch, batch_size, norm, seed
    )


def step_by_step(
    h: Tensor,
    graph: Edges | Sharded,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    after_each: Callable[[Tensor], Tensor],
) -> Tensor:
    """GCN+ with a call for each step. It drops the same edges as one call would."""
    if (steps := len(schedule.coefficients) - 1) == 0:
        return apply(h, graph, schedule, batch, batch_size)[0]
    z, one = h, schedule._replace(coefficients=[1.0, 1.0])
    first = draw_seed(h) if schedule.dropout else None
    for step in range(steps):
        seed = None if first is None else at_step(first, step)
        z = after_each(apply(z, graph, one, batch, batch_size, h=h, seed=seed)[0])
    return z


def _is_small(z: Tensor) -> bool:
    return 0 not in z.shape and not compat.surely(z.shape[-2] * z.shape[-1] >= _WORTH_A_CALL)


def _every_step_together(
    z: Tensor,
    graph: Edges,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    norm: NormOptions,
) -> Tensor:
    """[B, N, D] takes each step as [N, B * D], and each ResNorm as [N * B, D] in B groups."""
    h = z.to(compute_dtype(z.dtype)).flatten(0, -3).transpose(0, 1)
    nodes, copies, width = h.shape
    ids = torch.arange(copies, device=z.device).expand(nodes, copies) * batch_size
    ids = (ids if batch is None else ids + batch[:, None]).flatten()

    def normalize(z: Tensor) -> Tensor:
        return resnorm.apply(z.view(-1, width), norm, ids, copies * batch_size)[0].view(z.shape)

    out = step_by_step(h.flatten(1), graph, schedule, batch, batch_size, normalize)
    return out.view(h.shape).transpose(0, 1).contiguous().view(z.shape).to(z.dtype)


@compat.untraced_on_old_torch
def _apply_filter(x: Tensor, graph: Edges, coefficients: Tensor) -> Tensor:
    """sum_k coefficients[k] P^k x, for coefficients [K + 1, 1] or [K + 1, D]."""
    if (backend := backends.name_for(x.device)) == backends.REFERENCE:
        return spec.polynomial(x, graph, coefficients)
    problem = coefficients, graph.weight, graph.pairs, *graph.rule, backend
    return _as_columns(
        lambda x: polynomial.polynomial(polynomial.Arguments(x, *problem), graph.layout)[0], x
    )
