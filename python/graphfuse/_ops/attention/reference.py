"""The formulas in differentiable PyTorch, for `graphfuse.reference` and for second derivatives."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from ... import _fx
from ..._graph import formats, intake
from ..._precision import compute_dtype
from ..._public import public
from ..dropout import mask
from ..edge_softmax.reference import formula as softmax
from .arguments import draw_settings, read_call
from .kernels import Inputs, Settings


def formula(inputs: Inputs, edges: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The result; and in compute_dtype the scores, and the weights after dropout."""
    wide, (j, i) = compute_dtype(inputs.value.dtype), edges.long()
    widened: list[Any] = [x if x is None else x.to(wide) for x in inputs]
    value, source, target, att, term, edge_proj = widened
    if edge_proj is not None:
        term = (term[:, :, None] * edge_proj.flatten(1)).sum(1).reshape(-1, *target.shape[1:])
    term, messages, at_target = 0 if term is None else term, value[j], target[i]

    if settings.kind == "gat":
        scores = leaky_relu(source[j] + term + at_target, settings.factor)
    elif settings.kind == "gatv2":
        scores = (att * leaky_relu(messages + term + at_target, settings.factor)).sum(2)
    else:
        scores, messages = (
            settings.factor * (at_target * (source[j] + term)).sum(2),
            messages + term,
        )
    if settings.edge_seed is not None:
        kept = mask.factors(scores[:, :1], settings.edge_dropout, settings.edge_seed)
        scores = scores.masked_fill(kept == 0, -torch.inf)

    weights = softmax(scores, i, target.shape[0])
    if settings.seed is not None:
        weights = weights * mask.factors(weights, settings.dropout, settings.seed)
    out = value.new_zeros(target.shape[0], *value.shape[1:])
    out = out.scatter_add(0, i[:, None, None].expand_as(messages), weights[..., None] * messages)
    return out.to(inputs.value.dtype), scores, weights


def _attend(kind: str, inputs: Inputs, graph: Any, return_weights: bool, *numbers: Any) -> Any:
    inputs, edges = read_call(intake.as_given, kind, inputs, graph)
    if not torch.compiler.is_compiling():
        formats.check_ids(edges.pairs, edges.size)
    out, _, weights = formula(inputs, edges.pairs, draw_settings(kind, inputs.value, *numbers))
    return (out, weights.to(out.dtype)) if return_weights else out


@public("graphfuse.reference")
@_fx.leaf
def gat(
    value: Tensor,
    source_score: Tensor,
    target_score: Tensor,
    graph: Any,
    *,
    negative_slope: float = 0.2,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    dropout: float = 0.0,
    edge_dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """See `graphfuse.gat`. From the same state of the generator it draws the same masks."""
    inputs = Inputs(value, source_score, target_score, None, edge_attr, edge_proj)
    return _attend("gat", inputs, graph, return_weights, negative_slope, dropout, edge_dropout)


@public("graphfuse.reference")
@_fx.leaf
def gatv2(
    source: Tensor,
    target: Tensor,
    att: Tensor,
    graph: Any,
    *,
    negative_slope: float = 0.2,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    dropout: float = 0.0,
    edge_dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """See `graphfuse.gatv2`."""
    inputs = Inputs(source, None, target, att, edge_attr, edge_proj)
    return _attend("gatv2", inputs, graph, return_weights, negative_slope, dropout, edge_dropout)


@public("graphfuse.reference")
@_fx.leaf
def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Any,
    *,
    scale: float | None = None,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    dropout: float = 0.0,
    edge_dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """See `graphfuse.dot_attention`."""
    inputs = Inputs(value, key, query, None, edge_attr, edge_proj)
    return _attend("dot", inputs, graph, return_weights, scale, dropout, edge_dropout)
