"""Keeping torch.compile out of a function."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without the seconds that importing Dynamo and Triton would cost."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        may_trace = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if may_trace else function)(*args, **kwargs)

    return call
