"""Propagation on one rank's rows, with kernels that reach the others."""

from typing import NoReturn

import torch
from torch import Tensor

from .._core import backends
from .._core.tensors import empty
from .._graph.groups import Groups
from .._ops.across_ranks import NormAcrossRanks
from .._ops.norm.spec import NormOptions, norm_kernels
from .._ops.propagate.recurrence import Recurrence
from .._ops.propagate.spec import Operator, Schedule, Step, propagate_kernels
from ._shard import Shard

# A halo can be many times a rank's own rows, so it travels in slabs of columns. A slab is large
# enough to hide a collective's latency, and its rows are whole GPU cache lines.
SLAB_BYTES = 16 << 20
LINE_BYTES = 128


def slab_width(shard: Shard, z: Tensor) -> int:
    lines = max(SLAB_BYTES // (shard.largest_buffer_rows * LINE_BYTES), 1)
    return lines * LINE_BYTES // z.element_size()


class ShardKernels:
    """`PropagateKernels` for operators on the shard's inner edges.

    What arrives over the crossing edges is summed first and enters the local step as its H, so the
    epilogue sees finished rows, and no matrix that outlives a step has rows for the halo.
    """

    def __init__(self, backend: str, shard: Shard) -> None:
        self._local, self._shard = propagate_kernels[backend], shard
        self.norm = NormAcrossRanks(norm_kernels[backend], shard.ranks, shard.num_rows == 0)
        self.edge_dots = self._local.edge_dots

    def plan(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("rows are exchanged between steps, so no one call can take them all")

    def column_sums(
        self, x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None
    ) -> Tensor:
        return self.norm.gather(self._local.column_sums(x, weights, groups, affine)).sum(0)

    def step(self, operator: Operator, step: Step) -> tuple[Tensor | None, Tensor | None]:
        shard, z, arrived = self._shard, step.z, empty(step.z)
        crossing = shard.crossing_operator(operator.row_scale.dtype, operator.gain)
        width = slab_width(shard, z)
        for slab, result in zip(z.split(width, 1), arrived.split(width, 1), strict=True):
            if operator.transposed:  # sum this rank's share of each halo row, for the row's owner
                shares = self._multiply(crossing.transpose(), slab.contiguous())
                shard.halo.add_back(shares, result.zero_())
            else:
                result.copy_(
                    self._multiply(crossing, shard.halo.send(self._shared(slab, step.affine)))
                )
        if step.h is not None:
            arrived.add_(step.h, alpha=step.h_gain)
        # Centered sums would cover this rank only.
        return self._local.step(operator, step._replace(h=arrived, h_gain=1.0, power=None))

    def _shared(self, z: Tensor, affine: Tensor | None) -> Tensor:
        rows = z.index_select(0, self._shard.halo.rows)
        if affine is not None and len(rows):
            self.norm.affine(rows, affine.index_select(1, self._shard.halo.rows), rows)
        return rows

    def _multiply(self, crossing: Operator, z: Tensor) -> Tensor:
        out = empty(z, len(crossing.row_scale), z.shape[1])
        if self._shard.num_halo == 0:
            return out.zero_()
        self._local.step(crossing, Step(z, out))
        return out


def sharded_recurrence(
    shard: Shard, schedule: Schedule, every_step: NormOptions | None, size: int, dtype: torch.dtype
) -> Recurrence:
    """A Schedule on one rank's rows. `size` counts the nodes of all ranks."""
    # Checked on the whole graph's smallest degree, so that all ranks reach one verdict.
    largest = shard.largest_inverse_degree.to(dtype)
    if largest * (schedule.repulsion or schedule.beta * size) > 1 and largest > 1:
        raise ValueError(
            "repulsion = beta * N must not exceed the smallest positive degree, "
            f"{1 / largest:.6g}, or the iteration diverges; lower it, or scale edge_weight up"
        )
    backend = backends.name_for(shard.device)
    recurrence = Recurrence(backend, shard.matrix(dtype), schedule, every_step, max(size, 1))
    recurrence.kernels = kernels = ShardKernels(backend, shard)
    recurrence.norm_kernels = kernels.norm
    recurrence.spans_ranks, recurrence.is_polynomial = True, False
    return recurrence
