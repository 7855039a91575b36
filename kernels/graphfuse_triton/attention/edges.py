"""What happens on one edge, for each kind. `_ops/attention/spec.py` has the formulas.

The operands of a score, the edge term among them, are [R] for gat and [R, C] for the others.
Every pass forms its scores here, by the same operations.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..core.edge_loop import Tiles
from ..core.tiles import load_rows, rounded, store_rows
from ..dropout.epilogue import drop


class Scoring(NamedTuple):
    """What a pass needs to form the scores of its lanes. Whatever is absent is None."""

    value: tl.tensor
    source: tl.tensor
    target: tl.tensor
    edge_attr: tl.tensor
    edge_proj: tl.tensor
    held: Tiles  # from `hold_projection`
    att: tl.tensor  # [R, C]
    factor: tl.tensor
    mask: Tiles | None  # from `load_mask`, for the weights
    edge_mask: Tiles | None  # from `load_mask`, for whole edges
    head: tl.tensor  # [R]
    column: tl.tensor  # [1, C]
    KIND: tl.constexpr
    HEADS: tl.constexpr
    WIDTH: tl.constexpr  # the columns of a head
    PADDED: tl.constexpr  # the columns of a head's aligned copy
    FEATURES: tl.constexpr


@triton.jit
def load_numbers(x: tl.tensor, at: tl.tensor, live: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    found = tl.load(x + at, live, 0.0)
    return (found if found.dtype == tl.float64 else found.to(tl.float32)).to(REAL)


@triton.jit
def load_pair(first: tl.tensor, live: tl.tensor) -> "Tiles":
    """Two adjacent numbers of each lane. In float32 they take one load."""
    if first.dtype.element_ty == tl.float32:
        both = tl.load(first.to(tl.pointer_type(tl.int64)), live, 0)
        low, high = both.to(tl.int32), (both >> 32).to(tl.int32)
        pair = low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
    else:
        pair = tl.load(first, live, 0.0), tl.load(first + 1, live, 0.0)
    return pair


@triton.jit
def load_operand(
    x: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    KIND: tl.constexpr,
    STRIDE: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tensor:
    if KIND == "gat":
        found = load_numbers(x, at, live, REAL)
    else:
        found = load_rows(x, at, live, column, STRIDE).to(REAL)
    return found


@triton.jit
def store_operand(
    out: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    x: tl.tensor,  # [R] or [R, C]
    WIDTH: tl.constexpr,
) -> None:
    if len(x.shape) == 1:
        tl.store(out + at, rounded(x, out.dtype.element_ty), live)
    else:
        store_rows(out, at, live, column, x, WIDTH)


@triton.jit
def zero_by_lane(
    x: tl.tensor, head: tl.tensor, column: tl.tensor, PADDED: tl.constexpr
) -> tl.tensor:
    """[R] zeros, as the sums of rows of x that are masked out.

    Triton gives a sum to every thread that holds a part of its lane. Plain zeros would get one
    thread each, and so would a loop's variable that starts from them, at a shuffle for each use.
    """
    return tl.sum(load_rows(x, head, head < 0, column, PADDED), 1)


@triton.jit
def like(per_lane: tl.tensor, x: tl.tensor) -> tl.tensor:
    """An [R] that broadcasts against x."""
    return per_lane if len(x.shape) == 1 else per_lane[:, None]


@triton.jit
def add_product(total: tl.tensor, per_lane: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.fma(tl.broadcast_to(like(per_lane, x), x.shape), x, total)


@triton.jit
def load_source(s: Scoring, node: tl.tensor, live: tl.tensor) -> "Tiles":
    """The message and the source's operand, without the edge term."""
    at = node.to(tl.int64) * s.HEADS + s.head
    message = load_rows(s.value, at, live, s.column, s.PADDED)
    if s.KIND == "gatv2":
        operand = message
    else:
        operand = load_operand(s.source, at, live, s.column, s.KIND, s.PADDED, message.dtype)
    return message, operand


