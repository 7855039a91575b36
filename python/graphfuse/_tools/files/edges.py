"""The edges that a file holds, and the limit on its nodes, which docs/limits.md states."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

import graphfuse as gf

if TYPE_CHECKING:
    from scipy.sparse import sparray

_NODES_IN_ANY_FILE = 2**22
_NODES_PER_ENTRY = 100


class Reading(NamedTuple):
    """What the user says of a file, where the file cannot tell. None leaves it to the file."""

    header: bool | None = None
    columns: tuple[str, ...] | None = None
    bipartite: bool = False
    directed: bool | None = None


class FileEdges(NamedTuple):
    pairs: Tensor  # [2, E], row 0 the source
    weight: Tensor | None = None
    stated_nodes: int | None = None
    undirected: Tensor | bool = False  # which edges stand for both directions, as the file has it
    ids: np.ndarray | None = None  # the file's name for each node, unless that is its number
    is_bipartite: bool = False  # then a source and a target with one id were numbered apart
    notes: tuple[str, ...] = ()  # what was assumed

    @staticmethod
    def of_matrix(matrix: "sparray") -> "FileEdges":
        """An edge for each nonzero, as in a Graph."""
        num_edges = gf.Graph(matrix, normalization=None).num_edges  # SciPy trusts the ids
        if num_edges != (entries := matrix.tocoo()).nnz:
            entries = entries.tocsr()
            entries.eliminate_zeros()
            entries = entries.tocoo()
        pairs = torch.from_numpy(np.stack([entries.col, entries.row]))
        return FileEdges(pairs, torch.tensor(entries.data), matrix.shape[0])

    def has_reverse(self) -> Tensor:
        """For each edge. A loop is its own."""
        count, (source, target) = self.count_nodes(), self.pairs.long()
        return torch.isin(target * count + source, source * count + target)

    def mirrored(self, which: Tensor | bool) -> "FileEdges":
        """With the reverse of each such edge that lacks one."""
        if which is False:
            return self
        lacking = ~self.has_reverse() & which
        pairs = torch.cat([self.pairs, self.pairs[:, lacking].flip(0)], 1)
        weight = None if self.weight is None else torch.cat([self.weight, self.weight[lacking]])
        return self._replace(pairs=pairs, weight=weight, undirected=False)

    def count_nodes(self) -> int:
        """After checking the ids, and the form of the weights."""
        graph = gf.Graph(self.pairs, self.weight, num_nodes=self.stated_nodes, normalization=None)
        return graph.num_sources


def check_size(rows: int, columns: int, entries: int) -> None:
    """A few bytes of a file can ask for any number of nodes, each of which costs features."""
    if rows != columns:
        raise ValueError(
            f"a graph's matrix must be square, but this one is rectangular, {rows} x {columns}"
        )
    if rows == 0:
        raise ValueError("it has no nodes")
    if rows > (limit := max(_NODES_IN_ANY_FILE, _NODES_PER_ENTRY * entries)):
        raise ValueError(
            f"it has {rows:,} nodes, and the limit for {entries:,} entries is {limit:,}; "
            "correct the size, or number the nodes without gaps"
        )
