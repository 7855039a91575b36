"""The library built from csrc/, through ctypes, which releases the GIL for each call."""

import ctypes
import os
import struct
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .openmp import expose_torchs_runtime

ISAS = ("baseline", "avx2", "avx512")
_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_REBUILD = "reinstall graphfuse with `pip install --no-cache-dir -v`"


def _load(path: Path) -> ctypes.CDLL:
    if sys.platform == "win32":
        raise ImportError("its C++ kernels do not support Windows, with any compiler; use WSL")
    try:
        expose_torchs_runtime()
        return ctypes.CDLL(str(path))
    except OSError as error:
        if not path.exists():
            compiler = "`xcode-select --install`" if sys.platform == "darwin" else "GCC or Clang"
            problem = f"were not built. Install a C++17 compiler ({compiler}), then {_REBUILD}"
        elif sys.platform == "darwin" and not torch.backends.openmp.is_available():
            problem = "use torch's OpenMP runtime, and this torch has none; install PyPI's torch"
        else:
            problem = f"cannot be loaded ({error}). To build them for this machine, {_REBUILD}"
        raise ImportError(f"its C++ kernels {problem}") from error


_library = _load(Path(__file__).with_name("libgraphfuse.cpu.so"))


def why_not(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs only on the CPU"


def describe(device: torch.device) -> str:
    threads = f"{torch.get_num_threads()} threads"
    return f"{ISAS[isa]}, {threads if function('is_threaded')() else 'built without OpenMP'}"


def function(name: str, *arguments: type, returns: type = ctypes.c_int64) -> Callable[..., Any]:
    """`gf_<name>`, which takes these ctypes."""
    if not hasattr(_library, f"gf_{name}"):
        raise ImportError(f"its C++ kernels were built from another version; {_REBUILD}")
    return ctypes.CFUNCTYPE(returns, *arguments)((f"gf_{name}", _library))


def check_size(mirror: type[ctypes.Structure], name: str) -> None:
    if ctypes.sizeof(mirror) != function(name)():
        raise ImportError(f"its C++ kernels have another {mirror.__name__} struct; {_REBUILD}")


def check(status: int) -> None:
    if status == 1:
        raise MemoryError("graphfuse's C++ kernels could not allocate their working memory")
    if status == 3:
        _raise_interruption()
    if status:
        raise ValueError("graphfuse's C++ graph builder was given an id or a size out of range")


def address(x: Any) -> int:
    """Of a tensor or a ctypes object, which the caller keeps alive while the address is in use."""
    if not isinstance(x, Tensor):
        return 0 if x is None else ctypes.addressof(x)
    if not x.is_contiguous():
        raise RuntimeError("a C++ kernel was given a tensor that is not contiguous")
    return x.data_ptr()


def kernel(name: str) -> Callable[..., None]:
    """`gf_<name>` through csrc/core/packed.h, to be called as (shape, dtype, *other arguments)."""
    slots = function(f"{name}_format", returns=ctypes.c_char_p)().decode()
    run, pack = function(f"{name}_packed", ctypes.c_char_p), struct.Struct(slots).pack
    pointers = [position for position, slot in enumerate(slots) if slot == "P"]

    def call(shape: tuple[int, ...], dtype: torch.dtype, *arguments: Any) -> None:
        values = [*shape, _DTYPES[dtype] | isa << 4 | torch.get_num_threads() << 8, *arguments]
        for position in pointers:
            values[position] = 0 if (x := values[position]) is None else address(x)
        if status := run(pack(*values)):
            check(status)

    return call


def strided(x: Tensor) -> bytes:
    """A vector or a matrix as a `Strided` of csrc/graph/edge_list.h."""
    return _pack_strided(x.data_ptr(), x.element_size(), x.stride(0), x.stride(-1))


def are_equal(a: Tensor, b: Tensor) -> bool:
    """For vectors or matrices of one shape: integers, or floats of one dtype. 4 or 8 bytes."""
    (rows, columns), out = (1, *a.shape)[-2:], ctypes.c_bool()
    check(_are_equal(strided(a), strided(b), rows, columns, torch.get_num_threads(), out))
    return out.value


def _watch_signals() -> None:
    """Let a long call on the main thread run signal handlers: see csrc/core/interrupt.h."""
    names = "PyGILState_Ensure PyGILState_Release PyErr_CheckSignals PyErr_Fetch PyErr_Restore"
    addresses = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names.split())
    watch = function("watch_signals", ctypes.c_void_p, ctypes.c_uint64)
    watch((ctypes.c_void_p * 5)(*addresses), threading.main_thread().ident)


SUPPORTED_ISAS = ISAS[: function("best_isa")() + 1]
if (_wanted := os.getenv("GRAPHFUSE_CPU_ISA") or SUPPORTED_ISAS[-1]) not in SUPPORTED_ISAS:
    raise ValueError(f"GRAPHFUSE_CPU_ISA must be one of {SUPPORTED_ISAS} here, got {_wanted!r}")
isa = ISAS.index(_wanted)
kernel("degrees")  # refuses a library left over from another version
_pack_strided = struct.Struct("Pqqq").pack
_are_equal = function(
    "are_equal", *[ctypes.c_char_p] * 2, *[ctypes.c_int64] * 3, ctypes.POINTER(ctypes.c_bool)
)
_watch_signals()
_raise_interruption = ctypes.PYFUNCTYPE(ctypes.c_int64)(("gf_raise_interruption", _library))
if not function("is_threaded")() and torch.get_num_threads() > 1:
    warnings.warn(
        "graphfuse's C++ kernels were built without OpenMP, so they use one thread. Install a "
        f"compiler that has it (GCC, Apple's Clang, or Clang with libomp), then {_REBUILD}",
        RuntimeWarning,
        stacklevel=1,
    )
