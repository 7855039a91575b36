"""The formula in differentiable PyTorch, for `graphfuse.reference` and for second derivatives."""

from typing import Any

import torch
from torch import Tensor

from ... import _fx, _torch
from ..._graph import formats, intake
from ..._precision import compute_dtype
from ..._public import public
from .arguments import check_options, check_sources, checked_reduce, need_of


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
    if messages.requires_grad or _torch.is_transformed():
        # A message that lost gets a gradient of exactly 0, even where the winner's is infinite.
        has_lost = messages < out[target] if reduce == "max" else messages > out[target]
        messages = messages.detach().where(has_lost, messages)
        # torch counts the initial value among the ties even where it is left out. NaN ties nothing.
        initial = torch.full_like(zeros, torch.nan)
        out = initial.scatter_reduce(0, index, messages, f"a{reduce}", include_self=False)
    # The older ONNX exporter gives a scatter's result the shape of its index, unless it is told.
    return out.reshape(zeros.shape).where(counts > 0, zeros).to(x.dtype)


@public("graphfuse.reference")
@_fx.leaf
def spmm(
    adjacency: Any,
    x: Tensor,
    reduce: str = "sum",
    *,
    edge_weight: Tensor | None = None,
    num_targets: int | None = None,
) -> Tensor:
    """See `graphfuse.spmm`."""
    check_sources(x)
    reduce = checked_reduce(reduce)
    index, weight, size, *_ = intake.as_given(x, adjacency, need_of(x, num_targets), edge_weight)
    assert size is not None
    check_options(adjacency, reduce, weight)
    if not torch.compiler.is_compiling():
        formats.check_ids(index, size)
    return formula(x.flatten(1), index, weight, size[1], reduce).reshape(-1, *x.shape[1:])
