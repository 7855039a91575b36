"""Dropout and a linear layer that keep bag-of-words features sparse."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import graphfuse as gf

from .._core.public import public


@public("graphfuse.models")
class _Rows(NamedTuple):
    """The pattern of a CSR matrix."""

    offsets: Tensor
    columns: Tensor

    def multiply(self, values: Tensor, dense: Tensor) -> Tensor:
        # Several times faster than torch's CSR product on a CPU.
        return nn.functional.embedding_bag(
            self.columns,
            dense.contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=values.to(dense.dtype),
            include_last_offset=True,
        )


@public("graphfuse.models")
class SparseFeatures:
    """A constant ``[N, F]`` matrix, indexed by row for forward and by column for backward.

    ``x`` is a dense or torch-sparse tensor. No gradient flows back to it.

    >>> features = models.SparseFeatures(torch.eye(3, 16))
    >>> models.GCN(16, 32, 4)(features, torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    def __init__(self, x: Tensor) -> None:
        if x.dim() != 2:
            raise ValueError(f"features must be [N, F], got shape {tuple(x.shape)}")
        if x.requires_grad:
            raise ValueError("sparse features are constants; pass a dense x to get its gradient")
        entries = x.to_sparse_coo().coalesce()
        rows, columns = entries.indices()
        self.shape = x.shape
        self._values = entries.values()
        self._column_order = columns.argsort(stable=True)
        self._by_row = _Rows(_offsets(rows, x.shape[0]), columns)
        self._by_column = _Rows(_offsets(columns, x.shape[1]), rows[self._column_order])

    def __matmul__(self, weight: Tensor) -> Tensor:
        return _SparseProduct.apply(self, weight)

    def to(self, device: torch.device | str) -> "SparseFeatures":
        """The same matrix on another device."""
        moved = self._with_values(self._values.to(device))
        moved._column_order = self._column_order.to(device)
        moved._by_row = _Rows(*(part.to(device) for part in self._by_row))
        moved._by_column = _Rows(*(part.to(device) for part in self._by_column))
        return moved

    def _with_values(self, values: Tensor) -> "SparseFeatures":
        other = copy.copy(self)
        other._values = values
        return other


Features = Tensor | SparseFeatures


def _offsets(ids: Tensor, count: int) -> Tensor:
    return nn.functional.pad(ids.bincount(minlength=count).cumsum(0), (1, 0))


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SparseFeatures, weight: Tensor) -> Tensor:
        ctx.x = x
        return x._by_row.multiply(x._values, weight.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        x = ctx.x
        return None, x._by_column.multiply(x._values.index_select(0, x._column_order), grad)


def project(x: Features, weight: Tensor) -> Tensor:
    """``x @ weight``."""
    if x.shape[-1] != weight.shape[0]:
        raise ValueError(f"x has {x.shape[-1]} features, but the model takes {weight.shape[0]}")
    if isinstance(x, SparseFeatures):
        return x @ weight
    # With few classes, MKL runs forward and backward 3 times faster on this layout.
    return nn.functional.linear(x, weight.T.contiguous())


def dropout(x: Features, p: float) -> Features:
    """Training-mode dropout; of a sparse matrix it visits only the stored entries."""
    if isinstance(x, SparseFeatures):
        return x._with_values(gf.dropout(x._values, p))
    return gf.dropout(x, p)
