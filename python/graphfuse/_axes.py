"""`node_dim`. The ops take [..., N, D], so the axes after the nodes' become one."""

import operator
from typing import Any

from torch import Tensor

from . import _checks, _torch
from ._advice import warn_once

_MOST_HEADS = 20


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


def warn_of_heads(x: Tensor, node_dim: int, batch: Tensor | None) -> None:
    """Only a graph or a `batch` could tell [N, H, C] from very many graphs of a few nodes."""
    if x.dim() == 2 or node_dim != -2 or batch is not None:
        return
    nodes, heads = x.shape[-3:-1]
    if _torch.surely(heads <= _MOST_HEADS) and heads != 0 and _torch.surely(nodes > 4 * heads):
        warn_once(
            "x looks like a multi-head layer's [N, H, C], but by default the axis before the last "
            "holds the nodes, so each node is normalised as a graph of its own; pass "
            f"node_dim={x.dim() - 3} to normalise over N, or node_dim={x.dim() - 2} to keep this"
        )


def advice(rows: Tensor) -> str:
    """For an error about the number of nodes or features in `rows`."""
    return (
        f"in shape {list(rows.shape)} the axis before the last is taken for the nodes; if they lie "
        "along another, name it with node_dim, such as node_dim=0 for [N, H, C]"
    )
