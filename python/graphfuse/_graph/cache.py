"""Recognising a raw graph that is passed again, so that it is laid out once.

An entry lives as long as the user's object. It is served only if the tensor's version counter
vouches for it, or else if the contents are equal.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._primitives import Adjacency, Structure
from . import formats, snapshots


class Stamp(NamedTuple):
    tensor: weakref.ref[Tensor]
    state: Hashable


class _Rows(NamedTuple):
    """What tells that a matrix in compressed rows is unchanged, without expanding it to edges."""

    adjacency: Adjacency
    offsets: Tensor
    stamps: list[Stamp | None]


class _Entry(NamedTuple):
    owner: weakref.ref[Any]  # its callback drops the entry
    structure: Structure
    index_stamp: Stamp | None
    weighted: Adjacency | None = None
    weight_stamp: Stamp | None = None
    rows: _Rows | None = None


_entries: dict[tuple[int, bool], _Entry] = {}


def lookup(
    owner: Any,
    index: Tensor,
    weight: Tensor | None,
    num_nodes: int,
    *,
    trust_versions: bool,
    reverse: bool = False,
) -> tuple[Adjacency, Tensor | None]:
    """Like `snapshots.take_weight`, for edges that were read from `owner`."""
    key = (id(owner), reverse)
    entry = _entries.get(key)
    stamp = stamp_of(index) if trust_versions else None
    if entry is None or entry.structure.num_nodes != num_nodes:
        entry = None
    elif not vouches(entry.index_stamp, stamp):
        same = _equal(entry.structure.edges, index.flip(0) if reverse else index)
        entry = entry._replace(index_stamp=stamp) if same else None
    if entry is None:
        _entries.pop(key, None)  # free the old layout before making the new one
        structure = snapshots.take_structure(index.flip(0) if reverse else index, num_nodes)
        forget = _entries.pop
        entry = _Entry(weakref.ref(owner, lambda _: forget(key, None)), structure, stamp)

    if weight is None or weight.requires_grad:
        # Fused optimisers skip the version counter, so it cannot vouch once weights are learnt.
        _entries[key] = entry if weight is None else entry._replace(weight_stamp=None)
        return snapshots.take_weight(entry.structure, weight)
    stamp = stamp_of(weight) if trust_versions else None
    weighted = entry.weighted
    if weighted is None or not (
        vouches(entry.weight_stamp, stamp) or _equal(weighted.weight, weight)
    ):
        weighted, _ = snapshots.take_weight(entry.structure, weight)
    _entries[key] = entry._replace(weighted=weighted, weight_stamp=stamp)
    return weighted, weighted.weight


def remember_rows(matrix: Any, adjacency: Adjacency) -> None:
    """After `lookup`, let `recall_rows` find `matrix` if it is stored by rows."""
    key, parts = (id(matrix), False), _row_parts(matrix)
    if parts and (entry := _entries.get(key)):
        rows = _Rows(adjacency, parts[0].clone(), [stamp_of(part) for part in parts])
        _entries[key] = entry._replace(rows=rows)


def recall_rows(matrix: Any, num_nodes: int, device: torch.device) -> Adjacency | None:
    entry = _entries.get((id(matrix), False))
    if entry is None or entry.rows is None or not (parts := _row_parts(matrix)):
        return None
    adjacency, offsets, stamps = entry.rows
    columns, weight = adjacency.structure.edges[0], adjacency.weight
    if len(parts) != len(stamps) or device != columns.device:
        return None
    if not matrix.size(0) == matrix.size(1) == num_nodes == adjacency.structure.num_nodes:
        return None
    # A torch matrix hands out new views each time, so its stamps never vouch. They must not: the
    # tensors that it was built from share its memory, but not its version counter.
    copies = offsets, columns, columns.new_ones(()).expand_as(columns) if weight is None else weight
    for part, stamp, copy in zip(parts, stamps, copies, strict=False):
        if not (vouches(stamp, stamp_of(part)) or _equal(copy, part)):
            return None
    return adjacency


def _row_parts(matrix: Any) -> list[Tensor]:
    """Offsets, columns and any values. Nothing for other formats, or for learnable values."""
    parts = []
    if isinstance(matrix, Tensor):
        if matrix.layout == torch.sparse_csr and not matrix.requires_grad:
            parts = [matrix.crow_indices(), matrix.col_indices(), matrix.values()]
    elif formats.is_a(matrix, "torch_sparse", "SparseTensor") and not matrix.requires_grad():
        parts = [part for part in matrix.csr() if part is not None]
    return parts


def adjacency_in_op(edges: Tensor, weight: Tensor | None, num_nodes: int) -> Adjacency:
    """The matrix for an op's arguments: snapshots, or raw tensors under compile and export."""
    structure = snapshots.find_structure(edges, num_nodes)
    if structure is None or weight is not None:
        formats.read(edges, weight)  # a traced or exported program has not checked their form
    if structure is None:  # compilers reuse buffers behind the version counter's back
        weight = None if weight is None else weight.detach()
        return lookup(edges.untyped_storage(), edges, weight, num_nodes, trust_versions=False)[0]
    found = snapshots.find_adjacency(structure, weight)
    return found or snapshots.take_weight(structure, weight)[0]


def stamp_of(tensor: Tensor) -> Stamp | None:
    if tensor.is_inference():
        return None
    state = (tensor._version, tensor.data_ptr(), tensor.shape, tensor.stride())
    return Stamp(weakref.ref(tensor), state)


def vouches(old: Stamp | None, new: Stamp | None) -> bool:
    if old is None or new is None:
        return False
    return old.tensor() is new.tensor() and old.state == new.state


def _equal(snapshot: Tensor | None, tensor: Tensor) -> bool:
    if snapshot is None or snapshot.device != tensor.device:
        return False
    return torch.equal(snapshot, tensor)
