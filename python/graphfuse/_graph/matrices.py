"""The arrays that a sparse matrix is stored in, by which the cache recognises it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from . import formats
from .structure import Size

_SCIPY_ARRAYS = {
    "csr": {"offsets": "indptr", "columns": "indices", "values": "data"},
    "csc": {"offsets": "indptr", "rows": "indices", "values": "data"},
    "coo": {"rows": "row", "columns": "col", "values": "data"},
}


class Stored(NamedTuple):
    size: Size
    arrays: dict[str, Tensor]  # those it has of "offsets", "rows", "columns" and "values"


def arrays_of(matrix: Any) -> Stored | None:
    """None for anything but a matrix with fixed values. Nothing is copied or checked."""
    if isinstance(matrix, Tensor):
        if matrix.layout == torch.strided or matrix.requires_grad or matrix.dim() != 2:
            return None
        shape, arrays = matrix.shape, _of_torch(matrix)
    elif formats.is_a(matrix, "torch_sparse", "SparseTensor") and not matrix.requires_grad():
        named = zip(("offsets", "columns", "values"), matrix.csr(), strict=True)
        shape, arrays = matrix.sparse_sizes(), {name: x for name, x in named if x is not None}
    elif formats.is_scipy(matrix) and (names := _SCIPY_ARRAYS.get(matrix.format)):
        shape = matrix.shape
        arrays = {name: formats.as_tensor(getattr(matrix, its)) for name, its in names.items()}
    else:
        return None
    return Stored((shape[-1], shape[0]), arrays)


def _of_torch(matrix: Tensor) -> dict[str, Tensor]:
    if matrix.layout == torch.sparse_csr:
        arrays = {"offsets": matrix.crow_indices(), "columns": matrix.col_indices()}
    elif matrix.layout == torch.sparse_csc:
        arrays = {"offsets": matrix.ccol_indices(), "rows": matrix.row_indices()}
    else:
        rows, columns = _torch.stored_indices(matrix)
        return {"rows": rows, "columns": columns, "values": _torch.stored_values(matrix)}
    return {**arrays, "values": matrix.values()}
