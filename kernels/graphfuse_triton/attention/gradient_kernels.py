"""Backward's kernels. Each forms the weights again, from a record for each target and head."""

import triton
import triton.language as tl

from ..core import runtime
from ..core.edge_loop import add_ways, by_way, fold
from ..core.gather import add_terms
from ..core.tiles import load_rows
from ..dropout.epilogue import load_mask
from ..graph.walk import Place, locate
from .edges import (
    Scoring,
    add_edge_term,
    differentiate,
    hold_projection,
    like,
    load_att,
    load_numbers,
    load_source,
    load_target,
    remains,
    scaled,
    store_operand,
    term_gradient,
    zero_by_lane,
)
from .gradient_sums import Edges, Pieces, Sums, add_edges, read_edge, read_piece
from .lanes import my_lanes, my_positions

_OPERANDS = ("value", "source", "target", "att", "edge_attr", "edge_proj", "grad")
_PER_NODE = ("d_value", "d_operand", "d_value_pieces", "d_operand_pieces")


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
def _sum_node(
    s: Scoring,
    sums: Sums,
    place: Place,
    grad: tl.tensor,
    records: tl.tensor,
    d_scores: tl.tensor,
    d_term: tl.tensor,
    neighbours: tl.tensor,
    edge_ids: tl.tensor,
    BY_SOURCE: tl.constexpr,
    FOR_PROJ: tl.constexpr,
    IS_PIECE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
) -> Sums:
    """`sums` after a place's edges, by way. The first two are then the gradients."""
    # An idle lane adds 0 times its own values, so a NaN counts only on a node that has edges.
    node = by_way(place.node, WAYS)
    has_edges = by_way(place.edges[1] + place.pieces[1], WAYS) > 0
    if BY_SOURCE:
        own = load_source(s, node, has_edges)
    else:
        own = load_target(s, grad, records, node, has_edges)
    FOR_ATT: tl.constexpr = s.att is not None and not BY_SOURCE
    value_sum, operand_sum, bent, att_sum, proj_sums = fold(
        sums, Edges(s, own, grad, records, d_scores, d_term, BY_SOURCE, FOR_ATT, FOR_PROJ),
        read_edge, add_edges, place.edges, NEIGHBOURS, WAYS, neighbours, edge_ids,
    )  # fmt: skip
    if BY_SOURCE and s.KIND == "gat":
        operand_sum += tl.sum(tl.where(bent == 0, 0.0, own[0] * bent), 1)
    if not IS_PIECE or (BY_SOURCE and s.KIND == "gatv2"):  # a hub's row scales its pieces too
        operand_sum = scaled(s, operand_sum)
    operand_sum = tl.where(like(has_edges, operand_sum), operand_sum, 0.0)
    if BY_SOURCE and s.KIND == "gatv2":  # gatv2's value is its source too
        value_sum += operand_sum
    return Sums(value_sum, operand_sum, bent, att_sum, proj_sums)


