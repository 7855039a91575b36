"""Graphs made from another's edges, as PyG's attention layers make them in every call.

That of a snapshot is a snapshot too, which its memo keeps for all layers and epochs.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _fork, _memory, _torch
from . import formats, snapshots
from .rectangular import Edges
from .structure import Size, Structure


class Looped(NamedTuple):
    """The edges that are not loops, in their order, and then a loop for each of the first ids."""

    edges: Edges
    kept: Tensor | None  # where the former stood; None if all edges were kept
    num_loops: int


def with_new_loops(x: Tensor, edges: Edges) -> Looped:
    """One loop for each id that is both a target and a source, a row of x, in place of any."""
    size = x.shape[0], edges.num_targets
    count = torch.sym_min(*size)
    if (structure := _structure_of(x, edges)) is None:
        pairs = edges.pairs
        kept = (pairs[0] != pairs[1]).nonzero()[:, 0]
        loops = torch.arange(count, dtype=pairs.dtype, device=pairs.device).expand(2, -1)
        return Looped(Edges(torch.cat([pairs[:, kept], loops], 1), None, size[1]), kept, count)
    return structure.memo.remember("new loops", lambda: _build_looped(structure, count))


@_torch.hidden_from_checkpoints
@_fork.on_one_thread_if_forked
@torch.inference_mode(False)  # autograd may have to save the result later
def _build_looped(structure: Structure, count: int) -> Looped:
    pairs, kept = structure.edges, _other_than_loops(structure)
    first = pairs.shape[1] if kept is None else len(kept)
    formats.check_counts(first + count, None)
    looped = _memory.empty(pairs, 2, first + count)
    if kept is None:
        looped[:, :first] = pairs
    else:
        for row in (0, 1):
            torch.index_select(pairs[row], 0, kept, out=looped[row, :first])
    ids = torch.arange(count, device=pairs.device)
    looped[:, first:] = ids
    loops = ids + first if count and structure.size[0] == structure.size[1] else None
    return Looped(_as_edges(snapshots.adopt(Structure(looped, structure.size, loops))), kept, count)


def _other_than_loops(structure: Structure) -> Tensor | None:
    """Their positions. Indexing by a mask would make them in int64."""
    pairs, loops = structure.edges, structure.loops
    if structure.size[0] != structure.size[1]:  # whose loops are not recorded
        loops = (pairs[0] == pairs[1]).nonzero()[:, 0]
    if loops is None or len(loops) == 0:
        return None
    # Each position is one past the last, and one more for every loop in between.
    steps = pairs.new_ones(pairs.shape[1] - len(loops) + 1)
    next_kept = loops - torch.arange(len(loops), device=loops.device)
    steps.index_add_(0, next_kept, steps.new_ones(len(loops)))
    return steps.cumsum_(0).sub_(1)[:-1]


def turned_round(x: Tensor, edges: Edges) -> Edges:
    """Each edge of a square graph the other way."""
    return _rewritten(x, edges, "turned round", lambda pairs, _: pairs.flip(0))


def without_duplicates(x: Tensor, edges: Edges) -> Edges:
    """In any order."""

    def merge(pairs: Tensor, size: Size) -> Tensor:
        keys = pairs[1].long().mul(size[0]).add_(pairs[0])
        if (keys[1:] > keys[:-1]).all():
            return pairs
        keys = keys.unique()
        return torch.stack([keys % size[0], keys // size[0]]).to(pairs.dtype)

    return _rewritten(x, edges, "without duplicates", merge)


def _rewritten(
    x: Tensor, edges: Edges, key: str, rewrite: Callable[[Tensor, Size], Tensor]
) -> Edges:
    size = x.shape[0], edges.num_targets
    if (structure := _structure_of(x, edges)) is None:
        return Edges(rewrite(edges.pairs, size), None, size[1])

    @_torch.hidden_from_checkpoints
    @_fork.on_one_thread_if_forked
    def build() -> Edges | None:
        pairs = rewrite(edges.pairs, size)  # a memo that held its own structure would be a cycle
        return None if pairs is edges.pairs else _as_edges(snapshots.take_structure(pairs, size))

    return structure.memo.remember(key, build) or edges


def _structure_of(x: Tensor, edges: Edges) -> Structure | None:
    """None where a trace has to record how the new edges are made."""
    if _torch.is_traced(x):
        return None
    return snapshots.structure_of(edges.pairs, (x.shape[0], edges.num_targets))


def _as_edges(structure: Structure) -> Edges:
    adjacency = snapshots.take_weight(structure, None)[0]
    return Edges(structure.edges, None, structure.size[1], adjacency)
