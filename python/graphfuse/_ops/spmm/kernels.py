"""What a back end does for spmm.

Matrices are contiguous, [nodes, D]. Weights of shape [E, H] cut the D columns into H heads.
"""

import functools
from typing import NamedTuple, Protocol

from torch import Tensor

from ..._graph.structure import Adjacency


class Maxima(NamedTuple):
    """What the gradient of a maximum needs. A minimum is -max(-messages), with `sign` -1.

    Backward forms each message again, as (sign * x_j) * w_ij in compute_dtype. It is a tie unless
    it lies below the peak, so all messages have a part in a NaN.
    """

    sign: float
    peaks: Tensor  # [T, D] in compute_dtype, as forward compared them


class SpmmKernels(Protocol):
    def add_up(
        self, adjacency: Adjacency, transposed: bool, x: Tensor, scale: Tensor | None
    ) -> Tensor:
        """M x or M^T x, with M = diag(scale) A and `scale` [T] in compute_dtype."""

    def maximum(
        self, adjacency: Adjacency, x: Tensor, sign: float, keep: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """sign * peaks; and with `keep` the peaks, and the count of ties (NaN for a NaN peak)."""

    def maximum_gradient(
        self, adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima
    ) -> Tensor:
        """Like x: sum_i w_ij shares_i over the ties, with `shares` [T, D] in compute_dtype."""

    def weight_gradient(
        self, adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima | None
    ) -> Tensor:
        """[E, H] in compute_dtype: <shares_i, x_j> within a head; with `maxima`, over the ties."""


def count_heads(adjacency: Adjacency) -> int:
    weight = adjacency.weight
    return 1 if weight is None or weight.dim() == 1 else weight.shape[1]


@functools.cache
def spmm_kernels(backend: str) -> SpmmKernels:
    if backend == "cpp":
        from . import cpp

        return cpp
    if backend == "triton":
        from graphfuse_triton import spmm

        return spmm
    from . import plain

    return plain
