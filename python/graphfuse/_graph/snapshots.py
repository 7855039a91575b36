"""Private, validated copies of edges and weights, and finding their layouts again.

An op sees only tensors. Nobody can edit a snapshot, so its address identifies it while it lives.
"""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _backends, _checks, _memory, _torch
from .._precision import compute_dtype
from .formats import check_ids
from .kernels import graph_kernels
from .structure import Adjacency, Size, Structure

_structures: WeakValueDictionary[Hashable, Structure] = WeakValueDictionary()
_adjacencies: WeakValueDictionary[Hashable, Adjacency] = WeakValueDictionary()


def take_structure(index: Tensor, size: Size | None) -> Structure:
    """Waits for the device, so that later calls need not."""
    is_loop = index[0] == index[1]
    size, (num_loops,) = check_ids(index, size, is_loop.count_nonzero())
    with torch.inference_mode(False):  # autograd may have to save it later
        edges = _memory.empty(index, dtype=torch.int32).copy_(index)
    loops = _torch.true_positions(is_loop, num_loops) if num_loops else None
    structure = _structures[_identity(edges), size] = Structure(edges, size, loops)
    graph_kernels(_backends.builder_for(edges.device)).prepare(structure)
    return structure


def take_weight(
    structure: Structure, weight: Tensor | None, *, wait: bool = False
) -> tuple[Adjacency, Tensor | None]:
    """The weighted matrix, and the copy of `weight` in it, still attached to autograd."""
    copy = None
    if weight is not None:
        _checks.finite_weights(weight, wait=wait)
        tracked = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            copy = weight.to(compute_dtype(weight.dtype), copy=True).contiguous()
            weight = copy.detach()
    adjacency = Adjacency.of(structure, weight)
    _adjacencies[_identity(structure.edges), _identity(weight), structure.size] = adjacency
    return adjacency, copy


def structure_of(edges: Tensor, size: Size) -> Structure | None:
    return _structures.get((_identity(edges), size))


def find(edges: Tensor, weight: Tensor | None, size: Size) -> Adjacency | None:
    """The matrix, if `edges` is a snapshot. `weight` is copied if it is none itself."""
    if found := _adjacencies.get((_identity(edges), _identity(weight), size)):
        return found
    structure = structure_of(edges, size)
    return None if structure is None else take_weight(structure, weight)[0]


def _identity(x: Tensor | None) -> Hashable:
    return None if x is None else (x.data_ptr(), x.shape, x.device)
