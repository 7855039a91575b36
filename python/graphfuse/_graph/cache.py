"""Recognising a raw graph that is passed again, so that it is laid out once.

An entry lives as long as the user's object. It is served only if the tensor's version counter
vouches for it, or else if the contents are equal.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from . import formats, snapshots
from .structure import Adjacency, Size, Structure


class Stamp(NamedTuple):
    tensor: weakref.ref[Tensor]
    state: Hashable


def stamp_of(x: Tensor) -> Stamp | None:
    if (version := _torch.version_of(x)) is None:
        return None
    return Stamp(weakref.ref(x), (version, x.data_ptr(), x.shape, x.stride()))


def vouches(old: Stamp | None, new: Stamp | None) -> bool:
    return bool(old and new and old.tensor() is new.tensor() and old.state == new.state)


@dataclass
class _Entry:
    owner: weakref.ref[Any]  # its callback drops the entry
    structure: Structure
    index_stamp: Stamp | None = None
    unweighted: Adjacency | None = None
    weighted: Adjacency | None = None
    weight_stamp: Stamp | None = None
    # For a matrix in compressed rows: its Adjacency, a copy of its offsets, and its parts' stamps.
    rows: tuple[Adjacency, Tensor, list[Stamp | None]] | None = None


_entries: dict[tuple[int, bool], _Entry] = {}


def lookup(
    owner: Any, index: Tensor, weight: Tensor | None, size: Size, *, reverse: bool = False
) -> tuple[Adjacency, Tensor | None]:
    """Like `snapshots.take_weight`, for edges that were read from `owner`.

    Version counters are trusted only if `index` is the owner, and so the user's own tensor.
    """
    stamp = stamp_of if owner is index else lambda _: None
    key, forget = (id(owner), reverse), _entries.pop
    entry = _entries.get(key)
    entry = entry if entry and entry.structure.size == size else None
    if entry is None or not vouches(entry.index_stamp, stamp(index)):
        edges = index.flip(0) if reverse else index
        if entry is None or not _equal(entry.structure.edges, edges):
            del entry
            forget(key, None)  # free the old layout before making the new one
            watch = weakref.ref(owner, lambda _: forget(key, None))
            entry = _Entry(watch, snapshots.take_structure(edges, size))
        entry = _entries[key] = replace(entry, index_stamp=stamp(index))

    if weight is None:
        entry.unweighted = entry.unweighted or snapshots.take_weight(entry.structure, None)[0]
        return entry.unweighted, None
    if weight.requires_grad:  # fused optimisers skip the version counter, so it cannot vouch
        _entries[key] = replace(entry, weight_stamp=None)
        return snapshots.take_weight(entry.structure, weight)
    weighted = entry.weighted
    if weighted is None or not vouches(entry.weight_stamp, stamp(weight)):
        if weighted is None or not _equal(weighted.weight, weight):
            weighted, _ = snapshots.take_weight(entry.structure, weight)
        _entries[key] = replace(entry, weighted=weighted, weight_stamp=stamp(weight))
    return weighted, weighted.weight


def remember_rows(matrix: Any, adjacency: Adjacency) -> None:
    """After `lookup`, let `recall_rows` find a CSR `matrix` without expanding it to edges."""
    if (parts := _row_parts(matrix)) and (entry := _entries.get((id(matrix), False))):
        entry.rows = adjacency, parts[0].clone(), [stamp_of(part) for part in parts]


def recall_rows(
    matrix: Any, size: tuple[int, int | None], device: torch.device
) -> Adjacency | None:
    """`size` may leave the number of targets to the matrix."""
    entry = _entries.get((id(matrix), False))
    if entry is None or entry.rows is None or not (parts := _row_parts(matrix)):
        return None
    adjacency, offsets, stamps = entry.rows
    columns, weight = adjacency.structure.edges[0], adjacency.weight
    own = (matrix.size(1), matrix.size(0))
    fits = own == adjacency.structure.size and size in (own, (own[0], None))
    if not fits or len(parts) != len(stamps) or device != columns.device:
        return None
    # A SparseTensor returns the same parts each time, so their stamps can vouch for it. A torch
    # matrix returns new views, which are compared: edits to the tensors that it was built from
    # change its contents, but not its version.
    copies = offsets, columns, columns.new_ones(()).expand_as(columns) if weight is None else weight
    for part, stamp, copy in zip(parts, stamps, copies, strict=False):
        if not (vouches(stamp, stamp_of(part)) or _equal(copy, part)):
            return None
    return adjacency


def _row_parts(matrix: Any) -> list[Tensor]:
    """Offsets, columns and any values. Nothing for other formats, or for learnable values."""
    if isinstance(matrix, Tensor):
        is_fixed = matrix.layout == torch.sparse_csr and not matrix.requires_grad
        return [matrix.crow_indices(), matrix.col_indices(), matrix.values()] if is_fixed else []
    is_fixed = formats.is_a(matrix, "torch_sparse", "SparseTensor") and not matrix.requires_grad()
    return [part for part in matrix.csr() if part is not None] if is_fixed else []


def adjacency_in_op(edges: Tensor, weight: Tensor | None, size: Size) -> Adjacency:
    """The matrix for an op's arguments: snapshots, or raw tensors under compile and export."""
    if found := snapshots.find(edges, weight, size):
        return found
    # Compilers reuse buffers behind the version counter's back, so the owner is the storage.
    weight = None if weight is None else weight.detach()
    return lookup(edges.untyped_storage(), edges, weight, size)[0]


def _equal(snapshot: Tensor | None, x: Tensor) -> bool:
    return snapshot is not None and snapshot.device == x.device and snapshot.equal(x)
