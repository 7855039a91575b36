"""The public edge_softmax."""

from typing import Any

import torch
from torch import Tensor

from ... import _backends, _fork, _fx, _torch
from ..._graph import cache, view
from ..._graph.graph import Graph
from ..._graph.structure import Adjacency
from ..._public import public
from . import ops
from .arguments import by_head, read_graph


@public()
@_fx.leaf
def edge_softmax(score: Tensor, graph: Any, *, num_targets: int | None = None) -> Tensor:
    """The softmax of `score` over each target's edges. With `spmm`, it makes any attention.

    A score of -inf masks its edge: it gets the weight 0, even if all of its target's edges do.

    Args:
        score: [E] or [E, H], in the order of the edges. The result is like it.
        graph: a Graph, or anything that Graph accepts. Only which edges there are matters.
        num_targets: T, if `graph` does not state it. The ids are checked against it.

    >>> gf.edge_softmax(torch.zeros(3), torch.tensor([[0, 1, 2], [0, 1, 0]]))
    tensor([0.5000, 1.0000, 0.5000])
    """
    if isinstance(graph, Graph) or (torch.compiler.is_compiling() and view.has_dense_edges(graph)):
        return _apply(score, *_as_given(score, graph, num_targets))
    return _apply(score, *_cached(score, graph, num_targets))


_Edges = tuple[Tensor, tuple[int | None, int | None], Adjacency | None]


def _as_given(score: Tensor, graph: Any, num_targets: int | None) -> _Edges:
    """The edges, what is known of the size, and what keeps their layouts alive."""
    edges, size = read_graph(score, graph, num_targets)
    return edges, size or (None, num_targets), None


@_torch.untraced  # only an edge_index can be traced; other formats need a Graph built outside
@_torch.hidden_from_checkpoints
@_fork.on_one_thread_if_forked
def _cached(score: Tensor, graph: Any, num_targets: int | None) -> _Edges:
    edges, size, _ = given = _as_given(score, graph, num_targets)
    if _torch.is_traced(score):
        return given
    adjacency = cache.lookup_edges(view.owner_of(graph), edges, *size)
    return adjacency.structure.edges, adjacency.structure.size, adjacency


@_torch.untraced_on_old_torch
def _apply(score: Tensor, edges: Tensor, size: tuple[Any, Any], _: Adjacency | None) -> Tensor:
    backend = _backends.name_for(score.device)
    return ops.edge_softmax(by_head(score), edges, *size, backend)[0].view_as(score)
