"""What a small problem costs the host: launches, torch ops, sorts and waits for the device."""

from functools import partial

import pytest
import torch
import triton_cases  # noqa: F401 (skips or fails without Triton)

import graphfuse as gf
import synthetic
from gpu.tally import Tally, tally
from graphfuse._tools.cli.measure import forward_backward

CORA = synthetic.cora_like()
N = int(CORA.max()) + 1
X = torch.randn(N, 16)
ATTENTION = ["gat", "gatv2", "dot_attention", "edge_softmax"]


def train(call, x=X):
    return tally(partial(forward_backward, call, x, x))


@pytest.mark.parametrize(
    ("call", "launches"),
    [
        (gf.resnorm, 6),
        (lambda x: gf.gcn_plus(x, CORA.clone(), K=10), 20),
        (lambda x: gf.gcn_plus_resnorm(x, CORA.clone(), K=10, every_step=True), 62),
        (lambda x: gf.spmm(CORA.clone(), x, "mean"), 2),
        (lambda x: gf.spmm(CORA.clone(), x, "max"), 2),
        (lambda x: gf.gat(x.view(N, 4, 4), x[:, :4], x[:, 4:8], CORA.clone(), dropout=0.5), 3),
        (lambda x: gf.gatv2(*[x.view(N, 4, 4)] * 2, x[:4, :4], CORA.clone()), 4),
        (lambda x: gf.dot_attention(*[x.view(N, 4, 4)] * 3, CORA.clone()), 4),
        (lambda x: gf.edge_softmax(x[CORA[0]], CORA.clone())[:N], 4),
    ],
    ids=["resnorm", "gcn_plus", "every_step", "spmm mean", "spmm max", *ATTENTION],
)
def test_launches_on_cora(call, launches):
    assert len(train(lambda x: call(x).view_as(x)).launches) == launches


@pytest.mark.parametrize("kind", ["plain", "self loops", "hubs"])
def test_a_fresh_small_graph(kind):
    edges = synthetic.arxiv_like(0.118) if kind == "hubs" else CORA.clone()
    if kind == "self loops":
        edges[1, :50] = edges[0, :50]
    x = torch.randn(int(edges.max()) + 1, 16)
    counted = train(lambda x: gf.gcn_plus(x, edges, K=10), x)
    assert len(counted.launches) == (40 if kind == "hubs" else 20)
    assert len(counted.ops) <= (31 if kind == "hubs" else 30), counted.ops
    assert len(tally(lambda: gf.Graph(edges)).ops) <= 25
    assert (counted.sorts, counted.waits) == (2, 2)


def test_the_transpose_is_left_until_backward():
    assert tally(lambda: gf.gcn_plus(X, gf.Graph(CORA), K=2)).sorts == 1
    assert tally(lambda: gf.spmm(CORA.clone(), X, "mean")).sorts == 1


def test_the_tally_sees_each_kind_of_cost():
    counted = tally(lambda: (X.view(-1).sort().values.sum().item(), X[0].tolist(), X.nonzero()))
    assert counted == Tally([], ["sort", "sum", "nonzero"], 1, 3)
