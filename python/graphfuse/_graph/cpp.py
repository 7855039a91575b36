"""Layouts for the C++ kernels, built on first use and kept with their graph."""

import weakref
from ctypes import byref, c_char, c_int64, c_void_p

import torch
from torch import Tensor

from .. import _memory
from .._backends import cpp
from .structure import Adjacency, Structure

_build = cpp.function("build_layout", c_void_p, c_void_p, *[c_int64] * 8, c_void_p)
_free, _count_slots = cpp.function("free_layout", c_void_p), cpp.function("layout_slots", c_void_p)
_degrees, _arrange = cpp.kernel("degrees"), cpp.kernel("arrange_weights")


def build_layout(structure: Structure, transposed: bool, *options: int) -> c_char:
    """The first byte of a `Layout` of csrc/graph/layout.h, which explains the `options`."""
    (columns, rows, num_columns, num_rows), handle = structure.ends(transposed), c_void_p()
    entries = cpp.address(rows), cpp.address(columns), len(rows), num_rows, num_columns
    cpp.check(_build(*entries, *options, torch.get_num_threads(), byref(handle)))
    layout = c_char.from_address(handle.value or 0)
    weakref.finalize(layout, _free, handle).atexit = False  # a daemon thread may be in a kernel
    return layout


def laid_out(
    adjacency: Adjacency, transposed: bool, options: tuple[int, ...], dtype: torch.dtype
) -> tuple[c_char, Tensor | None]:
    """The layout, and the weights in the order of its slots."""
    structure, weight = adjacency.structure, adjacency.weight
    options += (weight is not None,)  # whether to keep the edge of each slot
    key = ("cpp", transposed, options)
    layout = structure.memo.remember(key, lambda: build_layout(structure, transposed, *options))
    if weight is None:
        return layout, None

    def arrange() -> Tensor:
        out = _memory.empty(weight, _count_slots(byref(layout)), dtype=dtype)
        _arrange((0, 0), dtype, layout, weight.to(dtype), out)
        return out

    return layout, adjacency.memo.remember((key, dtype), arrange)


def prepare(structure: Structure) -> None:
    """Nothing: the best layout depends on D and K, so the first call that needs one builds it."""


def degrees(adjacency: Adjacency) -> Tensor:
    (_, targets, _, num_targets), weight = adjacency.structure.ends(False), adjacency.weight
    out = _memory.empty(targets, num_targets, dtype=torch.float64)
    dtype = torch.float32 if weight is None else weight.dtype
    _degrees((num_targets, 0), dtype, targets, len(targets), weight, out)
    return out
