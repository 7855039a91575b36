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


def dropout_relu(p):
    return seeded(lambda api, x: api.dropout(x, 0.3, activation="relu")), p.x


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


def _heads(p, *shapes):
    """Random tensors of these shapes, in which C stands for the problem's width."""
    shapes = [[p.x.shape[1] if size == "C" else size for size in shape] for shape in shapes]
    return [torch.randn(shape).to(p.x.dtype) for shape in shapes]


def _attention(p, kind, **options):
    """With loops, so that fewer gradients cancel to nothing. Returned weights become more rows."""
    edges = torch.cat([p.graph._edges, torch.arange(len(p.x)).expand(2, -1)], 1)

    def call(api, a, b, c, attr=None, proj=None):
        out = getattr(api, kind)(a, b, c, edges, edge_attr=attr, edge_proj=proj, **options)
        if not options.get("return_weights"):
            return out
        return torch.cat([out[0], out[1][..., None].expand(-1, -1, p.x.shape[1])])

    return seeded(call), len(p.x), edges.shape[1]


def gat(p):
    call, N, _ = _attention(p, "gat", dropout=0.3)
    return call, *_heads(p, (N, 4, "C"), (N, 4), (N, 4))


def gat_with_learnt_features(p):
    """A target's score has no gradient where its edges share a slope, so each is its own row."""
    call, N, E = _attention(p, "gat", edge_dropout=0.2, return_weights=True)
    inputs = _heads(p, (N, 3, "C"), (N, 3), (N, 3, 1), (E, 17), (17, 3))
    return lambda api, a, b, c, *term: call(api, a, b, c[..., 0], *term), *inputs


def gatv2_with_features(p):
    call, N, E = _attention(p, "gatv2", dropout=0.3, edge_dropout=0.2)
    *nodes, att, attr, proj = _heads(p, (N, 2, "C"), (N, 2, "C"), (2, "C"), (E, 3), (3, 2, "C"))
    return lambda api, *x: call(api, *x[:3], attr, x[3]), *nodes, att / 8, proj


def dot_with_learnt_features(p):
    call, N, E = _attention(p, "dot_attention")
    return call, *_heads(p, *[(N, 1, "C")] * 3, (E, 2), (2, 1, "C"))


def edge_softmax(p):
    graph = gf.Graph(p.graph._edges, num_nodes=len(p.x))  # which names no normalisation
    return lambda api, x: api.edge_softmax(x, graph), *_heads(p, (len(p.weight), "C"))


def edge_dropout(p):
    """The reference has no dropout, but the torch back end draws the same masks."""

    def call(api, x):
        torch.manual_seed(1)
        with gf.use_backend("triton" if api is gf else "torch"):
            return gf.FusedGCNPlus(2, dropout=0.3)(x, p.graph)

    return call, p.x
