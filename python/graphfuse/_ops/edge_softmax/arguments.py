"""The checks that edge_softmax, its reference and its op share."""

from collections.abc import Callable

from torch import Tensor

from ... import _checks
from ..._graph import intake
from ..._graph.edges import Edges

_NAMES = ("score", "num_targets")


def read_graph(
    read: Callable[[Tensor, object, intake.Need], Edges],
    score: Tensor,
    graph: object,
    num_targets: int | None,
) -> Edges:
    """`read` is one of `intake`'s."""
    _checks.floating("score", score)
    wanted = None if num_targets is None else _checks.count("num_targets", num_targets)
    intake.options_of(graph).check_unused("edge_softmax")
    edges = read(score, graph, intake.Need(None, wanted, _NAMES))
    if score.dim() == 0 or score.shape[0] != edges.pairs.shape[1]:
        count = edges.pairs.shape[1]
        raise ValueError(
            f"score must have shape [{count}] or [{count}, H], a row for each edge, got "
            f"{list(score.shape)}"
        )
    return edges


def by_head(score: Tensor) -> Tensor:
    return score[:, None] if score.dim() == 1 else score.flatten(1)
