"""What a back end does for ResNorm.

N nodes, D features, G groups. Matrices are contiguous [N, D] with N, D >= 1, in any storage dtype.
Tables are contiguous, in its `compute_dtype`. An affine map is a [3, N] table (center, scale,
offset): x_i -> (x_i - center) * scale + offset. Kernels give the same bits on every run.
"""

import functools
from typing import NamedTuple, Protocol

from torch import Tensor

from ... import _checks
from ..._graph.groups import Groups


class NormOptions(NamedTuple):
    e: float
    gamma: float
    eps: float
    shift: bool

    @staticmethod
    def of(e: float, gamma: float, eps: float, shift: bool) -> "NormOptions":
        e, gamma = _checks.fraction("e", e), _checks.fraction("gamma", gamma)
        return NormOptions(e, gamma, _checks.non_negative("eps", eps), bool(shift))


class Norm(NamedTuple):
    """All that one application of ResNorm knows once the statistics are in."""

    options: NormOptions
    groups: Groups
    moments: Tensor  # [2, N]: mean m, NStd s
    summary: Tensor  # [G, 4] in total_dtype: sum of s, max of s, rows at that max, rows
    affine: Tensor  # the map that is ResNorm


class NormKernels(Protocol):
    def moments(self, x: Tensor, eps: float) -> Tensor:
        """`Norm.moments`. A constant row's mean is exact, and equal rows tie exactly."""

    def summarize(self, moments: Tensor, groups: Groups) -> Tensor:
        """`Norm.summary`. A NaN wins the max; an empty group is all zeros."""

    def forward_affine(
        self, options: NormOptions, groups: Groups, moments: Tensor, summary: Tensor | None = None
    ) -> Norm:
        """Without a `summary`, it takes its own."""

    def row_dots(self, grad: Tensor, x: Tensor, moments: Tensor) -> Tensor:
        """[3, N]: the sums over a row of grad, of grad * (x - mean), and of x - mean.

        The last is what rounding the mean left over. It matters where the mean dwarfs the NStd.
        """

    def summarize_grad(self, norm: Norm, dots: Tensor) -> Tensor:
        """[G, 2] in total_dtype: the gradient in avg(s) and in max(s)."""

    def backward_affine(
        self, norm: Norm, dots: Tensor, width: int, shared: Tensor | None = None
    ) -> Tensor:
        """The map B with dx = B(x) + scale * grad. `shared` is by default `summarize_grad`."""

    def affine(
        self,
        x: Tensor,
        affine: Tensor,
        out: Tensor,
        grad: Tensor | None = None,
        grad_scale: Tensor | None = None,
        total: Tensor | None = None,
    ) -> None:
        """out = affine(x) + grad_scale * grad, and total += that. `out` may be x or `grad`."""


@functools.cache
def norm_kernels(backend: str) -> NormKernels:
    if backend == "cpp":
        from . import cpp

        return cpp
    if backend == "triton":
        from graphfuse_triton import norm

        return norm
    from . import plain

    return plain
