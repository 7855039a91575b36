"""The public `gat`, `gatv2` and `dot_attention`."""

from typing import Any

import torch
from torch import Tensor

from ... import _backends, _fx, _torch
from ..._graph import intake
from ..._graph.edges import Edges
from ..._public import public
from ..dropout.ops import dropout as drop
from ..edge_softmax.ops import edge_softmax
from . import ops
from .arguments import draw_settings, read_call
from .kernels import Inputs
from .wide_terms import is_wide, with_term_formed


@public()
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
    """out_i = sum_j softmax_j(leaky(source_score_j + target_score_i + t_ij)) value_j, by head.

    The sum is over the edges j -> i as given: no loops are added. A target with none gets zeros.

    Args:
        value: [S, H, C]. The result is [T, H, C], in its dtype.
        source_score: [S, H].
        target_score: [T, H].
        graph: a Graph, or anything that Graph accepts, with S sources and T targets.
        negative_slope: of the leaky ReLU.
        edge_attr: [E, F], for the edge term t = edge_attr @ edge_proj; or t itself, [E, H].
        edge_proj: [F, H].
        dropout: the chance that a weight becomes 0, for each edge and head, after the softmax. The
            others are divided by 1 - dropout. Pass 0 when not training.
        edge_dropout: the chance that an edge is left out, for all heads, before the softmax.
        return_weights: also return the weights, [E, H], after dropout. They are differentiable.

    >>> value, scores = torch.tensor([[[1.0]], [[3.0]]]), torch.zeros(2, 1)
    >>> gf.gat(value, scores, scores, torch.tensor([[0, 1], [0, 0]])).flatten()
    tensor([2., 0.])
    """
    inputs = Inputs(value, source_score, target_score, None, edge_attr, edge_proj)
    return _checked("gat", inputs, graph, return_weights, negative_slope, dropout, edge_dropout)


@public()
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
    """out_i = sum_j softmax_j(att . leaky(source_j + target_i + t_ij)) source_j, by head.

    Args:
        source: [S, H, C]. The result is [T, H, C], in its dtype.
        target: [T, H, C].
        att: [H, C].
        edge_attr: [E, F], for the edge term t = edge_attr @ edge_proj; or t itself, [E, H, C].
        edge_proj: [F, H, C].
        graph, negative_slope, dropout, edge_dropout, return_weights: as for `gat`.

    >>> x, att = torch.tensor([[[1.0]], [[3.0]]]), torch.ones(1, 1)
    >>> out, weights = gf.gatv2(x, x, att, torch.tensor([[0, 1], [0, 0]]), return_weights=True)
    >>> weights.flatten()
    tensor([0.1192, 0.8808])
    """
    inputs = Inputs(source, None, target, att, edge_attr, edge_proj)
    return _checked("gatv2", inputs, graph, return_weights, negative_slope, dropout, edge_dropout)


@public()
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
    """out_i = sum_j softmax_j(scale * query_i . (key_j + t_ij)) (value_j + t_ij), by head.

    Args:
        query: [T, H, C].
        key: [S, H, C].
        value: [S, H, C]. The result is [T, H, C], in its dtype.
        scale: by default C^-1/2.
        edge_attr: [E, F], for the edge term t = edge_attr @ edge_proj; or t itself, [E, H, C].
        edge_proj: [F, H, C].
        graph, dropout, edge_dropout, return_weights: as for `gat`.

    >>> query, x = torch.zeros(1, 1, 1), torch.tensor([[[1.0]], [[3.0]]])
    >>> gf.dot_attention(query, x, x, torch.tensor([[0, 1], [0, 0]]))
    tensor([[[2.]]])
    """
    inputs = Inputs(value, key, query, None, edge_attr, edge_proj)
    return _checked("dot", inputs, graph, return_weights, scale, dropout, edge_dropout)


def _checked(
    kind: str, inputs: Inputs, graph: object, return_weights: bool, *numbers: float | None
) -> Any:
    inputs, edges = read_call(intake.laid_out, kind, inputs, graph)
    return attend(kind, inputs, edges, bool(return_weights), numbers)


@_torch.untraced_on_old_torch
def attend(
    kind: str,
    inputs: Inputs,
    edges: Edges,
    return_weights: bool,
    numbers: tuple[float | None, ...],
    *,
    drops_returned: bool = True,
    new_loops: bool = False,
) -> Any:
    """Any of the three, for checked tensors. `numbers` are the last three of `draw_settings`.

    Without `drops_returned`, returned weights are those before dropout. `new_loops` is the op's.
    """
    if inputs.edge_proj is not None and is_wide(inputs.edge_proj):
        inputs = with_term_formed(inputs)
    value, is_tracing = inputs.value, torch.jit.is_tracing()
    settings, backend = draw_settings(kind, value, *numbers), _backends.name_for(value.device)
    # torch.jit.trace runs the call again under no_grad, and wants the same op both times.
    keep = torch.is_grad_enabled() and not is_tracing
    keep = keep and any(x is not None and x.requires_grad for x in inputs)
    problem = (*inputs, edges.pairs, *settings, backend)
    out, scores, *_ = ops.attention(*problem, keep, return_weights, new_loops)
    if not return_weights:
        return out
    size = (None, None) if is_tracing else (value.shape[0], inputs.target.shape[0])
    weights = edge_softmax(scores, edges.pairs, *size, backend)[0]
    if settings.seed is not None and drops_returned:
        weights = drop(weights, None, settings.dropout, settings.seed, backend)[0]
    return out, weights.to(out.dtype)
