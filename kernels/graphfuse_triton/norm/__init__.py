"""`NormKernels` in Triton. Each direction is a pass, a kernel over the nodes, and a pass."""

from .apply import affine
from .maps import backward_affine, forward_affine
from .row_stats import moments, row_dots
from .summary import summarize, summarize_grad

__all__ = [
    "affine",
    "backward_affine",
    "forward_affine",
    "moments",
    "row_dots",
    "summarize",
    "summarize_grad",
]
