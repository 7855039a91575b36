"""spmm: its formula, and what a back end does.

Matrices are contiguous, [nodes, D]. Weights of shape [E, H] cut the D columns into H heads.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._core import compat
from ..._core.backends import Switch
from ..._core.tensors import compute_dtype
from ..._graph.structure import Adjacency

SIGNS = {"max": 1.0, "min": -1.0}


def formula(
    x: Tensor, edges: Tensor, weight: Tensor | None, num_targets: int, reduce: str
) -> Tensor:
    """For x of shape [S, D]. Weights [E, H] cut the columns into H heads."""
    source, target = edges.long()
    messages = x.to(compute_dtype(x.dtype)).index_select(0, source)
    if weight is not None:
        by_head = (weight if weight.dim() == 2 else weight[:, None]).to(messages.dtype)
        heads = messages.reshape(-1, by_head.shape[1], x.shape[1] // by_head.shape[1])
        messages = (heads * by_head[..., None]).flatten(1)
    index, zeros = target[:, None].expand_as(messages), messages.new_zeros(num_targets, x.shape[1])
    counts = target.new_zeros(num_targets).scatter_add(0, target, torch.ones_like(target))[:, None]
    if reduce in ("sum", "mean"):
        out = zeros.scatter_add(0, index, messages)
        return (out / counts.clamp(min=1) if reduce == "mean" else out).to(x.dtype)

    worst = torch.full_like(zeros, -torch.inf if reduce == "max" else torch.inf)
    out = worst.scatter_reduce(0, index, messages.detach(), f"a{reduce}")
    if (messages.requires_grad or compat.is_transformed()) and not compat.is_exporting_onnx():
        # A message that lost gets a gradient of exactly 0, even where the winner's is infinite.
        has_lost = messages < out[target] if reduce == "max" else messages > out[target]
        messages = messages.detach().where(has_lost, messages)
        # torch counts the initial value among the ties even where it is left out. NaN ties nothing.
        initial = torch.full_like(zeros, torch.nan)
        out = initial.scatter_reduce(0, index, messages, f"a{reduce}", include_self=False)
    # The older ONNX exporter gives a scatter's result the shape of its index, unless it is told.
    return out.reshape(zeros.shape).where(counts > 0, zeros).to(x.dtype)


class Maxima(NamedTuple):
    """What the gradient of a maximum needs. A minimum is -max(-messages), with `sign` -1.

    Backward forms each message again, as (sign * x_j) * w_ij in compute_dtype. It is a tie unless
    it lies below the peak, so all messages have a part in a NaN.
    """

    sign: float
    peaks: Tensor  # [T, D] in compute_dtype, as forward compared them


class SpmmKernels(Protocol):
    def add_up(
        self, adjacency: Adjacency, transposed: bool, x: Tensor, scale: Tensor | None
    ) -> Tensor:
        """M x or M^T x, with M = diag(scale) A and `scale` [T] in compute_dtype."""

    def maximum(
        self, adjacency: Adjacency, x: Tensor, sign: float, keep: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """sign * peaks; and with `keep` the peaks, and the count of ties (NaN for a NaN peak)."""

    def maximum_gradient(
        self, adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima
    ) -> Tensor:
        """Like x: sum_i w_ij shares_i over the ties, with `shares` [T, D] in compute_dtype."""

    def weight_gradient(
        self, adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima | None
    ) -> Tensor:
        """[E, H] in compute_dtype: <shares_i, x_j> within a head; with `maxima`, over the ties."""


def count_heads(adjacency: Adjacency) -> int:
    weight = adjacency.weight
    return 1 if weight is None or weight.dim() == 1 else weight.shape[1]


spmm_kernels: Switch[SpmmKernels] = Switch(__name__)
