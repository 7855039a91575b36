"""The arrays that a sparse matrix is stored in, by which the cache recognises it."""

from typing import Any

import torch
from torch import Tensor

from .._core import compat
from . import formats
from .structure import Size

_SCIPY_ARRAYS = {
    "csr": {"offsets": "indptr", "columns": "indices", "values": "data"},
    "csc": {"offsets": "indptr", "rows": "indices", "values": "data"},
    "coo": {"rows": "row", "columns": "col", "values": "data"},
}


def arrays_of(matrix: Any) -> dict[str, Tensor] | None:
    """Whichever it has of "offsets", "rows", "columns" and "values". Nothing is copied or checked.

    None for anything but a matrix with fixed values.
    """
    if isinstance(matrix, Tensor):
        is_fixed = matrix.layout != torch.strided and not matrix.requires_grad and matrix.dim() == 2
        return _of_torch(matrix) if is_fixed else None
    if formats.is_a(matrix, "torch_sparse", "SparseTensor") and not matrix.requires_grad():
        named = zip(("offsets", "columns", "values"), matrix.csr(), strict=True)
        return {name: x for name, x in named if x is not None}
    if formats.is_scipy(matrix) and (names := _SCIPY_ARRAYS.get(matrix.format)):
        return {name: formats.as_tensor(getattr(matrix, its)) for name, its in names.items()}
    return None


def size_of(matrix: Any) -> Size:
    shape = matrix.shape if hasattr(matrix, "shape") else matrix.sparse_sizes()
    return shape[-1], shape[0]


def _of_torch(matrix: Tensor) -> dict[str, Tensor]:
    if matrix.layout == torch.sparse_csr:
        arrays = {"offsets": matrix.crow_indices(), "columns": matrix.col_indices()}
    elif matrix.layout == torch.sparse_csc:
        arrays = {"offsets": matrix.ccol_indices(), "rows": matrix.row_indices()}
    else:
        rows, columns = compat.stored_indices(matrix)
        return {"rows": rows, "columns": columns, "values": compat.stored_values(matrix)}
    return {**arrays, "values": matrix.values()}
