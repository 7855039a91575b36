"""What the propagations and their twins in `graphfuse.reference` make of their arguments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _axes, _checks, _torch
from ..._advice import warn_once
from ..._graph import formats
from ..._graph.graph import Graph
from ..._graph.normalization import Rule
from ..._graph.view import GraphView
from ..._precision import compute_dtype
from .schedule import Schedule, check_steps

# Filters in use have some ten coefficients, and at the most about a hundred.
_USUAL_COEFFICIENTS, _PLAUSIBLE_COEFFICIENTS = 32, 256


def blame_axis(error: ValueError, x: Tensor) -> ValueError:
    """An error from fitting a graph to x. With more than two axes, the likely cure is another."""
    problem, _, _ = str(error).partition("; ")
    if x.dim() == 2 or "num_nodes" not in problem:
        return error
    return ValueError(f"{problem}; {_axes.advice(x)}")


def as_asked(
    read: Callable[..., Any],
    x: Tensor,
    graph: Any,
    edge_weight: Tensor | None,
    normalization: Any,
    self_loops: Any,
) -> GraphView:
    """`read(x, graph, edge_weight)`, with the keywords of `propagate` in place of a Graph's own."""
    if edge_weight is not None and isinstance(graph, Graph):
        # Not `with_weights`, which would hold these weights to the Graph's own normalisation.
        view = read(x, graph._as_stored or graph, None)
        view = view._replace(weight=formats.read(view.edges, edge_weight).weight)
    else:
        view = read(x, graph, edge_weight)
    if normalization is ... and self_loops is ...:
        return view
    normalization = view.rule.normalization if normalization is ... else normalization
    self_loops = view.rule.loops != "none" if self_loops is ... else self_loops
    return view._replace(rule=Rule.of(normalization, self_loops))


def check_not_weights(coefficients: Any, num_edges: int) -> None:
    """PyG's layers take the edge weights in the place where `propagate` takes its coefficients."""
    if not isinstance(coefficients, (Tensor, np.ndarray)) or coefficients.ndim == 0:
        return
    count = coefficients.shape[0]
    fits_edges = _torch.surely(count == num_edges)
    advice = "pass edge weights as edge_weight=, and such coefficients as a list"
    if fits_edges and _torch.surely(count > _USUAL_COEFFICIENTS):
        raise ValueError(
            f"coefficients has one entry for each of the {num_edges} edges, and would take "
            f"{count - 1} steps; {advice}"
        )
    if fits_edges or _torch.surely(count > _PLAUSIBLE_COEFFICIENTS):
        warn_once(f"the third argument holds coefficients, but this looks like weights; {advice}")


def filter_of(x: Tensor, coefficients: Any, *, may_wait: bool = False) -> Schedule | Tensor:
    """The Schedule of fixed numbers that the host has. Else [K + 1, 1] or [K + 1, D], for x."""
    if not isinstance(coefficients, Tensor) or coefficients.dim() == 0:
        return Schedule.polynomial(coefficients)
    shape, width = coefficients.shape, x.shape[-1]
    is_at_hand = (coefficients.is_cpu or x.is_cpu) and not _torch.is_traced(coefficients)
    if (is_at_hand or may_wait) and not coefficients.requires_grad and math.prod(shape[1:]) == 1:
        return Schedule.polynomial(coefficients)
    if shape[0] == 0 or len(shape) > 2 or (len(shape) == 2 and shape[1] not in (1, width)):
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


def warn_of_merged_graphs(graph: Any) -> None:
    """For a call without `batch` whose result depends on which nodes make up one graph."""
    if isinstance(graph, Tensor):
        return
    if graph._is_batch if isinstance(graph, Graph) else formats.is_batch(graph):
        warn_once(
            "this is a batch of graphs, but ResNorm and the repulsion take all its nodes for one "
            "graph; pass each node's graph as batch=, such as batch=data.batch, which all but "
            "gcn_plus_step take"
        )
