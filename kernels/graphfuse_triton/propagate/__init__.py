"""`PropagateKernels` in Triton."""

from ..core.edge_dots import edge_dots
from .edges import dropout_scales
from .steps import column_sums, plan, step

__all__ = ["column_sums", "dropout_scales", "edge_dots", "plan", "step"]
