"""`NormKernels` in Triton. Each direction is a pass, a kernel over the nodes, and a pass."""

from torch import Tensor

from graphfuse._ops.norm.spec import Grad, Known, Norm

from .apply import affine
from .maps import backward_affine, forward_affine
from .row_stats import grad_dots, moments, row_dots
from .summary import summarize, summarize_grad

__all__ = [
    "affine",
    "backward",
    "forward",
    "grad_dots",
    "moments",
    "row_dots",
    "summarize",
    "summarize_grad",
]


def forward(x: Tensor, out: Tensor | None, known: Known) -> Norm:
    options, groups, table, summary, epilogue = known
    table = moments(x, options.eps) if table is None else table
    norm = Norm(options, groups, table, *forward_affine(options, groups, table, summary), epilogue)
    if out is not None:
        affine(x, norm.affine, out, epilogue=epilogue)
    return norm


def backward(norm: Norm, work: Grad) -> None:
    grad, x, out, dots, shared, total = work
    dots = grad_dots(norm, grad, x) if dots is None else dots
    through_stats = backward_affine(norm, dots, x.shape[1], shared)
    affine(x, through_stats, out, grad, norm.affine, total, norm.epilogue)
