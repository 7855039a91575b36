"""Layouts for the C++ kernels, built on first use and kept with their graph."""

import ctypes
import weakref

import torch
from torch import Tensor

from .. import _memory
from .._backends import cpp
from .structure import Adjacency, Structure

_build = cpp.function("build_layout", "ppiiiiiiiip")
_free, _count_slots = cpp.function("free_layout", "p"), cpp.function("layout_slots", "p")
_degrees, _arrange = cpp.kernel("degrees", "titt"), cpp.kernel("arrange_weights", "ptt")


class NativeLayout:
    """Owns a `Layout` of csrc/graph/layout.h, which explains the `options`."""

    def __init__(self, structure: Structure, transposed: bool, *options: int) -> None:
        columns, rows, num_columns, num_rows = structure.ends(transposed)
        entries = cpp.address(rows), cpp.address(columns), len(rows), num_rows, num_columns
        self.handle = ctypes.c_void_p()
        cpp.check(_build(*entries, *options, torch.get_num_threads(), ctypes.byref(self.handle)))
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, _free, self.handle).atexit = False


def laid_out(
    adjacency: Adjacency, transposed: bool, options: tuple[int, ...], dtype: torch.dtype
) -> tuple[NativeLayout, Tensor | None]:
    """The layout, and the weights in the order of its slots."""
    structure, weight = adjacency.structure, adjacency.weight
    options += (weight is not None,)  # whether to keep the edge of each slot
    key = ("cpp", transposed, options)
    layout = structure.memo.remember(key, lambda: NativeLayout(structure, transposed, *options))
    if weight is None:
        return layout, None

    def arrange() -> Tensor:
        out = _memory.empty(weight, _count_slots(layout.handle), dtype=dtype)
        _arrange((0, 0), dtype, layout.handle, weight.to(dtype), out)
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
