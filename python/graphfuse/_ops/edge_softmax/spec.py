"""edge_softmax: its formula, and what a back end does."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ..._core.backends import Switch
from ..._core.tensors import compute_dtype
from ..._graph.structure import Adjacency


def formula(score: Tensor, targets: Tensor, num_targets: int | None) -> Tensor:
    """For scores of shape [E, H]."""
    rows: Any = num_targets
    if num_targets is None:  # a traced number, which only a tensor can hold
        rows = torch.cat([targets, targets.new_zeros(1)]).max() + 1
    wide = score.to(compute_dtype(score.dtype))
    index = targets.long()[:, None].expand_as(wide)
    zeros = wide.new_zeros(rows, wide.shape[1])
    peaks = (zeros + torch.finfo(wide.dtype).min).scatter_reduce(0, index, wide.detach(), "amax")
    powers = (wide - peaks.gather(0, index)).exp()
    sums = zeros.scatter_add(0, index, powers).gather(0, index)
    return (powers / sums.masked_fill(sums == 0, 1)).to(score.dtype)


class EdgeSoftmaxKernels(Protocol):
    def softmax(self, adjacency: Adjacency, score: Tensor, grad: Tensor | None) -> Tensor:
        """The weights p, or given `grad`, p (grad - the sum of p grad over the target's edges).

        All are contiguous [E, H] in one dtype, in the order of the edges. A score of -inf has
        p = 0, even if all of a target's are.
        """


edge_softmax_kernels: Switch[EdgeSoftmaxKernels] = Switch(__name__)
