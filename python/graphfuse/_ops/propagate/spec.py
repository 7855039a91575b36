"""A propagation: which steps it takes, their formula, and what a back end does.

The conventions for kernels are those of norm/spec.py.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._core import checks
from ..._core.backends import Switch
from ..._core.tensors import compute_dtype
from ..._graph.groups import ONE_GROUP, Groups
from ..._graph.structure import Adjacency, Edges
from ..dropout.spec import at_step, factors
from ..norm import spec as resnorm
from ..norm.spec import NormOptions

REPULSION_HINT = "or pass repulsion = beta * N, in [0, 1)"
MAX_STEPS = 1_000_000
Result = tuple[Tensor, Tensor | None]  # a matrix, and its moments if `eps` was given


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
        ones = [1.0] * (check_steps(checks.count("K", K)) + 1)
        if not 0 < (alpha := checks.number("alpha", alpha)) < math.inf:
            raise ValueError(f"alpha must be finite and above 0, got {alpha}")
        if not 0 <= (beta := checks.number("beta", beta)) < 1:
            raise ValueError(f"beta must lie in [0, 1/N), got {beta}; {REPULSION_HINT}")
        if repulsion is not None and beta != 0:
            raise ValueError(f"got beta={beta} and repulsion={repulsion}; pass only one of them")
        repulsion = 0.0 if repulsion is None else checks.number("repulsion", repulsion)
        if not 0 <= repulsion < 1:
            raise ValueError(f"repulsion must lie in [0, 1), got {repulsion}")
        return Schedule(ones, alpha, beta, repulsion, checks.fraction("dropout", dropout))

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
        return Schedule(checked, dropout=checks.fraction("dropout", dropout))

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


def _coefficient(value: float) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError("coefficients get a gradient only as one tensor; torch.stack them")
    return checks.number("coefficients", value)


def check_steps(K: int) -> int:
    if K > MAX_STEPS:
        raise ValueError(f"K, the number of steps, must be at most {MAX_STEPS:,}, got {K:,}")
    return K


ONE_HOP = Schedule([0.0, 1.0])


def formula(
    z: Tensor,
    h: Tensor,
    graph: Edges,
    schedule: Schedule,
    batch: Tensor | None,
    batch_size: int,
    norm: NormOptions | None,
    seed: Tensor | None = None,
) -> Tensor:
    """Z_K of `Schedule`, with `norm` after every step. The mask has the edges, then the loops."""
    storage, num_nodes = z.dtype, z.shape[-2]
    z, h = z.to(compute_dtype(storage)), h.to(compute_dtype(storage))
    source, target, present, entries, degree = _propagation_matrix(graph, num_nodes, z.dtype)

    size: int | Tensor = max(num_nodes, 1)
    if batch is not None:
        size = resnorm.over_graph(z.new_ones(num_nodes, 1), batch, batch_size, "sum")
    alpha = schedule.alpha
    beta = schedule.repulsion / size if schedule.repulsion else schedule.beta

    *gains, start = schedule.coefficients
    z = start * z
    for step, gain in enumerate(reversed(gains)):
        values = entries
        if seed is not None:
            values = entries * factors(entries, schedule.dropout, at_step(seed, step))
        messages = values[:, None] * z.index_select(-2, source).where(present[:, None], 0)
        new = torch.zeros_like(z).scatter_add(-2, target[:, None].expand_as(messages), messages)
        if alpha is not None:
            new = (alpha + beta) * new
        if schedule.repels():
            centered = z - resnorm.over_graph(z, batch, batch_size, "mean")
            new = new + beta * size * centered * _inverse_power(degree, 1.0)[:, None]
        if gain:
            new = new + gain * h
        z = new if alpha is None else new / (1 + alpha + beta)
        if norm is not None:
            z = resnorm.formula(z, batch, batch_size, norm)
    return z.to(storage)


def polynomial(x: Tensor, graph: Edges, coefficients: Tensor) -> Tensor:
    """sum_k coefficients[k] P^k x, for a tensor whose rows broadcast against those of x."""
    wide = x.to(compute_dtype(x.dtype))
    *lower, top = coefficients.unbind()
    z = top * wide
    for row in reversed(lower):
        z = formula(z, z, graph, ONE_HOP, None, 1, None) + row * wide
    return z.to(x.dtype)


def _propagation_matrix(graph: Edges, num_nodes: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The source, target, presence and value of P's entries: E edges, then N loops. And deg."""
    (source, target), (normalization, loops, fill) = graph.pairs.long(), graph.rule
    nodes, edge_ids = (torch.arange(n, device=source.device) for n in (num_nodes, *source.shape))
    is_loop = source == target
    last_loop = torch.full_like(nodes, -1).scatter_reduce(
        0, source, edge_ids.where(is_loop, -1), "amax"
    )
    kept = torch.ones_like(is_loop)
    if loops in ("last", "replace"):
        kept = ~is_loop | (last_loop[source] == edge_ids) if loops == "last" else ~is_loop
    added = last_loop < 0
    if loops not in ("missing", "last"):
        added = nodes < 0 if loops == "none" else nodes >= 0
    present = torch.cat([kept, added])

    weight = torch.ones_like(source) if graph.weight is None else graph.weight
    weight = torch.cat([weight.to(dtype), torch.full_like(nodes, fill, dtype=dtype)])
    weight = weight.where(present, 0)  # selecting would make shapes depend on values
    source, target = torch.cat([source, nodes]), torch.cat([target, nodes])
    degree = weight.new_zeros(num_nodes).scatter_add(0, target, weight)
    if normalization == "sym":
        scale = _inverse_power(degree, 0.5)
        weight = scale[target] * weight * scale[source]
    elif normalization == "rw":
        weight = _inverse_power(degree, 1.0)[target] * weight
    return source, target, present, weight, degree


