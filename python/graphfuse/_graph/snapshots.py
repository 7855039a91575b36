"""Private, validated copies of edges and weights, and finding their layouts again.

An op sees only tensors. Nobody can edit a snapshot, so its address identifies it while it lives.
"""

from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _backends, _checks, _memory
from .._primitives import Adjacency, Structure, compute_dtype
from .formats import checked_num_nodes

_structures: WeakValueDictionary[tuple[int, int], Structure] = WeakValueDictionary()
_adjacencies: WeakValueDictionary[tuple[int, int], Adjacency] = WeakValueDictionary()


def must_wait() -> bool:
    """Whether tensors may be stand-ins, which only the op that gets them can read and lay out."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def take_structure(index: Tensor, num_nodes: int | None) -> Structure:
    num_nodes = checked_num_nodes(index, num_nodes)
    with torch.inference_mode(False):  # autograd may have to save it later
        edges = _memory.empty(index, index.shape, torch.int32).copy_(index)
    structure = Structure(edges, num_nodes)
    loop_edges(structure)  # this and `prepare` wait for the device, which later calls must not
    _backends.builder_for(edges.device).prepare(structure)
    _structures[edges.data_ptr(), num_nodes] = structure
    return structure


def take_weight(
    structure: Structure, weight: Tensor | None, *, wait: bool = False
) -> tuple[Adjacency, Tensor | None]:
    """The weighted matrix, and the copy of `weight` in it, still attached to autograd."""
    if weight is None:
        return Adjacency(structure), None
    finite = weight.detach().isfinite()
    _checks.require(finite, "edge_weight must be finite, but has NaN or Inf", wait=wait)
    tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracked):
        copy = weight.to(compute_dtype(weight.dtype), copy=True).contiguous()
        adjacency = Adjacency(structure, copy.detach())
    _adjacencies[id(structure), copy.data_ptr()] = adjacency
    return adjacency, copy


def find_structure(edges: Tensor, num_nodes: int) -> Structure | None:
    structure = _structures.get((edges.data_ptr(), num_nodes))
    return structure if structure is not None and _same_view(structure.edges, edges) else None


def find_adjacency(structure: Structure, weight: Tensor | None) -> Adjacency | None:
    if weight is None:
        return Adjacency(structure)
    found = _adjacencies.get((id(structure), weight.data_ptr()))
    if found is None or found.weight is None or not _same_view(found.weight, weight):
        return None
    return found


def loop_edges(structure: Structure) -> Tensor:
    """The ids of the edges that are self loops, ascending."""
    source, target = structure.edges
    return structure.memo.remember("loops", lambda: (source == target).nonzero()[:, 0])


def _same_view(snapshot: Tensor, tensor: Tensor) -> bool:
    return (
        snapshot.data_ptr() == tensor.data_ptr()
        and snapshot.shape == tensor.shape
        and snapshot.device == tensor.device
    )
