"""`edge_softmax`."""

import torch
from torch import Tensor

from ..._core import backends, checks, compat
from ..._core.public import leaf, public
from ..._graph import intake
from ..._graph.structure import Edges
from . import op, spec


@public()
@leaf
def edge_softmax(score: Tensor, graph: object, *, num_targets: int | None = None) -> Tensor:
    """The softmax of `score` over each target's edges. With `spmm`, it makes any attention.

    A score of -inf masks its edge: it gets the weight 0, even if all of its target's edges do.

    Args:
        score: [E] or [E, H], in the order of the edges. The result is like it.
        graph: a Graph, or anything that Graph accepts. It has no weights but the scores.
        num_targets: T, if `graph` does not state it. The ids are checked against it.

    >>> gf.edge_softmax(torch.zeros(3), torch.tensor([[0, 1, 2], [0, 1, 0]]))
    tensor([0.5000, 1.0000, 0.5000])
    """
    checks.floating("score", score)
    num_targets = None if num_targets is None else checks.count("num_targets", num_targets)
    intake.options_of(graph).check_unused("edge_softmax")
    edges = intake.edges_for(score, graph, intake.Need(None, num_targets, ("score", "num_targets")))
    op.check_rows(score, edges.pairs)
    if not _are_the_scores(edges.weight, score):
        intake.check_unweighted("edge_softmax", edges, ", and add their logarithm to the scores")
    if score.dim() == 2:
        return _apply(score, edges, num_targets)
    by_head = score.unsqueeze(1) if score.dim() == 1 else score.flatten(1)
    return _apply(by_head, edges, num_targets).view_as(score)


def _are_the_scores(weight: Tensor | None, score: Tensor) -> bool:
    """As in `edge_softmax(matrix.values(), matrix)`."""
    if weight is None or weight is score or compat.is_traced(score):
        return weight is score
    return torch.equal(weight.to(score.dtype), score.flatten())


@compat.untraced_on_old_torch
def _apply(score: Tensor, edges: Edges, num_targets: int | None) -> Tensor:
    S, T = edges.size or (None, num_targets)
    if (backend := backends.name_for(score.device)) == backends.REFERENCE:
        return spec.formula(score, edges.pairs[1], T)
    return op.edge_softmax(
        op.Arguments(score, edges.pairs, S, T, backend), edges.unweighted_layout
    )[0]
