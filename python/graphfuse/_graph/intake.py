"""The one way from a call's graph argument to the `Edges` that its op takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import backends, checks, compat
from . import cache, formats
from .graph import Graph
from .options import UNSET, Options
from .structure import Bounds, Edges, Size


class Need(NamedTuple):
    """The size that a call's features require of its graph."""

    num_sources: int | None  # None where the features have no row for each source
    num_targets: int | None  # None where the graph decides; if it does not, there are S
    # What the user knows the sources' features and T as. A propagation, with S = T, has no names.
    names: tuple[str, str] | None = None

    @staticmethod
    def square(x: Tensor) -> "Need":
        return Need(x.shape[-2], x.shape[-2])

    def default_size(self) -> Bounds:
        S, T, _ = self
        return S, S if T is None else T


def options_of(graph: object) -> Options:
    """The options of a Graph or a ShardedGraph. Any other graph has none."""
    return UNSET if type(graph) is Tensor else getattr(graph, "_options", UNSET)


def batch_of(graph: object) -> formats.Batch | None:
    """Each node's graph, if `graph` is several side by side and knows so."""
    if isinstance(graph, Graph):
        return graph._batch
    return None if isinstance(graph, Tensor) else formats.batch_of(graph)


@compat.untraced_on_old_torch
def edges_for(
    x: Tensor, graph: object, need: Need, weight: object = None, reverse: bool = False
) -> Edges:
    """The edges of `graph` for a call on the features x, with their layout.

    `weight` is for a graph that has none. `reverse` turns a raw graph round.
    """
    if backends.is_reference():  # which shares no layout and no cache with the kernels
        return _checked(as_given(x, graph, need, weight, reverse), need)
    if isinstance(graph, Graph) or (torch.compiler.is_compiling() and _has_dense_edges(graph)):
        return as_given(x, graph, need, weight, reverse)
    return _cached(x, graph, need, weight, reverse)


@compat.fills_a_cache
def laid_out(owner: object, edge_index: Tensor, size: Size, reverse: bool) -> Edges:
    """For a caller that knows the size, and has checked all of `edge_index` but its values."""
    return cache.lookup(owner, edge_index, None, size, reverse)


def as_given(
    x: Tensor, graph: object, need: Need, weight: object = None, reverse: bool = False
) -> Edges:
    """`edges_for` without the cache. A raw graph is checked in all but its values."""
    if type(graph) is Tensor and graph.layout == torch.strided:
        edges = Edges(checks.edge_index(graph))
    elif isinstance(graph, Graph):
        edges = graph._as_edges()
    else:
        edges = formats.read(graph, need.default_size(), need.names)
    edges = _fitted(x, edges, need)
    if weight is not None:
        heads = x.shape[1] if x.dim() == 3 and need.names else None
        edges = edges.with_weight(formats.given_weight(weight, edges, graph, heads))
    return Edges(edges.pairs.flip(0), edges.weight, edges.size) if reverse else edges


def check_unweighted(user: str, edges: Edges, advice: str = "") -> None:
    """For an op that uses only which edges there are. Weights that are all 1 change nothing."""
    weight = edges.weight
    if weight is not None and (compat.is_traced(weight) or formats.unless_ones(weight) is not None):
        raise ValueError(
            f"{user} uses only which edges there are, but the graph has weights; pass the edges "
            f"without them{advice}"
        )


def _checked(edges: Edges, need: Need) -> Edges:
    if compat.is_recorded():
        return edges
    size = edges.size or formats.settled_size(edges.pairs, need.default_size())
    return Edges(edges.pairs, edges.weight, formats.check_ids(edges.pairs, size)[0])


@compat.untraced  # only an edge_index can be traced; other formats need a Graph built outside
@compat.fills_a_cache
def _cached(x: Tensor, graph: object, need: Need, weight: object, reverse: bool) -> Edges:
    if compat.is_traced(x):
        return as_given(x, graph, need, weight, reverse)
    owner = _owner_of(graph)
    is_index = isinstance(graph, Tensor) and graph.layout == torch.strided
    may_be_matrix = weight is None and not reverse and owner is graph and not is_index
    if may_be_matrix and (found := cache.recall_matrix(graph)):
        return _fitted(x, found, need)
    pairs, values, size, *_ = as_given(x, graph, need, weight)
    # A matrix has values even when it has no weights.
    values = formats.unless_ones(values) if may_be_matrix else values
    found = cache.lookup(owner, pairs, values, size or need.default_size(), reverse)
    if may_be_matrix:
        cache.remember_matrix(graph, found)
    return found


def _owner_of(graph: object) -> object:
    """The object that holds the edges, for as long as a layout of them is of use."""
    if isinstance(graph, (tuple, list)):
        return graph[0] if graph else graph
    is_data = type(graph) is not Tensor and formats.is_a(graph, "torch_geometric.data", "Data")
    index = getattr(graph, "edge_index", None) if is_data else None
    return graph if index is None else index


def _has_dense_edges(graph: object) -> bool:
    return isinstance(owner := _owner_of(graph), Tensor) and owner.layout == torch.strided


def _fitted(x: Tensor, edges: Edges, need: Need) -> Edges:
    """`edges` with the size that the call will have, after checking any that they state."""
    if (size := edges.size) is None:
        S, T = need.default_size()
        edges = edges if S is None or T is None else Edges(edges.pairs, edges.weight, (S, T))
    elif need.names is None:
        if size != (need.num_sources,) * 2 and formats.side(size) != need.num_sources:
            raise ValueError(
                f"the features have {need.num_sources} rows, but the graph has num_nodes = "
                f"{size[0]}; if the last nodes are isolated, build the Graph with num_nodes="
            )
    elif need.num_sources is not None and need.num_sources != size[0]:
        raise ValueError(
            f"{need.names[0]} has {need.num_sources} rows, but the graph has {size[0]} sources; if "
            "the last nodes are isolated, build the Graph with num_nodes="
        )
    elif need.num_targets is not None and need.num_targets != size[1]:
        raise ValueError(
            f"{need.names[1]} is {need.num_targets}, but the graph has {size[1]} targets"
        )
    checks.same_device("the graph", edges.pairs, "the feature tensor", x)
    return edges
