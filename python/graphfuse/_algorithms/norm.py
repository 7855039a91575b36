"""ResNorm: three passes over a matrix forward, five backward."""

import torch
from torch import Tensor

from .._primitives import Backend, Groups, Norm, NormOptions, total_dtype


def forward(
    backend: Backend,
    x: Tensor,
    options: NormOptions,
    groups: Groups,
    moments: Tensor | None = None,
    fixed: Tensor | None = None,
) -> tuple[Tensor, Norm, Tensor]:
    """The output, and the statistics and affine map that backward needs.

    `fixed` = (avg, max) stands in for the NStd summary of every group.
    """
    if moments is None:
        moments = backend.moments(x, options.eps)
    if fixed is None:
        summary = backend.summarize(moments, groups)
    else:
        summary = x.new_ones(groups.size, 4, dtype=total_dtype(x.device))
        summary[:, :2] = fixed
    norm = Norm(options, groups, moments, summary)
    affine = backend.forward_affine(norm)
    return backend.affine(x, affine), norm, affine


def backward(
    backend: Backend,
    grad: Tensor,
    x: Tensor,
    norm: Norm,
    affine: Tensor,
    *,
    fixed: bool = False,
    dots: Tensor | None = None,
    total: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient in x. `total` and `out` are those of `Backend.affine`."""
    if dots is None:
        dots = backend.row_dots(grad, x, norm.moments[0])
    if fixed:
        shared = norm.summary.new_zeros(norm.groups.size, 2)
    else:
        shared = backend.summarize_grad(norm, affine, dots)
    through_stats = backend.backward_affine(norm, affine, dots, shared, x.shape[1])
    return backend.affine(x, through_stats, grad=grad, grad_scale=affine[1], total=total, out=out)


def moments_backward(backend: Backend, grad: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    """dx = d_mean / D + d_nstd * (x - mean) / (D * nstd)."""
    (mean, nstd), (d_mean, d_nstd) = moments, grad / x.shape[1]
    slope = (d_nstd / nstd).masked_fill_(d_nstd == 0, 0)  # nstd may be 0 with eps = 0
    leftover = backend.row_dots(x, x, mean)[2] / x.shape[1]
    return backend.affine(x, torch.stack([mean, slope, d_mean - slope * leftover]))
