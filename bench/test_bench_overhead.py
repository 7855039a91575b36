"""What a call costs beyond its kernels."""

from functools import partial

import torch

import graphfuse as gf
from graphfuse._tools.cli.measure import calls_until_warm, forward_backward
from harness import agreeing_with, cases, quick, yardstick


@cases("name", quick("gcn_plus"), quick("resnorm"))
def test_overhead(harness, name):
    x, grad = torch.randn(2, 32, 8, device=harness.device)
    graph = gf.Graph(torch.randint(32, (2, 100), device=harness.device), num_nodes=32)
    options = {"graph": graph, "K": 2} if name == "gcn_plus" else {}
    x.requires_grad_()

    def run_of(call):
        return lambda: torch.autograd.grad(call(x), x, grad)

    ours, reference = (run_of(partial(getattr(of, name), **options)) for of in (gf, gf.reference))
    case = f"`{name}`, 32 x 8{', K = 2, on a built Graph' if options else ''}"
    rivals = [yardstick("`x * 2`", run_of(lambda x: x * 2))]
    harness.compare("overhead", case, ours, rivals, check=agreeing_with(reference()))


@cases("graph width", ("arxiv", 16), ("arxiv", 64), ("arxiv", 256))
def test_comparing_a_raw_graph(harness, graph, width):
    x, grad = graph.randn(width), graph.randn(width)
    raw, built = (
        partial(forward_backward, partial(gf.propagate, graph=given), x, grad)
        for given in (graph.edge_index, graph.fused)
    )
    warm_calls = calls_until_warm(width)
    for _ in range(warm_calls):
        expected = built()
    case = f"`propagate` on a raw `edge_index`, {graph.label}, D = {width}"
    rivals, check = [yardstick("on a built Graph", built)], agreeing_with(expected)
    harness.compare("overhead", case, raw, rivals, check=check, warm_calls=warm_calls)
