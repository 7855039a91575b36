"""`PropagateKernels` on the CPU: choose a layout, allocate the result, and call csrc/propagate/."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core import cpp
from ..._core.tensors import compute_dtype, empty, rounding_adds_up
from ..._graph.cpp import layout_and_weights
from ..._graph.groups import ONE_GROUP, Groups
from ..._graph.structure import count_passes
from ..norm.cpp import moments
from . import cpp_plan
from .spec import Operator, Result, Step

_step, _iterate, _column_sums = map(cpp.kernel, ["step", "iterate", "column_sums"])
_edge_dots = cpp.kernel("edge_dots")
_cache = cpp.function("cache_bytes", ctypes.c_int64)
CACHES = cpp_plan.Caches(max(_cache(1), 32 << 10), max(_cache(2), 256 << 10))


class NativeOperator(ctypes.Structure):
    """Mirrors `Operator` in csrc/propagate/."""

    _pointers = ("layout", "weights", "row_scale", "col_scale", "diagonal", "left", "right")
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _pointers),
        ("gain", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("panel_bytes", "streams", "gathers_halves")),
    )


cpp.check_size(NativeOperator, "operator_bytes")


def _plan_for(operator: Operator, x: Tensor, steps: int) -> cpp_plan.Plan:
    size, edges = (x.shape[0], operator.row_scale.shape[0]), operator.adjacency.structure.edges
    return cpp_plan.choose(size, edges.shape[1], x.shape[1] * x.element_size(), steps, CACHES)


def _native(operator: Operator, plan: cpp_plan.Plan, passes: int) -> NativeOperator:
    """Valid for as long as `operator` lives."""
    adjacency, transposed, gain, *vectors, _ = operator
    held = layout_and_weights(adjacency, transposed, plan[:3], operator.row_scale.dtype, passes)
    native = NativeOperator(*map(cpp.address, (*held, *vectors)), gain, *plan[3:])
    native.held = held
    return native


def step(operator: Operator, step: Step) -> tuple[Tensor | None, Tensor | None]:
    z, out, affine, sums, h, h_gain, eps, power, *dots = step
    plan, stats, centered_sums = _plan_for(operator, z, 1), None, None
    if eps is not None or step.dot_x is not None:
        stats = empty(operator.row_scale, 3 if eps is None else 2, out.shape[0])
    if (
        power is not None and not plan.cluster_rows
    ):  # the bits of sums over rows depend on their order
        centered_sums = empty(operator.row_scale, 1, out.shape[1])
    terms = (z, out, affine, sums, operator.groups.ids, h, h_gain)
    epilogue = (stats, *dots, eps or 0.0, centered_sums, power or 0.0)
    _step(out.shape, z.dtype, _native(operator, plan, count_passes(z)), *terms, *epilogue)
    return stats, centered_sums


def plan(
    operator: Operator, coefficients: Sequence[float], eps: float | None, like: Tensor
) -> Callable[[Tensor], Result]:
    steps, right = len(coefficients) - 1, operator.right
    if steps == 1:  # packing would cost more than one step gains
        constant, linear = coefficients
        operator = operator._replace(gain=operator.gain * linear)

        def one_step(x: Tensor) -> Result:
            sums = None if right is None else column_sums(x, right, ONE_GROUP) * linear
            work = Step(x, empty(x), None, sums, x if constant else None, constant, eps)
            return work.out, step(operator, work)[0]

        return one_step
    chosen, passes = _plan_for(operator, like, steps), count_passes(like, steps)
    lasting = None if chosen.cluster_rows else _native(operator, chosen, 0)
    # Terms of both signs could cancel, and leave little but the rounding.
    is_stable = min(coefficients) >= 0 and not rounding_adds_up(operator.gain, steps)
    gathers_halves = is_stable and chosen.block_rows > 0 and like.dtype == torch.bfloat16
    counts, values = (
        operator.adjacency.structure.passes,
        (ctypes.c_double * (steps + 1))(*coefficients),
    )

    def all_steps(x: Tensor) -> Result:
        native = lasting or _native(operator, chosen, 0)
        native.gathers_halves = gathers_halves
        counts[operator.transposed] += passes
        _iterate(x.shape, x.dtype, native, x, values, steps, out := empty(x))
        return out, None if eps is None else moments(out, eps)

    return all_steps


def column_sums(x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None) -> Tensor:
    out = empty(weights, groups.size, x.shape[1])
    _column_sums(x.shape, x.dtype, x, weights, groups.ids, groups.size, affine, out)
    return out


def edge_dots(edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    (sources, targets), dtype = edges, at_target.dtype
    out = empty(sources, dtype=compute_dtype(dtype))
    _edge_dots(at_target.shape, dtype, targets, sources, len(out), at_target, at_source, out)
    return out
