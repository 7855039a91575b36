"""`NormKernels` in Triton. Each direction is a pass, a kernel over the nodes, and a pass."""

from torch import Tensor

from graphfuse._ops.norm.kernels import Grad, Known, Norm

from .apply import affine
from .maps import backward_affine, forward_affine
from .row_stats import moments, row_dots
from .summary import summarize, summarize_grad

__all__ = ["affine", "backward", "forward", "moments", "row_dots", "summarize", "summarize_grad"]


def forward(x: Tensor, out: Tensor | None, known: Known) -> Norm:
    options, groups, table, summary = known
    norm = forward_affine(
        options, groups, moments(x, options.eps) if table is None else table, summary
    )
    if out is not None:
        affine(x, norm.affine, out)
    return norm


def backward(norm: Norm, work: Grad) -> None:
    grad, x, out, dots, shared, total = work
    dots = row_dots(grad, x, norm.moments) if dots is None else dots
    affine(x, backward_affine(norm, dots, x.shape[1], shared), out, grad, norm.affine, total)
