"""Public calls on a small graph with hubs, written once for graphfuse and for its reference."""

from typing import NamedTuple

import torch

import graphfuse as gf
from support import features, random_edges, seeded

GRAPHS_IN_BATCH = 4


class Problem(NamedTuple):
    x: torch.Tensor
    graph: gf.Graph
    weight: torch.Tensor
    batch: torch.Tensor


def problem(width, dtype, num_nodes=601, normalization="sym"):
    """One node hears from every other, and one speaks to every other. Graph 1 is empty."""
    others = torch.arange(num_nodes - 1)
    into_hub = torch.stack([others, torch.full_like(others, 7)])
    out_of_hub = torch.stack([torch.full_like(others, 300), others])
    edges = torch.cat([random_edges(num_nodes, 3 * num_nodes), into_hub, out_of_hub], 1)
    weight = 0.5 + torch.rand(edges.shape[1], dtype=torch.promote_types(dtype, torch.float32))
    batch = torch.tensor([0, 2, 3])[torch.randint(3, (num_nodes,))]
    x = features(num_nodes, width, dtype=dtype)
    graph = gf.Graph(edges, num_nodes=num_nodes, normalization=normalization)
    return Problem(x, graph, weight, batch)


def _batched(p):
    return {"batch": p.batch, "batch_size": GRAPHS_IN_BATCH}


# Each gives a function of (api, *inputs), and the inputs in which to differentiate it.


def node_stats(p):
    return lambda api, x: torch.stack(api.node_stats(x)), p.x


def resnorm(p):
    return lambda api, x: api.resnorm(x), p.x


def resnorm_unshifted_batch(p):
    return lambda api, x: api.resnorm(x, shift=False, e=0.3, **_batched(p)), p.x


def whole_line(p):
    return seeded(lambda api, x: api.resnorm(x, activation="relu", dropout=0.3)), p.x


def resnorm_gelu(p):
    return seeded(lambda api, x: api.resnorm(x, activation="gelu", dropout=0.3)), p.x


def dropout_elu(p):
    return seeded(lambda api, x: api.dropout(x, 0.3, activation="elu")), p.x


def dropout_leaky(p):
    return seeded(lambda api, x: api.dropout(x, 0.3, activation="leaky_relu")), p.x


def gcn_plus(p):
    return lambda api, x: api.gcn_plus(x, p.graph, K=3), p.x


def repulsion(p):
    return lambda api, x: api.gcn_plus(x, p.graph, K=2, repulsion=0.5), p.x


def learnable_weights(p):
    return lambda api, x, w: api.gcn_plus(x, p.graph.with_weights(w), K=2), p.x, p.weight


def last_step(p):
    return lambda api, x: api.gcn_plus_resnorm(x, p.graph, K=2), p.x


def every_step(p):
    return lambda api, x: api.gcn_plus_resnorm(x, p.graph, K=2, every_step=True), p.x


def every_step_repulsion(p):
    options = {"K": 2, "every_step": True, "repulsion": 0.5}
    return lambda api, x: api.gcn_plus_resnorm(x, p.graph, **options), p.x


def every_step_repulsion_batch(p):
    options = {"K": 2, "every_step": True, "repulsion": 0.5, **_batched(p)}
    return lambda api, x: api.gcn_plus_resnorm(x, p.graph, **options), p.x


def _spmm(p, reduce):
    """On multiples of 1/4, whose products tie in every dtype alike."""
    x, edges = (p.x * 4).round() / 4, p.graph._edges.clone()
    return lambda api, x, w=None: api.spmm(edges, x, reduce, edge_weight=w), x


def spmm_mean(p):
    return _spmm(p, "mean")


def spmm_min_by_head(p):
    call, x = _spmm(p, "min")
    return call, torch.stack([x, -x], 1), torch.randint(-4, 5, (len(p.weight), 2)) / 4


def edge_dropout(p):
    """The reference has no dropout, but the torch back end draws the same masks."""

    def call(api, x):
        torch.manual_seed(1)
        with gf.use_backend("triton" if api is gf else "torch"):
            return gf.FusedGCNPlus(2, dropout=0.3)(x, p.graph)

    return call, p.x
