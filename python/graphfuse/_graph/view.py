"""What a propagation needs to know of its graph argument."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks, _fork, _torch
from . import cache, formats
from .graph import Graph
from .normalization import Rule
from .structure import Adjacency, Size

DEFAULT_RULE = Rule("sym", "missing")


class GraphView(NamedTuple):
    edges: Tensor
    weight: Tensor | None
    rule: Rule
    keep_alive: Adjacency | None = None  # the op finds its layouts only while this lives

    def learns_weight(self) -> bool:
        return self.weight is not None and self.weight.requires_grad


def as_given(
    x: Tensor,
    graph: Any,
    edge_weight: Tensor | None = None,
    rule: Rule = DEFAULT_RULE,
    reverse: bool = False,
) -> GraphView:
    """The edges of `graph`, checked against x in all but their values.

    A Graph has its own rule. `reverse` flips raw edges.
    """
    num_nodes = x.shape[-2]
    if isinstance(graph, Graph):
        if edge_weight is not None:
            raise ValueError("edge_weight was given beside a Graph; use graph.with_weights(w)")
        view = GraphView(graph._edges, graph._weight, graph._rule)
        stated = formats.side(graph._size)
    else:
        edges, weight, size = formats.read(graph, edge_weight, (num_nodes, num_nodes))
        view = GraphView(edges.flip(0) if reverse else edges, weight, rule)
        stated = num_nodes if size is None else formats.side(size)
    if stated != num_nodes:
        raise ValueError(
            f"the features have {num_nodes} rows, but the graph has num_nodes = {stated}; "
            "if the last nodes are isolated, build the Graph with num_nodes="
        )
    _checks.same_device("the graph", view.edges, "the feature tensor", x)
    return view


def laid_out(
    x: Tensor,
    graph: Any,
    edge_weight: Tensor | None = None,
    rule: Rule = DEFAULT_RULE,
    reverse: bool = False,
) -> GraphView:
    """`as_given`, with a raw graph swapped for its cached snapshot."""
    if isinstance(graph, Graph) or (torch.compiler.is_compiling() and has_dense_edges(graph)):
        return as_given(x, graph, edge_weight, rule, reverse)
    return _cached(x, graph, edge_weight, rule, reverse)


def owner_of(graph: Any) -> Any:
    """The object that holds the edges, for as long as a layout of them is of use."""
    if formats.is_a(graph, "torch_geometric.data", "Data") and graph.edge_index is not None:
        return graph.edge_index
    return graph[0] if isinstance(graph, (tuple, list)) and graph else graph


def has_dense_edges(graph: Any) -> bool:
    return isinstance(owner := owner_of(graph), Tensor) and owner.layout == torch.strided


@_torch.untraced  # only an edge_index can be traced; other formats need a Graph built outside
@_torch.hidden_from_checkpoints
@_fork.on_one_thread_if_forked
def _cached(x: Tensor, graph: Any, given: Tensor | None, rule: Rule, reverse: bool) -> GraphView:
    if _torch.is_traced(x):
        return as_given(x, graph, given, rule, reverse)
    size, is_whole = (x.shape[-2], x.shape[-2]), given is None and not reverse
    if is_whole and (found := cache.recall_matrix(graph, size, x.device)):
        return GraphView(found.structure.edges, found.weight, rule, found)

    edges, weight, *_ = as_given(x, graph, given, rule)
    adjacency, weight = snapshot(graph, edges, weight, size, given, reverse)
    return GraphView(adjacency.structure.edges, weight, rule, adjacency)


def snapshot(
    graph: Any, edges: Tensor, weight: Tensor | None, size: Size, given: Any, reverse: bool = False
) -> tuple[Adjacency, Tensor | None]:
    """`cache.lookup` of what was read from a raw `graph`, beside which weights may be `given`."""
    owner = owner_of(graph)
    if given is None and owner is graph:  # a matrix has values even when it has no weights
        weight = formats.unless_ones(weight)
    adjacency, weight = cache.lookup(owner, edges, weight, size, reverse=reverse)
    if given is None and not reverse:
        cache.remember_matrix(graph, adjacency)
    return adjacency, weight
