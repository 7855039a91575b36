"""Backward's launches: the records, a pass by source, and unless there is a tilt, one by target."""

from typing import Any

import torch
from torch import Tensor

from graphfuse._graph.structure import Adjacency
from graphfuse._ops.attention.spec import Inputs, Kept, Settings

from ..core import runtime
from ..graph import csr_and_weights
from .gradient_kernels import attention_gradient_kernel, records_kernel, term_gradient_kernel
from .lanes import deal_lanes
from .problem import Problem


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
    layout, _ = csr_and_weights(adjacency, by_source)
    walks = [(layout.rows, per_node)]
    if layout.pieces is not None:
        shape = layout.pieces.num_places, problem.heads, problem.padded
        of_pieces = {
            name: problem.empty(*shape[: x.dim()]) for name, x in per_node.items() if x is not None
        }
        to_add = {f"{name}_pieces": x for name, x in of_pieces.items()}
        walks = [(layout.pieces, {**of_pieces}), (layout.rows, {**per_node, **to_add})]

    launches, num_sums = [], 0
    for walk, results in walks:
        tile = problem.tile(walk.num_places, num_gathered)
        programs, blocks, dealt = deal_lanes(walk, tile, problem.heads, keeps_sums=bool(summed))
        launches.append(((programs * blocks, 1), tile, dealt | results | {"first_sum": num_sums}))
        num_sums += programs * tile.nodes
    sums = {name: problem.empty(num_sums, *shape) for name, shape in summed.items()}
    given = given | sums | problem.layout_arguments(layout, given["d_scores"] is not None)
    for grid, tile, own in launches:
        problem.launch(attention_gradient_kernel, grid, tile, **given, **own)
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
