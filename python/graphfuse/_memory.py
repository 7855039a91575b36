"""Allocating feature matrices."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, on huge pages: faulting in small ones costs several times a copy."""
    out = like.new_empty(shape, dtype=dtype)
    if _MADV_HUGEPAGE is not None and out.nbytes >= 2 * _HUGE_PAGE and out.is_cpu:
        skip = -out.data_ptr() % mmap.PAGESIZE
        _madvise(out.data_ptr() + skip, out.nbytes - skip - mmap.PAGESIZE, _MADV_HUGEPAGE)
    return out


def as_matrix(x: Tensor) -> Tensor:
    """[..., D] as a contiguous [rows, D], copied only if need be."""
    dense = x if x.is_contiguous() else empty(x, x.shape).copy_(x)
    return dense if dense.dim() == 2 else dense.view(-1, x.shape[-1])
