"""A graph for the C++ kernels: its snapshot, and layouts that are built on first use."""

from ctypes import byref, c_char, c_char_p, c_int64, c_void_p

import torch
from torch import Tensor

from .._core import compat, cpp
from .._core.tensors import empty
from . import formats, plain
from .structure import PASSES_BEFORE_CLUSTERING, Adjacency, Size, Structure

_copy_edges = cpp.function("copy_edges", c_char_p, c_int64, c_int64, c_void_p, c_void_p)
_find_loops = cpp.function("find_loops", c_void_p, c_int64, c_void_p)
_build = cpp.function("build_layout", c_void_p, c_void_p, *[c_int64] * 8, c_void_p)
_free, _count_slots = cpp.function("free_layout", c_void_p), cpp.function("layout_slots", c_void_p)
_degrees, _arrange = cpp.kernel("degrees"), cpp.kernel("arrange_weights")
_inverse_counts = cpp.kernel("inverse_counts")
_EdgeCounts = c_int64 * 3


def copy_edges(index: Tensor, size: Size | None) -> Structure:
    if not compat.is_in_memory(index):
        return plain.copy_edges(index, size)
    num_edges, counts, loops = index.shape[1], _EdgeCounts(), None
    formats.check_counts(num_edges, size)
    edges, threads = empty(index, dtype=torch.int32), torch.get_num_threads()
    cpp.check(_copy_edges(cpp.strided(index), num_edges, threads, edges.data_ptr(), counts))
    num_sources, num_targets, num_loops = counts
    most_sources, most_targets = size or (formats.MAX_COUNT, formats.MAX_COUNT)
    if num_sources > most_sources or num_targets > most_targets:
        formats.check_ids(index, size)  # raises, and names the id
    size = size or formats.inferred_size(max(num_sources, num_targets), num_edges)
    if num_loops and size[0] == size[1]:
        loops = edges.new_empty(num_loops, dtype=torch.int64)
        _find_loops(edges.data_ptr(), num_edges, loops.data_ptr())
    return Structure(edges, size, loops)


class _Handle(c_void_p):
    """Frees a layout when it dies. It exists before the layout does, so Ctrl-C leaks nothing."""

    free = staticmethod(_free)  # at exit the module may be gone

    def __del__(self) -> None:
        self.free(self)


def build_layout(structure: Structure, transposed: bool, *options: int) -> c_char:
    """The first byte of a `Layout` of csrc/graph/layout.h, which explains the `options`."""
    num_edges, sources, handle = structure.edges.shape[1], cpp.address(structure.edges), _Handle()
    (S, T), targets = structure.size, sources + 4 * num_edges
    entries = (
        (sources, targets, num_edges, S, T) if transposed else (targets, sources, num_edges, T, S)
    )
    cpp.check(_build(*entries, *options, torch.get_num_threads(), byref(handle)))
    layout = c_char.from_address(handle.value or 0)
    vars(layout)["handle"] = handle
    return layout


def layout_of(
    structure: Structure,
    transposed: bool,
    options: tuple[int, ...],
    edge_ids: bool,
    passes: int = 1,
) -> c_char:
    """A kept layout. One that has edge ids also serves a caller that needs none.

    The caller will make `passes` over the graph. After enough of them, a clustered layout replaces
    this one. So the caller must hold the layout, and no bit may depend on the order of its rows.
    """
    block_rows, cluster_rows, renumber = options
    if structure.passes[transposed] < PASSES_BEFORE_CLUSTERING:
        cluster_rows = 0
    structure.passes[transposed] += passes
    key = ("cpp", transposed, options)
    clustered, has_ids, layout = structure.memo.get(key, (-1, False, None))
    if clustered < cluster_rows or has_ids < edge_ids:
        has_ids |= edge_ids
        layout = build_layout(structure, transposed, block_rows, cluster_rows, renumber, has_ids)
        structure.memo[key] = cluster_rows, has_ids, layout
    return layout


def layout_and_weights(
    adjacency: Adjacency,
    transposed: bool,
    options: tuple[int, ...],
    dtype: torch.dtype,
    passes: int = 1,
) -> tuple[c_char, Tensor | None]:
    """`layout_of`, and the weights in the order of its slots, one head after another."""
    weight, key = adjacency.weight, ("cpp", transposed, options)
    layout = layout_of(adjacency.structure, transposed, options, weight is not None, passes)
    if weight is None:
        return layout, None

    def arrange() -> Tensor:
        heads = weight.shape[1:].numel()
        out = empty(weight, heads * _count_slots(byref(layout)), dtype=dtype)
        _arrange((0, heads), dtype, layout, weight.to(dtype), out)
        return out

    if (arranged := adjacency.memo.get((key, dtype))) is None or arranged[0] is not layout:
        arranged = adjacency.memo[key, dtype] = layout, arrange()
    return arranged


def prepare(structure: Structure) -> None:
    """Nothing: the best layout depends on D and K, so the first call that needs one builds it."""


def degrees(adjacency: Adjacency) -> Tensor:
    (_, targets, _, num_targets), weight = adjacency.structure.ends(False), adjacency.weight
    out = empty(targets, num_targets, dtype=torch.float64)
    dtype = torch.float32 if weight is None else weight.dtype
    _degrees((num_targets, 0), dtype, targets, len(targets), weight, out)
    return out


def inverse_counts(structure: Structure, dtype: torch.dtype) -> Tensor:
    edges, num_targets = structure.edges, structure.size[1]
    out = edges.new_empty(num_targets, dtype=dtype)
    _inverse_counts((num_targets, 0), dtype, edges, edges.shape[1], out)
    return out
