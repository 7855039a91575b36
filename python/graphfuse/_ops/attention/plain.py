"""`AttentionKernels` in plain PyTorch, for devices that have no kernels of their own.

It takes one head at a time, and of that a few columns, so nothing is ever [E, H] or [E, C].
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from ..._core.tensors import compute_dtype
from ..._graph.plain import sum_by_row
from ..._graph.structure import Adjacency
from ..dropout import spec as mask
from ..edge_softmax.plain import exponentials
from .spec import Inputs, Kept, Settings, differentiated, keeps_tilt

_SLAB_ELEMENTS = 1 << 22  # bounds the per-edge temporaries, down to one column


class _Head:
    """One head's edges. What is per edge is [E, 1], or [E, columns] for a slab of columns."""

    def __init__(self, adjacency: Adjacency, inputs: Inputs, settings: Settings, head: int) -> None:
        self.structure, self.settings, self.head = adjacency.structure, settings, head
        self.j, self.i = self.structure.edges
        self.dtype, self.heads = compute_dtype(inputs.value.dtype), inputs.value.shape[1]
        self.is_projected = inputs.edge_proj is not None
        self.x = self.of(inputs)

    def of(self, inputs: Inputs) -> Inputs:
        """This head's part of each tensor, as a view of shape [rows, columns]."""

        def part(x: Any) -> Any:
            return x if x is None else (x if x.dim() == 3 else x[..., None])[:, self.head]

        value, source, target, att, edge_attr, edge_proj = inputs
        edge_attr = edge_attr if self.is_projected else part(edge_attr)
        att = att if att is None else att[self.head, None]
        return Inputs(part(value), part(source), part(target), att, edge_attr, part(edge_proj))

    def slabs(self, x: Tensor) -> Iterator[slice]:
        step = max(1, _SLAB_ELEMENTS // max(len(self.j), 1))
        return (slice(first, first + step) for first in range(0, x.shape[1], step))

    def gather(self, x: Tensor, ids: Tensor, columns: slice) -> Tensor:
        return x[:, columns].index_select(0, ids).to(self.dtype)

    def with_term(self, x: Tensor, columns: slice) -> Tensor:
        """x_j + t"""
        found, attr, proj = self.gather(x, self.j, columns), self.x.edge_attr, self.x.edge_proj
        if proj is None:
            return found if attr is None else found + attr[:, columns].to(self.dtype)
        term = torch.zeros_like(found)
        for feature, row in zip(attr.unbind(1), proj[:, columns].to(self.dtype), strict=True):
            term.addcmul_(feature[:, None].to(self.dtype), row)  # autocast would round a matmul
        return found + term

    def ends(self, columns: slice) -> tuple[Tensor, Tensor]:
        """What the score takes from the source, with the edge term, and from the target."""
        source = self.x.value if self.settings.kind == "gatv2" else self.x.source
        return self.with_term(source, columns), self.gather(self.x.target, self.i, columns)

    def att(self, columns: slice) -> Tensor | float:
        return 1.0 if self.x.att is None else self.x.att[:, columns].to(self.dtype)

    def messages(self, columns: slice) -> Tensor:
        if self.settings.kind == "dot":
            return self.with_term(self.x.value, columns)
        return self.gather(self.x.value, self.j, columns)

    def scores(self) -> Tensor:
        kind, factor, *_ = self.settings
        scores = self.j.new_zeros(len(self.j), 1, dtype=self.dtype)
        for columns in self.slabs(self.x.target):
            a, b = self.ends(columns)
            terms = a * b if kind == "dot" else self.att(columns) * leaky_relu(a + b, factor)
            scores += terms.sum(1, keepdim=True)
        return self.unless_dropped(scores * factor if kind == "dot" else scores, -torch.inf)

    def unless_dropped(self, x: Tensor, otherwise: float) -> Tensor:
        *_, p, seed = self.settings
        return x if seed is None else x.masked_fill(mask.factors(x, p, seed) == 0, otherwise)

    def dropout_factors(self) -> Tensor | float:
        if (seed := self.settings.seed) is None:
            return 1.0
        p, edges = self.settings.dropout, torch.arange(len(self.j), device=self.j.device)
        is_kept = mask.hashed(seed, edges[:, None] * self.heads + self.head) >= mask.threshold(p)
        return is_kept.to(self.dtype) * mask.kept_scale(p)

    def weigh(self, weights: Tensor, out: Tensor) -> None:
        """out_i = the sum of weights * messages."""
        for columns in self.slabs(out):
            out[:, columns] = sum_by_row(self.structure, False, weights * self.messages(columns))


def forward(
    adjacency: Adjacency, inputs: Inputs, settings: Settings, keep: bool, wants_scores: bool
) -> tuple[Tensor, Tensor | None, Kept | None]:
    (_, heads, width), structure = inputs.value.shape, adjacency.structure
    wide = compute_dtype(inputs.value.dtype)
    out = inputs.value.new_empty(structure.size[1], heads, width, dtype=wide)
    stats = out.new_empty(len(out), heads, 2)
    all_scores = out.new_empty(structure.edges.shape[1], heads) if wants_scores else None
    tilt = torch.empty_like(out) if keep and keeps_tilt(inputs, settings, wants_scores) else None
    for h in range(heads):
        head = _Head(adjacency, inputs, settings, h)
        powers, peaks, inverses = exponentials(structure, scores := head.scores())
        p, k = powers * inverses[head.i], head.dropout_factors()
        head.weigh(p * k, out[:, h])
        stats[:, h] = torch.cat([peaks, inverses], 1)
        if all_scores is not None:
            all_scores[:, h, None] = scores
        if tilt is not None:
            p = p * (torch.add(*head.ends(slice(1))) > 0)
            head.weigh(p * k, tilt[:, h])
            tilt[:, h] -= sum_by_row(structure, False, p) * out[:, h]
            tilt[:, h] *= 1 - settings.factor
    kept = Kept(out, stats, tilt) if keep else None
    return out.to(inputs.value.dtype, copy=keep), all_scores, kept


def backward(
    adjacency: Adjacency,
    inputs: Inputs,
    settings: Settings,
    kept: Kept,
    grad: Tensor,
    d_scores: Tensor | None,
    for_attr: bool,
    for_proj: bool,
) -> Inputs:
    grad = grad.to(kept.out.dtype)
    found = differentiated(inputs, for_attr, for_proj).map(lambda x: grad.new_zeros(x.shape))
    for h in range(grad.shape[1]):
        head, g = _Head(adjacency, inputs, settings, h), grad[:, h]
        peaks, inverses = kept.stats[:, h].index_select(0, head.i).split(1, 1)
        p, k = (head.scores() - peaks).exp_() * inverses, head.dropout_factors()
        dots = torch.zeros_like(p)
        for columns in head.slabs(g):
            dots += (head.gather(g, head.i, columns) * head.messages(columns)).sum(1, keepdim=True)
        ds = p * (k * dots - (g * kept.out[:, h]).sum(1, keepdim=True)[head.i])
        ds = head.unless_dropped(ds if d_scores is None else ds + d_scores[:, h, None], 0)
        _add_gradients(head, g, p * k, ds, head.of(found))
    return found


def _add_gradients(head: _Head, g: Tensor, weights: Tensor, ds: Tensor, d: Inputs) -> None:
    structure, (kind, factor, *_) = head.structure, head.settings
    for columns in head.slabs(g):
        d_messages = weights * head.gather(g, head.i, columns)
        d.value[:, columns] += sum_by_row(structure, True, d_messages)
        if kind == "dot":
            _through_term(head, d_messages, columns, d)
    for columns in head.slabs(d.target):
        a, b = head.ends(columns)
        if kind == "dot":
            d_a, d_b = ds * factor * b, ds * factor * a
        else:
            d_leaky = ds * head.att(columns)
            d_a = d_b = d_leaky.where(a + b > 0, d_leaky * factor)
        (d.value if kind == "gatv2" else d.source)[:, columns] += sum_by_row(structure, True, d_a)
        d.target[:, columns] = sum_by_row(structure, False, d_b)
        if d.att is not None:
            d.att[:, columns] = (ds * leaky_relu(a + b, factor)).sum(0)
        _through_term(head, d_a, columns, d)


def _through_term(head: _Head, d_term: Tensor, columns: slice, d: Inputs) -> None:
    attr, proj = head.x.edge_attr, head.x.edge_proj
    if proj is None and d.edge_attr is not None:
        d.edge_attr[:, columns] += d_term
    for feature in range(0 if proj is None else len(proj)):
        if d.edge_attr is not None:
            d.edge_attr[:, feature] += (d_term * proj[feature, columns].to(head.dtype)).sum(1)
        if d.edge_proj is not None:
            d.edge_proj[feature, columns] += (attr[:, feature, None].to(head.dtype) * d_term).sum(0)
