"""A graph argument, in the one form that every op takes."""

from typing import NamedTuple

from torch import Tensor

from .options import Rule
from .structure import Adjacency, Size


class Edges(NamedTuple):
    """Without an `adjacency` these may be the user's own tensors, whose ids nobody has checked."""

    pairs: Tensor  # [2, E], row 0 the source
    weight: Tensor | None = None  # [E], or [E, H] with heads
    size: Size | None = None  # None where only the ids can tell
    adjacency: Adjacency | None = None  # its layouts live for as long as it does
    rule: Rule = Rule()  # which only a propagation applies

    @staticmethod
    def of(adjacency: Adjacency, weight: Tensor | None = None) -> "Edges":
        """`weight` is the adjacency's own, where that is still attached to autograd."""
        structure, weight = adjacency.structure, adjacency.weight if weight is None else weight
        return Edges(structure.edges, weight, structure.size, adjacency)

    def learns_weight(self) -> bool:
        return self.weight is not None and self.weight.requires_grad
