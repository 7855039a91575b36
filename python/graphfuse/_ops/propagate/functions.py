"""The propagations. `graph` is a Graph, a ShardedGraph, or anything that Graph accepts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ... import _checks
from ..._graph.groups import count_graphs
from ..._public import public
from ..norm.kernels import NormOptions
from .calls import apply, graph_for
from .schedule import Schedule, check_pair


@public()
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

    `z`, `h` and the result are [..., N, D]. The other arguments are those of `gcn_plus`.

    >>> h = torch.tensor([[0.0], [4.0]])
    >>> gf.gcn_plus_step(h, h, torch.tensor([[0, 1], [1, 0]]), alpha=1).flatten()
    tensor([1.0000, 3.0000])
    """
    check_pair(z, h)
    schedule = Schedule.gcn_plus(1, alpha, beta, repulsion)
    return apply(z, graph_for(z, graph), schedule, h=h)[0]


@public()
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

    Args:
        h: [..., N, D], as is the result.
        graph: a Graph, or anything that Graph accepts. It gives P and deg.
        alpha: the smoothing weight. At beta = 0 this is APPNP with teleport 1 / (1 + alpha).
        beta, repulsion: one of them: beta in [0, 1/N), or repulsion = beta * N in [0, 1).
        batch, batch_size: as in `resnorm`. N and the column mean are then per graph.

    >>> gf.gcn_plus(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), K=10).shape
    torch.Size([3, 16])
    """
    _checks.features("h", h)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    batch_size = count_graphs(h, batch, batch_size)
    return apply(h, graph_for(h, graph), schedule, batch, batch_size)[0]


@public()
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

    `h` and the result are [..., N, D], and the other arguments are those of the two functions.
    The teleport probability that matches `alpha` is 1 / (1 + alpha). `every_step` saves one matrix
    per step for backward.

    >>> gf.gcn_plus_resnorm(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), K=10).shape
    torch.Size([3, 16])
    """
    _checks.features("h", h)
    options = NormOptions.of(e, gamma, eps, shift)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    batch_size = count_graphs(h, batch, batch_size)
    view = graph_for(h, graph)
    return apply(h, view, schedule, batch, batch_size, norm=options, every_step=every_step)[0]


@public()
def propagate(x: Tensor, graph: Any, coefficients: Sequence[float] = (0.0, 1.0)) -> Tensor:
    """sum_k coefficients[k] * P^k x, where P is the graph's normalised adjacency.

    `x` and the result are [..., N, D]. `graph` is a Graph, or anything that Graph accepts.

    >>> gf.propagate(torch.tensor([[0.0], [4.0]]), torch.tensor([[0, 1], [1, 0]])).flatten()
    tensor([2.0000, 2.0000])
    """
    _checks.features("x", x)
    schedule = Schedule.polynomial(coefficients)
    return apply(x, graph_for(x, graph), schedule)[0]