@triton.jit
def load_att(
    att: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tensor:
    return load_rows(att, head, head < HEADS, column, PADDED).to(REAL)


@triton.jit
def hold_projection(
    edge_proj: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    HELD: tl.constexpr,
    REAL: tl.constexpr,
) -> "Tiles":
    rows = []
    for feature in tl.static_range(HELD):
        at = feature * HEADS + head
        rows += [load_operand(edge_proj, at, head < HEADS, column, KIND, PADDED, REAL)]
    return rows


@triton.jit
def add_edge_term(s: Scoring, at_source: "Tiles", edge: tl.tensor, live: tl.tensor) -> "Tiles":
    """The results of `load_source`, with any edge term where this kind has it."""
    message, operand = at_source
    if s.edge_attr is not None:
        term = _edge_term(s, operand, edge, live)
        operand += term
        if s.KIND == "dot":
            message += term
    return message, operand


@triton.jit
def _edge_term(s: Scoring, operand: tl.tensor, edge: tl.tensor, live: tl.tensor) -> tl.tensor:
    REAL: tl.constexpr = operand.dtype
    if s.edge_proj is None:
        at = edge * s.HEADS + s.head
        term = load_operand(s.edge_attr, at, live, s.column, s.KIND, s.WIDTH, REAL)
    else:
        term, features = tl.full(operand.shape, 0, REAL), edge * s.FEATURES
        if len(s.held) > 0:
            for f in tl.static_range(s.FEATURES):
                feature = load_numbers(s.edge_attr, features + f, live, REAL)
                term = add_product(term, feature, s.held[f])
        else:
            for f in tl.range(s.FEATURES, loop_unroll_factor=2):
                at = f * s.HEADS + s.head
                row = load_operand(s.edge_proj, at, live, s.column, s.KIND, s.PADDED, REAL)
                term = add_product(term, load_numbers(s.edge_attr, features + f, live, REAL), row)
        if s.KIND != "gat" and s.column.shape[1] > s.WIDTH:
            term = tl.where(
                s.column < s.WIDTH, term, 0.0
            )  # an infinite feature leaves NaN in the padding
    return term


@triton.jit
def score_of(s: Scoring, a: tl.tensor, b: tl.tensor) -> "Tiles":
    """The score; its derivatives in a and in b, short of `scaled`; and that in att.

    a is the source's operand with the edge term, and b the target's.
    """
    if s.KIND == "dot":
        score, in_a, in_b, in_att = tl.sum(a * b, 1) * s.factor, b, a, a
    else:
        in_a = tl.where(a + b > 0, 1.0, s.factor)
        in_b, in_att = in_a, tl.where(a + b > 0, a + b, (a + b) * s.factor)
        score = tl.sum(s.att * in_att, 1) if s.KIND == "gatv2" else in_att
    return score, in_a, in_b, in_att


@triton.jit
def scaled(s: Scoring, x: tl.tensor) -> tl.tensor:
    """The factor that a score's derivatives have on every edge, and which can follow their sum."""
    if s.KIND == "dot":
        x *= s.factor
    elif s.KIND == "gatv2":
        x *= s.att
    return x


@triton.jit
def remains(s: Scoring, edge: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Whether a lane has an edge, after edge dropout."""
    if s.edge_mask is not None:
        live &= drop(tl.full(live.shape, 1, tl.float32), edge, s.edge_mask) != 0
    return live


@triton.jit
def load_target(
    s: Scoring, grad: tl.tensor, records: tl.tensor, node: tl.tensor, live: tl.tensor
) -> "Tiles":
    """For backward: the target's operand, g, the peak, one over the sum, and delta."""
    REAL: tl.constexpr = records.dtype.element_ty
    at = node.to(tl.int64) * s.HEADS + s.head
    g = load_rows(grad, at, live, s.column, s.PADDED).to(REAL)
    peak, inverse = load_pair(records + 4 * at, live)
    delta, operand = load_pair(records + 4 * at + 2, live)
    if s.KIND != "gat":
        operand = load_rows(s.target, at, live, s.column, s.PADDED).to(REAL)
    return operand, g, peak, inverse, delta


@triton.jit
def differentiate(
    s: Scoring,
    at_source: "Tiles",
    at_target: "Tiles",
    d_scores: tl.tensor,
    edge: tl.tensor,
    counts: tl.tensor,  # from `remains`
    WITH_DOT: tl.constexpr = True,
) -> "Tiles":
    """The weight p k; ds; and `score_of`'s derivatives.

    Without the dot product, ds lacks its term p k g . m.
    """
    message, a = at_source
    b, g, peak, inverse, delta = at_target
    at_edge = edge * s.HEADS + s.head
    score, in_a, in_b, in_att = score_of(s, a, b)
    p = tl.exp(tl.where(counts, score, float("-inf")) - peak) * inverse
    weight, pull = p, tl.sum(g * message, 1) if WITH_DOT else tl.full(p.shape, 0, p.dtype)
    if s.mask is not None:
        weight, pull = drop(weight, at_edge, s.mask), drop(pull, at_edge, s.mask)
    ds = p * (pull - delta)
    if d_scores is not None:
        ds += load_numbers(d_scores, at_edge, counts, p.dtype)
    elif s.KIND != "dot":
        # A target's ds add up to 0, so what both slopes share would only add delta's rounding.
        in_b -= (1 + s.factor) / 2
    return weight, tl.where(counts, ds, 0.0), in_a, in_b, in_att


@triton.jit
def term_gradient(s: Scoring, derivatives: "Tiles", g: tl.tensor) -> tl.tensor:
    """From the results of `differentiate`."""
    weight, ds, in_a = derivatives[0], derivatives[1], derivatives[2]
    through_score = scaled(s, like(ds, in_a) * in_a)
    return add_product(through_score, weight, g) if s.KIND == "dot" else through_score
