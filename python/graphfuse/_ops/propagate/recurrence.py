"""A Schedule on one graph: its operator at each step."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..._core import checks, compat
from ..._core.tensors import compute_dtype, total_dtype
from ..._graph.groups import ONE_GROUP, Groups
from ..._graph.normalization import Normalized, normalize
from ..._graph.options import Rule
from ..._graph.structure import Adjacency
from ..base import Binding
from ..dropout.spec import Epilogue, at_step, dropout_kernels
from ..norm.spec import NormOptions, norm_kernels
from .spec import REPULSION_HINT, Operator, Result, Schedule, propagate_kernels


class Recurrence(Binding):
    """M = gain * P + push * (I - column mean) / deg. With `batch`, each factor is per node.

    `num_nodes` is the N of the formulas when there is one group.
    """

    def __init__(
        self,
        backend: str,
        matrix: Normalized,
        schedule: Schedule,
        every_step: NormOptions | None,
        num_nodes: int,
        groups: Groups = ONE_GROUP,
        seed: Tensor | None = None,
    ) -> None:
        self.kernels, self.norm_kernels = propagate_kernels[backend], norm_kernels[backend]
        self._drop = dropout_kernels[backend].dropout
        self.matrix, self.schedule, self.groups, self.seed = matrix, schedule, groups, seed
        self.steps, repels = len(schedule.coefficients) - 1, schedule.repels()
        self._plans: dict[Hashable, Callable[[Tensor], Result]] = {}
        self.every_step = every_step if self.steps else None
        # Whether every step is the same plain operator, so that one kernel call can take them all.
        is_plain = self.every_step is None and not (repels and groups.ids is not None)
        self.is_polynomial = self.steps > 0 and seed is None and is_plain

        beta, repulsion, size = self._repulsion(num_nodes) if repels else (0.0, 0.0, num_nodes)
        self.tau = 1.0 if schedule.alpha is None else 1 / (1 + schedule.alpha + beta)
        self.gain = 1.0 if schedule.alpha is None else (schedule.alpha + beta) * self.tau
        self.push = repulsion * self.tau
        adjacency, _, _, row, col, self._loops, inverse_degree = matrix
        gain, left, right = self.gain, None, None
        if not isinstance(gain, float):
            gain, row, self._loops = 1.0, row * gain, self._loops * gain
        if repels:
            left, right = inverse_degree * -self.push, torch.ones_like(row) / size
        diagonal = self._loops if left is None else self._loops - left / gain
        self._operator = Operator(adjacency, False, gain, row, col, diagonal, left, right, groups)

    def _repulsion(self, num_nodes: int) -> tuple[float | Tensor, float | Tensor, int | Tensor]:
        """beta, beta * N and N, after checking that the iteration converges."""
        _, _, beta, repulsion, _ = self.schedule
        size: int | Tensor = num_nodes
        if (ids := self.groups.ids) is None:
            self.schedule.check_size(num_nodes)
        else:
            sizes = ids.new_zeros(self.groups.size).index_add_(0, ids, torch.ones_like(ids))[ids]
            checks.require(
                sizes.to(total_dtype(ids.device)).reciprocal() > beta,
                f"beta must be below 1/N for the largest graph in the batch, got {beta}; "
                + REPULSION_HINT,
            )
            size = sizes.to(self.matrix.row_scale.dtype)
        strength = repulsion or beta * size
        if self.matrix.adjacency.weight is not None:
            checks.require(
                ~(self.matrix.inverse_degree * strength > 1),  # a NaN spreads instead
                "repulsion = beta * N must not exceed the smallest positive degree, or the "
                "iteration diverges; lower it, or scale edge_weight up",
            )
        return beta or repulsion / size, strength, size

    def iterate(self, x: Tensor, transposed: bool, eps: float | None) -> Result:
        """Z_K for H = Z = x, or its adjoint, as a polynomial in M. Planned once for each width."""
        key = (transposed, x.shape[1], eps)
        if (planned := self._plans.get(key)) is None:
            *lower, top = self.schedule.coefficients
            operator = self._operator.transpose() if transposed else self._operator
            coefficients = [*(c * float(self.tau) for c in lower), top]
            planned = self._plans[key] = self.kernels.plan(operator, coefficients, eps, x)
        return planned(x)

    def dropout_scales(self, step: int) -> list[Tensor]:
        """This step's factors on the edges and on the added loops, the same on every request."""
        if self.seed is None:
            return []
        num_edges = self.matrix.adjacency.structure.edges.shape[1]
        ones = self._loops.new_ones(num_edges + len(self._loops))
        dropping = Epilogue(None, self.schedule.dropout, at_step(self.seed, step))
        self._drop(dropping, ones, None, scales := torch.empty_like(ones))
        return [scales[:num_edges], scales[num_edges:]]

    def operator(self, step: int = 0) -> Operator:
        """M at a step, counted from 0."""
        operator = self._operator
        if not (dropped := self.dropout_scales(step)):
            return operator
        weight, diagonal, adjacency = dropped[0], self._loops * dropped[1], operator.adjacency
        if adjacency.weight is not None:
            weight *= adjacency.weight
        if operator.left is not None:
            diagonal -= operator.left / operator.gain
        adjacency = Adjacency.of(adjacency.structure, weight)
        return operator._replace(adjacency=adjacency, diagonal=diagonal)


def recurrence_on(
    adjacency: Adjacency,
    z: Tensor,
    backend: str,
    rule: Rule,
    schedule: Schedule,
    every_step: NormOptions | None = None,
    groups: Groups = ONE_GROUP,
    seed: Tensor | None = None,
) -> Recurrence:
    """A training loop repeats one call, so a call that equals the last one gets its Recurrence."""
    stream = compat.stream_of(z.device) if z.is_cuda else None
    key = (z.dtype, stream, backend, rule, schedule, every_step)
    is_repeatable, last = groups is ONE_GROUP and seed is None, adjacency.last_call
    if is_repeatable and last is not None and last[0] == key:
        return cast(Recurrence, last[1])
    matrix = normalize(backend, replace(adjacency, last_call=None), rule, compute_dtype(z.dtype))
    recurrence = Recurrence(backend, matrix, schedule, every_step, z.shape[0], groups, seed)
    adjacency.last_call = (key, recurrence) if is_repeatable else None
    return recurrence
