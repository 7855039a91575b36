"""What the propagations and their twins in `graphfuse.reference` make of their arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np
import torch
from torch import Tensor

from ... import _axes, _checks, _torch
from ..._graph import formats, intake
from ..._graph.edges import Edges
from ..._graph.graph import Graph
from ..._graph.options import Normalization, SelfLoops
from ..._precision import compute_dtype
from .schedule import Schedule, check_steps

P = ParamSpec("P")
_PLAUSIBLE_COEFFICIENTS = 256  # filters in use have some ten, and at the most about a hundred


def read_graph(
    read: Callable[[Tensor, object, intake.Need, object], Edges],
    x: Tensor,
    graph: object,
    edge_weight: Tensor | None = None,
    normalization: Normalization = ...,
    self_loops: SelfLoops = ...,
) -> Edges:
    """`read` is one of `intake`'s. The last three arguments hold over a Graph's own."""
    replaces = edge_weight is not None and isinstance(graph, Graph)
    try:
        edges = read(x, graph, intake.Need.square(x), None if replaces else edge_weight)
    except ValueError as error:
        problem, _, _ = str(error).partition("; ")
        if x.dim() == 2 or "num_nodes" not in problem:
            raise
        # With more than two axes, the likely cure is another.
        raise ValueError(f"{problem}; {_axes.advice(x)}") from None
    rule = intake.options_of(graph).rule(normalization, self_loops)
    if replaces:
        weight = formats.given_weight(edge_weight, Edges(edges.pairs), graph)
        return Edges(edges.pairs, weight, edges.size, None, rule)
    return edges if rule == edges.rule else edges._replace(rule=rule)


def own_batch(
    graph: object, batch: Tensor | None, batch_size: int | None
) -> tuple[Tensor | None, int | None]:
    """For a result that depends on which nodes make up one graph: a batch of graphs knows that."""
    found = intake.batch_of(graph) if batch is None else None
    return (batch, batch_size) if found is None else found


def refuses_misplaced_weights(propagate: Callable[P, Tensor]) -> Callable[P, Tensor]:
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
    if _torch.surely(count > _PLAUSIBLE_COEFFICIENTS):
        raise ValueError(
            f"the third argument holds coefficients, but has {count} entries, as weights for each "
            f"of the edges would; {advice}"
        )
    if math.prod(coefficients.shape[1:]) == 1 and _torch.surely(count == _count_edges(graph)):
        raise ValueError(
            f"the third argument holds coefficients, but has one entry for each of the {count} "
            f"edges; {advice}"
        )


def _count_edges(graph: Any) -> int:
    """Of a Graph, a ShardedGraph or a raw graph."""
    return graph.num_edges if hasattr(graph, "_options") else formats.read(graph).pairs.shape[1]


def filter_of(x: Tensor, coefficients: Any, *, may_wait: bool = False) -> Schedule | Tensor:
    """The Schedule of fixed numbers that the host has. Else [K + 1, 1] or [K + 1, D], for x."""
    if not isinstance(coefficients, Tensor) or coefficients.dim() == 0:
        return Schedule.polynomial(coefficients)
    shape, width = coefficients.shape, x.shape[-1]
    is_at_hand = (coefficients.is_cpu or x.is_cpu) and not _torch.is_traced(coefficients)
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
    _checks.features("coefficients", table := table[:, None] if len(shape) == 1 else table)
    if table.is_cpu and not table.requires_grad:
        return table.to(x.device, non_blocking=True)
    _checks.same_device("coefficients", table, "the feature tensor", x)
    return table
