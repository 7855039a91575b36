"""`EdgeSoftmaxKernels` in plain PyTorch, for devices that have no kernels of their own."""

import torch
from torch import Tensor

from ..._core.tensors import compute_dtype
from ..._graph.plain import sum_by_row
from ..._graph.structure import Adjacency, Structure


def exponentials(structure: Structure, score: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(score - peak) as [E, H]; and as [T, H] the peaks, and one over the sums or else 0."""
    targets = structure.edges[1].long()
    peaks = score.new_full((structure.size[1], score.shape[1]), torch.finfo(score.dtype).min)
    peaks.scatter_reduce_(0, targets[:, None].expand_as(score), score, "amax")
    sums = sum_by_row(structure, False, powers := (score - peaks[targets]).exp_())
    return powers, peaks, sums.reciprocal().masked_fill_(sums == 0, 0)


def softmax(adjacency: Adjacency, score: Tensor, grad: Tensor | None) -> Tensor:
    structure, targets = adjacency.structure, adjacency.structure.edges[1]
    out, _, inverses = exponentials(structure, score.to(compute_dtype(score.dtype)))
    out *= inverses[targets]
    if grad is not None:
        out *= grad - sum_by_row(structure, False, out * grad)[targets]
    return out.to(score.dtype)
