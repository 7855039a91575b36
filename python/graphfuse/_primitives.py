"""The contract between the algorithms and a back end.

N nodes, D features, E edges, G groups. Feature matrices are contiguous [N, D] with N, D >= 1, in
any storage dtype. Per-node vectors are contiguous, in `compute_dtype` of that storage. Primitives
never write to an input unless they say so, and give the same bits on every run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def compute_dtype(storage: torch.dtype) -> torch.dtype:
    """The dtype of sums and statistics."""
    return torch.float64 if storage == torch.float64 else torch.float32


def total_dtype(device: torch.device) -> torch.dtype:
    """The dtype of degrees and of sums over all nodes."""
    return torch.float32 if device.type == "mps" else torch.float64


class Memo(dict[Hashable, Any]):
    """Derived data, built on first use.

    No lock, so a fork cannot inherit a held one: racing threads build equal values and keep one.
    """

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        return self[key] if key in self else self.setdefault(key, build())


class Structure:
    """Validated edges: int32 [2, E], row 0 the source. Back ends keep their layouts in `memo`."""

    def __init__(self, edges: Tensor, num_nodes: int) -> None:
        self.edges = edges
        self.num_nodes = num_nodes
        self.memo = Memo()


class Adjacency:
    """The matrix A[target, source] = weight. `memo` holds whatever depends on the weights."""

    def __init__(
        self, structure: Structure, weight: Tensor | None = None, memo: Memo | None = None
    ) -> None:
        self.structure = structure
        self.weight = weight  # [E] in the order of the edges, float32 or float64; None for ones
        if memo is None:
            memo = structure.memo if weight is None else Memo()
        self.memo = memo


class Groups(NamedTuple):
    """The graph that each row belongs to."""

    ids: Tensor | None = None  # int64 [N] in [0, G), any order; None when all rows are one group
    size: int = 1  # G; a group may be empty


class Operator(NamedTuple):
    """M = gain * (diag(row_scale) A diag(col_scale) + diag(diagonal)) + left right^T.

    The rank-one term acts within each group. A zero in `diagonal` is no entry at all, so it must
    not spread a NaN. `diagonal` is zero wherever `col_scale` is.
    """

    adjacency: Adjacency
    transposed: bool  # use A^T; every other field already describes the matrix to apply
    gain: float
    row_scale: Tensor
    col_scale: Tensor
    diagonal: Tensor
    left: Tensor | None = None
    right: Tensor | None = None
    groups: Groups = Groups()

    def transpose(self) -> Operator:
        return self._replace(
            transposed=not self.transposed,
            row_scale=self.col_scale,
            col_scale=self.row_scale,
            left=self.right,
            right=self.left,
        )


class NormOptions(NamedTuple):
    e: float
    gamma: float
    eps: float
    shift: bool


class Norm(NamedTuple):
    """All that one application of ResNorm knows once the statistics are in."""

    options: NormOptions
    groups: Groups
    moments: Tensor  # [2, N]: mean m, NStd s
    summary: Tensor  # [G, 4] in total_dtype: sum of s, max of s, rows at that max, rows


class MomentsOf(NamedTuple):
    """Epilogue of a step: `Backend.moments` of the result as it is stored."""

    eps: float
    power: float | None = None  # also wanted: sum_i (out_i - m_i) / s_i^power


class DotsWith(NamedTuple):
    """Epilogue of a step: `Backend.row_dots` of the result as it is stored."""

    x: Tensor
    mean: Tensor


class StepResult(NamedTuple):
    out: Tensor
    stats: Tensor | None = None  # from the epilogue
    # [1, D], for `MomentsOf.power`. None where rows were too wide to be seen whole.
    centered_sums: Tensor | None = None


class Backend(Protocol):
    """An affine map is [3, N] = (center, scale, offset): x_i -> (x_i - center) * scale + offset."""

    def check_device(self, device: torch.device) -> None:
        """Raise RuntimeError, saying why, unless this back end can run on `device`."""

    def prepare(self, structure: Structure) -> None:
        """Do now whatever would otherwise make a later call wait for the device."""

    def degrees(self, adjacency: Adjacency) -> Tensor:
        """[N] in total_dtype: the row sums of A."""

    def iterate(
        self, operator: Operator, x: Tensor, coefficients: Sequence[float], eps: float | None
    ) -> StepResult:
        """sum_k coefficients[k] M^k x by Horner's rule, for K >= 1 steps and one group.

        A zero coefficient adds nothing, not even a NaN. With `eps`, `stats` holds the moments.
        """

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
        """M affine(z) + h_gain * h, written to `out` if given (which aliases no input).

        `sums` is given exactly when M has a rank-one term: `column_sums` of affine(z) by `right`.
        """

    def column_sums(
        self, x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None
    ) -> Tensor:
        """[G, D] in compute_dtype: sum_i weights_i * affine(x)_i over each group."""

    def edge_dots(self, edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
        """[E] in compute_dtype: <at_target[target], at_source[source]> for each edge."""

    def dropout_scales(
        self, seed: Tensor, stream: int, count: int, p: float, dtype: torch.dtype
    ) -> Tensor:
        """[count]: 0 with probability p, else 1 / (1 - p). The same hash on every back end."""

    def moments(self, x: Tensor, eps: float) -> Tensor:
        """[2, N]: mean and NStd. A constant row's mean is exact, and equal rows tie exactly."""

    def row_dots(self, grad: Tensor, x: Tensor, mean: Tensor) -> Tensor:
        """[3, N]: the sums over a row of grad, of grad * (x - mean), and of x - mean.

        The last is what rounding the mean left over. It matters where the mean dwarfs the NStd.
        """

    def affine(
        self,
        x: Tensor,
        affine: Tensor,
        *,
        grad: Tensor | None = None,
        grad_scale: Tensor | None = None,
        total: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """affine(x) + grad_scale * grad, written to `out` if given (which may be `grad`).

        The result is also added in place to `total`, an [N, D] matrix in compute_dtype.
        """

    def summarize(self, moments: Tensor, groups: Groups) -> Tensor:
        """`Norm.summary`. A NaN wins the max; an empty group is all zeros."""

    def forward_affine(self, norm: Norm) -> Tensor:
        """The affine map that is ResNorm."""

    def summarize_grad(self, norm: Norm, affine: Tensor, dots: Tensor) -> Tensor:
        """[G, 2] in total_dtype: the gradient in avg(s) and in max(s)."""

    def backward_affine(
        self, norm: Norm, affine: Tensor, dots: Tensor, shared: Tensor, width: int
    ) -> Tensor:
        """The map B with dx = B(x) + scale * grad, given `shared` from `summarize_grad`."""
