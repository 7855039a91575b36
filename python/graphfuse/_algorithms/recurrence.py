"""The one recurrence behind every propagation, and its operator at each step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._graph.normalization import Normalized
from .._primitives import Adjacency, Backend, Groups, Operator, total_dtype


class Schedule(NamedTuple):
    """Z_0 = c[K] Z and Z_k = M Z_(k-1) + c[K - k] tau H, for the coefficients c.

    Without alpha, M = P and tau = 1. With it, M and tau are those of the GCN+ step.
    """

    coefficients: Sequence[float]
    alpha: float | None = None
    beta: float = 0.0
    repulsion: float = 0.0
    dropout: float = 0.0

    @staticmethod
    def gcn_plus(
        K: int, alpha: float, beta: float, repulsion: float | None, dropout: float = 0.0
    ) -> "Schedule":
        ones = [1.0] * (_checks.count("K", K) + 1)
        smoothing = _checks.smoothing(alpha, beta, repulsion)
        return Schedule(ones, *smoothing, _checks.fraction("dropout", dropout))

    @staticmethod
    def polynomial(coefficients: Sequence[float], dropout: float = 0.0) -> "Schedule":
        checked = _checks.coefficients(coefficients)
        while len(checked) > 1 and checked[-1] == 0:
            checked.pop()
        return Schedule(checked, dropout=_checks.fraction("dropout", dropout))

    def check_normalization(self, normalization: str | None) -> None:
        if normalization is None and (self.beta or self.repulsion):
            raise ValueError(
                "beta and repulsion must be 0 with normalization=None, where nothing bounds the "
                "iteration; use 'sym' or 'rw'"
            )


class Recurrence:
    """A Schedule on one graph. `num_nodes` is the N of the formulas when there is one group."""

    def __init__(
        self,
        backend: Backend,
        matrix: Normalized,
        schedule: Schedule,
        num_nodes: int,
        groups: Groups,
        seed: Tensor | None = None,
    ) -> None:
        self.backend, self.matrix, self.schedule = backend, matrix, schedule
        self.groups, self.seed = groups, seed
        self.steps = len(schedule.coefficients) - 1
        self.repels = bool(schedule.beta or schedule.repulsion)
        # M = gain * P + push * (I - column mean) / deg. Each is per node where N is.
        self.gain: float | Tensor = 1.0
        self.tau: float | Tensor = 1.0
        self.push: float | Tensor = 0.0
        if schedule.alpha is not None:
            beta, repulsion, size = self._beta(num_nodes)
            self.tau = 1 / (1 + schedule.alpha + beta)
            self.gain, self.push = (schedule.alpha + beta) * self.tau, repulsion * self.tau

        _, _, _, row, col, diagonal, inverse_degree = matrix
        self._operator = Operator(matrix.adjacency, False, 1.0, row, col, diagonal)
        if isinstance(self.gain, Tensor):
            self._operator = self._operator._replace(
                row_scale=row * self.gain, diagonal=diagonal * self.gain
            )
        else:
            self._operator = self._operator._replace(gain=self.gain)
        if self.repels:
            self._operator = self._operator._replace(
                left=inverse_degree * -self.push, right=torch.ones_like(row) / size, groups=groups
            )

    def _beta(self, num_nodes: int) -> tuple[float | Tensor, float | Tensor, int | Tensor]:
        """beta, beta * N and N, after checking that the iteration converges."""
        beta, repulsion = self.schedule.beta, self.schedule.repulsion
        if not self.repels:
            return 0.0, 0.0, num_nodes
        size: int | Tensor = num_nodes
        if (ids := self.groups.ids) is None:
            _checks.beta_bound(beta, num_nodes)
        else:
            sizes = ids.new_zeros(self.groups.size).index_add_(0, ids, torch.ones_like(ids))[ids]
            _checks.require(
                sizes.to(total_dtype(ids.device)).reciprocal() > beta,
                f"beta must be below 1/N for the largest graph in the batch, got {beta}; "
                "or pass repulsion = beta * N, in [0, 1)",
            )
            size = sizes.to(self.matrix.row_scale.dtype)
        strength = repulsion or beta * size
        if self.matrix.adjacency.weight is not None:
            _checks.require(
                self.matrix.inverse_degree * strength <= 1,
                "repulsion = beta * N must not exceed the smallest positive degree, or the "
                "iteration diverges; lower it, or scale edge_weight up",
            )
        return beta or repulsion / size, strength, size

    @property
    def is_polynomial(self) -> bool:
        """Whether every step is the same plain operator, so that a back end can run them all."""
        return self.seed is None and not (self.repels and self.groups.ids is not None)

    def polynomial(self) -> list[float]:
        """The coefficients of Z_K as a polynomial in M, applied to H = Z."""
        *lower, top = self.schedule.coefficients
        return [*(c * float(self.tau) for c in lower), top]

    def dropout_scales(self, step: int) -> tuple[Tensor, Tensor] | None:
        """This step's factors on the edges and on the added loops, the same on every request."""
        if self.seed is None:
            return None
        structure, dtype = self.matrix.adjacency.structure, self.matrix.row_scale.dtype
        sizes = (structure.edges.shape[1], structure.num_nodes)
        on_edges, on_loops = (
            self.backend.dropout_scales(self.seed, 2 * step + i, size, self.schedule.dropout, dtype)
            for i, size in enumerate(sizes)
        )
        return on_edges, on_loops

    def operator(self, step: int = 0) -> Operator:
        """M at a step, counted from 0."""
        operator = self._operator
        if dropped := self.dropout_scales(step):
            (weight, on_loops), adjacency = dropped, operator.adjacency
            if adjacency.weight is not None:
                weight *= adjacency.weight
            operator = operator._replace(
                adjacency=Adjacency(adjacency.structure, weight),
                diagonal=operator.diagonal * on_loops,
            )
        if operator.left is not None:
            operator = operator._replace(diagonal=operator.diagonal - operator.left / operator.gain)
        return operator
