"""The library built from csrc/, through ctypes, which releases the GIL for each call."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch  # first, so that the library binds to torch's OpenMP runtime and shares its threads
from torch import Tensor

ISAS = ("baseline", "avx2", "avx512")
_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_TYPES = {"i": ctypes.c_int64, "d": ctypes.c_double, "p": ctypes.c_void_p}
_REBUILD = "reinstall graphfuse with `pip install --no-cache-dir -v`"

try:
    _library = ctypes.CDLL(str(Path(__file__).with_name("libgraphfuse.cpu.so")))
except OSError as error:
    raise ImportError(
        f"its C++ kernels were not built or cannot be loaded ({error}). Install a C++17 compiler "
        f"(GCC or Clang), then {_REBUILD}"
    ) from error


def why_not(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs only on the CPU"


def function(name: str, signature: str = "") -> Callable[..., int]:
    """`gf_<name>`. The signature has a letter for each argument: int64, double or pointer."""
    if not hasattr(_library, f"gf_{name}"):
        raise ImportError(f"its C++ kernels were built from another version; {_REBUILD}")
    found = getattr(_library, f"gf_{name}")
    found.restype, found.argtypes = ctypes.c_int64, [_TYPES[letter] for letter in signature]
    return found


def check_size(mirror: type[ctypes.Structure], name: str) -> None:
    if ctypes.sizeof(mirror) != function(name)():
        raise ImportError(f"its C++ kernels have another {mirror.__name__} struct; {_REBUILD}")


def check(status: int) -> None:
    if status == 1:
        raise MemoryError("graphfuse's C++ kernels could not allocate their working memory")
    if status:
        raise ValueError("graphfuse's C++ graph builder was given an id or a size out of range")


def address(tensor: Tensor | None) -> int | None:
    """The caller keeps the tensor alive for as long as the address is in use."""
    if tensor is not None and not tensor.is_contiguous():
        raise RuntimeError("a C++ kernel was given a tensor that is not contiguous")
    return None if tensor is None else tensor.data_ptr()


def kernel(name: str, signature: str) -> Callable[..., None]:
    """`function` for a kernel, called as (shape, dtype, *arguments). "t" is a tensor or None."""
    run = function(name, "iii" + signature.replace("t", "p"))
    tensors = [position for position, letter in enumerate(signature) if letter == "t"]

    def call(shape: tuple[int, ...], dtype: torch.dtype, *arguments: Any) -> None:
        values = list(arguments)
        for position in tensors:
            values[position] = address(values[position])
        check(run(*shape, _DTYPES[dtype] | isa << 4 | torch.get_num_threads() << 8, *values))

    return call


SUPPORTED_ISAS = ISAS[: function("best_isa")() + 1]
if (_wanted := os.getenv("GRAPHFUSE_CPU_ISA") or SUPPORTED_ISAS[-1]) not in SUPPORTED_ISAS:
    raise ValueError(f"GRAPHFUSE_CPU_ISA must be one of {SUPPORTED_ISAS} here, got {_wanted!r}")
isa = ISAS.index(_wanted)
function("operator_bytes")  # refuses a library left over from version 0.1.0
