"""ResNorm: its formula, and what a back end does.

N nodes, D features, G groups. Matrices are contiguous [N, D] with N, D >= 1, in any storage dtype.
Tables are contiguous, in its `compute_dtype`. An affine map is a [3, N] table (center, scale,
offset): x_i -> (x_i - center) * scale + offset. An `out` has the elements of x in any shape.
Kernels give the same bits on every run.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._core import checks
from ..._core.backends import Switch
from ..._core.tensors import compute_dtype
from ..._graph.groups import Groups
from ..dropout import spec as dropout
from ..dropout.spec import NO_EPILOGUE, Epilogue


class NormOptions(NamedTuple):
    e: float
    gamma: float
    eps: float
    shift: bool

    @staticmethod
    def of(e: float, gamma: float, eps: float, shift: bool) -> "NormOptions":
        e, gamma = checks.fraction("e", e), checks.fraction("gamma", gamma)
        return NormOptions(e, gamma, checks.non_negative("eps", eps), bool(shift))


def moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Mean and NStd, each [..., N, 1]."""
    x = x.to(compute_dtype(x.dtype))
    mean = x.mean(-1, keepdim=True)
    return mean, ((x - mean).square().mean(-1, keepdim=True) + eps).sqrt()


def formula(
    x: Tensor,
    batch: Tensor | None,
    size: int,
    options: NormOptions,
    fixed: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    e, gamma, eps, shift = options
    mean, nstd = moments(x, eps)
    if fixed is None:
        average, peak = (over_graph(nstd, batch, size, how) for how in ("mean", "amax"))
    else:
        average, peak = fixed.to(nstd.dtype)
    shifted = x - (1 - nstd / peak) * mean if shift else x
    return dropout.formula(shifted * average**gamma / nstd ** (e + gamma), epilogue).to(x.dtype)


def over_graph(x: Tensor, batch: Tensor | None, size: int, how: str) -> Tensor:
    """Reduce [..., N, C] over the nodes of each of `size` graphs, to broadcast against x."""
    if x.numel() == 0:
        return x
    if batch is None:
        return getattr(x, how)(-2, keepdim=True)
    index = batch.long()[:, None].expand_as(x)
    table = x.new_zeros(*x.shape[:-2], size, x.shape[-1])
    if how == "amax":  # not include_self=False, and no "mean": ONNX has neither
        return (table - torch.inf).scatter_reduce(-2, index, x, how).gather(-2, index)
    sums = table.scatter_add(-2, index, x).gather(-2, index)
    if how == "sum":
        return sums
    return sums / over_graph(torch.ones_like(x[..., :1]), batch, size, "sum")


class Norm(NamedTuple):
    """All that one application of ResNorm knows once the statistics are in."""

    options: NormOptions
    groups: Groups
    moments: Tensor  # [2, N]: mean m, NStd s
    summary: Tensor  # [G, 4] in total_dtype: sum of s, max of s, rows at that max, rows
    affine: Tensor  # the map that is ResNorm
    epilogue: Epilogue = NO_EPILOGUE  # what follows it


class Known(NamedTuple):
    """The part of a Norm that the caller has."""

    options: NormOptions
    groups: Groups
    moments: Tensor | None = None
    summary: Tensor | None = None
    epilogue: Epilogue = NO_EPILOGUE


class Grad(NamedTuple):
    """The gradient in x from that in epilogue(ResNorm(x)). The kernel takes what is None itself."""

    grad: Tensor
    x: Tensor
    out: Tensor  # may be `grad`
    dots: Tensor | None = None  # `grad_dots`
    shared: Tensor | None = None  # `summarize_grad`
    total: Tensor | None = None  # in compute_dtype; gains the result. Not with an epilogue.


class NormKernels(Protocol):
    def forward(self, x: Tensor, out: Tensor | None, known: Known) -> Norm:
        """Complete what is `known` of x, and write epilogue(ResNorm(x)) to any `out`."""

    def backward(self, norm: Norm, work: Grad) -> None: ...

    def moments(self, x: Tensor, eps: float) -> Tensor:
        """`Norm.moments`. A constant row's mean is exact, and equal rows tie exactly."""

    def summarize(self, moments: Tensor, groups: Groups) -> Tensor:
        """`Norm.summary`. A NaN wins the max; an empty group is all zeros."""

    def affine(self, x: Tensor, affine: Tensor, out: Tensor) -> None:
        """`out` may be x."""

    def row_dots(self, grad: Tensor, x: Tensor, moments: Tensor) -> Tensor:
        """[3, N]: the sums over a row of grad, of grad * (x - mean), and of x - mean.

        The last is what rounding the mean left over. It matters where the mean dwarfs the NStd.
        """

    def grad_dots(self, norm: Norm, grad: Tensor, x: Tensor) -> Tensor:
        """`row_dots` of the gradient in ResNorm(x), given that in the result of the epilogue."""

    def summarize_grad(self, norm: Norm, dots: Tensor) -> Tensor:
        """[G, 2] in total_dtype: the gradient in avg(s) and in max(s)."""


norm_kernels: Switch[NormKernels] = Switch(__name__)
