"""Graphs made from another's edges, as PyG's attention layers make them in every call.

A graph derived from a snapshot is cached on it, so every layer and epoch reuses it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import compat
from .._core.tensors import empty
from . import formats, snapshots
from .structure import Edges, Size, Structure


class Looped(NamedTuple):
    """The edges that are not loops, in their order, and then a loop for each of the first ids."""

    edges: Edges
    kept: Tensor | None  # where the kept edges stood; None if all were kept
    num_loops: int

    @property
    def num_targets(self) -> int:
        assert self.edges.size is not None
        return self.edges.size[1]


def with_new_loops(x: Tensor, edges: Edges) -> Looped:
    """One loop for each id that is both a target and a source, in place of any."""
    if (structure := _structure_of(x, edges)) is not None:
        return looped_structure(structure)
    assert edges.size is not None
    # A trace's sizes are tensors, which `sym_min` refuses.
    pairs, count = edges.pairs, (min if torch.jit.is_tracing() else torch.sym_min)(*edges.size)
    kept = torch.ne(*pairs.unbind()).nonzero().squeeze(1)
    loops = torch.arange(count, dtype=pairs.dtype, device=pairs.device).expand(2, -1)
    pairs = torch.cat([pairs.index_select(1, kept), loops], 1)
    return Looped(Edges(pairs, None, edges.size), kept, count)


def looped_structure(structure: Structure) -> Looped:
    return structure.memo.remember("new loops", lambda: _build_looped(structure))


@compat.fills_a_cache
@torch.inference_mode(False)  # autograd may have to save the result later
def _build_looped(structure: Structure) -> Looped:
    pairs, kept, count = structure.edges, _other_than_loops(structure), min(structure.size)
    first = pairs.shape[1] if kept is None else len(kept)
    formats.check_counts(first + count, None)
    looped = empty(pairs, 2, first + count)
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
    """The positions of the edges that are not loops. `nonzero` would make them in int64."""
    pairs, loops = structure.edges, structure.loops
    if structure.size[0] != structure.size[1]:  # a rectangular graph does not record its loops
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
    """Each distinct edge once, in any order."""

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
    size = edges.size
    assert size is not None
    if (structure := _structure_of(x, edges)) is None:
        return Edges(rewrite(edges.pairs, size), None, size)

    @compat.fills_a_cache
    def build() -> Edges | None:
        pairs = rewrite(edges.pairs, size)  # a memo that held its own structure would be a cycle
        return None if pairs is edges.pairs else _as_edges(snapshots.take_structure(pairs, size))

    return structure.memo.remember(key, build) or edges


def _structure_of(x: Tensor, edges: Edges) -> Structure | None:
    """None for edges that were not laid out, and where a trace has to record what is done."""
    return None if compat.is_traced(x) else edges.structure


def _as_edges(structure: Structure) -> Edges:
    return Edges.of(snapshots.take_weight(structure, None)[0])
