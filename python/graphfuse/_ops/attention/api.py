"""`gat`, `gatv2` and `dot_attention`."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..._core import backends, checks, compat
from ..._core.public import leaf, public
from ..._core.tensors import compute_dtype
from ..._graph import derived, intake
from ..._graph.structure import Edges
from ..across_ranks import Sharded
from ..dropout.op import DropoutArguments
from ..dropout.op import dropout as drop
from ..dropout.spec import draw_seed, on_rank
from ..edge_softmax.op import Arguments as SoftmaxArguments
from ..edge_softmax.op import edge_softmax
from . import op, spec
from .spec import Inputs, Settings

Result = Tensor | Any  # with `return_weights`, a pair of tensors
_FEW_FEATURES = 16  # which the kernels keep in registers, or near enough


@public()
@leaf
def gat(
    value: Tensor,
    source_score: Tensor,
    target_score: Tensor,
    graph: object,
    *,
    negative_slope: float = 0.2,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    dropout: float = 0.0,
    edge_dropout: float = 0.0,
    return_weights: bool = False,
) -> Result:
    """out_i = sum_j softmax_j(leaky(source_score_j + target_score_i + t_ij)) value_j, by head.

    The sum is over the edges j -> i as given: no loops are added. A target with none gets zeros.

    Args:
        value: [S, H, C]. The result is [T, H, C], in its dtype.
        source_score: [S, H].
        target_score: [T, H].
        graph: a Graph, a ShardedGraph, or anything that Graph accepts, with S sources and T
            targets.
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
@leaf
def gatv2(
    source: Tensor,
    target: Tensor,
    att: Tensor,
    graph: object,
    *,
    negative_slope: float = 0.2,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    dropout: float = 0.0,
    edge_dropout: float = 0.0,
    return_weights: bool = False,
) -> Result:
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
@leaf
def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: object,
    *,
    scale: float | None = None,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    dropout: float = 0.0,
    edge_dropout: float = 0.0,
    return_weights: bool = False,
) -> Result:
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
    kind: str,
    inputs: Inputs,
    graph: object,
    return_weights: bool,
    factor: float | None,
    dropout: float,
    edge_dropout: float,
) -> Result:
    if kind == "gat":
        value, source, target, _, attr, proj = inputs
        attr = _without_unit_axis(attr) if proj is None else attr
        scores = _without_unit_axis(source), _without_unit_axis(target)
        inputs = Inputs(value, *scores, None, attr, proj)
    if isinstance(graph, Sharded) and not backends.is_reference():
        return _across_ranks(kind, inputs, graph, return_weights, (factor, dropout, edge_dropout))
    op.check_nodes(kind, inputs)
    intake.options_of(graph).check_unused("attention")
    value_name, _, target_name = op.NAMES[kind]
    size = inputs.value.shape[0], inputs.target.shape[0]
    edges = intake.edges_for(
        inputs.value, graph, intake.Need(*size, (value_name, f"len({target_name})"))
    )
    op.check_edge_term(inputs, edges.pairs)
    intake.check_unweighted("attention", edges, ", and give them as edge_attr if they should count")
    settings = draw_settings(kind, inputs.value, factor, dropout, edge_dropout)
    out, weights = attend(inputs, edges, settings, bool(return_weights))
    return (out, weights) if return_weights else out


@compat.untraced
def _across_ranks(
    kind: str,
    inputs: Inputs,
    graph: Sharded,
    return_weights: bool,
    numbers: tuple[float | None, float, float],
) -> Result:
    sides = ["value", "source"], ["target"], ["edge_attr"]
    names = [[name for name in side if getattr(inputs, name) is not None] for side in sides]

    def checked() -> list[list[Tensor]]:
        op.check_nodes(kind, inputs)
        if inputs.edge_attr is not None:
            checks.features("edge_attr", inputs.edge_attr)
        return [[getattr(inputs, name) for name in side] for side in names]

    with graph._own_part("attention", checked) as part:
        local = inputs._replace(**dict(zip(chain(*names), chain(*part.rows), strict=True)))
        op.check_edge_term(local, part.edges.pairs)
        drawn = draw_settings(kind, local.value, *numbers)
        seed, edge_seed = (
            x if x is None else on_rank(x, part.rank) for x in (drawn.seed, drawn.edge_seed)
        )
        settings = drawn._replace(seed=seed, edge_seed=edge_seed)
        out, weights = attend(local, part.edges, settings, bool(return_weights))
    return out if weights is None else (out, graph._as_given(weights))


