"""Edge features that are so many that one matrix product forms their term faster than the kernels.

The kernels project an edge's features again in each of their passes. A product does so once, and
its result is at most four times the size of the features themselves.
"""

import torch
from torch import Tensor

from ... import _torch
from ..._precision import compute_dtype
from .kernels import Inputs

_FEW_FEATURES = 16  # which the kernels keep in registers, or near enough


def is_wide(edge_proj: Tensor) -> bool:
    features, columns = edge_proj.shape[0], edge_proj.shape[1:].numel()
    return _torch.surely(features > _FEW_FEATURES) and _torch.surely(4 * features >= columns)


def with_term_formed(inputs: Inputs) -> Inputs:
    """As in the kernels, the product is in compute_dtype, even under autocast."""
    attr, proj, wide = inputs.edge_attr, inputs.edge_proj, compute_dtype(inputs.value.dtype)
    with torch.autocast("cpu" if attr.is_meta else attr.device.type, enabled=False):
        term = attr.to(wide) @ proj.to(wide).flatten(1)
    return inputs._replace(edge_attr=term.view(-1, *proj.shape[1:]), edge_proj=None)