def _inverse_power(degree: Tensor, power: float) -> Tensor:
    """deg^-power, and 0 with a zero gradient where deg is 0."""
    return (degree.where(degree != 0, 1.0) ** -power).where(degree != 0, 0.0)


class Operator(NamedTuple):
    """M = gain * (diag(row_scale) A diag(col_scale) + diag(diagonal)) + left right^T.

    Only a square M has the last two terms. The rank-one term acts within each group. A zero in
    `diagonal` is no entry at all, so it must not spread a NaN, and it is zero where `col_scale` is.
    """

    adjacency: Adjacency
    transposed: bool  # use A^T; every other field already describes the matrix to apply
    gain: float
    row_scale: Tensor
    col_scale: Tensor
    diagonal: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None
    groups: Groups = ONE_GROUP

    def transpose(self) -> "Operator":
        adjacency, transposed, gain, row, col, diagonal, left, right, groups = self
        return Operator(adjacency, not transposed, gain, col, row, diagonal, right, left, groups)


class Step(NamedTuple):
    """out = M affine(z) + h_gain * h, and what to take from each row of `out` as it is stored."""

    z: Tensor
    out: Tensor  # aliases no input
    affine: Tensor | None = None
    sums: Tensor | None = None  # exactly if M has a rank-one term: `column_sums` of affine(z)
    h: Tensor | None = None
    h_gain: float = 1.0
    eps: float | None = None  # take the moments m and s
    power: float | None = None  # and the centered sums, sum_i (out_i - m_i) / s_i^power
    dot_x: Tensor | None = None  # or take `row_dots` with this matrix,
    dot_moments: Tensor | None = None  # which has these moments


class PropagateKernels(Protocol):
    def step(self, operator: Operator, step: Step) -> tuple[Tensor | None, Tensor | None]:
        """The moments or dots, and the [1, D] centered sums where it suits the back end."""

    def plan(
        self, operator: Operator, coefficients: Sequence[float], eps: float | None, like: Tensor
    ) -> Callable[[Tensor], Result]:
        """x -> sum_k coefficients[k] M^k x, for K >= 1, one group, and x shaped and typed `like`.

        A zero coefficient adds nothing, not even a NaN.
        """

    def column_sums(
        self, x: Tensor, weights: Tensor, groups: Groups, affine: Tensor | None = None
    ) -> Tensor:
        """[G, D] in compute_dtype: sum_i weights_i * affine(x)_i over each group."""

    def edge_dots(self, edges: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
        """[E] in compute_dtype: <at_target[target], at_source[source]> for each edge."""


propagate_kernels: Switch[PropagateKernels] = Switch(__name__)
