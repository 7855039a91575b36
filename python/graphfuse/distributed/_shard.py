"""One rank's rows of the normalised adjacency, and the rows it trades with other ranks.

A rank owns n nodes and the edges that end at them. Those that also start there are `inner`. The
others are `crossing`, and their sources are the rank's halo. An empty shard gets a phantom node.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import backends
from .._core.ranks import Ranks
from .._graph import snapshots
from .._graph.memo import memo_for
from .._graph.normalization import Normalized, scales
from .._graph.options import Rule
from .._graph.structure import Adjacency, Edges, graph_kernels
from .._ops.propagate.spec import Operator
from ._partition import count_by_owner
from ._route import Route


class Shard:
    """Built by all ranks together, each from the edges that end at its nodes, in global ids."""

    def __init__(
        self,
        ranks: Ranks,
        index: Tensor,
        weight: Tensor | None,
        boundaries: Sequence[int],
        rule: Rule,
    ) -> None:
        self.ranks, self.rule, self.device = ranks, rule, index.device
        start, stop = boundaries[ranks.rank : ranks.rank + 2]
        self.num_rows, self.num_edges = stop - start, index.shape[1]
        self._memo = memo_for(index)
        with ranks.together():
            halo = self._split(index, weight, start, stop)
            degrees = graph_kernels[backends.name_for(self.device)].degrees
            degree = degrees(self.inner) + degrees(self.crossing)
            self._scales = scales(self.inner, degree, rule, degree.dtype, wait=True)
        self.num_halo = len(halo)

        received, sent = ranks.swap_counts(count_by_owner(halo, boundaries))
        wanted = ranks.exchange(halo, received, sent)
        self.halo = Route(ranks, wanted.long() - start, self.num_rows, sent, received)
        _, col_scale, _, inverse_degree = self._scales
        self._halo_scale = self.halo.send(col_scale[self.halo.rows])
        self.largest_inverse_degree = ranks.gather(inverse_degree.amax(0, True)).amax().cpu()
        buffer_rows = max(*self.crossing.structure.size, len(wanted))
        self.largest_buffer_rows = max(ranks.gather_objects(buffer_rows))

    def _split(self, index: Tensor, weight: Tensor | None, start: int, stop: int) -> Tensor:
        """Lay out `inner` and `crossing`, and return the halo's global ids, ascending."""

        def adjacency(chosen: Tensor, sources: Tensor, num_sources: int) -> Adjacency:
            edges = torch.stack([sources, index[1, chosen] - start])
            structure = snapshots.take_structure(edges, (num_sources, rows))
            return Adjacency.of(structure, None if weight is None else weight[chosen])

        is_inner, rows = (index[0] >= start) & (index[0] < stop), max(stop - start, 1)
        self._is_inner = is_inner
        self.inner = adjacency(is_inner, index[0, is_inner] - start, rows)
        halo, positions = index[0, ~is_inner].unique(return_inverse=True)
        self.crossing = adjacency(~is_inner, positions.int(), len(halo))
        return halo

    def matrix(self, dtype: torch.dtype) -> Normalized:
        """The block of P between this rank's own nodes."""
        vectors = self._memo.remember(("inner", dtype), lambda: self._scales.to(dtype).unbind())
        return Normalized(self.inner, self.rule.normalization, None, *vectors)

    def crossing_operator(self, dtype: torch.dtype, gain: float) -> Operator:
        """`gain` times the block of P from the halo to this rank's own nodes."""
        col_scale = self._memo.remember(("halo", dtype), lambda: self._halo_scale.to(dtype))
        return Operator(self.crossing, False, gain, self.matrix(dtype).row_scale, col_scale)

    def with_halo(self) -> Edges:
        """The edges in the order of their arrival. The sources are the own nodes, then the halo."""

        @torch.inference_mode(False)  # the edges may be used for training later
        def build() -> Edges:
            pairs = self.inner.structure.edges.new_empty(2, self.num_edges)
            pairs[:, self._is_inner] = self.inner.structure.edges
            pairs[:, ~self._is_inner] = self.crossing.structure.edges
            pairs[0].add_(~self._is_inner, alpha=self.num_rows)
            size = self.num_rows + self.num_halo, self.num_rows
            return Edges.of(Adjacency.of(snapshots.take_structure(pairs, size)))

        return self._memo.remember("with halo", build)
