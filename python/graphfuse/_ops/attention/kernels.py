"""What a back end does for attention.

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

import functools
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..._graph.structure import Adjacency

KINDS = ("gat", "gatv2", "dot")  # in the order of csrc/attention/api.h


class Inputs(NamedTuple):
    """The differentiable arguments, or else the gradients in them. Absent ones are None."""

    value: Tensor  # [S, H, C]
    source: Any  # gat: [S, H]; dot: the key, [S, H, C]
    target: Tensor  # gat: [T, H]; else [T, H, C]
    att: Any  # gatv2: [H, C]
    edge_attr: Any  # [E, F]; without edge_proj it is t itself, [E, *target.shape[1:]]
    edge_proj: Any  # [F, *target.shape[1:]]


class Settings(NamedTuple):
    kind: str
    factor: float  # the negative slope, or the dot product's scale
    dropout: float
    seed: Tensor | None  # exactly if dropout > 0
    edge_dropout: float
    edge_seed: Tensor | None  # exactly if edge_dropout > 0


class Kept(NamedTuple):
    """What backward needs from forward, in compute_dtype."""

    out: Tensor  # a copy, since the result may be rounded to 16 bits or be changed in place
    # [T, H, 2]: the largest score (finite), and 1 / sum of exp(s - largest), or 0 for an empty sum.
    # One log-sum-exp would round p by 2e-4 at scores of 5,000.
    stats: Tensor
    # [T, H, C], if `keeps_tilt`: (1 - slope) (out+ - p+ out), where + sums only the edges with a
    # positive score. Then the gradient in target_i is g_i . tilt_i, with no pass over the edges.
    tilt: Tensor | None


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


@functools.cache
def attention_kernels(backend: str) -> AttentionKernels:
    if backend == "cpp":
        from . import cpp

        return cpp
    if backend == "triton":
        from graphfuse_triton import attention

        return attention
    from . import plain

    return plain
