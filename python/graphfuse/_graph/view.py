"""What one call needs to know of its graph argument."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .. import _checks
from .._primitives import Adjacency
from .._untraced import untraced
from . import cache, formats, snapshots
from .graph import Graph
from .normalization import Rule

DEFAULT_RULE = Rule("sym", "missing")


class GraphView(NamedTuple):
    edges: Tensor
    weight: Tensor | None
    rule: Rule
    keep_alive: Adjacency | None = None  # the op finds its layouts only while this lives


def is_traced(x: Tensor) -> bool:
    """Whether this call is being recorded, so that nothing may be served from a cache."""
    return snapshots.must_wait() or torch.jit.is_tracing() or isinstance(x, FakeTensor) or x.is_meta


def as_given(
    x: Tensor, graph: Any, edge_weight: Tensor | None = None, rule: Rule = DEFAULT_RULE
) -> GraphView:
    """The edges of `graph`, checked against x in all but their values. A Graph has its own rule."""
    num_nodes: int | None
    if isinstance(graph, Graph):
        if edge_weight is not None:
            raise ValueError("edge_weight was given beside a Graph; use graph.with_weights(w)")
        view, num_nodes = GraphView(graph._edges, graph._weight, graph._rule), graph._num_nodes
    else:
        index, weight, num_nodes = formats.read(graph, edge_weight, x.shape[-2])
        view = GraphView(index, weight, rule)
    if num_nodes is not None and num_nodes != x.shape[-2]:
        raise ValueError(
            f"the features have {x.shape[-2]} rows, but the graph has num_nodes = {num_nodes}; "
            "if the last nodes are isolated, build the Graph with num_nodes="
        )
    _checks.same_device("the graph", view.edges, "the feature tensor", x)
    return view


def laid_out(
    x: Tensor,
    graph: Any,
    edge_weight: Tensor | None = None,
    rule: Rule = DEFAULT_RULE,
    *,
    reverse: bool = False,
) -> GraphView:
    """`as_given`, with a raw graph swapped for its cached snapshot. `reverse` flips raw edges."""
    if isinstance(graph, Graph):
        return as_given(x, graph, edge_weight, rule)
    if torch.compiler.is_compiling() and _has_dense_edges(graph):
        return _raw(x, graph, edge_weight, rule, reverse)
    return _cached(x, graph, edge_weight, rule, reverse)


def _has_dense_edges(graph: Any) -> bool:
    if formats.is_a(graph, "torch_geometric.data", "Data"):
        graph = graph.edge_index
    return isinstance(graph, Tensor) and graph.layout == torch.strided


def _raw(x: Tensor, graph: Any, edge_weight: Tensor | None, rule: Rule, reverse: bool) -> GraphView:
    view = as_given(x, graph, edge_weight, rule)
    return view._replace(edges=view.edges.flip(0)) if reverse else view


@untraced  # only an edge_index can be traced; other formats need a Graph built outside
def _cached(
    x: Tensor, graph: Any, edge_weight: Tensor | None, rule: Rule, reverse: bool
) -> GraphView:
    if is_traced(x):
        return _raw(x, graph, edge_weight, rule, reverse)
    is_whole = edge_weight is None and not reverse
    if is_whole and (found := cache.recall_rows(graph, x.shape[-2], x.device)):
        return GraphView(found.structure.edges, found.weight, rule, found)

    view = as_given(x, graph, edge_weight, rule)
    is_data = formats.is_a(graph, "torch_geometric.data", "Data")
    owner = graph.edge_index if is_data and graph.edge_index is not None else graph
    weight = view.weight
    is_matrix = owner is not view.edges and edge_weight is None and not is_data
    if is_matrix and weight is not None and not weight.requires_grad and (weight == 1).all():
        weight = None  # the kernels are faster without
    adjacency, weight = cache.lookup(
        owner, view.edges, weight, x.shape[-2], trust_versions=owner is view.edges, reverse=reverse
    )
    if is_whole:
        cache.remember_rows(graph, adjacency)
    return GraphView(adjacency.structure.edges, weight, rule, adjacency)
