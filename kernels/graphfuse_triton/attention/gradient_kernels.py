"""Backward's kernels. Each forms the weights again, from a record for each target and head."""

import triton
import triton.language as tl

from ..core import runtime
from ..core.tiles import load_rows
from ..dropout.epilogue import load_mask
from .edges import (
    add_edge_term,
    add_product,
    differentiate,
    hold_projection,
    like,
    load_numbers,
    load_source,
    load_target,
    remains,
    scaled,
    store_operand,
    term_gradient,
    zero_by_lane,
)
from .walk import locate, my_lanes, my_stretches, over_ways, read_edge

_OPERANDS = ("value", "source", "target", "att", "edge_attr", "edge_proj", "grad")
_PER_NODE = ("d_value", "d_operand", "d_value_parts", "d_operand_parts")


@runtime.kernel("grad", "kept_out", "tilt")
def records_kernel(
    grad: tl.tensor,
    kept_out: tl.tensor,
    stats: tl.tensor,
    tilt: tl.tensor,
    target: tl.tensor,
    records: tl.tensor,  # [T, H, 4]: what an edge needs of its target, in one sector of L2
    d_target: tl.tensor,
    num_lanes: tl.int64,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = records.dtype.element_ty
    column, first = tl.arange(0, COLUMNS)[None, :], tl.program_id(0).to(tl.int64) * LANES
    while first < num_lanes:
        at = first + tl.arange(0, LANES)
        live, record = at < num_lanes, records + 4 * at
        g = load_rows(grad, at, live, column, PADDED).to(REAL)
        delta = tl.sum(g * load_rows(kept_out, at, live, column, WIDTH), 1)
        peak, inverse = tl.load(stats + 2 * at, live, 0.0), tl.load(stats + 2 * at + 1, live, 0.0)
        if tilt is not None:
            lean = tl.sum(g * load_rows(tilt, at, live, column, WIDTH), 1)
            store_operand(d_target, at, live, column, tl.where(inverse == 0, 0.0, lean), 1)
        tl.store(record, peak, live)
        tl.store(record + 1, inverse, live)
        tl.store(record + 2, delta, live)
        tl.store(record + 3, load_numbers(target, at, live, REAL) if KIND == "gat" else delta, live)
        first += tl.num_programs(0) * LANES


@triton.jit
def _store_gradient(
    whole: tl.tensor,
    in_parts: tl.tensor,
    total: tl.tensor,
    at: tl.tensor,
    at_part: tl.tensor,  # negative for a whole row
    writes: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    total = over_ways(total, WAYS)
    if in_parts is not None:
        store_operand(in_parts, at_part, at_part >= 0, column, total, WIDTH)
        writes &= at_part < 0
    store_operand(whole, at, writes, column, total, WIDTH)


@runtime.kernel(*_OPERANDS, *_PER_NODE, "d_term", "d_att", "d_proj")
def attention_gradient_kernel(
    value: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    att: tl.tensor,
    edge_attr: tl.tensor,
    edge_proj: tl.tensor,
    grad: tl.tensor,
    d_scores: tl.tensor,
    records: tl.tensor,
    # For each node of the walk, and each part of a hub
    d_value: tl.tensor,  # given exactly if the nodes are the sources
    d_operand: tl.tensor,  # in `source` or in `target`
    d_value_parts: tl.tensor,
    d_operand_parts: tl.tensor,
    # For each edge
    d_term: tl.tensor,
    # For each lane of the grid, to be summed
    d_att: tl.tensor,
    d_proj: tl.tensor,
    # The walk
    starts: tl.tensor,
    ends: tl.tensor,
    nodes: tl.tensor,
    shares: tl.tensor,
    parts: tl.tensor,
    neighbours: tl.tensor,
    edge_ids: tl.tensor,
    num_stretches: tl.int64,
    num_shares: tl.int64,
    taken: tl.int64,
    programs: tl.int32,
    # The settings
    factor: tl.float64,
    seed: tl.tensor,
    host_seed: tl.int64,
    threshold: tl.int32,
    kept_scale: tl.float64,
    edge_seed: tl.tensor,
    edge_host_seed: tl.int64,
    edge_threshold: tl.int32,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    FEATURES: tl.constexpr,
    HELD: tl.constexpr,
    WAYS: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> None:
    """Adds up each edge's gradients at its source, or at its target.

    gat's sources need no dot product for each edge, as the sum of p k leaky' (g . value) is
    value . the sum of p k leaky' g. That last sum is called `bent`.
    """
    REAL: tl.constexpr = records.dtype.element_ty
    BY_SOURCE: tl.constexpr = d_value is not None
    BENDS: tl.constexpr = BY_SOURCE and KIND == "gat"
    way, place, head = my_lanes(programs, WAYS, NODES, BLOCK)
    column, slope = tl.arange(0, COLUMNS)[None, :], tl.full((), factor, REAL)
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    edge_mask = (
        None if edge_seed is None else load_mask(edge_seed, edge_host_seed, edge_threshold, 1)
    )
    vector = None if att is None else load_rows(att, head, head < HEADS, column, PADDED).to(REAL)
    held = hold_projection(edge_proj, head, column, KIND, HEADS, PADDED, HELD, REAL)
    zeros = tl.full((WAYS * NODES * BLOCK, COLUMNS), 0, REAL)
    no_operand = zero_by_lane(value, head, column, PADDED) if KIND == "gat" else zeros
    att_sum = no_operand
    proj_sums = []
    for _ in tl.static_range(HELD):
        proj_sums += [no_operand]

    first, end = my_stretches(programs, shares, num_shares, taken, NODES)
    while first < end:
        exists = (first + place < num_stretches) & (head < HEADS)
        node, start, length = locate(first + place, exists, way, starts, ends, nodes)
        # An idle lane adds 0 times its own values, so a NaN counts only on a node that has edges.
        at, has_edges = node * HEADS + head, length > 0
        if BY_SOURCE:
            own = load_source(value, source, at, has_edges, column, KIND, PADDED)
        else:
            own = load_target(target, grad, records, at, has_edges, column, KIND, PADDED)
        value_sum, operand_sum, bent = zeros, no_operand, zeros
        done, longest = 0, tl.max(length)
        while done < longest:
            loaded = []  # all of a round's loads come first, so that they are in flight together
            for n in tl.static_range(NEIGHBOURS):
                live = n * WAYS < length - done
                other, edge = read_edge(neighbours, edge_ids, start + done, n * WAYS, live)
                other = other * HEADS + head
                if BY_SOURCE:
                    theirs = load_target(target, grad, records, other, live, column, KIND, PADDED)
                    loaded += [(own, theirs, edge, live)]
                else:
                    theirs = load_source(value, source, other, live, column, KIND, PADDED)
                    loaded += [(theirs, own, edge, live)]

            for n in tl.static_range(NEIGHBOURS):
                at_source, at_target, edge, live = loaded[n]
                if edge_attr is not None:
                    at_source = add_edge_term(
                        at_source, edge_attr, edge_proj, held, edge, head, live, column,
                        KIND, HEADS, WIDTH, PADDED, FEATURES, HELD,
                    )  # fmt: skip
                at_edge, counts = edge * HEADS + head, remains(live, edge, edge_mask)
                found = differentiate(
                    at_source, at_target, vector, d_scores, at_edge, counts, mask, slope,
                    KIND, not BENDS,
                )  # fmt: skip
                weight, ds, in_a, in_b, in_att = found
                operand_sum = add_product(operand_sum, ds, in_a if BY_SOURCE else in_b)
                g = at_target[1]
                if BY_SOURCE:
                    value_sum = add_product(value_sum, weight, g)
                if BENDS:
                    bent = tl.where(counts[:, None], add_product(bent, weight * in_a, g), bent)
                if d_att is not None:
                    att_sum = add_product(att_sum, ds, in_att)
                if d_term is not None or d_proj is not None:
                    in_term = term_gradient(found, g, vector, slope, KIND)
                if d_term is not None:
                    store_operand(d_term, at_edge, live, column, in_term, WIDTH)
                if d_proj is not None:
                    updated = []
                    for f in tl.static_range(HELD):
                        feature = load_numbers(edge_attr, edge * FEATURES + f, live, REAL)
                        updated += [add_product(proj_sums[f], feature, in_term)]
                    proj_sums = updated
            done += NEIGHBOURS * WAYS

        writes, at_part = exists & (way == 0), at
        if parts is not None:
            at_part = tl.load(parts + first + place, writes, -1).to(tl.int64)
            at_part = tl.where(at_part < 0, -1, at_part * HEADS + head)
        operand_sum = scaled(operand_sum, vector, slope, KIND)
        operand_sum = tl.where(like(has_edges, operand_sum), operand_sum, 0.0)
        if BENDS:
            operand_sum += tl.sum(tl.where(bent == 0, 0.0, own[0] * bent), 1)
        if BY_SOURCE:
            if d_operand is None:  # gatv2's value is its source
                value_sum += operand_sum
            _store_gradient(
                d_value, d_value_parts, value_sum, at, at_part, writes, column, WIDTH, WAYS
            )
        if d_operand is not None:
            _store_gradient(
                d_operand, d_operand_parts, operand_sum, at, at_part, writes, column, WIDTH, WAYS
            )
        first += NODES

    row = (tl.program_id(0) % programs).to(tl.int64) * NODES + place
    writes = (way == 0) & (head < HEADS)
    if d_att is not None:
        store_operand(d_att, row * HEADS + head, writes, column, over_ways(att_sum, WAYS), WIDTH)
    if d_proj is not None:
        for f in tl.static_range(HELD):
            at_sum = (row * HELD + f) * HEADS + head
            store_operand(d_proj, at_sum, writes, column, over_ways(proj_sums[f], WAYS), WIDTH)


@runtime.kernel(*_OPERANDS, "d_term")
def term_gradient_kernel(
    value: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    att: tl.tensor,
    edge_attr: tl.tensor,
    edge_proj: tl.tensor,
    grad: tl.tensor,
    d_scores: tl.tensor,
    records: tl.tensor,
    d_term: tl.tensor,  # for the edges from `first_edge` on, in the caller's order
    sources: tl.tensor,
    targets: tl.tensor,
    first_edge: tl.int64,
    num_lanes: tl.int64,
    factor: tl.float64,
    seed: tl.tensor,
    host_seed: tl.int64,
    threshold: tl.int32,
    kept_scale: tl.float64,
    edge_seed: tl.tensor,
    edge_host_seed: tl.int64,
    edge_threshold: tl.int32,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    FEATURES: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = records.dtype.element_ty
    column, slope = tl.arange(0, COLUMNS)[None, :], tl.full((), factor, REAL)
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    edge_mask = (
        None if edge_seed is None else load_mask(edge_seed, edge_host_seed, edge_threshold, 1)
    )
    first = tl.program_id(0).to(tl.int64) * LANES
    while first < num_lanes:
        lane = first + tl.arange(0, LANES)
        live, edge, head = lane < num_lanes, first_edge + lane // HEADS, lane % HEADS
        j = tl.load(sources + edge, live, 0).to(tl.int64) * HEADS + head
        i = tl.load(targets + edge, live, 0).to(tl.int64) * HEADS + head
        at_source = load_source(value, source, j, live, column, KIND, PADDED)
        at_target = load_target(target, grad, records, i, live, column, KIND, PADDED)
        vector = None if att is None else load_rows(att, head, live, column, PADDED).to(REAL)
        at_source = add_edge_term(
            at_source, edge_attr, edge_proj, None, edge, head, live, column,
            KIND, HEADS, WIDTH, PADDED, FEATURES, 0,
        )  # fmt: skip
        found = differentiate(
            at_source, at_target, vector, d_scores, edge * HEADS + head,
            remains(live, edge, edge_mask), mask, slope, KIND,
        )  # fmt: skip
        in_term = term_gradient(found, at_target[1], vector, slope, KIND)
        store_operand(d_term, lane, live, column, in_term, WIDTH)
        first += tl.num_programs(0) * LANES
