"""Backward's launches: the records, a pass by source, and unless there is a tilt, one by target."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from graphfuse._graph.structure import Adjacency
from graphfuse._ops.attention.kernels import Inputs, Kept, Settings

from ..core import runtime
from ..core.gather import gather
from ..core.tiles import store_rows
from .gradient_kernels import attention_gradient_kernel, records_kernel, term_gradient_kernel
from .problem import Problem
from .walk import Stretches, deal, locate, walk_of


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
    problem, num_targets = Problem(inputs, settings), adjacency.structure.size[1]

    def empty_like(x: Tensor) -> Tensor:
        return x.new_empty(x.shape) if x.dtype == inputs.value.dtype else problem.empty(*x.shape)

    d_value, d_target = empty_like(inputs.value), empty_like(inputs.target)
    d_source = None if inputs.source is None else empty_like(inputs.source)
    given = {
        "grad": runtime.aligned(grad, problem.padded),
        "d_scores": d_scores,
        "records": problem.empty(num_targets, problem.heads, 4),
    }
    saved = {"kept_out": kept.out, "stats": kept.stats, "tilt": kept.tilt}
    tilted = None if kept.tilt is None else d_target
    problem.stream(records_kernel, num_targets, **given, **saved, d_target=tilted)
    _traverse(problem, adjacency, True, given, {"d_value": d_value, "d_operand": d_source}, {})
    if kept.tilt is not None:
        return Inputs(d_value, d_source, d_target, None, None, None)

    d_attr = d_proj = None
    summed = {} if inputs.att is None else {"d_att": inputs.att.shape}
    if inputs.edge_proj is None:
        d_attr = empty_like(inputs.edge_attr) if for_attr and inputs.edge_attr is not None else None
        given["d_term"] = d_attr
    elif for_proj and not for_attr and problem.tile(num_targets).held:
        summed["d_proj"] = inputs.edge_proj.shape
    elif for_attr or for_proj:
        d_attr, d_proj = _through_projection(problem, adjacency, given, for_attr, for_proj)
    sums = _traverse(problem, adjacency, False, given, {"d_operand": d_target}, summed)
    d_att, d_proj = sums.get("d_att"), sums.get("d_proj", d_proj)
    return Inputs(d_value, d_source, d_target, d_att, d_attr, d_proj)


def _traverse(
    problem: Problem,
    adjacency: Adjacency,
    by_source: bool,
    given: dict[str, Any],
    per_node: dict[str, Tensor | None],
    summed: dict[str, torch.Size],
) -> dict[str, Tensor]:
    """Fills `per_node`, and returns the sums over all edges that `summed` names."""
    *_, num_gathered, num_rows = adjacency.structure.ends(by_source)
    if num_rows == 0:
        return {name: problem.empty(*shape).zero_() for name, shape in summed.items()}
    walk = walk_of(adjacency, by_source)
    tile = problem.tile(walk.edges.starts.shape[0], num_gathered)
    grid, dealt = deal(walk.edges, tile, problem.heads, keeps_sums=bool(summed))
    count = dealt["programs"] * tile.nodes
    sums = {name: problem.empty(count, *shape) for name, shape in summed.items()}
    wholes = {f"{name}_parts": x for name, x in per_node.items() if x is not None and walk.hubs}
    parts = {name: problem.empty(walk.num_parts, *x.shape[1:]) for name, x in wholes.items()}
    ids = problem.ids(walk, given["d_scores"] is not None)
    problem.launch(
        attention_gradient_kernel, grid, tile, **dealt, **ids, **given, **per_node, **parts, **sums
    )
    if walk.hubs is not None:
        for name, whole in wholes.items():
            _add_parts(parts[name].flatten(1), walk.hubs, whole)
    return {name: x.sum(0) for name, x in sums.items()}


def _through_projection(
    problem: Problem, adjacency: Adjacency, given: dict[str, Any], for_attr: bool, for_proj: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients in edge_attr and edge_proj, as matrix products over slabs of edges.

    The first sums over heads, which no lane has together; the second may not fit in registers.
    """
    attr, shape = problem.inputs.edge_attr, problem.inputs.edge_proj.shape
    proj = problem.inputs.edge_proj.flatten(1).to(problem.wide)
    d_attr = problem.empty(*attr.shape) if for_attr else None
    d_proj = torch.zeros_like(proj) if for_proj else None
    sources, targets = (ids.contiguous() for ids in adjacency.structure.edges)
    step = max(1, runtime.tuning_on(problem.device).term_elements // max(proj.shape))
    scratch = problem.empty(min(step, len(attr)), proj.shape[1])
    for first in range(0, len(attr), step):
        slab, d_term = slice(first, first + step), scratch[: len(attr) - first]
        ends = {"sources": sources, "targets": targets, "first_edge": first}
        problem.stream(term_gradient_kernel, len(d_term), **given, **ends, d_term=d_term)
        # Autocast leaves products alone that are given their output.
        if d_attr is not None:
            torch.mm(d_term, proj.t(), out=d_attr[slab])
        if d_proj is not None:
            d_proj.addmm_(attr[slab].t().to(problem.wide), d_term)
    return d_attr, None if d_proj is None else d_proj.view(shape)


@runtime.kernel("parts", "out")
def add_parts_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    nodes: tl.tensor,
    num_stretches: tl.int64,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    WAYS: tl.constexpr,
) -> None:
    stretch = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    node, start, length = locate(stretch, stretch < num_stretches, 0, starts, ends, nodes)
    total = tl.full((ROWS, COLUMNS), 0, parts.dtype.element_ty)
    total = gather(total, parts, column, start, length, STRIDE, NEIGHBOURS, WAYS)
    store_rows(out, node, length > 0, column, total, STRIDE)


def _add_parts(parts: Tensor, hubs: Stretches, out: Tensor) -> None:
    count, stride = hubs.starts.shape[0], parts.shape[1]
    tile = runtime.tile_for("gather_whole_rows", parts, count, stride)
    runtime.launch(
        add_parts_kernel,
        tile.grid(count, stride),
        out.device,
        parts=parts,
        out=out,
        starts=hubs.starts,
        ends=hubs.ends,
        nodes=hubs.nodes,
        num_stretches=count,
        STRIDE=stride,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        NEIGHBOURS=tile.neighbours,
        WAYS=tile.ways,
        **tile.options,
    )
