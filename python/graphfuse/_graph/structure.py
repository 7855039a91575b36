"""The forms that a graph takes below the public Graph, and what a back end does to build one."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._core.backends import Switch
from .memo import Memo, memo_for
from .options import Rule

Size = tuple[int, int]  # (S, T)
Bounds = tuple[int | None, int | None]  # a Size of which only the ids can tell a part

# On a CPU, clustering costs about as much as it saves over so many `Structure.passes`.
PASSES_BEFORE_CLUSTERING = 32


def count_passes(x: Tensor, steps: int = 1) -> int:
    """What so many gathers of the rows of x add to `Structure.passes`."""
    return steps * -(-x.shape[1] * x.element_size() // 128)


class Structure:
    """Valid edges from S sources to T targets. Back ends keep their layouts in `memo`."""

    def __init__(self, edges: Tensor, size: Size, loops: Tensor | None = None) -> None:
        self.edges = edges  # int32 [2, E], row 0 the source
        self.size = size
        self.loops = loops  # if S = T and there are any: the ids of the edges i -> i, ascending
        self.memo = memo_for(edges, loops)
        # How often the CPU has gathered 128 bytes along every edge, of A and of its transpose.
        # The count tells when a better layout would repay its cost.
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
    # What an op prepared for its last call, under a key. It must not refer back to this object.
    last_call: tuple[object, object] | None = None

    @staticmethod
    def of(structure: Structure, weight: Tensor | None = None) -> "Adjacency":
        return Adjacency(structure, weight, structure.memo if weight is None else memo_for(weight))


Layout = Adjacency | Structure | None  # as much of a graph as is laid out already


class Edges(NamedTuple):
    """A graph argument, in the one form that every op takes.

    Without a `layout` the tensors may be the user's own, and nobody has checked the ids.
    """

    pairs: Tensor  # [2, E], row 0 the source
    weight: Tensor | None = None  # [E], or [E, H] with heads
    size: Size | None = None  # None where only the ids can tell
    layout: Layout = None  # a Structure if the weights are not in it
    rule: Rule = Rule()  # which only a propagation applies

    @staticmethod
    def of(adjacency: Adjacency, weight: Tensor | None = None) -> "Edges":
        """`weight` is the adjacency's own, where that is still attached to autograd."""
        structure, weight = adjacency.structure, adjacency.weight if weight is None else weight
        return Edges(structure.edges, weight, structure.size, adjacency)

    @property
    def structure(self) -> Structure | None:
        return self.layout.structure if isinstance(self.layout, Adjacency) else self.layout

    @property
    def unweighted_layout(self) -> Layout:
        return self.layout if self.weight is None else self.structure

    def with_weight(self, weight: Tensor | None) -> "Edges":
        return Edges(self.pairs, weight, self.size, self.structure, self.rule)


class GraphKernels(Protocol):
    def copy_edges(self, index: Tensor, size: Size | None) -> Structure:
        """A checked copy. By default the size is one more than the largest id."""

    def prepare(self, structure: Structure) -> None:
        """Do now whatever would otherwise make a later call wait for the device."""

    def degrees(self, adjacency: Adjacency) -> Tensor:
        """[T] in total_dtype: the row sums of A."""

    def inverse_counts(self, structure: Structure, dtype: torch.dtype) -> Tensor:
        """[T]: one over each target's count of edges, or 1 if it has none."""


graph_kernels: Switch[GraphKernels] = Switch(__name__)
