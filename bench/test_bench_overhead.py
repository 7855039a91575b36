"""What a call costs when the work is next to none, in units of `x * 2`, forward and backward."""

import statistics
import time
from functools import partial

import pytest
import torch

import graphfuse as gf
from report import OURS

PAIRS, CALLS = 101, 50


def seconds(call, x, grad):
    start = time.perf_counter()
    for _ in range(CALLS):
        torch.autograd.grad(call(x), x, grad)
    return time.perf_counter() - start


@pytest.mark.parametrize("name", ["gcn_plus, K = 2", "resnorm"])
def test_overhead(benchmark, graphs, name):
    x, grad = torch.randn(32, 8, requires_grad=True), torch.randn(32, 8)
    graph = gf.Graph(torch.randint(32, (2, 100)), num_nodes=32)
    call = gf.resnorm if name == "resnorm" else partial(gf.gcn_plus, graph=graph, K=2)
    ratios = []

    def pair():
        ratios.append(seconds(call, x, grad) / seconds(lambda x: x * 2, x, grad))

    benchmark.group = f"Overhead of {name}, 32 x 8"
    benchmark.pedantic(pair, rounds=2 if graphs.quick else PAIRS)
    benchmark.extra_info.update(contender=OURS, units=statistics.median(ratios))
