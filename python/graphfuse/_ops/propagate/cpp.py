"""`PropagateKernels` on the CPU: choose a layout, allocate the result, and call csrc/propagate/."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._backends import cpp
from ..._graph.cpp import laid_out
from ..._graph.groups import ONE_GROUP, Groups
from ..._memory import empty
from ..._precision import compute_dtype
from ..norm.cpp import moments
from . import cpp_plan
from .kernels import Operator, Step

_step, _iterate = cpp.kernel("step", "pttttttdtttdtd"), cpp.kernel("iterate", "ptpit")
_column_sums, _edge_dots = cpp.kernel("column_sums", "tttitt"), cpp.kernel("edge_dots", "ttittt")
_dropout_scales, _cache = cpp.kernel("dropout_scales", "iidt"), cpp.function("cache_bytes", "i")
CACHES = cpp_plan.Caches(max(_cache(1), 32 << 10), max(_cache(2), 256 << 10))


class NativeOperator(ctypes.Structure):
    """Mirrors `Operator` in csrc/propagate/."""

    _pointers = ("layout", "weights", "row_scale", "col_scale", "diagonal", "left", "right")
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _pointers),
        ("gain", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("panel_bytes", "streams")),
    )


cpp.check_size(NativeOperator, "operator_bytes")


def _native(operator: Operator, x: Tensor, steps: int) -> Any:
    """A pointer to `operator`, laid out for `steps` steps on matrices like x."""
    adjacency, transposed, gain, *vectors, _ = operator
    (num_sources, width), num_edges = x.shape, adjacency.structure.edges.shape[1]
    size = (num_sources, operator.row_scale.shape[0])
    plan = cpp_plan.choose(size, num_edges, width * x.element_size(), steps, CACHES)
    layout, weights = laid_out(adjacency, transposed, plan[:3], operator.row_scale.dtype)
    pointers = map(cpp.address, (weights, *vectors))
    return ctypes.byref(NativeOperator(layout.handle, *pointers, gain, *plan[3:]))


def step(operator: Operator, step: Step) -> tuple[Tensor | None, Tensor | None]:
    z, out, affine, sums, h, h_gain, eps, power, *dots = step
    stats = centered_sums = None
    if eps is not None or step.dot_x is not None:
        stats = empty(operator.row_scale, 3 if eps is None else 2, out.shape[0])
    if power is not None:
        centered_sums = empty(operator.row_scale, 1, out.shape[1])
    terms = (z, out, affine, sums, operator.groups.ids, h, h_gain)
    epilogue = (stats, *dots, eps or 0.0, centered_sums, power or 0.0)
    _step(out.shape, z.dtype, _native(operator, z, 1), *terms, *epilogue)
    return stats, centered_sums


def iterate(
    operator: Operator, x: Tensor, coefficients: Sequence[float], eps: float | None
) -> tuple[Tensor, Tensor | None]:
    steps, out = len(coefficients) - 1, empty(x)
    if steps == 1:  # packing would cost more than one step gains
        (constant, linear), right = coefficients, operator.right
        sums = None if right is None else column_sums(x, right, ONE_GROUP) * linear
        only = Step(x, out, sums=sums, h=x if constant else None, h_gain=constant, eps=eps)
        return out, step(operator._replace(gain=operator.gain * linear), only)[0]
    values = (ctypes.c_double * (steps + 1))(*coefficients)
    _iterate(x.shape, x.dtype, _native(operator, x, steps), x, values, steps, out)
    return out, None if eps is None else moments(out, eps)


def column_sums(x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None) -> Tensor:
    out = empty(weights, groups.size, x.shape[1])
    _column_sums(x.shape, x.dtype, x, weights, groups.ids, groups.size, affine, out)
    return out


def edge_dots(edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    (sources, targets), dtype = edges, at_target.dtype
    out = empty(sources, dtype=compute_dtype(dtype))
    _edge_dots(at_target.shape, dtype, targets, sources, len(out), at_target, at_source, out)
    return out


def dropout_scales(seed: Tensor, draw: int, count: int, p: float, dtype: torch.dtype) -> Tensor:
    out = empty(seed, count, dtype=dtype)
    _dropout_scales((count, 1), dtype, int(seed), draw, p, out)
    return out
