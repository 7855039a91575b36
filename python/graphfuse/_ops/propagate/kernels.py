"""What a back end does for a propagation. The conventions are those of norm/kernels.py."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..._graph.groups import ONE_GROUP, Groups
from ..._graph.structure import Adjacency

Result = tuple[Tensor, Tensor | None]  # a matrix, and its moments if `eps` was given


class Operator(NamedTuple):
    """M = gain * (diag(row_scale) A diag(col_scale) + diag(diagonal)) + left right^T.

    Only a square M has the last two terms. The rank-one term acts within each group. A zero in
    `diagonal` is no entry at all, so it must not spread a NaN, and it is zero where `col_scale` is.
    """

    adjacency: Adjacency
    transposed: bool  # use A^T; every other field already describes the matrix to apply
    gain: float
    row_scale: Tensor
    col_scale: Tensor
    diagonal: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None
    groups: Groups = ONE_GROUP

    def transpose(self) -> Operator:
        adjacency, transposed, gain, row, col, diagonal, left, right, groups = self
        return Operator(adjacency, not transposed, gain, col, row, diagonal, right, left, groups)


class Step(NamedTuple):
    """out = M affine(z) + h_gain * h, and what to take from each row of `out` as it is stored."""

    z: Tensor
    out: Tensor  # aliases no input
    affine: Tensor | None = None
    sums: Tensor | None = None  # exactly if M has a rank-one term: `column_sums` of affine(z)
    h: Tensor | None = None
    h_gain: float = 1.0
    eps: float | None = None  # take the moments m and s
    power: float | None = None  # and the centered sums, sum_i (out_i - m_i) / s_i^power
    dot_x: Tensor | None = None  # or take `row_dots` with this matrix,
    dot_moments: Tensor | None = None  # which has these moments


class PropagateKernels(Protocol):
    def step(self, operator: Operator, step: Step) -> tuple[Tensor | None, Tensor | None]:
        """The moments or dots, and the [1, D] centered sums where it suits the back end."""

    def plan(
        self, operator: Operator, coefficients: Sequence[float], eps: float | None, like: Tensor
    ) -> Callable[[Tensor], Result]:
        """x -> sum_k coefficients[k] M^k x, for K >= 1, one group, and x shaped and typed `like`.

        A zero coefficient adds nothing, not even a NaN.
        """

    def column_sums(
        self, x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None
    ) -> Tensor:
        """[G, D] in compute_dtype: sum_i weights_i * affine(x)_i over each group."""

    def edge_dots(self, edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
        """[E] in compute_dtype: <at_target[target], at_source[source]> for each edge."""


@functools.cache
def propagate_kernels(backend: str) -> PropagateKernels:
    if backend == "cpp":
        from . import cpp

        return cpp
    if backend == "triton":
        from graphfuse_triton import propagate

        return propagate
    from . import plain

    return plain
