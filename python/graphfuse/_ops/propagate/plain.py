"""`PropagateKernels` in plain PyTorch, for devices that have no kernels of their own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._graph.groups import ONE_GROUP, Groups
from ..._graph.plain import multiply
from ..norm.plain import group_sums, moments, per_row, row_dots, widen
from .spec import Operator, Result, Step

_CHUNK_ELEMENTS = 1 << 22  # bounds the per-edge temporaries of edge_dots


def step(operator: Operator, step: Step) -> tuple[Tensor | None, Tensor | None]:
    adjacency, transposed, gain, row_scale, col_scale, diagonal, left, _, groups = operator
    source = widen(step.z, step.affine)
    value = multiply(adjacency, transposed, source * col_scale[:, None]).mul_(row_scale[:, None])
    if diagonal is not None:
        value += (source * diagonal[:, None]).masked_fill_(diagonal[:, None] == 0, 0)
    value *= gain
    if step.sums is not None and left is not None:
        value += left[:, None] * per_row(step.sums, groups)
    if step.h is not None:
        value += step.h_gain * widen(step.h)
    out = step.out.copy_(value)
    if step.dot_x is not None and step.dot_moments is not None:
        return row_dots(out, step.dot_x, step.dot_moments), None
    return None if step.eps is None else moments(out, step.eps), None


def plan(
    operator: Operator, coefficients: Sequence[float], eps: float | None, like: Tensor
) -> Callable[[Tensor], Result]:
    def iterate(x: Tensor) -> Result:
        h, right = widen(x), operator.right
        z = h * coefficients[-1]
        for gain in reversed(coefficients[:-1]):
            sums = None if right is None else column_sums(z, right, ONE_GROUP)
            step(operator, Step(z, z := torch.empty_like(z), None, sums, h if gain else None, gain))
        return (z := z.to(x.dtype)), None if eps is None else moments(z, eps)

    return iterate


def column_sums(x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None) -> Tensor:
    return group_sums(widen(x, affine) * weights[:, None], groups).to(weights.dtype)


def edge_dots(edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    chunks = edges.split(max(1, _CHUNK_ELEMENTS // at_target.shape[1]), dim=1)
    return torch.cat([(widen(at_target[t]) * widen(at_source[s])).sum(1) for s, t in chunks])
