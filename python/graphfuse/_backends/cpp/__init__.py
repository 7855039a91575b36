"""The primitives on the CPU: allocate the result, and hand addresses to csrc/."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _memory
from ..._primitives import (
    Adjacency,
    DotsWith,
    Groups,
    MomentsOf,
    Norm,
    Operator,
    StepResult,
    Structure,
    compute_dtype,
)
from . import layouts, native
from .native import address


def _context(x: Tensor) -> Any:
    return native.context(x.shape[0], x.shape[1], x.dtype)


def _table(x: Tensor, *shape: int) -> Tensor:
    return _memory.empty(x, shape, compute_dtype(x.dtype))


def _groups(groups: Groups) -> Any:
    return native.Groups(address(groups.ids), groups.size)


def _norm(norm: Norm, width: int = 0) -> tuple[Any, Any]:
    (e, gamma, _, shift), groups, moments, summary = norm
    arguments = native.Norm(address(moments), address(summary), _groups(groups), e, gamma, shift)
    return native.context(moments.shape[1], width, moments.dtype), arguments


def check_device(device: torch.device) -> None:
    if device.type != "cpu":
        raise RuntimeError("it runs only on the CPU")


def prepare(structure: Structure) -> None:
    """Nothing: the best layout depends on D and K, so the first call that needs one builds it."""


def degrees(adjacency: Adjacency) -> Tensor:
    structure, weight = adjacency.structure, adjacency.weight
    out = _memory.empty(structure.edges, (structure.num_nodes,), torch.float64)
    context = native.context(0, 0, torch.float32 if weight is None else weight.dtype)
    edges = layouts.edge_list(structure.edges, structure.num_nodes)
    native.degrees(context, edges, address(weight), address(out))
    return out


def iterate(
    operator: Operator, x: Tensor, coefficients: Sequence[float], eps: float | None
) -> StepResult:
    steps = len(coefficients) - 1
    if steps == 1:  # packing would cost more than one step gains
        return _single_step(operator, x, *coefficients, eps=eps)
    out = _memory.empty(x, x.shape)
    bound, values = layouts.bind(operator, x, steps), (ctypes.c_double * (steps + 1))(*coefficients)
    native.iterate(_context(x), bound, address(x), values, steps, address(out))
    return StepResult(out, None if eps is None else moments(out, eps))


def _single_step(
    operator: Operator, x: Tensor, constant: float, linear: float, *, eps: float | None
) -> StepResult:
    sums = None if operator.right is None else column_sums(x, operator.right, Groups()) * linear
    return step(
        operator._replace(gain=operator.gain * linear),
        x,
        sums=sums,
        h=x if constant else None,
        h_gain=constant,
        epilogue=None if eps is None else MomentsOf(eps),
    )


def step(
    operator: Operator,
    z: Tensor,
    *,
    affine: Tensor | None = None,
    sums: Tensor | None = None,
    h: Tensor | None = None,
    h_gain: float = 1.0,
    epilogue: MomentsOf | DotsWith | None = None,
    out: Tensor | None = None,
) -> StepResult:
    out = _memory.empty(z, z.shape) if out is None else out
    stats = centered_sums = None
    if epilogue is not None:
        stats = _table(z, 3 if isinstance(epilogue, DotsWith) else 2, len(z))
    arguments = native.Step(
        *map(address, (z, out, affine, sums, operator.groups.ids, h)), h_gain, address(stats)
    )
    if isinstance(epilogue, DotsWith):
        arguments.dot_x, arguments.dot_mean = map(address, epilogue)
    elif epilogue is not None:
        arguments.eps = epilogue.eps
        if epilogue.power is not None:
            centered_sums = _table(z, 1, z.shape[1])
            arguments.centered_sums, arguments.power = address(centered_sums), epilogue.power
    native.step(_context(z), layouts.bind(operator, z, 1), arguments)
    return StepResult(out, stats, centered_sums)


def column_sums(x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None) -> Tensor:
    out = _table(x, groups.size, x.shape[1])
    native.column_sums(
        _context(x), address(x), address(weights), _groups(groups), address(affine), address(out)
    )
    return out


def edge_dots(edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    out, edge_list = _table(at_target, edges.shape[1]), layouts.edge_list(edges, len(at_target))
    native.edge_dots(_context(at_target), edge_list, *map(address, (at_target, at_source, out)))
    return out


def dropout_scales(seed: Tensor, stream: int, count: int, p: float, dtype: torch.dtype) -> Tensor:
    out = _memory.empty(seed, (count,), dtype)
    native.dropout_scales(native.context(count, 1, dtype), int(seed), stream, p, address(out))
    return out


def moments(x: Tensor, eps: float) -> Tensor:
    out = _table(x, 2, len(x))
    native.moments(_context(x), address(x), eps, address(out))
    return out


def row_dots(grad: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    out = _table(x, 3, len(x))
    native.row_dots(_context(x), *map(address, (grad, x, mean, out)))
    return out


def affine(
    x: Tensor,
    affine: Tensor,
    *,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    total: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out = _memory.empty(x, x.shape) if out is None else out
    arguments = native.Affine(*map(address, (x, affine, grad, grad_scale, total, out)))
    native.affine(_context(x), arguments)
    return out


def summarize(moments: Tensor, groups: Groups) -> Tensor:
    out = _memory.empty(moments, (groups.size, 4), torch.float64)
    context = native.context(moments.shape[1], 0, moments.dtype)
    native.summarize(context, address(moments), _groups(groups), address(out))
    return out


def forward_affine(norm: Norm) -> Tensor:
    out = _table(norm.moments, 3, norm.moments.shape[1])
    native.forward_affine(*_norm(norm), address(out))
    return out


def summarize_grad(norm: Norm, affine: Tensor, dots: Tensor) -> Tensor:
    out = _memory.empty(norm.summary, (norm.groups.size, 2))
    native.summarize_grad(*_norm(norm), *map(address, (affine, dots, out)))
    return out


def backward_affine(norm: Norm, affine: Tensor, dots: Tensor, shared: Tensor, width: int) -> Tensor:
    out = _memory.empty(affine, affine.shape)
    native.backward_affine(*_norm(norm, width), *map(address, (affine, dots, shared, out)))
    return out
