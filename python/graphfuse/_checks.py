"""The argument checks that are not particular to one op."""

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _torch

FEATURE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)


def require(holds: Tensor, message: str) -> None:
    """Check values. A GPU asserts on the device, so that the host runs on."""
    if holds.is_cuda:
        _torch.assert_on_device(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def is_floating(x: Any) -> bool:
    """Whether `floating` accepts x."""
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.dtype in FEATURE_DTYPES and not _is_dtensor(x)


def floating(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if type(x) is not Tensor and _is_dtensor(x):
        raise TypeError(
            f"{name} is a DTensor; pass this rank's rows, {name}.to_local(), and span the ranks "
            "with FusedResNorm(process_group=...) or a graphfuse.distributed.ShardedGraph"
        )
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be dense, got {x.layout}; call .to_dense() first")
    if x.is_nested:
        raise TypeError(f"{name} must not be a nested tensor; pass its values, or pad it")
    if x.dtype not in FEATURE_DTYPES:
        raise TypeError(
            f"{name} must be float32, float64, float16 or bfloat16, got {x.dtype}; "
            "convert it with .float()"
        )


def features(name: str, x: Any) -> None:
    floating(name, x)
    if x.dim() < 2 or x.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape [N, D] or [..., N, D] with D >= 1, got {list(x.shape)}; "
            "give a single feature as [N, 1]"
        )


def _is_dtensor(x: Tensor) -> bool:
    return type(x).__name__ == "DTensor"  # its module is slow to import, and has moved


def same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on device {tensor.device} but {other_name} is on {other.device}; "
            "move one of them with .to()"
        )


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} gets no gradient, but got a tensor that needs one; pass a float")
    if isinstance(value, str) or not hasattr(type(value), "__float__"):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) != 1:
        raise TypeError(f"{name} must be one number, got shape {list(value.shape)}")
    return float(value)


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not isinstance(value, (int, torch.SymInt)):
        value = operator.index(value)
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, got {value}")
    return value


def fraction(name: str, value: Any) -> float:
    if not 0 <= (value := number(name, value)) <= 1:
        raise ValueError(f"{name} must lie in [0, 1], got {value}")
    return value


def non_negative(name: str, value: Any) -> float:
    if not 0 <= (value := number(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and 0 or more, got {value}")
    return value
