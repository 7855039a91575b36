"""Builds and calls machine.cpp. The structures mirror those of state.h."""

import ctypes
import functools
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path

import native

# Arithmetic must wrap, round as told, and never fuse on its own.
_FLAGS = [
    "-std=c++20",
    "-O1",
    "-ftree-vectorize",
    "-march=native",
    "-fwrapv",
    "-frounding-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility-inlines-hidden",
]
_WINDOW = 1 << 48  # of the address space, for each tensor: see global_memory.h


class Instruction(Structure):
    _fields_ = (
        ("form", c_void_p),
        ("offset", c_int64),
        ("line", c_int32),
        ("guard", c_int32),
        ("guard_negated", c_int32),
        ("operand", c_int32 * 9),
    )


class Region(Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("address", c_uint64), ("size", c_uint64))


class Launch(Structure):
    _fields_ = (
        ("code", POINTER(Instruction)),
        ("constants", POINTER(c_uint64)),
        ("regions", POINTER(Region)),
        ("num_constants", c_int32),
        ("num_registers", c_int32),
        ("num_regions", c_int32),
        ("grid", c_int32 * 3),
        ("warps", c_int32),
        ("shared_bytes", c_int32),
        ("reverse", c_int32),
    )


class Fault(Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("line", c_int32),
        ("thread", c_int32),
        ("program", c_int32 * 3),
        ("detail", ctypes.c_char * 200),
    )


@functools.cache
def _library():
    folder = Path(__file__).parent
    path = native.build("machine.so", folder / "machine.cpp", _FLAGS, sorted(folder.glob("*.h")))
    library = ctypes.CDLL(str(path))
    library.find_form.restype = c_void_p
    library.run_grid.restype = ctypes.c_bool
    return library


def array(element_type, elements):
    return (element_type * len(elements))(*elements)


@functools.cache
def find_form(mnemonic, num_operands):
    """The machine's definition of an instruction, or None."""
    return _library().find_form(mnemonic.encode(), num_operands)


def region(index, name, tensor):
    """The view's own bytes, from its first element to its last, as aligned as they really are."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    address = (index + 1) * _WINDOW + _WINDOW // 2 + tensor.data_ptr() % 256
    return Region(name.encode(), tensor.data_ptr(), address, size)


def run_grid(launch):
    """The first Fault, or None."""
    fault = Fault()
    return None if _library().run_grid(ctypes.byref(launch), ctypes.byref(fault)) else fault
