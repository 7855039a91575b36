"""The C interface of csrc/, through ctypes, which releases the GIL for each call."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, c_double, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch  # first, so that the library binds to torch's OpenMP runtime and shares its threads
from torch import Tensor

ISAS = ("baseline", "avx2", "avx512")
_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}

try:
    _library = ctypes.CDLL(str(Path(__file__).with_name("libgraphfuse.cpu.so")))
except OSError as error:
    raise ImportError(
        f"its C++ kernels were not built or cannot be loaded ({error}). Install a C++17 compiler "
        "(GCC or Clang), then reinstall graphfuse with `pip install --no-cache-dir -v`"
    ) from error


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _pointers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), c_void_p)


# These mirror csrc/types.h and csrc/graph/layout.h.
Context = _struct(
    "Context", rows=c_int64, width=c_int64, dtype=c_int32, isa=c_int32, threads=c_int32
)
Groups = _struct("Groups", ids=c_void_p, size=c_int64)
EdgeList = _struct("EdgeList", **_pointers("rows columns"), size=c_int64, num_nodes=c_int32)
LayoutOptions = _struct(
    "LayoutOptions", block_rows=c_int32, cluster_rows=c_int32, renumber=c_int32, edge_ids=c_int32
)
Operator = _struct(
    "Operator",
    **_pointers("layout weights row_scale col_scale diagonal left right"),
    gain=c_double,
    panel_bytes=c_int64,
    streams=c_int32,
)
Step = _struct(
    "Step",
    **_pointers("z out affine sums group_ids h"),
    h_gain=c_double,
    **_pointers("stats dot_x dot_mean"),
    eps=c_double,
    centered_sums=c_void_p,
    power=c_double,
)
Affine = _struct("Affine", **_pointers("x affine grad grad_scale total out"))
Norm = _struct(
    "Norm", **_pointers("moments summary"), groups=Groups, e=c_double, gamma=c_double, shift=c_int32
)


def _raise_on_failure(status: int, *_: Any) -> int:
    if status == 1:
        raise MemoryError("graphfuse's C++ kernels could not allocate their working memory")
    if status:
        raise ValueError("graphfuse's C++ graph builder was given an id or a size out of range")
    return status


def _query(name: str, *arguments: Any) -> Any:
    function = getattr(_library, f"gf_{name}")
    function.restype = c_int64
    function.argtypes = [POINTER(a) if issubclass(a, ctypes.Structure) else a for a in arguments]
    return function


def _kernel(name: str, *arguments: Any) -> Callable[..., int]:
    function = _query(name, *arguments)
    function.errcheck = _raise_on_failure
    return function


_P = c_void_p
is_threaded = _query("is_threaded")
cache_bytes = _query("cache_bytes", c_int64)
layout_slots = _query("layout_slots", _P)
build_layout = _kernel("build_layout", EdgeList, LayoutOptions, c_int64, POINTER(_P))
free_layout = _kernel("free_layout", _P)
degrees = _kernel("degrees", Context, EdgeList, _P, _P)
arrange_weights = _kernel("arrange_weights", Context, _P, _P, _P)
dropout_scales = _kernel("dropout_scales", Context, c_int64, c_int64, c_double, _P)
summarize = _kernel("summarize", Context, _P, Groups, _P)
forward_affine = _kernel("forward_affine", Context, Norm, _P)
summarize_grad = _kernel("summarize_grad", Context, Norm, _P, _P, _P)
backward_affine = _kernel("backward_affine", Context, Norm, _P, _P, _P, _P)
moments = _kernel("moments", Context, _P, c_double, _P)
row_dots = _kernel("row_dots", Context, _P, _P, _P, _P)
affine = _kernel("affine", Context, Affine)
column_sums = _kernel("column_sums", Context, _P, _P, Groups, _P, _P)
edge_dots = _kernel("edge_dots", Context, EdgeList, _P, _P, _P)
step = _kernel("step", Context, Operator, Step)
iterate = _kernel("iterate", Context, Operator, _P, POINTER(c_double), c_int64, _P)

SUPPORTED_ISAS = ISAS[: _query("best_isa")() + 1]
isa = os.getenv("GRAPHFUSE_CPU_ISA") or SUPPORTED_ISAS[-1]
if isa not in SUPPORTED_ISAS:
    raise ValueError(f"GRAPHFUSE_CPU_ISA must be one of {SUPPORTED_ISAS} here, got {isa!r}")


def context(rows: int, width: int, dtype: torch.dtype) -> Any:
    return Context(rows, width, _DTYPES[dtype], ISAS.index(isa), torch.get_num_threads())


def address(tensor: Tensor | None) -> int | None:
    """The caller keeps the tensor alive for as long as the address is in use."""
    if tensor is None:
        return None
    if not tensor.is_contiguous():
        raise RuntimeError("a C++ kernel was given a tensor that is not contiguous")
    return tensor.data_ptr()
