"""graphfuse::attention and its gradient. kernels.py has the formulas."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks, _torch
from ..._graph import cache, derived, formats, snapshots
from ..._graph.edges import Edges
from ..._memory import stored
from ..._precision import compute_dtype
from ..library import Binding, Op, Outputs, differentiable_gradients
from . import reference
from .arguments import check_edge_term, check_nodes
from .kernels import Inputs, Kept, Settings, attention_kernels, keeps_tilt

# What both ops are told: the Inputs, the edges, the Settings and the back end.
_PROBLEM = (
    "Tensor value, Tensor? source, Tensor target, Tensor? att, Tensor? edge_attr, "
    "Tensor? edge_proj, Tensor edges, str kind, float factor, float dropout, Tensor? seed, "
    "float edge_dropout, Tensor? edge_seed, str backend"
)


def _split(arguments: Sequence[Any]) -> tuple[Inputs, Tensor, Settings, str, Sequence[Any]]:
    """The parts of `_PROBLEM`, and what follows it."""
    inputs, settings = Inputs(*arguments[:6]), Settings(*arguments[7:13])
    return inputs, arguments[6], settings, arguments[13], arguments[14:]


def _size(inputs: Inputs) -> tuple[int, int]:
    return inputs.value.shape[0], inputs.target.shape[0]


def _stored(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if x is None else stored(x) for x in tensors]


class _Bound(Binding):
    def __init__(self, *arguments: Any) -> None:
        inputs, edges, _, backend, (*_, new_loops) = _split(arguments)
        self.kernels = attention_kernels(backend)
        self.adjacency = cache.adjacency_in_op(edges, None, _size(inputs))
        if new_loops:
            looped = derived.looped_structure(self.adjacency.structure).edges
            assert looped.adjacency is not None
            check_edge_term(inputs, looped.pairs)
            self.adjacency = looped.adjacency


def _attended_edges(inputs: Inputs, edges: Tensor, new_loops: bool) -> Tensor:
    if not new_loops:
        return edges
    return derived.with_new_loops(inputs.value, Edges(edges, None, _size(inputs))).edges.pairs


def _check(*arguments: Any) -> None:
    inputs, edges, settings, _, (_, wants_scores, new_loops) = _split(arguments)
    check_nodes(settings.kind, inputs)
    formats.read(edges)
    _checks.same_device("the graph", edges, "the feature tensor", inputs.value)
    if not new_loops:
        check_edge_term(inputs, edges)
    elif wants_scores:
        raise ValueError("the number of scores would depend on how many loops are replaced")


def _forward(bound: _Bound, *arguments: Any) -> Outputs:
    inputs, _, settings, _, (*wanted, _) = _split(arguments)
    inputs = Inputs(*_stored(inputs))
    out, scores, kept = bound.kernels.forward(bound.adjacency, inputs, settings, *wanted)
    return out, scores, *(kept or (None, None, None))


def _forward_fake(*arguments: Any) -> Outputs:
    inputs, edges, settings, _, (keep, wants_scores, _) = _split(arguments)
    value, wide = inputs.value, compute_dtype(inputs.value.dtype)
    shape = (inputs.target.shape[0], *value.shape[1:])
    extras = [
        (wants_scores, (edges.shape[1], shape[1])),
        (keep, shape),
        (keep, (*shape[:2], 2)),
        (keep and keeps_tilt(inputs, settings, wants_scores), shape),
    ]
    others = (value.new_empty(size, dtype=wide) if wanted else None for wanted, size in extras)
    return value.new_empty(shape), *others


def _backward(bound: _Bound, grad: Tensor, *arguments: Any) -> Outputs:
    inputs, _, settings, _, (*saved, d_scores, for_attr, for_proj, _) = _split(arguments)
    inputs, kept = Inputs(*_stored(inputs)), Kept(*_stored(saved))
    problem, has_scores = (bound.adjacency, inputs, settings), d_scores is not None
    if kept.out is None:  # a program that was traced without gradients
        kept = bound.kernels.forward(*problem, True, has_scores)[2] or kept
    grad, d_scores = _stored([grad, d_scores])
    found = bound.kernels.backward(*problem, kept, grad, d_scores, for_attr, for_proj)
    return tuple(d if d is None else d.to(x.dtype) for d, x in zip(found, inputs, strict=True))


def _backward_fake(_: Tensor, *arguments: Any) -> Outputs:
    pairs = zip(arguments[:6], (True,) * 4 + arguments[-3:-1], strict=True)
    return tuple(x.new_empty(x.shape) if wanted and x is not None else None for x, wanted in pairs)


# The outputs are the result, the scores if they are wanted, and with `keep` a Kept. With
# `new_loops` the op attends over `derived.with_new_loops`, whose layout compiled code then shares.
attention = Op(
    f"attention({_PROBLEM}, bool keep, bool wants_scores, bool new_loops=False) "
    f"-> ({', '.join(['Tensor'] * 5)})",
    _Bound,
    _forward,
    _forward_fake,
    _check,
    _torch.NOT_CAPTURABLE,
)
attention_backward = Op(
    f"attention_backward(Tensor grad, {_PROBLEM}, Tensor? out, Tensor? stats, Tensor? tilt, "
    f"Tensor? d_scores, bool for_attr, bool for_proj, bool new_loops) "
    f"-> ({', '.join(['Tensor'] * 6)})",
    lambda _, *arguments: _Bound(*arguments),
    _backward,
    _backward_fake,
    tags=_torch.NOT_CAPTURABLE,
)


def _for_onnx(*arguments: Any) -> Outputs:
    inputs, edges, settings, _, (*_, new_loops) = _split(arguments)
    edges = _attended_edges(inputs, edges, new_loops)
    if settings.dropout or settings.edge_dropout:
        raise RuntimeError("ONNX cannot hold attention's dropout; export the model in eval mode")
    return *reference.formula(inputs, edges, settings)[:2], None, None, None


def _save(ctx: Any, arguments: Sequence[Any], outputs: Outputs) -> None:
    inputs, edges, settings, ctx.backend, (keep, ctx.has_scores, ctx.new_loops) = _split(arguments)
    ctx.settings = settings._replace(seed=None, edge_seed=None)
    ctx.wanted = [x is not None and x.requires_grad for x in inputs]
    out, stats, tilt = outputs[2:] if keep else (None, None, None)
    tilt = tilt if keeps_tilt(inputs, settings, ctx.has_scores) else None
    ctx.save_for_backward(*inputs, edges, settings.seed, settings.edge_seed, out, stats, tilt)
    if ctx.binding is None and type(edges) is Tensor:  # the user's graph may be gone by backward
        ctx.held = snapshots.structure_of(edges, _size(inputs))


def _differentiate(ctx: Any, grad: Any, d_scores: Any) -> Sequence[Tensor | None]:
    *inputs, edges, seed, edge_seed, out, stats, tilt = ctx.saved_tensors
    settings = ctx.settings._replace(seed=seed, edge_seed=edge_seed)
    d_scores = d_scores if ctx.has_scores else None
    if grad is None:
        grad = inputs[0].new_zeros(inputs[2].shape[0], *inputs[0].shape[1:])
    if torch.is_grad_enabled():
        grads = [grad] if d_scores is None else [grad, d_scores]

        attended = _attended_edges(Inputs(*inputs), edges, ctx.new_loops)

        def formula(*tensors: Any) -> Tensor:
            results = reference.formula(Inputs(*tensors), attended, settings)
            return torch.cat([x.flatten() for x in results[: len(grads)]])

        return differentiable_gradients(formula, inputs, torch.cat([x.flatten() for x in grads]))
    # Saved-tensor hooks may hand back a copy of the edges, which has no layout.
    problem = (*inputs, ctx.held.edges if ctx.held else edges, *settings, ctx.backend)
    more = (out, stats, tilt, d_scores, *ctx.wanted[4:], ctx.new_loops)
    found = attention_backward(grad, *problem, *more, binding=ctx.binding)
    return [d if wanted else None for d, wanted in zip(found, ctx.wanted, strict=True)]


attention.define_gradient(_save, _differentiate, inputs=range(6), outputs=2)
attention.define_for_onnx(_for_onnx)
