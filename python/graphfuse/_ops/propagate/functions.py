"""The propagations. `graph` is a Graph, a ShardedGraph, or anything that Graph accepts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ... import _axes, _fx
from ..._graph.groups import graphs_of
from ..._graph.options import Normalization, SelfLoops
from ..._public import public
from ..dropout.kernels import Epilogue
from ..norm.kernels import NormOptions
from .arguments import filter_of, own_batch, refuses_misplaced_weights
from .calls import Sharded, apply, apply_filter, graph_for
from .schedule import Schedule, check_epilogue, check_pair


@public()
@_fx.leaf
def gcn_plus_step(
    z: Tensor,
    h: Tensor,
    graph: Any,
    *,
    alpha: float = 9.0,
    beta: float = 0.0,
    repulsion: float | None = None,
    node_dim: int = -2,
) -> Tensor:
    """((alpha + beta) P z + beta N (z - column_mean(z)) / deg + h) / (1 + alpha + beta).

    `z`, `h` and the result are [..., N, D]. The other arguments are those of `gcn_plus`.

    >>> h = torch.tensor([[0.0], [4.0]])
    >>> gf.gcn_plus_step(h, h, torch.tensor([[0, 1], [1, 0]]), alpha=1).flatten()
    tensor([1.0000, 3.0000])
    """
    check_pair(z, h)
    rows, start = _axes.as_rows("z", z, node_dim), _axes.as_rows("h", h, node_dim)
    schedule = Schedule.gcn_plus(1, alpha, beta, repulsion)
    graphs = graphs_of(rows, *own_batch(graph, None, None)) if schedule.repels() else (None, 1)
    return _axes.shaped_like(z, apply(rows, graph_for(rows, graph), schedule, *graphs, h=start)[0])


@public()
@_fx.leaf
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
    node_dim: int = -2,
) -> Tensor:
    """K rounds of `gcn_plus_step` from z = h, in memory that does not grow with K.

    Args:
        h: [..., N, D], as is the result.
        graph: a Graph, or anything that Graph accepts. It gives P and deg.
        alpha: the smoothing weight. At beta = 0 this is APPNP with teleport 1 / (1 + alpha).
        beta, repulsion: one of them: beta in [0, 1/N), or repulsion = beta * N in [0, 1).
        batch, batch_size: as in `resnorm`. N and the column mean are then per graph. A PyG Batch
            or a batched DGL graph brings its own.
        node_dim: the axis of the nodes, as in `resnorm`.

    >>> gf.gcn_plus(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), K=10).shape
    torch.Size([3, 16])
    """
    rows = _axes.as_rows("h", h, node_dim)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    if schedule.repels():
        batch, batch_size = own_batch(graph, batch, batch_size)
    graphs = graphs_of(rows, batch, batch_size)
    return _axes.shaped_like(h, apply(rows, graph_for(rows, graph), schedule, *graphs)[0])


@public()
@_fx.leaf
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
    activation: str | None = None,
    dropout: float = 0.0,
    node_dim: int = -2,
) -> Tensor:
    """`gcn_plus` with `resnorm` after the last step, or with `every_step` after each one.

    `h` and the result are [..., N, D], and the other arguments are those of the two functions.
    The teleport probability that matches `alpha` is 1 / (1 + alpha). `every_step` saves one matrix
    per step for backward, and excludes `activation` and `dropout`.

    >>> gf.gcn_plus_resnorm(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), K=10).shape
    torch.Size([3, 16])
    """
    rows = _axes.as_rows("h", h, node_dim)
    options = NormOptions.of(e, gamma, eps, shift)
    schedule = Schedule.gcn_plus(K, alpha, beta, repulsion)
    graphs = graphs_of(rows, *own_batch(graph, batch, batch_size))
    view = graph_for(rows, graph)
    check_epilogue(every_step, activation, dropout)
    epilogue = Epilogue.draw(h, activation, dropout)
    out, _ = apply(
        rows, view, schedule, *graphs, norm=options, every_step=every_step, epilogue=epilogue
    )
    return _axes.shaped_like(h, out)


@public()
@_fx.leaf
@refuses_misplaced_weights
def propagate(
    x: Tensor,
    graph: Any,
    coefficients: Sequence[float] | Tensor = (0.0, 1.0),
    *,
    edge_weight: Tensor | None = None,
    normalization: Normalization = ...,
    self_loops: SelfLoops = ...,
    node_dim: int = -2,
) -> Tensor:
    """sum_k coefficients[k] * P^k x, where P is the graph's normalised adjacency.

    Args:
        x: [..., N, D], as is the result.
        graph: a Graph, or anything that Graph accepts.
        coefficients: K + 1 numbers, or a tensor [K + 1] or [K + 1, D], which may be learnt in
            memory that does not grow with K.
        edge_weight, normalization, self_loops: as in Graph. Where given, they hold over a Graph's
            own, and share its layout.

    >>> gf.propagate(torch.tensor([[0.0], [4.0]]), torch.tensor([[0, 1], [1, 0]])).flatten()
    tensor([2.0000, 2.0000])
    """
    rows = _axes.as_rows("x", x, node_dim)
    edges = graph_for(rows, graph, edge_weight, normalization, self_loops)
    terms = filter_of(rows, coefficients, may_wait=isinstance(edges, Sharded))
    if not isinstance(terms, Tensor):
        return _axes.shaped_like(x, apply(rows, edges, terms)[0])
    if isinstance(edges, Sharded):
        raise ValueError(
            "a ShardedGraph takes K + 1 fixed coefficients, not learnable ones or one per column; "
            "call propagate(z, graph) for each hop, and sum the weighted hops"
        )
    return _axes.shaped_like(x, apply_filter(rows, edges, terms))
