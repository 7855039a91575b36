"""gat, gatv2 and dot_attention, with self loops added."""

from functools import partial

import pytest
import torch
from torch_geometric.utils import add_self_loops

import graphfuse as gf
from attention_peers import by_dgl, by_pyg
from contenders import dgl_graph
from graphfuse._tools.cli.measure import calls_until_warm, forward_backward
from harness import agreeing_with, cases, on_edge_index, peer, quick, yardstick
from weighing import skip_unless_it_fits

TOPIC = "attention"
HEADS, WIDTH = 4, 32


def out_and_gradients(call, inputs, grad):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = call(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


class Problem:
    def __init__(self, harness, graph, name):
        self.harness, self.graph, self.name = harness, graph, name
        self.edges = add_self_loops(graph.edge_index, num_nodes=graph.num_nodes)[0]
        self.built = gf.Graph(self.edges, num_nodes=graph.num_nodes)
        self.inputs, self.grad = self.draw(WIDTH)

    def draw(self, width, heads=HEADS):
        rows, scores = partial(self.graph.randn, heads, width), partial(self.graph.randn, heads)
        if self.name == "gat":
            return (rows(), scores(), scores()), rows()
        third = rows()[0] * width**-0.5 if self.name == "gatv2" else rows()
        return (rows(), rows(), third), rows()

    def call(self, **options):
        return partial(getattr(gf, self.name), graph=self.built, **options)

    def run_of(self, call):
        return partial(out_and_gradients, call, self.inputs, self.grad)

    def check_on_a_sample(self, inputs, grad, dropout=0.0):
        """For a case without peers. Gives a few targets a gradient, and keeps only their edges.

        Returns the check of a whole run, which must repeat those targets' rows.
        """
        targets = torch.randperm(len(grad), device=grad.device)[:256]
        chosen, kept = torch.isin(self.edges[1], targets), None
        grad = torch.zeros_like(grad).index_copy_(0, targets, grad[targets])
        if dropout:
            weights = seeded(self.call(dropout=dropout, return_weights=True))(*inputs)[1]
            assert abs((weights == 0).float().mean() - dropout) < 0.02
            kept = (weights[chosen] != 0) / (1 - dropout)
        exact = partial(by_pyg, self.name, self.edges[:, chosen], kept=kept)
        out, *gradients = out_and_gradients(exact, [x.double() for x in inputs], grad.double())
        ours = out_and_gradients(seeded(self.call(dropout=dropout)), inputs, grad)
        agreeing_with(gradients)(ours[1:])
        check = agreeing_with([out[targets]])
        return lambda results: check([results[0][targets]])

    def compare(self, ours, rivals, note="", warm_calls=None, **facts):
        warm_calls = calls_until_warm(HEADS * WIDTH) if warm_calls is None else warm_calls
        case = f"`{self.name}`, {self.graph.label}{note}"
        self.harness.compare(TOPIC, case, ours, rivals, warm_calls=warm_calls, **facts)


def seeded(call):
    """So that every call draws the same mask."""
    return lambda *inputs: (torch.manual_seed(0), call(*inputs))[1]


@cases(
    "graph name",
    ("ddi", "gat"),
    ("ddi", "gatv2"),
    ("ddi", "dot_attention"),
    quick("arxiv", "gat"),
    ("arxiv", "gatv2"),
    ("arxiv", "dot_attention"),
)
def test_attention(harness, graph, name):
    problem = Problem(harness, graph, name)

    def prepared(build, edges, message_tensors):
        skip_unless_it_fits(message_tensors * graph.num_edges * HEADS * WIDTH * 4, harness.device)
        return problem.run_of(partial(build, name, edges()))

    built = partial(dgl_graph, problem.edges, graph.num_nodes)
    rivals = [
        peer("DGL", partial(prepared, by_dgl, built, 4 * (name == "gatv2"))),
        on_edge_index(partial(prepared, by_pyg, lambda: problem.edges, 7)),
    ]
    problem.compare(problem.run_of(problem.call()), rivals, charted=True, weighs=True)


@pytest.mark.parametrize("option", ["dropout", "width"])
@cases("graph name", ("ddi", "gat"), *(("arxiv", n) for n in ("gat", "gatv2", "dot_attention")))
def test_cost_of_an_option(harness, graph, name, option):
    problem = Problem(harness, graph, name)
    plain = problem.run_of(problem.call())
    if option == "dropout":
        ours, note = problem.run_of(seeded(problem.call(dropout=0.3))), ", dropout of 0.3"
        rival = yardstick("graphfuse without dropout", plain)
        check = problem.check_on_a_sample(problem.inputs, problem.grad, dropout=0.3)
    else:
        inputs, grad = problem.draw(50)
        ours, note = partial(out_and_gradients, problem.call(), inputs, grad), ", heads of 50"
        rival = yardstick(f"graphfuse on heads of {WIDTH}, per feature", plain, 50 / WIDTH)
        check = problem.check_on_a_sample(inputs, grad)
    problem.compare(ours, [rival], note, check=check)


@cases(
    "graph name heads", *(("physics", name, h) for name in ("gat", "gatv2") for h in (8, 16, 64))
)
def test_many_heads(harness, graph, name, heads):
    problem = Problem(harness, graph, name)
    many, one = (problem.draw(64 // count, count) for count in (heads, 1))
    ours, as_one = (partial(out_and_gradients, problem.call(), *given) for given in (many, one))
    rival, note = (
        yardstick("graphfuse on one head of 64", as_one),
        f", {heads} heads of {64 // heads}",
    )
    problem.compare(ours, [rival], note, 1, check=problem.check_on_a_sample(*many))


@cases("graph name", ("star", "gat"), ("star", "gatv2"))
def test_a_hub_is_shared_between_threads(harness, graph, name):
    if harness.on_triton:
        pytest.skip("is about the CPU's threads")
    problem, threads = Problem(harness, graph, name), torch.get_num_threads()
    inputs, grad = problem.draw(WIDTH, 1)
    ours = partial(out_and_gradients, problem.call(), inputs, grad)

    def on_one_thread():
        torch.set_num_threads(1)
        try:
            return ours()
        finally:
            torch.set_num_threads(threads)

    rivals = [yardstick("graphfuse on one thread", on_one_thread)]
    problem.compare(ours, rivals, ", one head", 1, check=agreeing_with(on_one_thread()))


@cases("graph", "proteins")
def test_dense_graph(harness, graph):
    """No peer: PyG needs 40 GB for each message tensor, and DGL about a minute."""
    problem = Problem(harness, graph, "gat")
    x, grad = problem.inputs[0].flatten(1), problem.grad.flatten(1)
    propagate = partial(forward_backward, partial(gf.propagate, graph=graph.fused), x, grad)
    propagate()
    check = problem.check_on_a_sample(problem.inputs, problem.grad)
    rivals = [yardstick("`gf.propagate` at the same width", propagate)]
    ours = problem.run_of(problem.call())
    problem.compare(ours, rivals, warm_calls=0, check=check, weighs=True)
