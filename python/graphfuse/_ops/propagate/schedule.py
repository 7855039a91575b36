"""Which steps a propagation takes, and the checks on its arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ... import _checks

REPULSION_HINT = "or pass repulsion = beta * N, in [0, 1)"
MAX_STEPS = 1_000_000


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
        ones = [1.0] * (check_steps(_checks.count("K", K)) + 1)
        if not 0 < (alpha := _checks.number("alpha", alpha)) < math.inf:
            raise ValueError(f"alpha must be finite and above 0, got {alpha}")
        if not 0 <= (beta := _checks.number("beta", beta)) < 1:
            raise ValueError(f"beta must lie in [0, 1/N), got {beta}; {REPULSION_HINT}")
        if repulsion is not None and beta != 0:
            raise ValueError(f"got beta={beta} and repulsion={repulsion}; pass only one of them")
        repulsion = 0.0 if repulsion is None else _checks.number("repulsion", repulsion)
        if not 0 <= repulsion < 1:
            raise ValueError(f"repulsion must lie in [0, 1), got {repulsion}")
        return Schedule(ones, alpha, beta, repulsion, _checks.fraction("dropout", dropout))

    @staticmethod
    def polynomial(values: Sequence[float] | Tensor, dropout: float = 0.0) -> "Schedule":
        if not (isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0):
            got = type(values).__name__
            hint = "; pass edge weights as edge_weight=" if values is None else ""
            raise TypeError(f"coefficients must be a sequence of numbers, got {got}{hint}")
        check_steps(len(values) - 1)
        if isinstance(values, Tensor):
            values = values.flatten().tolist()
        checked = [value if type(value) is float else _coefficient(value) for value in values]
        if not checked or not all(-math.inf < value < math.inf for value in checked):
            raise ValueError(f"coefficients must be one or more finite numbers, got {checked}")
        while len(checked) > 1 and checked[-1] == 0:
            checked.pop()
        return Schedule(checked, dropout=_checks.fraction("dropout", dropout))

    def repels(self) -> bool:
        return bool(self.beta or self.repulsion)

    def check_normalization(self, normalization: str | None) -> None:
        if normalization is None and self.repels():
            raise ValueError(
                "beta and repulsion must be 0 with normalization=None, where nothing bounds the "
                "iteration; use 'sym' or 'rw'"
            )

    def check_size(self, num_nodes: int) -> None:
        if num_nodes and self.beta >= 1 / num_nodes:
            bound = f"1/N = {1 / num_nodes:.6g} (N = {num_nodes})"
            raise ValueError(f"beta must be below {bound}, got {self.beta}; {REPULSION_HINT}")


def _coefficient(value: Any) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError("coefficients get a gradient only as one tensor; torch.stack them")
    return _checks.number("coefficients", value)


def check_steps(K: int) -> int:
    if K > MAX_STEPS:
        raise ValueError(f"K, the number of steps, must be at most {MAX_STEPS:,}, got {K:,}")
    return K


def check_pair(z: Tensor, h: Tensor) -> None:
    _checks.features("z", z)
    _checks.features("h", h)
    if z.dtype != h.dtype:
        raise TypeError(f"z and h must have one dtype, got {z.dtype} and {h.dtype}; convert one")
    if z.shape != h.shape:
        raise ValueError(f"z and h must have one shape, got {list(z.shape)} and {list(h.shape)}")
    _checks.same_device("h", h, "z", z)


def check_every_step(h: Tensor) -> None:
    if h.shape[-1] == 1:
        raise ValueError(
            "every_step=True needs D >= 2, got D = 1: rows of one feature are constant, and "
            "ResNorm after every step makes those grow without bound; use every_step=False"
        )


def check_epilogue(every_step: bool, activation: str | None, dropout: float) -> None:
    if every_step and (activation is not None or dropout):
        raise ValueError(
            "activation and dropout follow the ResNorm after the last step, so every_step=True "
            "cannot take them; apply graphfuse.dropout(..., activation=...) to the result instead"
        )
