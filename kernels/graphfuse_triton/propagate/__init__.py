"""`PropagateKernels` in Triton."""

from ..core.edge_dots import edge_dots
from .steps import column_sums, plan, step

__all__ = ["column_sums", "edge_dots", "plan", "step"]
