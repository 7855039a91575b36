"""`PropagateKernels` in Triton."""

from .edges import dropout_scales, edge_dots
from .steps import column_sums, plan, step

__all__ = ["column_sums", "dropout_scales", "edge_dots", "plan", "step"]
