"""Recognising a raw graph that is passed again, so that it is laid out once.

An entry lives as long as the user's object, and is served only if all of its contents are equal.
No version counter is trusted: NumPy, `.data` and fused optimisers all write behind its back.
"""

import weakref
from dataclasses import dataclass

from torch import Tensor

from .. import _torch
from . import formats, matrices, snapshots
from .edges import Edges
from .structure import Adjacency, Bounds, Size, Structure


@dataclass
class _Entry:
    owner: weakref.ref[object]  # its callback drops the entry
    structure: Structure
    unweighted: Adjacency | None = None
    weighted: Adjacency | None = None
    # For a sparse matrix: its Adjacency, and a copy of each of its arrays.
    matrix: tuple[Adjacency, list[Tensor]] | None = None


_entries: dict[tuple[int, bool], _Entry] = {}


def lookup(
    owner: object, pairs: Tensor, weight: Tensor | None, size: Bounds, reverse: bool = False
) -> Edges:
    """The snapshot of what was read from `owner`. With `reverse`, each edge is turned round."""
    _refuse_capture(pairs)
    key, forget = (id(owner), reverse), _entries.pop
    entry, is_fixed = _entries.get(key), weight is not None and not weight.requires_grad
    weighted, has_edges = None, False
    if entry is not None and _fits(entry.structure.size, size):
        kept, weighted = entry.structure.edges, entry.weighted if is_fixed else None
        ends = [(kept[0], pairs[1]), (kept[1], pairs[0])] if reverse else [(kept, pairs)]
        weights = None if weighted is None else weighted.weight, weight
        has_weight, *same = snapshots.are_equal([weights, *ends])
        has_edges = all(same)
        weighted = weighted if has_edges and has_weight else None
        del kept, ends, weights
    if entry is None or not has_edges:
        del entry
        forget(key, None)  # free the old layout before making the new one
        pairs = pairs.flip(0) if reverse else pairs
        structure = snapshots.take_structure(pairs, formats.settled_size(pairs, size))
        entry = _entries[key] = _Entry(weakref.ref(owner, lambda _: forget(key, None)), structure)

    if weight is None:
        entry.unweighted = entry.unweighted or snapshots.take_weight(entry.structure, None)[0]
        return Edges.of(entry.unweighted)
    if not is_fixed:
        return Edges.of(*snapshots.take_weight(entry.structure, weight))
    entry.weighted = weighted = weighted or snapshots.take_weight(entry.structure, weight)[0]
    return Edges.of(weighted)


def _fits(size: Size, wanted: Bounds) -> bool:
    return wanted[0] in (None, size[0]) and wanted[1] in (None, size[1])


def _refuse_capture(x: Tensor) -> None:
    if _torch.is_capturing(x):
        raise RuntimeError(
            "a raw graph cannot be captured in a CUDA graph, since a replay would not see changes "
            "to it; build a graphfuse.Graph beforehand, and use graph.with_weights(w) for weights "
            "that change"
        )


def remember_matrix(matrix: object, adjacency: Adjacency) -> None:
    """After `lookup`, let `recall_matrix` find a sparse `matrix` without reading it as edges."""
    arrays, entry = matrices.arrays_of(matrix), _entries.get((id(matrix), False))
    if arrays is None or entry is None:
        return
    (sources, targets), values = adjacency.structure.edges, adjacency.weight
    if values is None and "values" in arrays:
        values = arrays["values"].new_ones(()).expand_as(sources)
    known, copies = {"columns": sources, "rows": targets, "values": values}, []
    for name, array in arrays.items():  # a SciPy matrix may have had more entries
        copy = known.get(name)
        copies.append(copy if copy is not None and copy.shape == array.shape else array.clone())
    entry.matrix = adjacency, copies


def recall_matrix(matrix: object) -> Edges | None:
    entry = _entries.get((id(matrix), False))
    if entry is None or entry.matrix is None or (arrays := matrices.arrays_of(matrix)) is None:
        return None
    adjacency, copies = entry.matrix
    if len(arrays) != len(copies) or matrices.size_of(matrix) != adjacency.structure.size:
        return None
    _refuse_capture(copies[0])
    is_same = all(snapshots.are_equal(list(zip(copies, arrays.values(), strict=True))))
    return Edges.of(adjacency) if is_same else None


def adjacency_in_op(pairs: Tensor, weight: Tensor | None, size: Bounds) -> Adjacency:
    """The matrix for an op's arguments: snapshots, or raw tensors under compile and export."""
    if found := snapshots.find(pairs, weight, size):
        return found
    # Compiled code hands the op a new tensor object in each call, so the owner is the storage.
    weight = None if weight is None else weight.detach()
    adjacency = lookup(pairs.untyped_storage(), pairs, weight, size).adjacency
    assert adjacency is not None
    return adjacency
