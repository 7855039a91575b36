"""The combines of backward, which add up each edge's gradients at its source or at its target.

gat's sources need no dot product for each edge, as the sum of p k leaky' (g . value) is
value . the sum of p k leaky' g. That last sum is called `bent`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..core.edge_loop import Tiles
from ..core.tiles import load_rows
from .edges import (
    Scoring,
    add_edge_term,
    add_product,
    differentiate,
    load_numbers,
    load_source,
    load_target,
    remains,
    store_operand,
    term_gradient,
)


class Sums(NamedTuple):
    # Over one node's edges
    value: tl.tensor
    operand: tl.tensor  # for the gradient in `source` or in `target`
    bent: tl.tensor
    # Over all the edges of a lane
    att: tl.tensor
    proj: Tiles


class Edges(NamedTuple):
    """The operands for a node's edges, which are labelled with their ids if anything needs one."""

    scoring: Scoring
    own: Tiles  # from `load_source` if BY_SOURCE, otherwise from `load_target`
    grad: tl.tensor
    records: tl.tensor
    d_scores: tl.tensor
    d_term: tl.tensor  # where to store it, if it is wanted
    BY_SOURCE: tl.constexpr
    FOR_ATT: tl.constexpr
    FOR_PROJ: tl.constexpr


@triton.jit
def read_edge(of: Edges, other: tl.tensor, edge: tl.tensor, live: tl.tensor) -> "Tiles":
    if of.BY_SOURCE:
        at_source, at_target = of.own, load_target(of.scoring, of.grad, of.records, other, live)
    else:
        at_source, at_target = load_source(of.scoring, other, live), of.own
    edge = other if edge is None else edge  # unused, but a result cannot hold None
    return at_source, at_target, edge.to(tl.int64), live


@triton.jit
def add_edges(sums: Sums, of: Edges, reads: "Tiles") -> Sums:
    for n in tl.static_range(len(reads)):
        sums = _add_edge(sums, of, of.scoring, reads[n])
    return sums


@triton.jit
def _add_edge(sums: Sums, of: Edges, s: Scoring, read: "Tiles") -> Sums:
    BENDS: tl.constexpr = of.BY_SOURCE and s.KIND == "gat"
    value_sum, operand_sum, bent, att_sum, proj_sums = sums
    at_source, at_target, edge, live = read
    at_source = add_edge_term(s, at_source, edge, live)
    counts, g = remains(s, edge, live), at_target[1]
    found = differentiate(s, at_source, at_target, of.d_scores, edge, counts, not BENDS)
    weight, ds, in_a, in_b, in_att = found
    operand_sum = add_product(operand_sum, ds, in_a if of.BY_SOURCE else in_b)
    if of.BY_SOURCE:
        value_sum = add_product(value_sum, weight, g)
    if BENDS:
        bent = tl.where(counts[:, None], add_product(bent, weight * in_a, g), bent)
    if of.FOR_ATT:
        att_sum = add_product(att_sum, ds, in_att)
    if of.d_term is not None:
        in_term = term_gradient(s, found, g)
        store_operand(of.d_term, edge * s.HEADS + s.head, live, s.column, in_term, s.WIDTH)
    if of.FOR_PROJ:
        in_term = term_gradient(s, found, g)
        updated = []
        for f in tl.static_range(s.FEATURES):
            feature = load_numbers(s.edge_attr, edge * s.FEATURES + f, live, g.dtype)
            updated += [add_product(proj_sums[f], feature, in_term)]
        proj_sums = updated
    return Sums(value_sum, operand_sum, bent, att_sum, proj_sums)


class Pieces(NamedTuple):
    """One gradient, as a walk of pieces has left it: [pieces, H, PADDED], or [pieces, H]."""

    gradient: tl.tensor
    head: tl.tensor
    column: tl.tensor
    HEADS: tl.constexpr
    PADDED: tl.constexpr
    HAS_COLUMNS: tl.constexpr


@triton.jit
def read_piece(of: Pieces, piece: tl.tensor, label: None, live: tl.tensor) -> tl.tensor:
    at = piece.to(tl.int64) * of.HEADS + of.head
    if of.HAS_COLUMNS:
        term = load_rows(of.gradient, at, live, of.column, of.PADDED)
    else:
        term = tl.load(of.gradient + at, live, 0.0)
    return term
