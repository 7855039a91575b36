"""`edge_attr` for a graph whose loops were replaced, with PyG's `fill_value` on the new ones.

The result is as large as `edge_attr`, and backward needs it, so layers share one where they can.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils.loop import compute_loop_attr

from .._core import compat
from .._core.compat import is_eager
from .._core.tensors import compute_dtype, empty
from .._graph import cache
from .._graph.derived import Looped

Fill = float | str | Tensor  # PyG's `fill_value`
_KEY = "edge_attr with loops"
_PIECE = 1 << 22  # elements, which bounds the temporaries


class _Shared(NamedTuple):
    result: Tensor
    fill: Fill  # a copy, if it is a tensor


def extend(attr: Tensor, looped: Looped, fill: Fill, matrix: Tensor | None = None) -> Tensor:
    """The rows of `attr`, [E] or [E, F], for `looped.edges`, times any `matrix`.

    Nobody may edit the result.
    """
    if matrix is not None and not _is_sum(fill):
        return extend(attr, looped, fill) @ matrix
    tensors = (attr, fill) if isinstance(fill, Tensor) else (attr,)
    structure, is_fixed = looped.edges.structure, not any(x.requires_grad for x in tensors)
    is_recorded = not is_eager(*tensors) or compat.is_capturing(attr)
    if structure is None or matrix is not None or not is_fixed or is_recorded:
        others = attr if looped.kept is None else attr.index_select(0, looped.kept)
        others = others if matrix is None else others @ matrix  # a sum commutes with the matrix
        return torch.cat([others, _loop_rows(others, looped, fill)])
    memo = structure.memo
    if _KEY in memo:
        shared = memo.remember(_KEY, lambda: _build(attr, looped, fill))
        if _serves(shared, attr, looped, fill):
            return shared.result
        del shared
        memo.pop(_KEY, None)  # free the old copy before making the new one
    own = _build(attr, looped, fill)
    memo.remember(_KEY, lambda: own)  # unless another thread has stored its own since
    return own.result


@compat.fills_a_cache
@torch.inference_mode(False)  # autograd may have to save the result later
def _build(attr: Tensor, looped: Looped, fill: Fill) -> _Shared:
    num_edges = looped.edges.pairs.shape[1]
    result = empty(attr, num_edges, *attr.shape[1:])
    others = result[: num_edges - looped.num_loops]
    if looped.kept is None:
        others.copy_(attr)
    else:
        torch.index_select(attr, 0, looped.kept, out=others)
    result[len(others) :] = (_summed_rows if _is_sum(fill) else _loop_rows)(others, looped, fill)
    return _Shared(result, fill.clone() if isinstance(fill, Tensor) else fill)


def _is_sum(fill: object) -> bool:
    return isinstance(fill, str) and fill in ("mean", "sum", "add")


def _loop_rows(others: Tensor, looped: Looped, fill: Fill) -> Tensor:
    pairs, count = looped.edges.pairs[:, : others.shape[0]], looped.num_loops
    if not isinstance(fill, str):
        return compute_loop_attr(pairs, others, count, False, fill)
    # Over all the targets: PyG's layers fail if one of them has no loop.
    targets, wide = pairs[1].long().expand(2, -1), others.to(compute_dtype(others.dtype))
    rows = compute_loop_attr(targets, wide, looped.num_targets, False, fill)
    return rows[:count].to(others.dtype)


def _summed_rows(others: Tensor, looped: Looped, fill: Fill) -> Tensor:
    """`_loop_rows` for a sum or a mean, with nothing else of the size of the edges."""
    targets, shape = looped.edges.pairs[1], others.shape[1:]
    sums = others.new_zeros(looped.num_targets, *shape, dtype=compute_dtype(others.dtype))
    counts = targets.new_zeros(len(sums), *(1 for _ in shape))
    for piece in _pieces(others):
        ids, rows = targets[piece].long().view(-1, *counts.shape[1:]), others[piece]
        sums.scatter_add_(0, ids.expand_as(rows), rows.to(sums.dtype))
        counts.scatter_add_(0, ids, counts.new_ones(()).expand_as(ids))
    return (sums / counts.clamp_min_(1) if fill == "mean" else sums)[: looped.num_loops]


@compat.fills_a_cache
def _serves(shared: _Shared, attr: Tensor, looped: Looped, fill: Fill) -> bool:
    result, kept = shared.result, looped.kept
    if (result.dtype, result.shape[1:]) != (attr.dtype, attr.shape[1:]):
        return False
    if isinstance(fill, Tensor) and isinstance(shared.fill, Tensor):
        fills = [(shared.fill, fill)]
    elif type(fill) is type(shared.fill) and fill == shared.fill:
        fills = []
    else:
        return False
    others = result[: len(result) - looped.num_loops]
    rows = (
        (others[piece], attr[piece] if kept is None else attr.index_select(0, kept[piece]))
        for piece in _pieces(others)
    )
    return all(cache.are_equal(chain(fills, rows)))


def _pieces(rows: Tensor) -> Iterator[slice]:
    step = max(_PIECE // rows.shape[1:].numel(), 1)
    return (slice(start, min(start + step, len(rows))) for start in range(0, len(rows), step))
