"""Which dtype holds what, and how results are allocated."""

import ctypes
import mmap

import torch
from torch import Tensor

_LONGEST_MEMORY = 8  # steps whose 16-bit rounding stays within the documented bounds
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def compute_dtype(storage: torch.dtype) -> torch.dtype:
    """The dtype of sums and statistics."""
    return torch.float64 if storage == torch.float64 else torch.float32


def total_dtype(device: torch.device) -> torch.dtype:
    """The dtype of degrees and of sums over all nodes."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def state_dtype(storage: torch.dtype, *, stores: int, normalized: bool) -> torch.dtype:
    """The dtype of a state that passes between kernels, and so is rounded, `stores` times.

    16 bits serve for one rounding. Several add up, and ResNorm magnifies even one, because
    smoothing flattens rows.
    """
    return compute_dtype(storage) if stores > 1 or normalized else storage


def rounding_adds_up(gain: float, steps: int) -> bool:
    """Whether too many steps' errors reach the result, if each step rounds to 16 bits."""
    return sum(min(abs(gain), 1.0) ** age for age in range(steps)) > _LONGEST_MEMORY


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, by default of its shape. It asks for huge pages, which fault in faster."""
    out = like.new_empty(shape or like.shape, dtype=dtype)
    if out.nbytes >= 2 * _HUGE_PAGE and _MADV_HUGEPAGE is not None and out.is_cpu:
        skip = -out.data_ptr() % mmap.PAGESIZE
        _madvise(out.data_ptr() + skip, out.nbytes - skip - mmap.PAGESIZE, _MADV_HUGEPAGE)
    return out


def stored(x: Tensor) -> Tensor:
    """x with its values contiguous in memory, copied only if need be."""
    # torch can mark a tensor as negated, or as all zeros, without storing those values.
    return x if x.is_contiguous() and not x.is_neg() and x.data_ptr() else empty(x).copy_(x)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes a microsecond even if it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def widened(x: Tensor) -> Tensor:
    """For a kernel that is not built for 16 bits."""
    return x if x.element_size() > 2 else empty(x, dtype=torch.float32).copy_(x)


def as_matrix(x: Tensor) -> Tensor:
    """[..., D] as a `stored` [rows, D]."""
    return stored(x) if x.dim() == 2 else stored(x).view(-1, x.shape[-1])
