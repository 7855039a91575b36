"""`SpmmKernels` on the CPU: choose a layout, allocate the result, and call csrc/spmm/."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._backends import cpp
from ..._graph.cpp import laid_out
from ..._graph.structure import Adjacency, count_passes
from ..._memory import empty
from ..._precision import compute_dtype
from ..propagate import cpp_plan
from ..propagate.cpp import CACHES
from .kernels import Maxima, count_heads

_sum, _max, _max_gradient = map(cpp.kernel, ["spmm_sum", "spmm_max", "spmm_max_gradient"])
_weight_gradient = cpp.kernel("spmm_weight_gradient")


def _gather(
    kernel: Callable[..., None], adjacency: Adjacency, transposed: bool, x: Tensor, *more: Any
) -> Tensor:
    structure, width, heads = adjacency.structure, x.shape[1], count_heads(adjacency)
    size = structure.size[::-1] if transposed else structure.size
    plan = cpp_plan.choose(size, structure.edges.shape[1], width * x.element_size(), 1, CACHES)
    layout, weights = laid_out(
        adjacency, transposed, plan[:3], compute_dtype(x.dtype), count_passes(x)
    )
    out = empty(x, size[1], width)
    kernel((size[1], width // heads), x.dtype, heads, layout, weights, plan.streams, x, *more, out)
    return out


def add_up(adjacency: Adjacency, transposed: bool, x: Tensor, scale: Tensor | None) -> Tensor:
    return _gather(
        _sum, adjacency, transposed, x, *((None, scale) if transposed else (scale, None))
    )


def maximum(
    adjacency: Adjacency, x: Tensor, sign: float, keep: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    shape, dtype = (adjacency.structure.size[1], x.shape[1]), compute_dtype(x.dtype)
    peaks, ties = (empty(x, *shape, dtype=dtype) if keep else None for _ in range(2))
    return _gather(_max, adjacency, False, x, sign, peaks, ties), peaks, ties


def maximum_gradient(adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima) -> Tensor:
    return _gather(_max_gradient, adjacency, True, x, *maxima, shares)


def weight_gradient(
    adjacency: Adjacency, x: Tensor, shares: Tensor, maxima: Maxima | None
) -> Tensor:
    assert adjacency.weight is not None
    (sources, targets), heads = adjacency.structure.edges, count_heads(adjacency)
    out, weight = empty(shares, len(sources), heads), adjacency.weight.to(shares.dtype)
    arguments = (heads, sources, targets, weight, x, *(maxima or (1.0, None)), shares, out)
    _weight_gradient((len(sources), x.shape[1] // heads), x.dtype, *arguments)
    return out
