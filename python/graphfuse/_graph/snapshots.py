"""Private, validated copies of edges and weights, and finding their layouts again.

An op sees only tensors. Nobody can edit a snapshot, so its address identifies it while it lives.
"""

from collections.abc import Hashable, Iterable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _backends, _checks, _memory, _torch
from .._precision import compute_dtype
from .formats import check_counts, check_ids
from .kernels import cpp_kernels, graph_kernels
from .structure import Adjacency, Bounds, Size, Structure

_FEW_VALUES = 2048  # torch compares so many in the time that a native call takes to start
_INDEX_DTYPES = set(_checks.INDEX_DTYPES)
_structures: WeakValueDictionary[Hashable, Structure] = WeakValueDictionary()
_adjacencies: WeakValueDictionary[Hashable, Adjacency] = WeakValueDictionary()


def take_structure(index: Tensor, size: Size | None) -> Structure:
    """Waits for the device, so that later calls need not."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # autograd may have to save the copy later
            return _take_structure(index, size)
    return _take_structure(index, size)


def _take_structure(index: Tensor, size: Size | None) -> Structure:
    backend = _backends.builder_for(index.device)
    copy = cpp_kernels().copy_edges if backend == "cpp" and _is_in_memory(index) else _copy_edges
    return adopt(copy(index, size))


def adopt(structure: Structure) -> Structure:
    """Make a snapshot of edges that are known to be valid, and that nobody else holds."""
    _structures[_identity(structure.edges), structure.size] = structure
    graph_kernels(_backends.builder_for(structure.edges.device)).prepare(structure)
    return structure


def _copy_edges(index: Tensor, size: Size | None) -> Structure:
    check_counts(index.shape[1], size)
    is_loop = index[0] == index[1]
    size, (num_loops,) = check_ids(index, size, is_loop.count_nonzero())
    edges = _memory.empty(index, dtype=torch.int32).copy_(index)
    has_loops = num_loops and size[0] == size[1]
    return Structure(edges, size, _torch.true_positions(is_loop, num_loops) if has_loops else None)


def are_equal(pairs: Iterable[tuple[Tensor | None, Tensor | None]]) -> list[bool]:
    """Whether each snapshot has its tensor's values, in any dtype. A GPU is waited for once."""
    answers = [_compare(snapshot, x) for snapshot, x in pairs]
    pending = [answer for answer in answers if isinstance(answer, Tensor)]
    found = iter(_torch.read_all(pending) if pending else ())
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
    is_worth_it = is_simple and x.numel() >= _FEW_VALUES and _is_in_memory(x)
    if is_worth_it and _backends.builder_for(x.device) == "cpp":
        return cpp_kernels().are_equal(snapshot, x)
    return snapshot.equal(x)


def _is_in_memory(x: Tensor) -> bool:
    """Whether x is just what lies at its address, and no tracer expects to see it being read."""
    return not _torch.needs_dispatcher((x,), (0,)) and not x.is_neg() and x.data_ptr() != 0


def take_weight(structure: Structure, weight: Tensor | None) -> tuple[Adjacency, Tensor | None]:
    """The weighted matrix, and the copy of `weight` in it, still attached to autograd."""
    copy = None
    if weight is not None:
        tracked = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            copy = weight.to(compute_dtype(weight.dtype), copy=True).contiguous()
            weight = copy.detach()
    adjacency = Adjacency.of(structure, weight)
    _adjacencies[_identity(structure.edges), _identity(weight), structure.size] = adjacency
    return adjacency, copy


def structure_of(edges: Tensor, size: Bounds) -> Structure | None:
    return _structures.get((_identity(edges), size))


def find(edges: Tensor, weight: Tensor | None, size: Bounds) -> Adjacency | None:
    """The matrix, if `edges` is a snapshot. `weight` is copied if it is none itself."""
    if found := _adjacencies.get((_identity(edges), _identity(weight), size)):
        return found
    structure = structure_of(edges, size)
    return None if structure is None else take_weight(structure, weight)[0]


def _identity(x: Tensor | None) -> Hashable:
    return None if x is None else (x.data_ptr(), x.shape, x.device)
