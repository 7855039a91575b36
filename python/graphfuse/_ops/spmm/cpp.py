"""`SpmmKernels` on the CPU: choose a layout, allocate the result, and call csrc/spmm/."""

from collections.abc import Callable

from torch import Tensor

from ..._core import cpp
from ..._core.tensors import compute_dtype, empty, widened
from ..._graph.cpp import layout_and_weights
from ..._graph.structure import Adjacency, count_passes
from ..propagate import cpp_plan
from ..propagate.cpp import CACHES
from .spec import Maxima, count_heads

_sum, _max, _max_gradient = map(cpp.kernel, ["spmm_sum", "spmm_max", "spmm_max_gradient"])
_weight_gradient = cpp.kernel("spmm_weight_gradient")
_WIDE_PANEL = 512  # bytes for each source; a fifth faster than 128 on ogbl-ddi with AVX-512


def _panel_bytes(plan: cpp_plan.Plan) -> int:
    """Blocks sized for L1 may spill into L2: wider rows gain more by sharing each index."""
    return _WIDE_PANEL if plan.block_rows * _WIDE_PANEL <= CACHES.l2 // 2 else plan.panel_bytes


def _gather(
    kernel: Callable[..., None], adjacency: Adjacency, transposed: bool, x: Tensor, *more: object
) -> Tensor:
    structure, width, heads = adjacency.structure, x.shape[1], count_heads(adjacency)
    size = structure.size[::-1] if transposed else structure.size
    plan = cpp_plan.choose(size, structure.edges.shape[1], width * x.element_size(), 1, CACHES)
    matrix = layout_and_weights(
        adjacency, transposed, plan[:3], compute_dtype(x.dtype), count_passes(x)
    )
    out, tuning = empty(x, size[1], width), (_panel_bytes(plan), plan.streams)
    kernel((size[1], width // heads), x.dtype, heads, *matrix, *tuning, x, *more, out)
    return out


def add_up(adjacency: Adjacency, transposed: bool, x: Tensor, scale: Tensor | None) -> Tensor:
    row_scale, col_scale = (None, scale) if transposed else (scale, None)
    return _gather(_sum, adjacency, transposed, x, row_scale, col_scale)


def maximum(
    adjacency: Adjacency, x: Tensor, sign: float, keep: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    wide, shape = widened(x), (adjacency.structure.size[1], x.shape[1])
    peaks, ties = (empty(wide, *shape), empty(wide, *shape)) if keep else (None, None)
    return _gather(_max, adjacency, False, wide, sign, peaks, ties).to(x.dtype), peaks, ties


def maximum_gradient(adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima) -> Tensor:
    return _gather(_max_gradient, adjacency, True, widened(x), *maxima, shares).to(x.dtype)


def weight_gradient(
    adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima | None
) -> Tensor:
    assert adjacency.weight is not None
    (sources, targets), heads = adjacency.structure.edges, count_heads(adjacency)
    out, weight = empty(shares, len(sources), heads), adjacency.weight.to(shares.dtype)
    arguments = (heads, sources, targets, weight, widened(x), *(maxima or (1.0, None)), shares)
    _weight_gradient((len(sources), x.shape[1] // heads), shares.dtype, *arguments, out)
    return out
