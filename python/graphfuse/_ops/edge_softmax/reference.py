"""The formula in differentiable PyTorch, for `graphfuse.reference` and for second derivatives."""

from typing import Any

import torch
from torch import Tensor

from ... import _fx
from ..._graph import formats, intake
from ..._precision import compute_dtype
from ..._public import public
from .arguments import by_head, read_graph


def formula(score: Tensor, targets: Tensor, num_targets: Any) -> Tensor:
    """For scores of shape [E, H]."""
    wide = score.to(compute_dtype(score.dtype))
    index = targets.long()[:, None].expand_as(wide)
    zeros = wide.new_zeros(num_targets, wide.shape[1])
    peaks = (zeros + torch.finfo(wide.dtype).min).scatter_reduce(0, index, wide.detach(), "amax")
    powers = (wide - peaks.gather(0, index)).exp()
    sums = zeros.scatter_add(0, index, powers).gather(0, index)
    return (powers / sums.masked_fill(sums == 0, 1)).to(score.dtype)


@public("graphfuse.reference")
@_fx.leaf
def edge_softmax(score: Tensor, graph: Any, *, num_targets: int | None = None) -> Tensor:
    """See `graphfuse.edge_softmax`."""
    edges, _, size, *_ = read_graph(intake.as_given, score, graph, num_targets)
    size = size or formats.settled_size(edges, (None, num_targets))
    if not torch.compiler.is_compiling():
        formats.check_ids(edges, size)
    return formula(by_head(score), edges[1], size[1]).view_as(score)
