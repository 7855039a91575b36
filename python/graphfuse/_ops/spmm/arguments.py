"""The checks that spmm and its reference share."""

from typing import Any

import torch
from torch import Tensor

from ... import _checks, _torch
from ..._graph.formats import MAX_COUNT
from ..._graph.intake import Need, options_of

_NAMES = ("x", "num_targets")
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


def need_of(x: Tensor, num_targets: Any) -> Need:
    if num_targets is None:
        return Need(x.shape[0], None, _NAMES)
    if isinstance(num_targets, Tensor) and torch.jit.is_tracing():
        raise RuntimeError(
            "a trace would freeze num_targets at today's value; use torch.export, or pass "
            "int(num_targets) if it never changes"
        )
    if _torch.surely((count := _checks.count("num_targets", num_targets)) > MAX_COUNT):
        raise ValueError(f"num_targets must be below 2^31, got {count}")
    return Need(x.shape[0], count, _NAMES)


def check_options(graph: object, reduce: str, weight: Tensor | None) -> None:
    """The mean over unweighted edges is what "rw" asks for."""
    options_of(graph).check_unused("spmm", "rw" if reduce == "mean" and weight is None else None)
