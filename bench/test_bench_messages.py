"""`aggregate` on the messages of well-known layers, with 8 edge features."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch_geometric.utils import scatter, softmax

import graphfuse as gf
from contenders import dgl_graph
from graphfuse._tools.cli.measure import calls_until_warm
from harness import agreeing_with, cases, on_edge_index, peer, quick, yardstick
from weighing import skip_unless_it_fits

TOPIC = "messages"
WIDTH, FEATURES = 64, 8


def encoded(x_j, e, w):
    return (x_j + F.linear(e, w[0], w[1])).relu()


def gen(x_j, x_i, e, w):
    message = encoded(x_j, e, w) + 1e-7
    return w[2] * message, message


def gated(x_j, x_i, e, w):
    gate = (x_j + x_i + F.linear(e, w[0], w[1])).sigmoid()
    return gate * x_j, gate


def pna(x_j, x_i, e, w):
    message = F.linear(torch.cat([x_i, x_j, e], 1), w[0], w[1])
    return message, message, message, message * message


def mlp(x, w):
    return F.linear(F.linear(x, w[0], w[1]).relu(), w[2], w[3])


def with_deviation(mean, largest, least, square):
    return mean + largest + least + (square - mean * mean).clamp(min=1e-2).sqrt()


ENCODER, LAST = [(WIDTH, FEATURES), (WIDTH,)], [(WIDTH, WIDTH), (WIDTH,)]
OF_ALL = [(WIDTH, 2 * WIDTH + FEATURES), (WIDTH,)]
# The message, its reduction, the shapes of its weights, and what joins several results.
LAYERS = {
    "GINE": (lambda x_j, x_i, e, w: encoded(x_j, e, w), "sum", ENCODER, None),
    "GENConv, softmax": (gen, "softmax", [*ENCODER, (1,)], None),
    "GENConv, max": (lambda x_j, x_i, e, w: encoded(x_j, e, w) + 1e-7, "max", ENCODER, None),
    "summed MLP": (lambda j, i, e, w: mlp(torch.cat([i, j, e], 1), w), "sum", OF_ALL + LAST, None),
    "GatedGCN": (gated, ("sum", "sum"), ENCODER, lambda sums, gates: sums / (gates + 1e-6)),
    "PNA": (pna, ("mean", "max", "min", "mean"), OF_ALL, with_deviation),
    "EdgeConv": (
        lambda x_j, x_i, e, w: mlp(torch.cat([x_i, x_j - x_i], 1), w),
        "max",
        [(WIDTH, 2 * WIDTH), (WIDTH,), *LAST],
        None,
    ),
}


def by_pyg(edge_index, message, reduce, *, source, target, edge):
    (j, i), count = edge_index, len(target)
    found = message(source.index_select(0, j), target.index_select(0, i), edge)
    if reduce == "softmax":
        return scatter(softmax(found[0], i, num_nodes=count) * found[1], i, 0, count)
    if isinstance(reduce, str):
        return scatter(found, i, 0, count, reduce)
    return [scatter(x, i, 0, count, how) for x, how in zip(found, reduce, strict=True)]


def by_dgl(built, message, reduce, *, source, target, edge):
    """The message is torch's, on gathered rows. The reductions are DGL's."""
    ops, (j, i) = pytest.importorskip("dgl").ops, built.edges()
    found = message(source.index_select(0, j), target.index_select(0, i), edge)

    def reduced(x, how):
        out = getattr(ops, f"copy_e_{how}")(built, x)
        return out.nan_to_num(posinf=0, neginf=0) if how in ("max", "min") else out

    if reduce == "softmax":
        return reduced(ops.edge_softmax(built, found[0]) * found[1], "sum")
    return reduced(found, reduce) if isinstance(reduce, str) else list(map(reduced, found, reduce))


def agreeing_mostly(expected):
    """Rounding flips a few of the ReLUs and maxima of a million edges, and their gradients."""

    def check(results):
        for actual, wanted in zip(results, expected, strict=True):
            assert (actual - wanted).abs().median() <= 1e-3 * wanted.abs().mean()

    return check


@cases(
    "graph layer",
    quick("tolokers", "GINE"),
    quick("tolokers", "GENConv, softmax"),
    *(("tolokers", name) for name in list(LAYERS)[2:]),
    ("arxiv", "GINE"),
    ("proteins", "GENConv, softmax"),
)
def test_layer(harness, graph, layer):
    message, reduce, shapes, join = LAYERS[layer]
    x, grad = graph.randn(WIDTH).requires_grad_(), graph.randn(WIDTH)
    edge = torch.randn(graph.num_edges, FEATURES, device=x.device)
    weights = [(torch.randn(s, device=x.device) / s[-1] ** 0.5).requires_grad_() for s in shapes]

    def forward(aggregate, x):
        outs = aggregate(partial(message, w=weights), reduce, source=x, target=x, edge=edge)
        return join(*outs) if join else outs

    def step(function):
        out = function(x)
        return out.detach(), *torch.autograd.grad(out, [x, *weights], grad)

    def run_of(aggregate, prepare, wrap=lambda function: function):
        skip_unless_it_fits(12 * 4 * graph.num_edges * WIDTH, x.device)
        return partial(step, wrap(partial(forward, partial(aggregate, prepare()))))

    ours = partial(step, partial(forward, partial(gf.aggregate, graph.fused)))
    rivals = [
        on_edge_index(partial(run_of, by_pyg, lambda: graph.edge_index)),
        peer("torch.compile", partial(run_of, by_pyg, lambda: graph.edge_index, harness.compile)),
    ]
    if reduce != "max":  # DGL gives a tie's gradient to one edge
        built = partial(dgl_graph, graph.edge_index, graph.num_nodes)
        rivals.append(peer("DGL", partial(run_of, by_dgl, built)))
    case = f"{layer}, {graph.label}"
    harness.compare(TOPIC, case, ours, rivals, check=agreeing_mostly(ours()), weighs=True)


@cases("graph", "arxiv")
def test_weighted_copy(harness, graph):
    x, grad = graph.randn(WIDTH).requires_grad_(), graph.randn(WIDTH)
    weight = torch.rand(graph.num_edges, device=x.device)

    def step(out):
        return out.detach(), *torch.autograd.grad(out, x, grad)

    def ours():
        return step(
            gf.aggregate(graph.fused, lambda x_j, _, w: w[:, None] * x_j, source=x, edge=weight)
        )

    def by_spmm():
        return step(gf.spmm(graph.fused, x, edge_weight=weight))

    rivals, check = [yardstick("`spmm`", by_spmm)], agreeing_with(by_spmm())
    case = f"A weighted copy, {graph.label}"
    harness.compare(TOPIC, case, ours, rivals, check=check, warm_calls=calls_until_warm(WIDTH))
