"""Recognising a raw graph that is passed again, so that it is laid out once.

An entry lives as long as the user's object. It is served if the contents are equal. Where a version
counter vouches for them, a GPU takes its word, and a CPU compares as much as it can afford.
"""

import contextlib
import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _advice, _torch
from . import formats, learnt, matrices, snapshots
from .structure import Adjacency, Size, Structure

_ALWAYS_COMPARED = 1 << 15  # edges
_PASSES_PER_COMPARISON = 16  # so many cost some tens of times as much as comparing every edge
_Part = tuple[float, float]  # of an array, whose whole is (0, 1)
_WHOLE = (0.0, 1.0)


class Stamp(NamedTuple):
    tensor: weakref.ref[Tensor]
    state: Hashable


def stamp_of(x: Tensor) -> Stamp | None:
    """None if x is known to change without a new version."""
    version, storage = _torch.version_of(x), x.untyped_storage()
    # A GPU tensor on borrowed memory may be the result of a CUDA graph, which each replay rewrites.
    is_borrowed = x.is_cuda and not storage.resizable()
    if version is None or is_borrowed or learnt.holds_parameter(storage):
        return None
    return Stamp(weakref.ref(x), (version, x.data_ptr(), x.shape, x.stride()))


def vouches(old: Stamp | None, new: Stamp | None) -> bool:
    return bool(old and new and old.tensor() is new.tensor() and old.state == new.state)


@dataclass
class _Audit:
    """Finds edits through `.data` or NumPy, for a few percent of what the kernels have cost."""

    passes: int = 0
    position: float = 0.0

    def next_part(self, structure: Structure) -> _Part:
        if (num_edges := structure.edges.shape[1]) <= _ALWAYS_COMPARED:
            return _WHOLE
        before, self.passes = self.passes, sum(structure.passes)
        share = max((self.passes - before) / _PASSES_PER_COMPARISON, _ALWAYS_COMPARED / num_edges)
        stop = min(self.position + share, 1.0)
        self.position = stop % 1
        return max(stop - share, 0.0), stop


def _holds(snapshot: Tensor | None, x: Tensor, is_vouched: bool, part: _Part) -> bool:
    """Whether x still equals its snapshot, judged by a `part` of them if its stamp vouches."""
    if is_vouched and not x.is_cpu:
        return True
    if is_vouched and part != _WHOLE and snapshot is not None:
        axis = 0 if snapshot.is_floating_point() else -1  # weights are [E, ...], ids [..., E]
        start, stop = int(part[0] * x.shape[axis]), math.ceil(part[1] * x.shape[axis])
        snapshot, x = (
            snapshot.narrow(axis, start, stop - start),
            x.narrow(axis, start, stop - start),
        )
    return snapshots.matches(snapshot, x)


def _holds_edges(
    edges: Tensor, index: Tensor, reverse: bool, is_vouched: bool, part: _Part
) -> bool:
    if reverse:
        return all(_holds(edges[row], index[1 - row], is_vouched, part) for row in (0, 1))
    return _holds(edges, index, is_vouched, part)


@dataclass
class _Entry:
    owner: weakref.ref[Any]  # its callback drops the entry
    structure: Structure
    index_stamp: Stamp | None = None
    unweighted: Adjacency | None = None
    weighted: Adjacency | None = None
    weight_stamp: Stamp | None = None
    audit: _Audit = field(default_factory=_Audit)
    # For a sparse matrix: its Adjacency, and a copy and a stamp of each of its arrays.
    matrix: tuple[Adjacency, list[Tensor], list[Stamp | None]] | None = None


_entries: dict[tuple[int, bool], _Entry] = {}


