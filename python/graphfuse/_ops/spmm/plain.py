"""`SpmmKernels` in plain PyTorch, for devices that have no kernels of their own."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.tensors import compute_dtype
from ..._graph.plain import multiply, sum_by_row
from ..._graph.structure import Adjacency
from .spec import Maxima, count_heads

_SLAB_ELEMENTS = 1 << 22  # bounds the per-edge temporaries, down to one column


def _slabs(adjacency: Adjacency, x: Tensor) -> Iterator[tuple[int, slice, Tensor, Tensor | float]]:
    """A head, a few of its columns, each edge's source in them, and the head's weights [E, 1]."""
    sources, heads = adjacency.structure.edges[0], count_heads(adjacency)
    width, dtype = x.shape[1] // heads, compute_dtype(x.dtype)
    step = max(1, _SLAB_ELEMENTS // max(len(sources), 1))
    for head in range(heads):
        weight: Tensor | float = 1.0
        if adjacency.weight is not None:
            weight = adjacency.weight.view(len(sources), heads)[:, head, None].to(dtype)
        for first in range(head * width, (head + 1) * width, step):
            columns = slice(first, min(first + step, (head + 1) * width))
            yield head, columns, x[:, columns].index_select(0, sources).to(dtype), weight


def add_up(adjacency: Adjacency, transposed: bool, x: Tensor, scale: Tensor | None) -> Tensor:
    structure, weight = adjacency.structure, adjacency.weight
    wide = x.to(compute_dtype(x.dtype))
    if scale is not None and transposed:
        wide = wide * scale[:, None]
    if weight is None or weight.dim() == 1:
        out = multiply(adjacency, transposed, wide)
    else:
        heads = zip(weight.unbind(1), wide.chunk(weight.shape[1], 1), strict=True)
        out = torch.cat([multiply(Adjacency.of(structure, w), transposed, z) for w, z in heads], 1)
    if scale is not None and not transposed:
        out *= scale[:, None]
    return out.to(x.dtype)


def maximum(
    adjacency: Adjacency, x: Tensor, sign: float, keep: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    structure, targets = adjacency.structure, adjacency.structure.edges[1].long()
    peaks = x.new_zeros(structure.size[1], x.shape[1], dtype=compute_dtype(x.dtype))
    ties = torch.empty_like(peaks) if keep else None
    for _, columns, values, weight in _slabs(adjacency, x):
        messages, slab = values * sign * weight, peaks[:, columns]
        index = targets[:, None].expand_as(messages)
        slab.scatter_reduce_(0, index, messages, "amax", include_self=False)
        if ties is not None:
            counts = sum_by_row(structure, False, (messages == slab[targets]).to(peaks.dtype))
            ties[:, columns] = counts.where(slab == slab, slab)
    return (peaks * sign).add_(0).to(x.dtype), peaks if keep else None, ties  # no -0.0


def _shares_by_edge(
    adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima | None
) -> Iterator[tuple[int, slice, Tensor, Tensor | float, Tensor]]:
    """`_slabs`, with the gradient in each message."""
    targets = adjacency.structure.edges[1]
    for head, columns, values, weight in _slabs(adjacency, x):
        share = shares[:, columns].index_select(0, targets)
        if maxima is not None:
            peak = maxima.peaks[:, columns].index_select(0, targets)
            share.masked_fill_(values * maxima.sign * weight < peak, 0)
        yield head, columns, values, weight, share


def maximum_gradient(adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima) -> Tensor:
    out = torch.empty_like(x)
    for _, columns, _, weight, share in _shares_by_edge(adjacency, x, shares, maxima):
        out[:, columns] = sum_by_row(adjacency.structure, True, share * weight)
    return out


def weight_gradient(
    adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima | None
) -> Tensor:
    out = shares.new_zeros(adjacency.structure.edges.shape[1], count_heads(adjacency))
    for head, _, values, _, share in _shares_by_edge(adjacency, x, shares, maxima):
        out[:, head] += (values * share).sum(1)
    return out