@triton.jit
def _sum_pieces(
    zeros: tl.tensor,
    pieces: tl.tensor,
    place: Place,
    head: tl.tensor,
    column: tl.tensor,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
    HAS_GIANT_HUB: tl.constexpr,
) -> tl.tensor:
    total = zeros
    if pieces is not None:
        total = fold(
            zeros.to(tl.float64 if HAS_GIANT_HUB else zeros.dtype),
            Pieces(pieces, head, column, HEADS, PADDED, len(zeros.shape) == 2),
            read_piece, add_terms, place.pieces, NEIGHBOURS, WAYS,
        ).to(zeros.dtype)  # fmt: skip
    return total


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
    # For each place of the walk; and for a walk of rows, what that of pieces has left
    d_value: tl.tensor,  # given exactly if the nodes are the sources
    d_operand: tl.tensor,  # in `source` or in `target`
    d_value_pieces: tl.tensor,
    d_operand_pieces: tl.tensor,
    # For each edge
    d_term: tl.tensor,
    # For each lane of the grid, from the row `first_sum` on, to be summed
    d_att: tl.tensor,
    d_proj: tl.tensor,
    first_sum: tl.int64,
    # The walk
    neighbours: tl.tensor,
    edge_bounds: tl.tensor,
    piece_bounds: tl.tensor,
    owners: tl.tensor,
    order: tl.tensor,
    shares: tl.tensor,
    num_places: tl.int64,
    num_shares: tl.int64,
    taken: tl.int64,
    piece: tl.int32,
    edge_ids: tl.tensor,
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
    HAS_GIANT_HUB: tl.constexpr,
) -> None:
    """Adds up each edge's gradients at its source, or at its target."""
    REAL: tl.constexpr = records.dtype.element_ty
    STORED: tl.constexpr = WIDTH if owners is None else PADDED  # pieces are read again as vectors
    in_tile, head = my_lanes(programs, NODES, BLOCK)
    lane_head = by_way(head, WAYS)
    column, slope = tl.arange(0, COLUMNS)[None, :], tl.full((), factor, REAL)
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    edge_mask = (
        None if edge_seed is None else load_mask(edge_seed, edge_host_seed, edge_threshold, 1)
    )
    vector = None if att is None else load_att(att, lane_head, column, HEADS, PADDED, REAL)
    held = hold_projection(edge_proj, lane_head, column, KIND, HEADS, PADDED, HELD, REAL)
    zeros = tl.full((WAYS * NODES * BLOCK, COLUMNS), 0, REAL)
    no_operand = zero_by_lane(value, lane_head, column, PADDED) if KIND == "gat" else zeros
    att_sum = no_operand
    proj_sums = []
    for _ in tl.static_range(HELD):
        proj_sums += [no_operand]

    first, end = my_positions(programs, shares, num_shares, taken, NODES)
    while first < end:
        live = (first + in_tile < num_places) & (head < HEADS)
        place = locate(first + in_tile, live, edge_bounds, piece, piece_bounds, owners, order)
        value_sum = _sum_pieces(
            zeros, d_value_pieces, place, lane_head, column, HEADS, PADDED, NEIGHBOURS, WAYS,
            HAS_GIANT_HUB,
        )  # fmt: skip
        operand_sum = _sum_pieces(
            no_operand, d_operand_pieces, place, lane_head, column, HEADS, PADDED, NEIGHBOURS, WAYS,
            HAS_GIANT_HUB,
        )  # fmt: skip
        value_sum, operand_sum, _bent, att_sum, proj_sums = _sum_node(
            Scoring(
                value, source, target, edge_attr, edge_proj, held, vector, slope, mask,
                edge_mask, lane_head, column, KIND, HEADS, WIDTH, PADDED, FEATURES,
            ),
            Sums(value_sum, operand_sum, zeros, att_sum, proj_sums), place,
            grad, records, d_scores, d_term, neighbours, edge_ids,
            d_value is not None, d_proj is not None, owners is not None, NEIGHBOURS, WAYS,
        )  # fmt: skip
        at = place.row.to(tl.int64) * HEADS + head
        if d_value is not None:
            store_operand(d_value, at, live, column, add_ways(value_sum, WAYS), STORED)
        if d_operand is not None:
            store_operand(d_operand, at, live, column, add_ways(operand_sum, WAYS), STORED)
        first += NODES

    row = first_sum + (tl.program_id(0) % programs).to(tl.int64) * NODES + in_tile
    if d_att is not None:
        at_sum = row * HEADS + head
        store_operand(d_att, at_sum, head < HEADS, column, add_ways(att_sum, WAYS), WIDTH)
    if d_proj is not None:
        for f in tl.static_range(HELD):
            at_sum, total = (row * HELD + f) * HEADS + head, add_ways(proj_sums[f], WAYS)
            store_operand(d_proj, at_sum, head < HEADS, column, total, WIDTH)


@triton.jit
def _gradient_in_term(
    s: Scoring,
    grad: tl.tensor,
    records: tl.tensor,
    d_scores: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    at_source = load_source(s, tl.load(sources + edge, live, 0), live)
    at_target = load_target(s, grad, records, tl.load(targets + edge, live, 0), live)
    at_source = add_edge_term(s, at_source, edge, live)
    found = differentiate(s, at_source, at_target, d_scores, edge, remains(s, edge, live))
    return term_gradient(s, found, at_target[1])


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
        vector = None if att is None else load_att(att, head, column, HEADS, PADDED, REAL)
        in_term = _gradient_in_term(
            Scoring(
                value, source, target, edge_attr, edge_proj, (), vector, slope, mask,
                edge_mask, head, column, KIND, HEADS, WIDTH, PADDED, FEATURES,
            ),
            grad, records, d_scores, sources, targets, edge, live,
        )  # fmt: skip
        store_operand(d_term, lane, live, column, in_term, WIDTH)
        first += tl.num_programs(0) * LANES
