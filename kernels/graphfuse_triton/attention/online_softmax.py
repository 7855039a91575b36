"""Forward: one pass over the edges, with the online softmax of softmax_sums.py."""

import triton
import triton.language as tl
from torch import Tensor

from graphfuse._graph.structure import Adjacency
from graphfuse._ops.attention.spec import Inputs, Kept, Settings, keeps_tilt

from ..core import runtime
from ..core.edge_loop import by_way, fold
from ..core.tiles import store_rows
from ..dropout.epilogue import load_mask
from ..graph import csr_and_weights
from ..graph.layout import Csr
from ..graph.walk import locate
from .edges import Scoring, hold_projection, load_att, load_operand, zero_by_lane
from .lanes import deal_lanes, my_lanes, my_positions
from .problem import Problem
from .softmax_sums import (
    Edges,
    Pieces,
    Sums,
    add_edges,
    add_piece_sums,
    merge_ways,
    no_sums,
    read_edge,
    read_piece,
    store_piece,
    summed_in,
)


@triton.jit
def _store_results(
    sums: Sums,
    out: tl.tensor,
    kept_out: tl.tensor,
    stats: tl.tensor,
    tilt: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    peak, total, weighted, total_up, weighted_up = sums
    inverse = tl.where(total == 0, 0.0, 1 / total)
    result = weighted * inverse[:, None]
    if out is not None:
        store_rows(out, at, live, column, result, WIDTH)
    if stats is not None:
        store_rows(kept_out, at, live, column, result, WIDTH)
        tl.store(stats + 2 * at, peak, live)
        tl.store(stats + 2 * at + 1, inverse, live)
    if tilt is not None:
        # In this form the tilt is exactly 0 where all scores have one sign.
        lean = weighted_up * total[:, None] - total_up[:, None] * weighted
        lean *= ((1 - factor) * inverse * inverse)[:, None]
        store_rows(tilt, at, live, column, lean, WIDTH)


_OPERANDS = ("value", "source", "target", "att", "edge_attr", "edge_proj")
_RESULTS = ("out", "kept_out", "tilt", "piece_rows", "piece_rows_up")


@runtime.kernel(*_OPERANDS, *_RESULTS)
def attention_kernel(
    value: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,  # None for zeros
    att: tl.tensor,
    edge_attr: tl.tensor,
    edge_proj: tl.tensor,
    out: tl.tensor,
    scores: tl.tensor,
    kept_out: tl.tensor,
    stats: tl.tensor,
    tilt: tl.tensor,
    # The sums of hubs' pieces, which a walk of pieces writes and a walk of rows reads
    piece_numbers: tl.tensor,
    piece_rows: tl.tensor,
    piece_rows_up: tl.tensor,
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
    HAS_GIANT_HUB: tl.constexpr,  # float64 for every hub would take a quarter more registers
) -> None:
    REAL: tl.constexpr = tl.float64 if value.dtype.element_ty == tl.float64 else tl.float32
    in_tile, head = my_lanes(programs, NODES, BLOCK)
    lane_head = by_way(head, WAYS)
    column, slope = tl.arange(0, COLUMNS)[None, :], tl.full((), factor, REAL)
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    edge_mask = (
        None if edge_seed is None else load_mask(edge_seed, edge_host_seed, edge_threshold, 1)
    )
    vector = None if att is None else load_att(att, lane_head, column, HEADS, PADDED, REAL)
    held = hold_projection(edge_proj, lane_head, column, KIND, HEADS, PADDED, HELD, REAL)
    zero = zero_by_lane(value, lane_head, column, PADDED)

    first, end = my_positions(programs, shares, num_shares, taken, NODES)
    while first < end:
        live = (first + in_tile < num_places) & (head < HEADS)
        place = locate(first + in_tile, live, edge_bounds, piece, piece_bounds, owners, order)
        sums = no_sums(zero, COLUMNS)
        if piece_rows is not None and owners is None:
            sums = fold(
                summed_in(sums, tl.float64 if HAS_GIANT_HUB else REAL),
                Pieces(piece_numbers, piece_rows, piece_rows_up, lane_head, column, HEADS, PADDED),
                read_piece, add_piece_sums, place.pieces, (NEIGHBOURS + 1) // 2, WAYS,
            )  # fmt: skip
            sums = summed_in(sums, REAL)
        at, b = place.node.to(tl.int64) * HEADS + head, 0.0
        if target is not None:
            has_edges = by_way(place.edges[1], WAYS) > 0
            b = load_operand(target, by_way(at, WAYS), has_edges, column, KIND, PADDED, REAL)
        sums = fold(
            sums,
            Edges(
                Scoring(
                    value, source, target, edge_attr, edge_proj, held, vector, slope, mask,
                    edge_mask, lane_head, column, KIND, HEADS, WIDTH, PADDED, FEATURES,
                ),
                b, scores, tilt is not None,
            ),
            read_edge, add_edges, place.edges, NEIGHBOURS, WAYS, neighbours, edge_ids,
        )  # fmt: skip
        sums = merge_ways(sums, WAYS)
        if owners is None:
            _store_results(sums, out, kept_out, stats, tilt, at, live, column, slope, WIDTH)
        else:
            store_piece(
                Pieces(piece_numbers, piece_rows, piece_rows_up, head, column, HEADS, PADDED),
                place.row, live, sums,
            )  # fmt: skip
        first += NODES


def attend(problem: Problem, layout: Csr, **results: Tensor | None) -> None:
    """Fills `results`, which are named as in `attention_kernel`."""
    if layout.pieces is not None:
        shape = layout.pieces.num_places, problem.heads
        results["piece_numbers"] = problem.empty(*shape, 3)
        results["piece_rows"] = problem.empty(*shape, problem.padded)
        if results.get("tilt") is not None:
            results["piece_rows_up"] = problem.empty(*shape, problem.padded)
    given = problem.layout_arguments(layout, results.get("scores") is not None)
    for walk in filter(None, (layout.pieces, layout.rows)):
        tile = problem.tile(walk.num_places, problem.inputs.value.shape[0])
        programs, blocks, dealt = deal_lanes(walk, tile, problem.heads)
        grid = programs * blocks, 1
        problem.launch(attention_kernel, grid, tile, **dealt, **given, **results)


def forward(
    adjacency: Adjacency, inputs: Inputs, settings: Settings, keep: bool, wants_scores: bool
) -> tuple[Tensor, Tensor | None, Kept | None]:
    problem, structure = Problem(inputs, settings), adjacency.structure
    shape = (structure.size[1], problem.heads, problem.width)
    out = inputs.value.new_empty(shape)
    scores = problem.empty(structure.edges.shape[1], problem.heads) if wants_scores else None
    kept = None
    if keep:
        tilt = problem.empty(*shape) if keeps_tilt(inputs, settings, wants_scores) else None
        kept = Kept(problem.empty(*shape), problem.empty(*shape[:2], 2), tilt)
    if shape[0]:
        saved = dict(zip(("kept_out", "stats", "tilt"), kept or (), strict=False))
        layout, _ = csr_and_weights(adjacency, False)
        attend(problem, layout, out=out, scores=scores, **saved)
    return out, scores, kept
