"""Recognising a raw graph that is passed again, so that it is laid out once.

An entry lives as long as the user's object, and is served only if all of its contents are equal.
No version counter is trusted: NumPy, `.data` and fused optimisers all write behind its back.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from .._core import backends, checks, compat
from . import formats, matrices, snapshots
from .structure import Adjacency, Bounds, Edges, Layout, Structure

_FEW_VALUES = 2048  # torch compares so many in the time that a native call takes to start
_INDEX_DTYPES = set(checks.INDEX_DTYPES)


@dataclass
class _Entry:
    owner: weakref.ref[object]  # its callback drops the entry
    structure: Structure
    unweighted: Edges | None = None
    weighted: Edges | None = None
    matrix: tuple[Edges, list[Tensor]] | None = None  # a sparse matrix, and a copy of its arrays


_entries: dict[tuple[int, bool], _Entry] = {}


def lookup(
    owner: object, pairs: Tensor, weight: Tensor | None, size: Bounds, reverse: bool = False
) -> Edges:
    """The snapshot of what was read from `owner`. With `reverse`, each edge is turned round."""
    _refuse_capture(pairs)
    key, forget = (id(owner), reverse), _entries.pop
    is_fixed = weight is not None and not weight.requires_grad
    entry = _checked_entry(key, pairs, weight if is_fixed else None, size)
    if entry is None:
        forget(key, None)  # free the old layout before making the new one
        pairs = pairs.flip(0) if reverse else pairs
        structure = snapshots.take_structure(pairs, formats.settled_size(pairs, size))
        entry = _entries[key] = _Entry(weakref.ref(owner, lambda _: forget(key, None)), structure)
    if known := entry.unweighted if weight is None else is_fixed and entry.weighted:
        return known
    edges = Edges.of(*snapshots.take_weight(entry.structure, weight))
    if weight is None:
        entry.unweighted = edges
    elif is_fixed:
        entry.weighted = edges
    return edges


def _checked_entry(
    key: tuple[int, bool], pairs: Tensor, weight: Tensor | None, size: Bounds
) -> _Entry | None:
    """The entry, if it has these edges. Weights of its own that differ from `weight` go."""
    if (entry := _entries.get(key)) is None:
        return None
    (S, T), kept, (_, reverse) = entry.structure.size, entry.structure.edges, key
    if size[0] not in (None, S) or size[1] not in (None, T):
        return None
    ends = [(kept[0], pairs[1]), (kept[1], pairs[0])] if reverse else [(kept, pairs)]
    kept_weight = None if weight is None or entry.weighted is None else entry.weighted.weight
    has_weight, *has_ends = are_equal([(kept_weight, weight), *ends])
    entry.weighted = entry.weighted if has_weight else None
    return entry if all(has_ends) else None


def are_equal(pairs: Iterable[tuple[Tensor | None, Tensor | None]]) -> list[bool]:
    """Whether each snapshot has its tensor's values, in any dtype. A GPU is waited for once."""
    answers = [_compare(snapshot, x) for snapshot, x in pairs]
    pending = [answer for answer in answers if isinstance(answer, Tensor)]
    found = iter(compat.read_all(pending) if pending else ())
    return [bool(next(found)) if isinstance(answer, Tensor) else answer for answer in answers]


def _compare(snapshot: Tensor | None, x: Tensor | None) -> Tensor | bool:
    if snapshot is None or x is None:
        return snapshot is x
    if snapshot.shape != x.shape or snapshot.device != x.device:
        return False
    if not x.is_cpu:
        return (snapshot == x).all()
    is_alike = snapshot.dtype == x.dtype or {snapshot.dtype, x.dtype} == _INDEX_DTYPES
    is_simple = is_alike and x.dim() <= 2 and x.element_size() in (4, 8)
    is_worth_it = is_simple and x.numel() >= _FEW_VALUES and compat.is_in_memory(x)
    if is_worth_it and backends.builder_for(x.device) == "cpp":
        from .._core import cpp  # which may not have been built

        return cpp.are_equal(snapshot, x)
    return snapshot.equal(x)


def _refuse_capture(x: Tensor) -> None:
    if compat.is_capturing(x):
        raise RuntimeError(
            "a raw graph cannot be captured in a CUDA graph, since a replay would not see changes "
            "to it; build a graphfuse.Graph beforehand, and use graph.with_weights(w) for weights "
            "that change"
        )


def remember_matrix(matrix: object, edges: Edges) -> None:
    """After `lookup`, let `recall_matrix` find a sparse `matrix` without reading it as edges."""
    arrays, entry = matrices.arrays_of(matrix), _entries.get((id(matrix), False))
    if arrays is None or entry is None:
        return
    (sources, targets), values = edges.pairs, edges.weight
    if values is None and "values" in arrays:
        values = arrays["values"].new_ones(()).expand_as(sources)
    known, copies = {"columns": sources, "rows": targets, "values": values}, []
    for name, array in arrays.items():  # a SciPy matrix may have had more entries
        copy = known.get(name)
        copies.append(copy if copy is not None and copy.shape == array.shape else array.clone())
    entry.matrix = edges, copies


def recall_matrix(matrix: object) -> Edges | None:
    entry = _entries.get((id(matrix), False))
    if entry is None or entry.matrix is None or (arrays := matrices.arrays_of(matrix)) is None:
        return None
    edges, copies = entry.matrix
    if len(arrays) != len(copies) or matrices.size_of(matrix) != edges.size:
        return None
    _refuse_capture(copies[0])
    return edges if all(are_equal(zip(copies, arrays.values(), strict=True))) else None


def adjacency_of(pairs: Tensor, weight: Tensor | None, size: Bounds, layout: Layout) -> Adjacency:
    """The matrix for an op's arguments. Only compiled and exported code has no `layout`."""
    weight = None if weight is None else weight.detach()
    # Compiled code hands the op a new tensor object in each call, so the owner is the storage.
    found = (
        layout
        or snapshots.find(pairs, weight, size)
        or lookup(pairs.untyped_storage(), pairs, weight, size).layout
    )
    assert found is not None
    if isinstance(found, Adjacency):
        return found
    return Adjacency.of(found) if weight is None else snapshots.take_weight(found, weight)[0]
