"""Forward: one pass over the edges, in which each lane rescales its sums as its peak rises.

A lane's sums are (peak, total, weighted, total+, weighted+). With w = exp(score - peak), `total`
adds up w and `weighted` w k m. Those marked + take only positive scores, and are for the tilt.
"""

import triton
import triton.language as tl
from torch import Tensor

from graphfuse._graph.structure import Adjacency
from graphfuse._ops.attention.kernels import Inputs, Kept, Settings, keeps_tilt

from ..core import runtime
from ..core.tiles import load_rows, store_rows
from ..dropout.epilogue import drop, load_mask
from .edges import (
    Tiles,
    add_edge_term,
    add_product,
    hold_projection,
    load_operand,
    load_source,
    remains,
    score_of,
    zero_by_lane,
)
from .problem import Problem
from .walk import Walk, deal, locate, my_lanes, my_stretches, over_ways, read_edge, walk_of


@triton.jit
def _no_sums(zero: tl.tensor, COLUMNS: tl.constexpr) -> "Tiles":
    """The peak starts finite, so that a score of -inf has a weight of 0 and not NaN."""
    LARGEST: tl.constexpr = 1.7976931348623157e308 if zero.dtype == tl.float64 else 3.4028234e38
    zeros = tl.full((zero.shape[0], COLUMNS), 0, zero.dtype)
    return zero - tl.full((), LARGEST, zero.dtype), zero, zeros, zero, zeros


@triton.jit
def _rescaled(sums: "Tiles", higher: tl.tensor) -> "Tiles":
    peak, total, weighted, total_up, weighted_up = sums
    by = tl.exp(peak - higher)
    return higher, total * by, weighted * by[:, None], total_up * by, weighted_up * by[:, None]


@triton.jit
def _over_ways(sums: "Tiles", WAYS: tl.constexpr) -> "Tiles":
    if WAYS > 1:
        peak, total, weighted, total_up, weighted_up = _rescaled(
            sums, over_ways(sums[0], WAYS, True)
        )
        total, weighted = over_ways(total, WAYS), over_ways(weighted, WAYS)
        sums = peak, total, weighted, over_ways(total_up, WAYS), over_ways(weighted_up, WAYS)
    return sums


