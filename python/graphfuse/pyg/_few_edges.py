"""Sums and means over a raw edge_index so small that laying it out would cost more than using it.

The choice depends on sizes alone, so equal inputs give equal bits.
"""

import torch
from torch import Tensor

from ._obstacles import is_eager

# A CPU copies this many elements while a layout is built. A narrow message costs as a wider one.
_MOST_ELEMENTS, _LEAST_WIDTH = 1 << 17, 32


def reduce_if_few(
    edge_index: Tensor, x: Tensor, reduce: str, weight: Tensor | None, num_targets: int | None
) -> Tensor | None:
    """What `spmm` gives, through a message for each edge. None leaves the call to `spmm`."""
    num_sources, width = x.shape
    num_targets = num_sources if num_targets is None else num_targets
    if not (
        reduce in ("sum", "mean")
        and num_targets != 0  # index_add_ checks no id against an empty result
        and x.dtype in (torch.float32, torch.float64)  # 16 bits would be summed in 16 bits
        and x.is_cpu
        and is_eager(x, edge_index)
        and edge_index.numel() * max(width, _LEAST_WIDTH) <= 2 * _MOST_ELEMENTS
    ):
        return None
    try:
        source, target = edge_index.unbind()
        messages = x.index_select(0, source)
        if weight is not None:
            messages = messages * weight.view(source.shape[0], 1)
        out = x.new_zeros(num_targets, width).index_add_(0, target, messages)
        if reduce == "mean":
            counts = target.bincount(minlength=num_targets).to(x.dtype)
            out = out / counts.clamp_min_(1).unsqueeze_(1)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # bad input, which `spmm` explains
    return out
