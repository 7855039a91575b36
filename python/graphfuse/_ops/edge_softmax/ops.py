"""graphfuse::edge_softmax, on [E, H] scores, and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._graph import cache, intake, snapshots
from ..._memory import stored
from ..library import Binding, Op, Outputs, differentiable_gradients, like_first
from . import reference
from .arguments import read_graph
from .kernels import edge_softmax_kernels

# A size is None where only the ids can tell.
_PROBLEM = "Tensor edges, SymInt? num_sources, SymInt? num_targets, str backend"


class _Bound(Binding):
    def __init__(self, _: Tensor, edges: Tensor, S: Any, T: Any, backend: str, *__: Any) -> None:
        self.kernels = edge_softmax_kernels(backend)
        self.adjacency = cache.adjacency_in_op(edges, None, (S, T))

    def run(self, score: Tensor, grad: Tensor | None) -> Outputs:
        grad = None if grad is None else stored(grad)
        return (self.kernels.softmax(self.adjacency, stored(score), grad),)


def _check(score: Tensor, edges: Tensor, *_: Any) -> None:
    read_graph(intake.as_given, score, edges, None)
    if score.dim() != 2:
        raise ValueError(f"this program was traced on [E, H] scores, got {list(score.shape)}")


edge_softmax = Op(
    f"edge_softmax(Tensor score, {_PROBLEM}) -> Tensor",
    _Bound,
    lambda bound, score, *_: bound.run(score, None),
    like_first,
    _check,
    _torch.NOT_CAPTURABLE,
)
edge_softmax_backward = Op(
    f"edge_softmax_backward(Tensor score, {_PROBLEM}, Tensor grad) -> Tensor",
    _Bound,
    lambda bound, score, *others: bound.run(score, others[-1]),
    like_first,
    tags=_torch.NOT_CAPTURABLE,
)


def _formula(score: Tensor, edges: Tensor, _: Any, num_targets: Any, *__: Any) -> Tensor:
    if num_targets is None:
        num_targets = torch.cat([edges[1], edges.new_zeros(1)]).max() + 1
    return reference.formula(score, edges[1], num_targets)


def _save(ctx: Any, inputs: Sequence[Any], _: Outputs) -> None:
    # Not the weights, which the caller may change in place, and which 16 bits would round.
    score, edges, *ctx.settings = inputs
    ctx.save_for_backward(score, edges)
    if ctx.binding is None and type(edges) is Tensor:  # the user's graph may be gone by backward
        ctx.held = snapshots.structure_of(edges, tuple(ctx.settings[:2]))


def _differentiate(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    score, edges = ctx.saved_tensors
    if torch.is_grad_enabled():
        return differentiable_gradients(lambda x: _formula(x, edges, *ctx.settings), [score], grad)
    # Saved-tensor hooks may hand back a copy of the edges, which has no layout.
    edges = ctx.held.edges if ctx.held else edges
    return edge_softmax_backward(score, edges, *ctx.settings, grad, binding=ctx.binding)


edge_softmax.define_gradient(_save, _differentiate)
edge_softmax.define_for_onnx(lambda *inputs: (_formula(*inputs),))
