"""`node_dim`. The ops take [..., N, D], so the axes after the nodes' become one."""

import operator
from typing import Any

from torch import Tensor

from . import _checks


def checked(node_dim: Any) -> int:
    if isinstance(node_dim, bool) or not hasattr(type(node_dim), "__index__"):
        raise TypeError(f"node_dim must be an integer, got {node_dim!r}")
    return node_dim if isinstance(node_dim, int) else operator.index(node_dim)


def as_rows(name: str, x: Tensor, node_dim: int) -> Tensor:
    """The features x, checked, as [..., N, D]: x itself if it has that form."""
    _checks.features(name, x)
    if type(node_dim) is int and node_dim == -2:
        return x
    if not -x.dim() <= (axis := checked(node_dim)) < x.dim() - 1 or axis == -1:
        raise ValueError(
            f"node_dim must name an axis of {name} before the last, since the axes after it hold "
            f"a node's features, but got {axis} for shape {list(x.shape)}"
        )
    _checks.features(name, rows := x.flatten(axis + 1))
    return rows


def shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    """Undo `as_rows` on a result."""
    return rows if rows.dim() == x.dim() else rows.reshape(x.shape)


def stated(x: Tensor, node_dim: int | None, batch: Tensor | None = None) -> int:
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


def advice(rows: Tensor) -> str:
    """For an error about the number of nodes or features in `rows`."""
    return (
        f"in shape {list(rows.shape)} the axis before the last is taken for the nodes; if they lie "
        "along another, name it with node_dim, such as node_dim=0 for [N, H, C]"
    )
