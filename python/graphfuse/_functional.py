"""The public functions. `graph` is a Graph, a ShardedGraph, or anything that Graph accepts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import _calls, _checks
from ._algorithms.recurrence import Schedule


def node_stats(x: Tensor, *, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    """Each node's mean and NStd = sqrt(biased variance + eps) over its features, as [..., N]."""
    _checks.features("x", x)
    return _calls.node_stats(x, _checks.non_negative("eps", eps))


def resnorm(
    x: Tensor,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    *,
    e: float = 0.1,
    gamma: float = 0.5,
    eps: float = 1e-5,
    shift: bool = True,
) -> Tensor:
    """y_i = (x_i - (1 - s_i / max(s)) * m_i) * avg(s)^gamma / s_i^(e + gamma).

    m and s are those of `node_stats`. max and avg run over the nodes of one graph: per `batch` id
    and per leading index. `shift=False` drops the term in m.
    """
    _checks.features("x", x)
    options = _checks.norm_options(e, gamma, eps, shift)
    return _calls.resnorm(x, options, batch, _checks.batch_count(x, batch, batch_size))[0]


def gcn_plus_step(
    z: Tensor,
    h: Tensor,
    graph: Any,
    *,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
) -> Tensor:
    """((alpha + beta) P z + beta N (z - column_mean(z)) / deg + h) / (1 + alpha + beta).

    `alpha` is the smoothing weight: at beta = 0 this is APPNP's step with teleport probability
    1 / (1 + alpha). `repulsion` = beta * N, in [0, 1), sets beta without knowing N.
    """
    _checks.step_features(z, h)
    schedule = Schedule.gcn_plus(1, alpha, beta, repulsion)
    return _calls.iterate(z, _calls.graph_for(z, graph), schedule, h=h)[0]


def gcn_plus(
    h: Tensor,
    graph: Any,
    *,
    K: int,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """K rounds of `gcn_plus_step` from z = h, in memory that does not grow with K.

    At beta = 0 this is APPNP with teleport probability 1 / (1 + alpha). With `batch`, N and the
    column mean are per graph.
    """
    _checks.features("h", h)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    batch_size = _checks.batch_count(h, batch, batch_size)
    return _calls.iterate(h, _calls.graph_for(h, graph), schedule, batch, batch_size)[0]


def gcn_plus_resnorm(
    h: Tensor,
    graph: Any,
    *,
    K: int,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    e: float = 0.1,
    gamma: float = 0.5,
    eps: float = 1e-5,
    shift: bool = True,
    every_step: bool = False,
) -> Tensor:
    """`gcn_plus` with `resnorm` after the last step, or with `every_step` after each one.

    The teleport probability that matches `alpha` is 1 / (1 + alpha). `every_step` saves one matrix
    per step for backward.
    """
    _checks.features("h", h)
    options = _checks.norm_options(e, gamma, eps, shift)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    batch_size = _checks.batch_count(h, batch, batch_size)
    view = _calls.graph_for(h, graph)
    if every_step:
        return _calls.iterate(h, view, schedule, batch, batch_size, every_step=options)[0]
    return _calls.iterate_resnorm(h, view, schedule, options, batch, batch_size)[0]


def propagate(x: Tensor, graph: Any, coefficients: Sequence[float] = (0.0, 1.0)) -> Tensor:
    """sum_k coefficients[k] * P^k x, where P is the graph's normalised adjacency."""
    _checks.features("x", x)
    schedule = Schedule.polynomial(coefficients)
    return _calls.iterate(x, _calls.graph_for(x, graph), schedule)[0]
