"""Allocating feature matrices."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, by default of its shape, on huge pages: small ones fault in slowly."""
    out = like.new_empty(shape or like.shape, dtype=dtype)
    if out.nbytes >= 2 * _HUGE_PAGE and _MADV_HUGEPAGE is not None and out.is_cpu:
        skip = -out.data_ptr() % mmap.PAGESIZE
        _madvise(out.data_ptr() + skip, out.nbytes - skip - mmap.PAGESIZE, _MADV_HUGEPAGE)
    return out


def stored(x: Tensor) -> Tensor:
    """x with its values contiguous in memory, copied only if need be."""
    # torch can mark a tensor as negated, or as all zeros, without storing those values.
    return x if x.is_contiguous() and not x.is_neg() and x.data_ptr() else empty(x).copy_(x)


def widened(x: Tensor) -> Tensor:
    """For a kernel that is not built for 16 bits."""
    return x if x.element_size() > 2 else empty(x, dtype=torch.float32).copy_(x)


def as_matrix(x: Tensor) -> Tensor:
    """[..., D] as a `stored` [rows, D]."""
    return stored(x) if x.dim() == 2 else stored(x).view(-1, x.shape[-1])