@triton.jit
def _store_results(
    sums: "Tiles",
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
        # In this form it is exactly 0 where all scores have one sign.
        lean = weighted_up * total[:, None] - total_up[:, None] * weighted
        lean *= ((1 - factor) * inverse * inverse)[:, None]
        store_rows(tilt, at, live, column, lean, WIDTH)


_OPERANDS = ("value", "source", "target", "att", "edge_attr", "edge_proj")
_RESULTS = ("out", "kept_out", "tilt", "part_rows", "part_rows_up")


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
    # The sums of the parts of hubs
    part_stats: tl.tensor,  # [parts, H, 3]
    part_rows: tl.tensor,
    part_rows_up: tl.tensor,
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
    WIDTH: tl.constexpr,  # the columns of a head
    PADDED: tl.constexpr,  # and of its aligned copy
    FEATURES: tl.constexpr,
    HELD: tl.constexpr,
    WAYS: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if value.dtype.element_ty == tl.float64 else tl.float32
    way, place, head = my_lanes(programs, WAYS, NODES, BLOCK)
    column, slope = tl.arange(0, COLUMNS)[None, :], tl.full((), factor, REAL)
    mask = None if seed is None else load_mask(seed, host_seed, threshold, kept_scale)
    edge_mask = (
        None if edge_seed is None else load_mask(edge_seed, edge_host_seed, edge_threshold, 1)
    )
    vector = None if att is None else load_rows(att, head, head < HEADS, column, PADDED).to(REAL)
    held = hold_projection(edge_proj, head, column, KIND, HEADS, PADDED, HELD, REAL)
    zero = zero_by_lane(value, head, column, PADDED)

    first, end = my_stretches(programs, shares, num_shares, taken, NODES)
    while first < end:
        exists = (first + place < num_stretches) & (head < HEADS)
        node, start, length = locate(first + place, exists, way, starts, ends, nodes)
        at, b = node * HEADS + head, 0.0
        if target is not None:
            b = load_operand(target, at, exists, column, KIND, PADDED, REAL)
        sums = _no_sums(zero, COLUMNS)
        done, longest = 0, tl.max(length)
        while done < longest:
            loaded = []  # all of a round's loads come first, so that they are in flight together
            for n in tl.static_range(NEIGHBOURS):
                live = n * WAYS < length - done
                other, edge = read_edge(neighbours, edge_ids, start + done, n * WAYS, live)
                at_source = load_source(
                    value, source, other * HEADS + head, live, column, KIND, PADDED
                )
                loaded += [(at_source, edge, live)]

            scored = []
            higher = sums[0]
            for n in tl.static_range(NEIGHBOURS):
                at_source, edge, live = loaded[n]
                if edge_attr is not None:
                    at_source = add_edge_term(
                        at_source, edge_attr, edge_proj, held, edge, head, live, column,
                        KIND, HEADS, WIDTH, PADDED, FEATURES, HELD,
                    )  # fmt: skip
                score = score_of(at_source[1], b, vector, slope, KIND)[0]
                score = tl.where(remains(live, edge, edge_mask), score, float("-inf"))
                higher = tl.maximum(higher, score)
                scored += [(at_source, score)]

            peak, total, weighted, total_up, weighted_up = _rescaled(sums, higher)
            for n in tl.static_range(NEIGHBOURS):
                at_source, score = scored[n]
                at_edge, power = loaded[n][1] * HEADS + head, tl.exp(score - peak)
                weight = power if mask is None else drop(power, at_edge, mask)
                total, weighted = total + power, add_product(weighted, weight, at_source[0])
                if tilt is not None:
                    is_up = at_source[1] + b > 0
                    total_up += tl.where(is_up, power, 0.0)
                    weighted_up = add_product(
                        weighted_up, tl.where(is_up, weight, 0.0), at_source[0]
                    )
                if scores is not None:
                    tl.store(scores + at_edge, score, loaded[n][2])
            sums = peak, total, weighted, total_up, weighted_up
            done += NEIGHBOURS * WAYS

        sums, writes = _over_ways(sums, WAYS), exists & (way == 0)
        if parts is not None:
            part = tl.load(parts + first + place, writes, -1).to(tl.int64)
            at_part, is_part, writes = part * HEADS + head, part >= 0, writes & (part < 0)
            tl.store(part_stats + 3 * at_part, sums[0], is_part)
            tl.store(part_stats + 3 * at_part + 1, sums[1], is_part)
            store_rows(part_rows, at_part, is_part, column, sums[2], PADDED)
            if tilt is not None:
                tl.store(part_stats + 3 * at_part + 2, sums[3], is_part)
                store_rows(part_rows_up, at_part, is_part, column, sums[4], PADDED)
        _store_results(sums, out, kept_out, stats, tilt, at, writes, column, slope, WIDTH)
        first += NODES


@runtime.kernel(*_RESULTS)
def merge_parts_kernel(
    out: tl.tensor,
    kept_out: tl.tensor,
    stats: tl.tensor,
    tilt: tl.tensor,
    part_stats: tl.tensor,
    part_rows: tl.tensor,
    part_rows_up: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    nodes: tl.tensor,
    num_stretches: tl.int64,
    taken: tl.int64,
    programs: tl.int32,
    factor: tl.float64,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    WAYS: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = part_stats.dtype.element_ty
    way, place, head = my_lanes(programs, WAYS, NODES, BLOCK)
    column, slope = tl.arange(0, COLUMNS)[None, :], tl.full((), factor, REAL)
    zero = zero_by_lane(part_rows, head, column, PADDED)
    first, end = my_stretches(programs, None, num_stretches, taken, NODES)
    while first < end:
        exists = (first + place < num_stretches) & (head < HEADS)
        node, start, length = locate(first + place, exists, way, starts, ends, nodes)
        sums = _no_sums(zero, COLUMNS)
        done, longest = 0, tl.max(length)
        while done < longest:
            loaded = []
            higher = sums[0]
            for n in tl.static_range(NEIGHBOURS):
                live = done + n * WAYS < length
                at = (start + done + n * WAYS).to(tl.int64) * HEADS + head
                its_peak = tl.load(part_stats + 3 * at, live, float("-inf"))
                higher = tl.maximum(higher, its_peak)
                loaded += [(at, live, its_peak)]
            peak, total, weighted, total_up, weighted_up = _rescaled(sums, higher)
            for n in tl.static_range(NEIGHBOURS):
                at, live, its_peak = loaded[n]
                by = tl.exp(its_peak - peak)
                total += by * tl.load(part_stats + 3 * at + 1, live, 0.0)
                weighted += by[:, None] * load_rows(part_rows, at, live, column, PADDED)
                if tilt is not None:
                    total_up += by * tl.load(part_stats + 3 * at + 2, live, 0.0)
                    weighted_up += by[:, None] * load_rows(part_rows_up, at, live, column, PADDED)
            sums = peak, total, weighted, total_up, weighted_up
            done += NEIGHBOURS * WAYS
        _store_results(
            _over_ways(sums, WAYS), out, kept_out, stats, tilt,
            node * HEADS + head, (length > 0) & (way == 0), column, slope, WIDTH,
        )  # fmt: skip
        first += NODES


def attend(problem: Problem, walk: Walk, **results: Tensor | None) -> None:
    """Fills `results`, which are named as in `attention_kernel`."""
    heads, num_parts = problem.heads, walk.num_parts
    if num_parts:
        results["part_stats"] = problem.empty(num_parts, heads, 3)
        results["part_rows"] = rows = problem.empty(num_parts, heads, problem.padded)
        if results.get("tilt") is not None:
            results["part_rows_up"] = problem.empty(*rows.shape)
    ids = problem.ids(walk, results.get("scores") is not None)
    for kernel, stretches in ((attention_kernel, walk.edges), (merge_parts_kernel, walk.hubs)):
        if stretches is not None:
            tile = problem.tile(stretches.starts.shape[0], problem.inputs.value.shape[0])
            grid, dealt = deal(stretches, tile, heads)
            problem.launch(kernel, grid, tile, **dealt, **ids, **results)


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
        attend(problem, walk_of(adjacency, False), out=out, scores=scores, **saved)
    return out, scores, kept
