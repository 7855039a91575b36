"""What an op that uses the edges as given needs to know of its graph argument."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks, _fork, _torch
from . import cache, formats, view
from .graph import Graph
from .structure import Adjacency

_Names = tuple[str, str]  # what the caller's user knows x and num_targets as
_SPMM = ("x", "num_targets")


class Edges(NamedTuple):
    pairs: Tensor  # [2, E], row 0 the source
    weight: Tensor | None  # [E] or [E, H]
    num_targets: int
    keep_alive: Adjacency | None = None  # the op finds its layouts only while this lives


def as_given(
    x: Tensor, graph: Any, edge_weight: Any, num_targets: int | None, names: _Names = _SPMM
) -> Edges:
    """The edges of `graph`, checked against the sources x, [S, ...], in all but their values."""
    num_sources = x.shape[0]
    wanted = num_sources if num_targets is None else _checks.count("num_targets", num_targets)
    if isinstance(graph, Graph):
        index, weight, size = graph._edges, graph._weight, graph._size
        if edge_weight is not None and graph._as_stored is not None:  # as in `with_weights`
            index = graph._as_stored._edges
    else:
        index, weight, stated = formats.read(graph, None, (num_sources, wanted))
        size = stated or (num_sources, wanted)
        if size != (num_sources, wanted) and formats.is_a(graph, "torch_geometric", "EdgeIndex"):
            raise ValueError(
                f"the EdgeIndex has sparse_size {graph.sparse_size()}, but {names[0]} has "
                f"{num_sources} rows and {names[1]}, by default as many, is {wanted}; neither may "
                "be smaller"
            )
    if size[0] != num_sources:
        raise ValueError(
            f"{names[0]} has {num_sources} rows, but the graph has {size[0]} sources; if the last "
            "nodes are isolated, build the Graph with num_nodes="
        )
    if num_targets is not None and size[1] != wanted:
        raise ValueError(f"{names[1]} is {wanted}, but the graph has {size[1]} targets")
    if size[1] > formats.MAX_COUNT:
        raise ValueError(f"num_targets must be below 2^31, got {size[1]}")
    _checks.same_device("the graph", index, "the feature tensor", x)
    if edge_weight is not None:
        heads = x.shape[1] if x.dim() == 3 else None
        weight = formats.given_weight(edge_weight, weight, graph, index, heads)
    return Edges(index, weight, size[1])


def laid_out(
    x: Tensor, graph: Any, edge_weight: Any, num_targets: int | None, names: _Names = _SPMM
) -> Edges:
    """`as_given`, with a raw graph swapped for its cached snapshot."""
    if isinstance(graph, Graph) or (torch.compiler.is_compiling() and view.has_dense_edges(graph)):
        return as_given(x, graph, edge_weight, num_targets, names)
    return _cached(x, graph, edge_weight, num_targets, names)


@_torch.untraced  # only an edge_index can be traced; other formats need a Graph built outside
@_torch.hidden_from_checkpoints
@_fork.on_one_thread_if_forked
def _cached(x: Tensor, graph: Any, given: Any, num_targets: int | None, names: _Names) -> Edges:
    if _torch.is_traced(x):
        return as_given(x, graph, given, num_targets, names)
    if given is None and (found := cache.recall_matrix(graph, (x.shape[0], num_targets), x.device)):
        return Edges(found.structure.edges, found.weight, found.structure.size[1], found)
    index, weight, num_targets, _ = as_given(x, graph, given, num_targets, names)
    adjacency, weight = view.snapshot(graph, index, weight, (x.shape[0], num_targets), given)
    return Edges(adjacency.structure.edges, weight, num_targets, adjacency)
