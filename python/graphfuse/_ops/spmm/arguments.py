"""The checks that spmm and its reference share."""

from typing import Any

from torch import Tensor

from ... import _checks

# With the other names that PyG, torch_sparse and torch.sparse.mm have for them.
_REDUCTIONS = {name: name for name in ("sum", "mean", "max", "min")}
_REDUCTIONS |= {"add": "sum", "amax": "max", "amin": "min"}


def checked_reduce(reduce: Any) -> str:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be 'sum', 'mean', 'max' or 'min', got {reduce!r}")
    return _REDUCTIONS[reduce]


def check_sources(x: Any) -> None:
    if isinstance(x, Tensor) and (x.dim() not in (2, 3) or 0 in x.shape[1:]):
        raise ValueError(
            f"x must have shape [S, D] or [S, H, C], with a row for each source and D >= 1, got "
            f"{list(x.shape)}; give a single feature as [S, 1]"
        )
    _checks.features("x", x)
