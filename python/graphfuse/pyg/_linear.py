"""The linear maps around a propagation: when they may move, and adding to a result in place."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from .. import _torch
from ._obstacles import in_features, is_watched


def commutes(lin: Any, x: Any, weight_dtype: torch.dtype | None) -> bool:
    """Whether `lin` may change places with a propagation, with nothing but rounding to show."""
    return (
        type(lin) is pyg.Linear
        and not (is_watched(lin) or _torch.has_global_hooks())  # lazy widths are set by a hook
        and in_features(x, -2) is None
        and x.dtype != torch.float16  # either order can overflow where the other does not
        and weight_dtype in (None, x.dtype)
        and (x.is_meta or not torch.is_autocast_enabled(x.device.type))
    )


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """May overwrite `out`."""
    if bias is None:
        return out
    return out.add_(bias) if bias.dtype == out.dtype else out + bias
