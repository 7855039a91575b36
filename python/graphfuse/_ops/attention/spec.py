"""Attention: its formula, and what a back end does.

For an edge e = j -> i and one head, with t the edge term:

    kind     score s                                  message m
    gat      leaky(source_j + t + target_i)           value_j
    gatv2    att . leaky(value_j + t + target_i)      value_j
    dot      factor * target_i . (source_j + t)       value_j + t

    p = softmax of s over the edges into i        out_i = sum of p k m

k is dropout's factor for element e * H + h of the mask that `seed` draws. An edge gets the score
-inf if `edge_seed` drops element e. A score of -inf has p = 0, even if all of a target's are.

Backward forms p again. With g the gradient in `out`, and delta_i = g_i . out_i,

    ds = p (k g_i . m - delta_i) + d_scores, or 0 for a dropped edge.

Tensors are contiguous, in any floating dtype. The arithmetic is in compute_dtype(value.dtype).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from ..._core.backends import Switch
from ..._core.tensors import compute_dtype
from ..._graph.structure import Adjacency
from ..dropout.spec import factors
from ..edge_softmax.spec import formula as softmax

KINDS = ("gat", "gatv2", "dot")  # in the order of csrc/attention/api.h


class Inputs(NamedTuple):
    """The differentiable arguments, or else the gradients in them. Absent ones are None."""

    value: Tensor  # [S, H, C]
    source: Any  # gat: [S, H]; dot: the key, [S, H, C]
    target: Tensor  # gat: [T, H]; else [T, H, C]
    att: Any  # gatv2: [H, C]
    edge_attr: Any  # [E, F]; without edge_proj it is t itself, [E, *target.shape[1:]]
    edge_proj: Any  # [F, *target.shape[1:]]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs._make([x if x is None else function(x) for x in self])


class Settings(NamedTuple):
    kind: str
    factor: float  # the negative slope, or the dot product's scale
    dropout: float
    seed: Tensor | None  # exactly if dropout > 0
    edge_dropout: float
    edge_seed: Tensor | None  # exactly if edge_dropout > 0


def formula(inputs: Inputs, edges: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The result; and in compute_dtype the scores, and the weights after dropout."""
    wide, (j, i) = compute_dtype(inputs.value.dtype), edges.long()
    value, source, target, att, term, edge_proj = inputs.map(lambda x: x.to(wide))
    if edge_proj is not None:
        term = (term[:, :, None] * edge_proj.flatten(1)).sum(1).reshape(-1, *target.shape[1:])
    term, messages, at_target = 0 if term is None else term, value[j], target[i]

    if settings.kind == "gat":
        scores = leaky_relu(source[j] + term + at_target, settings.factor)
    elif settings.kind == "gatv2":
        scores = (att * leaky_relu(messages + term + at_target, settings.factor)).sum(2)
    else:
        scores = settings.factor * (at_target * (source[j] + term)).sum(2)
        messages = messages + term
    if settings.edge_seed is not None:
        kept = factors(scores[:, :1], settings.edge_dropout, settings.edge_seed)
        scores = scores.masked_fill(kept == 0, -torch.inf)

    weights = softmax(scores, i, target.shape[0])
    if settings.seed is not None:
        weights = weights * factors(weights, settings.dropout, settings.seed)
    out = value.new_zeros(target.shape[0], *value.shape[1:])
    out = out.scatter_add(0, i[:, None, None].expand_as(messages), weights[..., None] * messages)
    return out.to(inputs.value.dtype), scores, weights


class Kept(NamedTuple):
    """What backward needs from forward, in compute_dtype."""

    out: Tensor  # a copy, since the result may be rounded to 16 bits or be changed in place
    # [T, H, 2]: the largest score (finite), and 1 / sum of exp(s - largest), or 0 for an empty sum.
    # One log-sum-exp would round p by 2e-4 at scores of 5,000.
    stats: Tensor
    # [T, H, C], if `keeps_tilt`: (1 - slope) (out+ - p+ out), where + sums only the edges with a
    # positive score. Then the gradient in target_i is g_i . tilt_i, with no pass over the edges.
    tilt: Tensor | None


def differentiated(inputs: Inputs, for_attr: bool, for_proj: bool) -> Inputs:
    """`inputs`, less the parts of the edge term that need no gradient."""
    attr, proj = inputs.edge_attr if for_attr else None, inputs.edge_proj if for_proj else None
    return inputs._replace(edge_attr=attr, edge_proj=proj)


def keeps_tilt(inputs: Inputs, settings: Settings, wants_scores: bool) -> bool:
    """Other gradients need ds on every edge anyway."""
    return settings.kind == "gat" and inputs.edge_attr is None and not wants_scores


class AttentionKernels(Protocol):
    def forward(
        self,
        adjacency: Adjacency,
        inputs: Inputs,
        settings: Settings,
        keep: bool,
        wants_scores: bool,
    ) -> tuple[Tensor, Tensor | None, Kept | None]:
        """`out` in value's dtype; if wanted, s as [E, H] in compute_dtype; and what to `keep`."""

    def backward(
        self,
        adjacency: Adjacency,
        inputs: Inputs,
        settings: Settings,
        kept: Kept,
        grad: Tensor,
        d_scores: Tensor | None,
        for_attr: bool,
        for_proj: bool,
    ) -> Inputs:
        """The gradients, in any floating dtype. Those in the edge term only if asked for."""


attention_kernels: Switch[AttentionKernels] = Switch(__name__)
