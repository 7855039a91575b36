"""The public spmm."""

from typing import Any

import torch
from torch import Tensor

from ... import _backends, _fx, _torch
from ..._graph import intake
from ..._graph.edges import Edges
from ..._public import public
from ..propagate.calls import Sharded
from . import ops
from .aggregation import SIGNS
from .arguments import check_options, check_sources, checked_reduce, need_of


@public()
@_fx.leaf
def spmm(
    adjacency: Any,
    x: Tensor,
    reduce: str = "sum",
    *,
    edge_weight: Tensor | None = None,
    num_targets: int | None = None,
) -> Tensor:
    """out_i = reduce(w_ij * x_j) over the edges j -> i, or zeros if i has none.

    The edges are used as given: no loops are added, and nothing is normalised.

    Args:
        adjacency: a Graph, or anything that Graph accepts, with S sources and T targets. Gradients
            reach a sparse matrix's values. For a sum or a mean, also a ShardedGraph.
        x: [S, D] or [S, H, C]. The result is [T, D] or [T, H, C].
        reduce: "sum", "mean", "max" or "min". The mean divides by the count of edges. Tied maxima
            share the gradient equally.
        edge_weight: [E], or [E, H] with heads, if `adjacency` has no weights. Gradients reach it.
        num_targets: T, if `adjacency` does not state it. By default S.

    >>> x = torch.tensor([[1.0], [5.0], [3.0]])
    >>> gf.spmm(torch.tensor([[0, 1, 2], [0, 0, 1]]), x, "max", num_targets=2).flatten()
    tensor([5., 3.])
    """
    check_sources(x)
    reduce = checked_reduce(reduce)
    if isinstance(adjacency, Sharded):
        out = adjacency._spmm(x.flatten(1), reduce, edge_weight, num_targets)
    else:
        edges = intake.laid_out(x, adjacency, need_of(x, num_targets), edge_weight)
        check_options(adjacency, reduce, edges.weight)
        out = apply(x, edges, reduce, states_targets=num_targets is not None)
    return out if x.dim() == 2 else out.view(-1, *x.shape[1:])


@_torch.untraced_on_old_torch
def apply(x: Tensor, edges: Edges, reduce: str, *, states_targets: bool) -> Tensor:
    """[T, D] for checked arguments. Unless the call `states_targets`, T = S may vary with S."""
    index, weight, size, *_ = edges
    assert size is not None
    num_targets = size[1] if states_targets or size[1] != x.shape[0] else None
    # torch.jit.trace runs the call again under no_grad, and wants the same op both times.
    keep = reduce in SIGNS and torch.is_grad_enabled() and not torch.jit.is_tracing()
    keep = keep and (x.requires_grad or (weight is not None and weight.requires_grad))
    problem = (weight, index, reduce, _backends.name_for(x.device))
    return ops.spmm(x if x.dim() == 2 else x.flatten(1), num_targets, keep, *problem)[0]
