"""The public edge_softmax."""

from typing import Any

from torch import Tensor

from ... import _backends, _fx, _torch
from ..._graph import intake
from ..._graph.edges import Edges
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
    return _apply(score, read_graph(intake.laid_out, score, graph, num_targets), num_targets)


@_torch.untraced_on_old_torch
def _apply(score: Tensor, edges: Edges, num_targets: int | None) -> Tensor:
    size, backend = edges.size or (None, num_targets), _backends.name_for(score.device)
    return ops.edge_softmax(by_head(score), edges.pairs, *size, backend)[0].view_as(score)
