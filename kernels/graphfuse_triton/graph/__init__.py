"""`GraphKernels` in Triton, and a graph's layout and weights as the other kernels want them."""

import torch
from torch import Tensor

from graphfuse._graph.plain import copy_edges as copy_edges
from graphfuse._graph.structure import Adjacency, Structure

from ..core import runtime
from ..core.gather import sum_levels
from ..core.runs import split_runs
from .layout import Csr, Lengths, large_layouts, measure, small_layout

_DEGREE_RUN = 256  # weights that one lane adds


def _measured(structure: Structure) -> tuple[list[Lengths], list[Csr] | None]:
    """All that needs a wait for the device. A small graph's layouts need none."""

    def build() -> tuple[list[Lengths], list[Csr] | None]:
        edges, tuning = structure.edges, runtime.tuning_on(structure.edges.device)
        lengths = measure(edges, *structure.size, tuning)
        is_small = edges.shape[1] < tuning.small_edges
        return lengths, None if is_small else large_layouts(edges, lengths, tuning)

    return structure.memo.remember("triton", build)


def _layout(structure: Structure, transposed: bool) -> Csr:
    def build() -> Csr:
        lengths, large = _measured(structure)
        sources, targets, _, _ = structure.ends(transposed)
        return large[transposed] if large else small_layout(sources, targets, lengths[transposed])

    return structure.memo.remember(("triton", transposed), build)


def csr_and_weights(adjacency: Adjacency, transposed: bool) -> tuple[Csr, Tensor | None]:
    """A or its transpose, and the weights in its order: [E], or [H, E] with heads."""
    layout, weight = _layout(adjacency.structure, transposed), adjacency.weight
    if weight is None:
        return layout, None
    key = ("triton weights", transposed)
    return layout, adjacency.memo.remember(
        key, lambda: weight.t().index_select(-1, layout.edge_ids)
    )


def prepare(structure: Structure) -> None:
    _measured(structure)


def degrees(adjacency: Adjacency) -> Tensor:
    structure, num_edges = adjacency.structure, adjacency.structure.edges.shape[1]
    layout, weight = (None, None) if adjacency.weight is None else csr_and_weights(adjacency, False)
    if layout is None or weight is None or num_edges == 0:
        return _measured(structure)[0][0].degree[1:].to(torch.float64)
    levels = structure.memo.remember(
        "triton rows", lambda: split_runs(layout.rows.edge_bounds.long(), num_edges, _DEGREE_RUN)
    )
    return sum_levels(weight.double()[:, None], levels)[:, 0]


def inverse_counts(structure: Structure, dtype: torch.dtype) -> Tensor:
    return _measured(structure)[0][0].degree[1:].clamp(min=1).to(dtype).reciprocal_()
