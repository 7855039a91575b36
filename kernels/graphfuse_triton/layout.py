"""The edges of a graph in the order that the kernels read them, built on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import runtime
from .config import piece_length


class Layout(NamedTuple):
    """CSR with the rows sorted by falling degree, so that the rows of a tile are about as long.

    The first H rows are hubs. Their edges are cut into P pieces that are summed on their own;
    a hub then adds up its pieces in order, and has no edges in `row_bounds`.
    """

    rows: Tensor  # int32 [N]: the node at each position
    row_bounds: Tensor  # int64 [N + 1]: the edges of each position
    hub_bounds: Tensor  # int64 [H + 1]: the pieces of each hub
    piece_bounds: Tensor  # int64 [P + 1]: the edges of each piece
    sources: Tensor  # int32 [E], ascending within a row
    edge_ids: Tensor  # [E]: where each edge stood in the caller's list
    degree: Tensor  # int64 [N], by node
    uncut_edges: int  # in rows that are not hubs
    longest_uncut: int


def _bounds(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _cut(hub_degree: Tensor, piece: int) -> tuple[Tensor, Tensor]:
    """Cut each hub into equal pieces of at most `piece` edges."""
    counts = (hub_degree + piece - 1) // piece
    hub_bounds, edge_bounds = _bounds(counts), _bounds(hub_degree)
    hub = torch.repeat_interleave(counts)
    index = torch.arange(len(hub), device=hub.device) - hub_bounds[hub]
    starts = edge_bounds[hub] + hub_degree[hub] * index // counts[hub]
    return hub_bounds, torch.cat([starts, edge_bounds[-1:]])


def build_layout(sources: Tensor, targets: Tensor, num_nodes: int) -> Layout:
    """Lay out valid int32 edges, one row for each target. Waits for the device."""
    num_edges = len(sources)
    degree = torch.bincount(targets, minlength=num_nodes)
    lengths, rows = degree.sort(descending=True, stable=True)
    position = rows.argsort()
    edge_ids = position.index_select(0, targets).mul_(num_nodes).add_(sources).argsort(stable=True)

    piece = piece_length(num_edges, int(lengths[:1].sum()), runtime.tuning)
    num_hubs = int((lengths > piece).sum())
    hub_bounds, piece_bounds = _cut(lengths[:num_hubs], piece)
    lengths[:num_hubs] = 0
    return Layout(
        rows=rows.int(),
        row_bounds=_bounds(lengths) + piece_bounds[-1],
        hub_bounds=hub_bounds,
        piece_bounds=piece_bounds,
        sources=sources[edge_ids],
        edge_ids=edge_ids.int() if num_edges < 2**31 else edge_ids,
        degree=degree,
        uncut_edges=int(lengths.sum()),
        longest_uncut=int(lengths[num_hubs : num_hubs + 1].sum()),
    )


def build_layouts(edges: Tensor, num_nodes: int) -> tuple[Layout, Layout]:
    """The layouts of A and of its transpose, which share memory if the pattern is symmetric."""
    sources, targets = edges
    forward = build_layout(sources, targets, num_nodes)
    backward = build_layout(targets, sources, num_nodes)
    if forward.degree.equal(backward.degree) and forward.sources.equal(backward.sources):
        backward = forward._replace(edge_ids=backward.edge_ids)
    return forward, backward
