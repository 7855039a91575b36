"""The linear maps around a propagation: when they may move, and adding to a result in place.

Only eager calls work in place. Tracers gain nothing by it, and a checkpoint may keep a result.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg

from .._core import compat
from .._core.compat import is_eager
from ._obstacles import in_features, is_watched


def is_bare(lin: pyg.Linear) -> bool:
    # A lazy width is set by a hook too.
    return type(lin) is pyg.Linear and not (is_watched(lin) or compat.has_global_hooks())


def commutes(lin: pyg.Linear, x: Tensor, weight_dtype: torch.dtype | None) -> bool:
    """Whether `lin` may change places with a propagation, with nothing but rounding to show."""
    return (
        is_bare(lin)
        and in_features(x, -2) is None
        and x.dtype != torch.float16  # either order can overflow where the other does not
        and weight_dtype in (None, x.dtype)
        and (x.is_meta or not torch.is_autocast_enabled(x.device.type))
    )


def all_commute(lins: Iterable[pyg.Linear], x: Tensor, weight_dtype: torch.dtype | None) -> bool:
    """The same for several maps, none of which may have a bias to propagate."""
    return all(commutes(lin, x, weight_dtype) and lin.bias is None for lin in lins)


def add_linear(out: Tensor, lin: pyg.Linear, x: Tensor, call: Callable[[Tensor], Tensor]) -> Tensor:
    """`out + call(x)`, where `call` is `lin` or its `forward`. May overwrite `out`."""
    if not is_bare(lin):
        return out + call(x)
    weight, bias = lin.weight, lin.bias
    # Under autocast the dtypes differ.
    is_alike = out.dtype == x.dtype == weight.dtype and x.layout == torch.strided
    is_matrix = is_alike and bias is None and x.dim() == 2 and is_eager(out, x, weight)
    if is_matrix and out.shape == (x.shape[0], weight.shape[0]):
        return out.addmm_(x, weight.t())
    return out + functional.linear(x, weight, bias)


def own_result(lin: pyg.Linear, x: Tensor) -> Tensor:
    """`lin(x)` as a tensor that nobody else holds, as a hook might."""
    if is_bare(lin):
        return functional.linear(x, lin.weight, lin.bias)
    return lin(x).clone()


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """May overwrite `out`."""
    if bias is None:
        return out
    return out.add_(bias) if bias.dtype == out.dtype and is_eager(out, bias) else out + bias
