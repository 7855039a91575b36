"""The one way from a call's graph argument to the `Edges` that its op takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks, _fork, _torch
from . import cache, formats
from .edges import Edges
from .graph import Graph
from .options import UNSET, Options
from .structure import Bounds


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
    """Those of a Graph or a ShardedGraph. Any other graph has none."""
    return UNSET if type(graph) is Tensor else getattr(graph, "_options", UNSET)


def batch_of(graph: object) -> formats.Batch | None:
    """Each node's graph, if `graph` is several side by side and knows so."""
    if isinstance(graph, Graph):
        return graph._batch
    return None if isinstance(graph, Tensor) else formats.batch_of(graph)


def as_given(x: Tensor, graph: object, need: Need, weight: object = None) -> Edges:
    """The edges of `graph`, checked against the features x in all but their values."""
    if isinstance(graph, Graph):
        edges = graph._as_edges()
    else:
        edges = formats.read(graph, need.default_size(), need.names)
    edges = _fitted(x, edges, need)
    if weight is None:
        return edges
    heads = x.shape[1] if x.dim() == 3 and need.names else None
    return Edges(edges.pairs, formats.given_weight(weight, edges, graph, heads), edges.size)


def laid_out(
    x: Tensor, graph: object, need: Need, weight: object = None, reverse: bool = False
) -> Edges:
    """`as_given`, with a raw graph swapped for its snapshot. `reverse` turns a raw one round."""
    if isinstance(graph, Graph) or (torch.compiler.is_compiling() and _has_dense_edges(graph)):
        return turned(as_given(x, graph, need, weight), reverse)
    return _cached(x, graph, need, weight, reverse)


def turned(edges: Edges, reverse: bool) -> Edges:
    return Edges(edges.pairs.flip(0), edges.weight, edges.size) if reverse else edges


@_torch.untraced  # only an edge_index can be traced; other formats need a Graph built outside
@_torch.hidden_from_checkpoints
@_fork.on_one_thread_if_forked
def _cached(x: Tensor, graph: object, need: Need, weight: object, reverse: bool) -> Edges:
    if _torch.is_traced(x):
        return turned(as_given(x, graph, need, weight), reverse)
    owner = _owner_of(graph)
    is_whole = weight is None and not reverse and owner is graph
    if is_whole and (found := cache.recall_matrix(graph)):
        return _fitted(x, found, need)
    pairs, values, size, *_ = as_given(x, graph, need, weight)
    # A matrix has values even when it has no weights.
    values = formats.unless_ones(values) if is_whole else values
    found = cache.lookup(owner, pairs, values, size or need.default_size(), reverse)
    if is_whole and found.adjacency:
        cache.remember_matrix(graph, found.adjacency)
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
        if formats.side(size) != need.num_sources:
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
    _checks.same_device("the graph", edges.pairs, "the feature tensor", x)
    return edges
