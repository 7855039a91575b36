"""Telling a checkpoint's second run from its first, so that running statistics count once."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import compat, library
from ..._core.library import Outputs


class _Arguments(NamedTuple):
    flag: Tensor


def unless_repeated(flag: Tensor) -> Tensor:
    """`flag`, or False in a second run. Compiled code has to ask each time, and so calls an op."""
    if torch.compiler.is_compiling() and not compat.is_exporting_onnx():
        return _op(flag)  # type: ignore[return-value]
    return _run(_Arguments(flag))[0]


def _run(args: _Arguments) -> tuple[Tensor]:
    # A second run must have the first one's ops, so this is no branch.
    return (args.flag & torch.full_like(args.flag, int(not compat.is_in_backward())),)


def _track(args: _Arguments) -> Outputs:
    with compat.below_autograd():
        return (_op(*args),)  # type: ignore[return-value]


_op = library.define(
    "unless_repeated",
    _Arguments,
    1,
    compat.NOT_CAPTURABLE,
    run=_run,
    track=_track,
    fake=lambda args: (torch.empty_like(args.flag),),
)
