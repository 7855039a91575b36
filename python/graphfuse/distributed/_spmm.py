"""A sum or a mean over the neighbours of one rank's rows."""

import torch
from torch import Tensor

from .._core.tensors import compute_dtype
from .._graph.structure import Adjacency, graph_kernels
from .._ops.spmm.op import Aggregation
from ._propagate import slab_width
from ._shard import Shard


class ShardAggregation(Aggregation):
    """The inner and the crossing edges are summed apart, so 16-bit rows are widened for both."""

    spans_ranks = True

    def __init__(self, backend: str, shard: Shard, reduce: str, dtype: torch.dtype) -> None:
        super().__init__(backend, shard.inner, "sum", dtype)
        self._shard, self._dtype = shard, compute_dtype(dtype)
        if reduce == "mean":
            degrees = graph_kernels[backend].degrees
            counts = [degrees(Adjacency.of(one.structure)) for one in (shard.inner, shard.crossing)]
            self.scale = (counts[0] + counts[1]).to(self._dtype).clamp_min_(1).reciprocal_()

    def add_up(self, x: Tensor, transposed: bool) -> Tensor:
        shard, wide = self._shard, x.to(self._dtype)
        out, width = super().add_up(wide, transposed), slab_width(shard, wide)
        for slab, result in zip(wide.split(width, 1), out.split(width, 1), strict=True):
            if transposed:  # sum this rank's share of each halo row, for the row's owner
                shard.halo.add_back(self._cross(slab.contiguous(), True), result)
            else:
                result += self._cross(shard.halo.send(slab.index_select(0, shard.halo.rows)), False)
        return out.to(x.dtype)

    def _cross(self, x: Tensor, transposed: bool) -> Tensor:
        crossing = self._shard.crossing
        if self._shard.num_halo == 0:
            return x.new_zeros(0 if transposed else crossing.structure.size[1], x.shape[1])
        return self.kernels.add_up(crossing, transposed, x, self.scale)
