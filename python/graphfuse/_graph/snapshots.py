"""Private, checked copies of edges and weights, and finding their layouts again.

Compiled and exported code hands an op only tensors. Nobody can edit a snapshot, so its address
identifies it for as long as it lives.
"""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._core import backends
from .._core.tensors import compute_dtype
from .structure import Adjacency, Bounds, Size, Structure, graph_kernels

_structures: WeakValueDictionary[Hashable, Structure] = WeakValueDictionary()
_adjacencies: WeakValueDictionary[Hashable, Adjacency] = WeakValueDictionary()


def take_structure(index: Tensor, size: Size | None) -> Structure:
    """Waits for the device, so that later calls need not."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # autograd may have to save the copy later
            return take_structure(index, size)
    return adopt(graph_kernels[backends.builder_for(index.device)].copy_edges(index, size))


def adopt(structure: Structure) -> Structure:
    """Make a snapshot of edges that are known to be valid, and that nobody else holds."""
    _structures[_identity(structure.edges), structure.size] = structure
    graph_kernels[backends.builder_for(structure.edges.device)].prepare(structure)
    return structure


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


def find(edges: Tensor, weight: Tensor | None, size: Bounds) -> Adjacency | Structure | None:
    """The matrix if `edges` and `weight` are snapshots, or the structure if only `edges` is."""
    return _adjacencies.get((_identity(edges), _identity(weight), size)) or structure_of(
        edges, size
    )


def _identity(x: Tensor | None) -> Hashable:
    return None if x is None else (x.data_ptr(), x.shape, x.device)
