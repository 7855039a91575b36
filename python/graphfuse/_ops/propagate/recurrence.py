"""A Schedule on one graph: its operator at each step."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ... import _checks
from ..._graph.groups import ONE_GROUP, Groups
from ..._graph.normalization import Normalized
from ..._graph.structure import Adjacency
from ..._precision import total_dtype
from ..dropout.kernels import Epilogue, dropout_kernels
from ..dropout.mask import at_step
from ..library import Binding
from ..norm.kernels import NormOptions, norm_kernels
from .kernels import Operator, Result, propagate_kernels
from .schedule import REPULSION_HINT, Schedule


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
        self.kernels, self.norm_kernels = propagate_kernels(backend), norm_kernels(backend)
        self._drop = dropout_kernels(backend).dropout
        self.matrix, self.schedule, self.groups, self.seed = matrix, schedule, groups, seed
        self.steps, repels = len(schedule.coefficients) - 1, schedule.repels()
        self._plans: dict[Hashable, Callable[[Tensor], Result]] = {}
        self.every_step = every_step if self.steps else None
        # Whether every step is the same plain operator, so that one kernel call can take them all.
        self.is_polynomial = seed is None and not (repels and groups.ids is not None)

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
            _checks.require(
                sizes.to(total_dtype(ids.device)).reciprocal() > beta,
                f"beta must be below 1/N for the largest graph in the batch, got {beta}; "
                + REPULSION_HINT,
            )
            size = sizes.to(self.matrix.row_scale.dtype)
        strength = repulsion or beta * size
        if self.matrix.adjacency.weight is not None:
            _checks.require(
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