def _without_unit_axis(scores: Tensor) -> Tensor:
    """DGL's scores are [N, H, 1]."""
    has_one = isinstance(scores, Tensor) and scores.dim() == 3 and scores.shape[2] == 1
    return scores[..., 0] if has_one else scores


def draw_settings(
    kind: str, value: Tensor, factor: float | None, dropout: float, edge_dropout: float = 0.0
) -> Settings:
    """Checks the numbers. Without dropout, torch's generator is left alone."""
    name = "scale" if kind == "dot" else "negative_slope"
    if kind == "dot" and factor is None:
        factor = value.shape[2] ** -0.5
    if not -math.inf < (factor := checks.number(name, factor)) < math.inf:  # type: ignore[arg-type]
        raise ValueError(f"{name} must be finite, got {factor}")
    p, edge_p = checks.fraction("dropout", dropout), checks.fraction("edge_dropout", edge_dropout)
    seed, edge_seed = draw_seed(value) if p else None, draw_seed(value) if edge_p else None
    return Settings(kind, factor, p, seed, edge_p, edge_seed)


@compat.untraced_on_old_torch
def attend(
    inputs: Inputs,
    edges: Edges,
    settings: Settings,
    wants_weights: bool = False,
    *,
    drops_weights: bool = True,
    new_loops: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result and any weights, for checked arguments. `new_loops` is the op's.

    Without `drops_weights`, the weights that are returned are those before dropout.
    """
    if (backend := backends.name_for(inputs.value.device)) == backends.REFERENCE:
        edges = derived.with_new_loops(inputs.value, edges).edges if new_loops else edges
        out, _, weights = spec.formula(inputs, edges.pairs, settings)
        return out, weights.to(out.dtype) if wants_weights else None
    if inputs.edge_proj is not None and is_wide(inputs.edge_proj):
        inputs = with_term_formed(inputs)
    keep, layout = compat.tracks_gradients(*inputs), edges.unweighted_layout
    args = op.Arguments(*inputs, edges.pairs, *settings, backend, keep, wants_weights, new_loops)
    out, scores, *_ = op.attention(args, layout)
    if not wants_weights:
        return out, None
    S, T = (None, None) if torch.jit.is_tracing() else op.attention.size(args)
    (weights,) = edge_softmax(SoftmaxArguments(scores, edges.pairs, S, T, backend), layout)
    if settings.seed is not None and drops_weights:
        (weights,) = drop(DropoutArguments(weights, None, settings.dropout, settings.seed, backend))
    return out, weights.to(out.dtype)


def is_wide(edge_proj: Tensor) -> bool:
    """Whether one matrix product forms the edge term faster than the kernels do in each pass.

    The product is then at most four times the size of the edge features.
    """
    features, columns = edge_proj.shape[0], edge_proj.shape[1:].numel()
    return compat.surely(features > _FEW_FEATURES) and compat.surely(4 * features >= columns)


def with_term_formed(inputs: Inputs) -> Inputs:
    """As in the kernels, the product is in compute_dtype, even under autocast."""
    attr, proj, wide = inputs.edge_attr, inputs.edge_proj, compute_dtype(inputs.value.dtype)
    with torch.autocast("cpu" if attr.is_meta else attr.device.type, enabled=False):
        term = attr.to(wide) @ proj.to(wide).flatten(1)
    return inputs._replace(edge_attr=term.view(-1, *proj.shape[1:]), edge_proj=None)
