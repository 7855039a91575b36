"""A message for each edge, as in PyG, for graphs so small that a layout costs more than it saves.

PyG's own `propagate` is not used, because a result must not depend on the size of the graph.
Here sums are in float32 or wider, tied maxima share equally, and loops follow the kernels' rules.
"""

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from .._core import backends, compat, outcomes
from .._core.compat import is_eager
from .._core.tensors import compute_dtype
from .._graph import formats
from .._graph.normalization import check_degrees
from .._graph.structure import Edges
from .._ops.attention.api import with_term_formed
from .._ops.attention.spec import Inputs
from .._ops.propagate.spec import Schedule
from ._obstacles import TOO_SMALL

P = ParamSpec("P")
T = TypeVar("T")

# Limits on the elements of all messages: about as many as a device moves in the time that a layout
# takes to build. The CPU's was measured. The GPU's is reasoned from an H100's bandwidth.
MOST_ELEMENTS_ON_A_CPU, MOST_ELEMENTS_ON_A_GPU = 1 << 18, 1 << 24
_LEAST_WIDTH = 32  # a narrower message costs as much
_MOST_HOPS = 2  # one call of the kernels takes any number, which soon repays the layout


def are_few(x: Tensor, adjacency: object, width: int, hops: int = 1) -> bool:
    """The one rule: whether a call on the features x goes by messages that are `width` wide."""
    if not (isinstance(adjacency, Tensor) and adjacency.layout == torch.strided and is_eager(x)):
        return False
    if x.is_cpu:
        most = MOST_ELEMENTS_ON_A_CPU
    elif compat.is_capturing(x):
        return True  # a CUDA graph can hold no layout of edges that may change
    else:  # on a GPU messages are added by atomics, in any order
        most = 0 if torch.are_deterministic_algorithms_enabled() else MOST_ELEMENTS_ON_A_GPU
    is_small = 0 < adjacency.numel() // 2 * max(width, _LEAST_WIDTH) <= most and hops <= _MOST_HOPS
    if is_small := is_small and backends.is_automatic():
        outcomes.note(outcomes.AS_IT_WAS, TOO_SMALL)
    return is_small


def _explains_bad_ids(
    function: Callable[Concatenate[Edges, P], T],
) -> Callable[Concatenate[Edges, P], T]:
    """torch checks the ids anyway. On a GPU it does so by an assertion, as it does for PyG."""

    @functools.wraps(function)
    def call(edges: Edges, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            if edges.size is None or 0 in edges.size:  # torch checks no id against an empty result
                formats.check_ids(edges.pairs, edges.size)
            return function(edges, *args, **kwargs)
        except (IndexError, RuntimeError):
            if edges.pairs.is_cpu:
                formats.check_ids(edges.pairs, edges.size)
            raise

    return call


def _wide(x: Tensor) -> Tensor:
    return x if x.element_size() > 2 else x.float()


@_explains_bad_ids
def reduce(edges: Edges, x: Tensor, how: str) -> Tensor:
    """What `spmm` gives for x of shape [S, D]."""
    (source, target), wide = edges.pairs.unbind(), _wide(x)
    assert edges.size is not None
    messages, out = wide.index_select(0, source), wide.new_zeros(edges.size[1], x.shape[1])
    if edges.weight is not None:
        messages = messages * edges.weight.to(wide.dtype).unsqueeze(1)
    if how in ("max", "min"):
        # torch counts the initial value among the ties even where it is left out. NaN ties nothing.
        index = target.long()
        out.index_fill_(0, index, math.nan)
        index = index.unsqueeze(1).expand_as(messages)
        out = out.scatter_reduce(0, index, messages, f"a{how}", include_self=False).clone()
    else:
        out.index_add_(0, target, messages)
    if how == "mean":
        counts = wide.new_zeros(len(out)).index_add_(0, target, wide.new_ones(len(target)))
        out = out / counts.clamp_min_(1).unsqueeze_(1)
    return out if wide is x else out.to(x.dtype)


@_explains_bad_ids
def normalized(edges: Edges, dtype: torch.dtype) -> Edges:
    """The entries of P, for the normalisation "sym" or None and the loops "last" or "none"."""
    pairs, weight, size, _, rule = edges
    assert size is not None
    is_weighted, wide = weight is not None, compute_dtype(dtype)
    weight = None if weight is None else weight.to(wide)
    if rule.loops != "none":
        pairs, weight = _with_loops(pairs, weight, size[0], rule.fill, wide)
    if rule.normalization is not None:
        source, target = pairs.unbind()
        weight = torch.ones_like(source, dtype=wide) if weight is None else weight
        degree = weight.new_zeros(size[0]).index_add_(0, target, weight)
        if is_weighted:
            check_degrees(degree, rule)
            is_zero = degree == 0  # where the gradient is 0 too
            scale = degree.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)
        else:
            scale = degree.rsqrt_().nan_to_num_(posinf=0.0)
        weight = weight * scale.index_select(0, source) * scale.index_select(0, target)
    return Edges(pairs, weight, size)


