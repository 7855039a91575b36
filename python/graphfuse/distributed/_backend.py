"""Back ends whose primitives span all ranks, so that the algorithms run on them unchanged."""

from typing import Any

import torch
from torch import Tensor

from .. import _memory
from .._primitives import Backend, DotsWith, Groups, MomentsOf, Norm, Operator, StepResult
from ._ranks import Ranks
from ._shard import Shard

# A halo can be many times a rank's own rows, so it travels in slabs of columns. A slab is large
# enough to hide a collective's latency, and its rows are whole GPU cache lines.
SLAB_BYTES = 16 << 20
LINE_BYTES = 128


class AcrossRanks:
    """`local`, with every reduction over nodes taken over all ranks.

    A rank that `is_empty` runs on a phantom row, which counts for nothing.
    """

    def __init__(self, local: Backend, ranks: Ranks, is_empty: bool) -> None:
        self._local, self._ranks, self._is_empty = local, ranks, is_empty

    def __getattr__(self, name: str) -> Any:
        """The primitives that work row by row need no other rank."""
        if name not in ("moments", "row_dots", "affine", "forward_affine", "backward_affine"):
            raise AttributeError(f"{name} has no distributed form")
        return getattr(self._local, name)

    def _gather(self, part: Tensor) -> Tensor:
        return self._ranks.gather(torch.zeros_like(part) if self._is_empty else part)

    def summarize(self, moments: Tensor, groups: Groups) -> Tensor:
        totals, peaks, ties, rows = self._gather(self._local.summarize(moments, groups)).unbind(2)
        peak = peaks.amax(0)
        return torch.stack([totals.sum(0), peak, (ties * (peaks == peak)).sum(0), rows.sum(0)], 1)

    def summarize_grad(self, norm: Norm, affine: Tensor, dots: Tensor) -> Tensor:
        # Given the global summary in `norm`, both gradients are sums over rows.
        return self._gather(self._local.summarize_grad(norm, affine, dots)).sum(0)

    def column_sums(
        self, x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None
    ) -> Tensor:
        return self._gather(self._local.column_sums(x, weights, groups, affine)).sum(0)


class OnShard(AcrossRanks):
    """Adds `step`, for operators on the shard's inner edges.

    What arrives over the crossing edges is summed first and enters the local step as its H, so the
    epilogue sees finished rows, and no matrix that outlives a step has rows for the halo.
    """

    def __init__(self, local: Backend, shard: Shard) -> None:
        super().__init__(local, shard.ranks, shard.num_rows == 0)
        self._shard = shard

    def step(
        self,
        operator: Operator,
        z: Tensor,
        *,
        affine: Tensor | None = None,
        sums: Tensor | None = None,
        h: Tensor | None = None,
        h_gain: float = 1.0,
        epilogue: MomentsOf | DotsWith | None = None,
        out: Tensor | None = None,
    ) -> StepResult:
        crossing = self._shard.crossing_operator(operator.row_scale.dtype, operator.gain)
        arrived = _memory.empty(z, z.shape)
        lines = max(SLAB_BYTES // (self._shard.largest_buffer_rows * LINE_BYTES), 1)
        width = lines * LINE_BYTES // z.element_size()
        for slab, result in zip(z.split(width, 1), arrived.split(width, 1), strict=True):
            if operator.transposed:
                assert affine is None, "backward passes never normalise on load"
                result.copy_(self._push(crossing.transpose(), slab))
            else:
                result.copy_(self._pull(crossing, slab, affine))
        if h is not None:
            arrived.add_(h, alpha=h_gain)
        if isinstance(epilogue, MomentsOf):
            epilogue = MomentsOf(epilogue.eps)  # its column sums would cover this rank only
        return self._local.step(
            operator, z, affine=affine, sums=sums, h=arrived, epilogue=epilogue, out=out
        )

    def _pull(self, crossing: Operator, z: Tensor, affine: Tensor | None) -> Tensor:
        """Fetch the halo's rows, and gather from them."""
        shard = self._shard
        shared = z.index_select(0, shard.shared_rows)
        if affine is not None and len(shared):
            shared = self._local.affine(shared, affine.index_select(1, shard.shared_rows))
        halo = self._padded(z, shard.num_halo)
        shard.fetch(shared, out=halo[: shard.num_halo])
        del shared
        return self._local.step(crossing, halo).out[: len(z)]

    def _push(self, crossing: Operator, z: Tensor) -> Tensor:
        """Sum this rank's share of each halo row, and send it to the row's owner."""
        own = self._padded(z, len(z))
        own[: len(z)] = z
        partial_sums = self._local.step(crossing, own).out[: self._shard.num_halo]
        arrived = own[: len(z)].zero_()
        self._shard.add_at_owners(partial_sums, arrived)
        return arrived

    def _padded(self, like: Tensor, rows: int) -> Tensor:
        """An input for the crossing operator, whose first `rows` rows are still to be written."""
        matrix = _memory.empty(like, (self._shard.crossing.structure.num_nodes, like.shape[1]))
        matrix[rows:] = 0
        return matrix
