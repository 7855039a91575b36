"""The argument checks that are not particular to one op."""

import math
import operator
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor

from . import compat

FEATURE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)


def require(holds: Tensor, message: str) -> None:
    """Check values. A GPU asserts on the device, so that the host runs on."""
    if holds.is_cuda:
        compat.assert_on_device(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def is_floating(x: object) -> bool:
    """Whether `floating` accepts x."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
        return False
    return x.dtype in FEATURE_DTYPES and not _is_dtensor(x)


def floating(name: str, x: object) -> None:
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


def features(name: str, x: Tensor) -> None:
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


def number(name: str, value: SupportsFloat) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} gets no gradient, but got a tensor that needs one; pass a float")
    if isinstance(value, str) or not hasattr(type(value), "__float__"):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) != 1:
        raise TypeError(f"{name} must be one number, got shape {list(value.shape)}")
    return float(value)


def count(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if isinstance(value, Tensor) and torch.jit.is_tracing():
        raise RuntimeError(
            f"a trace would freeze {name} at today's value; use torch.export, or pass "
            f"int({name}) if it never changes"
        )
    if not isinstance(value, (int, torch.SymInt)):
        value = operator.index(value)
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, got {value}")
    return value


def fraction(name: str, value: float) -> float:
    if not 0 <= (value := number(name, value)) <= 1:
        raise ValueError(f"{name} must lie in [0, 1], got {value}")
    return value


def non_negative(name: str, value: float) -> float:
    if not 0 <= (value := number(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and 0 or more, got {value}")
    return value


def axis(node_dim: int) -> int:
    if isinstance(node_dim, bool) or not hasattr(type(node_dim), "__index__"):
        raise TypeError(f"node_dim must be an integer, got {node_dim!r}")
    return node_dim if isinstance(node_dim, int) else operator.index(node_dim)


def as_rows(name: str, x: Tensor, node_dim: int) -> Tensor:
    """The features x, checked, as [..., N, D]. The axes after the nodes' become one."""
    features(name, x)
    if type(node_dim) is int and node_dim == -2:
        return x
    if not -x.dim() <= (found := axis(node_dim)) < x.dim() - 1 or found == -1:
        raise ValueError(
            f"node_dim must name an axis of {name} before the last, since the axes after it hold "
            f"a node's features, but got {found} for shape {list(x.shape)}"
        )
    features(name, rows := x.flatten(found + 1))
    return rows


def shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    """Undo `as_rows` on a result."""
    return rows if rows.dim() == x.dim() else rows.reshape(x.shape)


def stated_axis(x: Tensor, node_dim: int | None, batch: Tensor | None = None) -> int:
    """For a call without a graph, where only `batch` could tell [N, H, C] from [B, N, D]."""
    if node_dim is not None:
        return node_dim
    if isinstance(x, Tensor) and x.dim() > 2 and batch is None:
        raise ValueError(
            f"x has shape {list(x.shape)}, so node_dim must say which axis holds the nodes: "
            f"node_dim={x.dim() - 3} for a multi-head layer's [N, H, C], or node_dim=-2 for "
            "several graphs of N nodes, [B, N, D]"
        )
    return -2


def axis_advice(rows: Tensor) -> str:
    """For an error about the number of nodes or features in `rows`."""
    return (
        f"in shape {list(rows.shape)} the axis before the last is taken for the nodes; if they lie "
        "along another, name it with node_dim, such as node_dim=0 for [N, H, C]"
    )


def edge_index(edges: Tensor) -> Tensor:
    if edges.dtype not in INDEX_DTYPES:
        raise TypeError(
            f"edge_index must be int32 or int64, got {edges.dtype}; convert ids with .long(), "
            "or a dense matrix with .to_sparse()"
        )
    if edges.dim() != 2 or edges.shape[0] != 2:
        hint = _shape_hint(edges.shape)
        raise ValueError(f"edge_index must have shape [2, E], got {list(edges.shape)}; {hint}")
    return edges


def _shape_hint(shape: torch.Size) -> str:
    if len(shape) == 3 and 2 in shape[1:]:
        return (
            "that is a batch of graphs. Join them into one by offsetting each graph's ids, as "
            "PyG's Batch does, or pass one [2, E] graph with features of shape [B, N, D]"
        )
    if len(shape) == 2 and shape[1] == 2:
        return "transpose a list of pairs with .t()"
    if len(shape) == 2 and shape[0] == shape[1]:
        return "convert a dense matrix with .to_sparse()"
    return "row 0 holds the sources, and row 1 the targets"