def _with_loops(
    pairs: Tensor, weight: Tensor | None, num_nodes: int, fill: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The old loops get the weight 0. Removing them would make the host wait for a GPU."""
    source, target = pairs.unbind()
    nodes = torch.arange(num_nodes, dtype=pairs.dtype, device=pairs.device)
    pairs = torch.cat([pairs, nodes.expand(2, -1)], 1)
    if weight is None:
        return pairs, functional.pad((source != target).to(dtype), (0, num_nodes), value=fill)
    is_loop, positions = source == target, torch.arange(1, len(source) + 1, device=pairs.device)
    last = positions.new_zeros(num_nodes)
    last.scatter_reduce_(0, target.long(), positions * is_loop, "amax")
    on_loops = functional.pad(weight, (1, 0), value=fill).index_select(0, last)
    return pairs, torch.cat([weight.masked_fill(is_loop, 0), on_loops])


@_explains_bad_ids
def iterate(edges: Edges, x: Tensor, schedule: Schedule) -> Tensor:
    """What the kernels give for `normalized` edges, and a schedule without repulsion."""
    (source, target), h, alpha = edges.pairs.unbind(), _wide(x), schedule.alpha
    tau, gain = (1.0, 1.0) if alpha is None else (1 / (1 + alpha), alpha / (1 + alpha))
    *terms, start = schedule.coefficients
    entries = None if edges.weight is None else edges.weight.to(h.dtype).unsqueeze(1)
    if entries is None and schedule.dropout:
        entries = h.new_ones(len(source), 1)
    z, factor = h, start
    for term in reversed(terms):
        weight = entries
        if weight is not None and schedule.dropout:
            weight = functional.dropout(weight, schedule.dropout)
        messages = z.index_select(-2, source)
        messages = messages if weight is None else messages * weight
        out = h * (term * tau) if term else torch.zeros_like(h)
        z, factor = out.index_add_(-2, target, messages, alpha=factor * gain), 1.0
    return (z if terms else h * start).to(x.dtype)


@_explains_bad_ids
def attend(
    edges: Edges, kind: str, inputs: Inputs, slope: float | None, dropout: float
) -> tuple[Tensor, Tensor, Tensor]:
    """What the kernels give, and in compute_dtype the weights before dropout and after it."""
    (j, i), storage = edges.pairs.long().unbind(), inputs.value.dtype
    inputs = inputs if inputs.edge_proj is None else with_term_formed(inputs)
    wide = compute_dtype(storage)
    value, source, target, att, term, _ = inputs.map(lambda x: x.to(wide).contiguous())
    messages, b = value.index_select(0, j), target.index_select(0, i)
    a = messages if kind == "gatv2" else source.index_select(0, j)
    a = a if term is None else a + term
    if kind == "dot":
        scores = (a * b).sum(2) * value.shape[2] ** -0.5
        messages = messages if term is None else messages + term
    else:
        scores = functional.leaky_relu(a + b, slope or 0.0)
        scores = scores if kind == "gat" else (scores * att).sum(2)

    # The peak starts finite, so that a score of -inf has the weight 0.
    peaks = scores.new_full(target.shape[:2], torch.finfo(wide).min)
    peaks.scatter_reduce_(0, i.unsqueeze(1).expand_as(scores), scores.detach(), "amax")
    powers = (scores - peaks.index_select(0, i)).exp()
    totals = torch.full_like(peaks, torch.finfo(wide).tiny).index_add_(0, i, powers)
    weights = powers / totals.index_select(0, i)
    dropped = functional.dropout(weights, dropout) if dropout else weights
    out = value.new_zeros(len(target), *value.shape[1:])
    return out.index_add_(0, i, messages * dropped.unsqueeze(2)).to(storage), weights, dropped
