"""aggregate: its formula, and what a back end does. message/program.py defines the programs."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..._core.backends import Switch
from ..._core.tensors import compute_dtype
from ..._graph.structure import Adjacency
from ..edge_softmax import spec as edge_softmax
from ..spmm import spec as spmm
from .message.program import Program


def formula(messages: Tensor, targets: Tensor, num_targets: int, reduce: str) -> Tensor:
    """[T, ...] from the messages [E, ...] of all edges."""
    count, *shape = messages.shape
    edges = torch.stack([torch.arange(count, device=targets.device), targets.long()])
    out = spmm.formula(messages.reshape(count, math.prod(shape)), edges, None, num_targets, reduce)
    return out.reshape(num_targets, *shape)


def softmax_formula(score: Tensor, value: Tensor, targets: Tensor, num_targets: int) -> Tensor:
    """For a score that broadcasts against the value."""
    dtype = compute_dtype(torch.promote_types(score.dtype, value.dtype))
    by_column = score.to(dtype).reshape(len(score), math.prod(score.shape[1:]))
    weights = edge_softmax.formula(by_column, targets, num_targets).view(score.shape)
    return formula(weights * value, targets, num_targets, "sum").to(value.dtype)


class AggregateKernels(Protocol):
    def accepts(self, program: Program, has_backward: bool) -> bool:
        """Whether `run` takes this forward program and any derivative. Others run in chunks."""

    def run(
        self,
        program: Program,
        adjacency: Adjacency,
        by_source: bool,
        operands: Sequence[Tensor | None],
        dtype: torch.dtype,
    ) -> list[Tensor]:
        """The outputs of the sinks, in order. The graph has edges.

        The operands that it uses are contiguous, and but for seeds in `dtype`: float32 or float64.
        """


aggregate_kernels: Switch[AggregateKernels] = Switch(__name__)
