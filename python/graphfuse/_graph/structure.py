"""A validated graph of S sources and T targets, as the kernels see it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .memo import Memo, memo_for

Size = tuple[int, int]  # (S, T)
Bounds = tuple[int | None, int | None]  # a Size of which only the ids can tell a part

# On a CPU, clustering costs about as much as it saves over so many `Structure.passes`.
PASSES_BEFORE_CLUSTERING = 32


def count_passes(x: Tensor, steps: int = 1) -> int:
    """What so many gathers of the rows of x add to `Structure.passes`."""
    return steps * -(-x.shape[1] * x.element_size() // 128)


class Structure:
    """Which edges there are. Back ends keep their layouts in `memo`."""

    def __init__(self, edges: Tensor, size: Size, loops: Tensor | None = None) -> None:
        self.edges = edges  # int32 [2, E], row 0 the source
        self.size = size
        self.loops = loops  # if S = T and there are any: the ids of the edges i -> i, ascending
        self.memo = memo_for(edges, loops)
        # On the CPU, how often 128 bytes have been gathered along every edge: of A, and of its
        # transpose. It tells which further work on the graph would be small beside that.
        self.passes = [0, 0]

    def ends(self, transposed: bool) -> tuple[Tensor, Tensor, int, int]:
        """Of A or its transpose: each entry's column and row, and the count of columns and rows."""
        (sources, targets), (S, T) = self.edges.unbind(), self.size
        return (targets, sources, T, S) if transposed else (sources, targets, S, T)


@dataclass(eq=False)
class Adjacency:
    """The T x S matrix A[target, source] = weight."""

    structure: Structure
    weight: Tensor | None  # [E], or [E, H] with heads, in float32 or float64; None for ones
    memo: Memo  # for whatever depends on the weights
    last_call: Any = None  # an op's own; it must not refer to this object, or that would be a cycle

    @staticmethod
    def of(structure: Structure, weight: Tensor | None = None) -> "Adjacency":
        return Adjacency(structure, weight, structure.memo if weight is None else memo_for(weight))