def lookup(
    owner: Any, index: Tensor, weight: Tensor | None, size: Size, *, reverse: bool = False
) -> tuple[Adjacency, Tensor | None]:
    """Like `snapshots.take_weight`, for edges that were read from `owner`.

    Version counters are trusted only if `index` is the owner, and so the user's own tensor.
    """
    _warn_if_captured(index)
    stamp = stamp_of if owner is index else lambda _: None
    key, forget, index_stamp = (id(owner), reverse), _entries.pop, stamp(index)
    entry = _entries.get(key)
    entry = entry if entry and entry.structure.size == size else None
    is_vouched = entry is not None and vouches(entry.index_stamp, index_stamp)
    part = entry.audit.next_part(entry.structure) if entry and is_vouched else _WHOLE
    if entry is None or not _holds_edges(entry.structure.edges, index, reverse, is_vouched, part):
        del entry
        forget(key, None)  # free the old layout before making the new one
        structure = snapshots.take_structure(index.flip(0) if reverse else index, size)
        watch = weakref.ref(owner, lambda _: forget(key, None))
        entry = _entries[key] = _Entry(watch, structure, index_stamp)
    elif not is_vouched:
        entry = _entries[key] = replace(entry, index_stamp=index_stamp)

    if weight is None:
        entry.unweighted = entry.unweighted or snapshots.take_weight(entry.structure, None)[0]
        return entry.unweighted, None
    if weight.requires_grad:
        learnt.note(weight)
        return snapshots.take_weight(entry.structure, weight)
    weighted, weight_stamp = entry.weighted, stamp(weight)
    is_same = vouches(entry.weight_stamp, weight_stamp)
    # A new copy spares a GPU the wait for a comparison, unless it has just waited for the edges'.
    may_compare = is_same or weight.is_cpu or not is_vouched
    if weighted is None or not (may_compare and _holds(weighted.weight, weight, is_same, part)):
        weighted, _ = snapshots.take_weight(entry.structure, weight)
    if weighted is not entry.weighted or not is_same:
        _entries[key] = replace(entry, weighted=weighted, weight_stamp=weight_stamp)
    return weighted, weighted.weight


def lookup_edges(
    owner: Any, index: Tensor, num_sources: int | None, num_targets: int | None
) -> Adjacency:
    """`lookup` without weights, where a size may be unknown. It shares another op's entry."""
    if num_sources is not None and num_targets is not None:
        return lookup(owner, index, None, (num_sources, num_targets))[0]
    entry = _entries.get((id(owner), False))
    if entry is not None and num_targets in (None, entry.structure.size[1]):
        with contextlib.suppress(ValueError):  # the ids may have outgrown that size since
            return lookup(owner, index, None, entry.structure.size)[0]
    return lookup(owner, index, None, formats.least_size(index, num_targets))[0]


def _warn_if_captured(edges: Tensor) -> None:
    if _torch.is_capturing(edges):
        _advice.warn_once(
            "the edges, and any weights that need no gradient, are frozen into this CUDA graph: a "
            "replay will not see what is copied into them later. Pass a graphfuse.Graph if they "
            "are fixed, with graph.with_weights(w) for weights that change"
        )


def remember_matrix(matrix: Any, adjacency: Adjacency) -> None:
    """After `lookup`, let `recall_matrix` find a sparse `matrix` without reading it as edges."""
    if (found := matrices.arrays_of(matrix)) is None:
        return
    if (entry := _entries.get((id(matrix), False))) is None:
        return
    (sources, targets), values = adjacency.structure.edges, adjacency.weight
    if values is None and "values" in found.arrays:
        values = found.arrays["values"].new_ones(()).expand_as(sources)
    known, copies = {"columns": sources, "rows": targets, "values": values}, []
    for name, array in found.arrays.items():  # a SciPy matrix may have had more entries
        copy = known.get(name)
        copies.append(copy if copy is not None and copy.shape == array.shape else array.clone())
    entry.matrix = adjacency, copies, [stamp_of(array) for array in found.arrays.values()]


def recall_matrix(
    matrix: Any, size: tuple[int, int | None], device: torch.device
) -> Adjacency | None:
    """`size` may leave the number of targets to the matrix."""
    entry = _entries.get((id(matrix), False))
    if entry is None or entry.matrix is None or (found := matrices.arrays_of(matrix)) is None:
        return None
    (adjacency, copies, stamps), (own, arrays) = entry.matrix, found
    fits = own == adjacency.structure.size and size in (own, (own[0], None))
    if not fits or len(arrays) != len(copies) or device != copies[0].device:
        return None
    _warn_if_captured(copies[0])
    # A SparseTensor returns the same tensors each time, so their stamps can vouch for it. Others
    # return new views, which are compared in full: edits to the tensors that a torch matrix was
    # built from change its contents, but not its version.
    part = entry.audit.next_part(adjacency.structure)
    for array, copy, stamp in zip(arrays.values(), copies, stamps, strict=True):
        if not _holds(copy, array, vouches(stamp, stamp_of(array)), part):
            return None
    return adjacency


def adjacency_in_op(edges: Tensor, weight: Tensor | None, size: Size) -> Adjacency:
    """The matrix for an op's arguments: snapshots, or raw tensors under compile and export."""
    if found := snapshots.find(edges, weight, size):
        if (watch := found.watch) is not None and watch.has_warned():
            found.watch = None
        return found
    # Compilers reuse buffers behind the version counter's back, so the owner is the storage.
    weight = None if weight is None else weight.detach()
    return lookup(edges.untyped_storage(), edges, weight, size)[0]
