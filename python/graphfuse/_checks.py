"""Argument checks, shared by the fused functions, the modules and the reference."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._primitives import Groups, NormOptions

_FEATURE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)


def require(holds: Tensor, message: str, *, wait: bool = False) -> None:
    """Check values. Unless told to wait, a GPU asserts on the device so that the host runs on."""
    if holds.is_cuda and not wait:
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def features(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be dense, got {x.layout}; call .to_dense() first")
    if x.dtype not in _FEATURE_DTYPES:
        raise TypeError(
            f"{name} must be float32, float64, float16 or bfloat16, got {x.dtype}; "
            "convert it with .float()"
        )
    if x.dim() < 2 or x.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape [N, D] or [..., N, D] with D >= 1, got {list(x.shape)}; "
            "give a single feature as [N, 1]"
        )


def step_features(z: Tensor, h: Tensor) -> None:
    features("z", z)
    features("h", h)
    if z.dtype != h.dtype:
        raise TypeError(f"z and h must have one dtype, got {z.dtype} and {h.dtype}; convert one")
    if z.shape != h.shape:
        raise ValueError(f"z and h must have one shape, got {list(z.shape)} and {list(h.shape)}")
    same_device("h", h, "z", z)


def op_matrices(z: Tensor, h: Tensor | None) -> None:
    """Traced and exported programs call an op directly, on whatever they are given."""
    if h is None:
        features("x", z)
    else:
        step_features(z, h)
    if z.dim() != 2:
        raise ValueError(f"this program was traced on [N, D] features, got {list(z.shape)}")


def same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on device {tensor.device} but {other_name} is on {other.device}; "
            "move one of them with .to()"
        )


def number(name: str, value: Any) -> float:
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


def norm_options(e: float, gamma: float, eps: float, shift: bool) -> NormOptions:
    return NormOptions(
        fraction("e", e), fraction("gamma", gamma), non_negative("eps", eps), bool(shift)
    )


def every_step_width(h: Tensor) -> None:
    if h.shape[-1] == 1:
        raise ValueError(
            "every_step=True needs D >= 2, got D = 1: rows of one feature are constant, and "
            "ResNorm after every step makes those grow without bound; use every_step=False"
        )


def smoothing(alpha: float, beta: float, repulsion: float | None) -> tuple[float, float, float]:
    if not 0 < (alpha := number("alpha", alpha)) < math.inf:
        raise ValueError(f"alpha must be finite and above 0, got {alpha}")
    if not 0 <= (beta := number("beta", beta)) < 1:
        raise ValueError(
            f"beta must lie in [0, 1/N), got {beta}; or pass repulsion = beta * N, in [0, 1)"
        )
    if repulsion is None:
        return alpha, beta, 0.0
    if beta != 0:
        raise ValueError(f"got beta={beta} and repulsion={repulsion}; pass only one of them")
    if not 0 <= (repulsion := number("repulsion", repulsion)) < 1:
        raise ValueError(f"repulsion must lie in [0, 1), got {repulsion}")
    return alpha, 0.0, repulsion


def beta_bound(beta: float, num_nodes: int) -> None:
    if num_nodes and beta >= 1 / num_nodes:
        raise ValueError(
            f"beta must be below 1/N = {1 / num_nodes:.6g} (N = {num_nodes}), got {beta}; "
            "or pass repulsion = beta * N, in [0, 1)"
        )


def coefficients(values: Sequence[float]) -> list[float]:
    if not (isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0):
        raise TypeError(f"coefficients must be a sequence of numbers, got {type(values).__name__}")
    checked = [number("coefficients", value) for value in values]
    if not checked or not all(-math.inf < value < math.inf for value in checked):
        raise ValueError(f"coefficients must be one or more finite numbers, got {checked}")
    return checked


def normalization(value: str | None) -> str | None:
    if value not in ("sym", "rw", None):
        raise ValueError(f"normalization must be 'sym', 'rw' or None, got {value!r}")
    return value


def batch_count(x: Tensor, batch: Tensor | None, batch_size: int | None) -> int:
    """Check the form of `batch`, and return the number of graphs."""
    if batch is None:
        return 1
    if not isinstance(batch, Tensor) or batch.dtype not in INDEX_DTYPES:
        got = batch.dtype if isinstance(batch, Tensor) else type(batch).__name__
        raise TypeError(f"batch must be an int32 or int64 tensor, got {got}")
    if batch.shape != (x.shape[-2],):
        raise ValueError(
            f"batch must have one id for each of the {x.shape[-2]} nodes, "
            f"got shape {list(batch.shape)}"
        )
    same_device("batch", batch, "the features", x)
    if batch_size is not None:
        return count("batch_size", batch_size)
    if torch.compiler.is_compiling() or len(batch) == 0:
        return x.shape[-2]  # the ids cannot be read while tracing, so allow a graph per node
    return max(int(batch.max()) + 1, 1)


def groups(x: Tensor, batch: Tensor | None, batch_size: int) -> Groups:
    """Check `batch` and its ids, and give the rows of x [..., N, D] a group per leading index."""
    ids = None
    if batch_size >= 2**31:
        raise ValueError(f"batch must name fewer than 2^31 graphs, got {batch_size}; renumber it")
    if batch is not None:
        batch_count(x, batch, batch_size)
        ids = batch.clamp(0, max(batch_size - 1, 0)).long()  # safe even before a device assertion
        require(
            (ids == batch) & (batch_size > 0),
            f"batch has an id outside [0, batch_size) with batch_size = {batch_size}; "
            "pass the number of graphs as batch_size",
        )
    copies = math.prod(x.shape[:-2])
    if copies == 1:
        return Groups(ids, batch_size)
    first = torch.arange(copies, device=x.device)[:, None] * batch_size
    ids = first.expand(-1, x.shape[-2]) if ids is None else first + ids
    return Groups(ids.flatten().contiguous(), copies * batch_size)


def format_version(kind: str, found: int, supported: int) -> None:
    if found > supported:
        raise ValueError(
            f"this {kind} was saved in format {found}, but this graphfuse reads formats up to "
            f"{supported}; upgrade graphfuse"
        )
