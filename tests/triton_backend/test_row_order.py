"""The order in which a large graph's rows are visited, judged in a model of the card."""

import pytest
import torch
import triton_cases  # noqa: F401 (skips or fails without Triton)

import graphfuse as gf
import synthetic
from gpu.l2_model import Gather, mesh, small_graphs
from gpu.tally import tally

pytestmark = pytest.mark.slow


def launches_of(edges, *shapes):
    """For each (width, dtype), the launches of one step."""
    graph = []
    tally(lambda: graph.append(gf.Graph(edges)))
    for width, dtype in shapes:
        x = torch.empty(graph[0].num_nodes, width, dtype=dtype)
        yield width, tally(lambda x=x: gf.propagate(x, graph[0])).launches


@pytest.mark.parametrize("generate", [synthetic.arxiv_like, synthetic.web_like])
def test_work_is_even_on_long_tailed_graphs(generate):
    edges = generate()
    shapes = [(w, t) for w in (7, 40, 47, 112, 256, 1433) for t in (torch.float32, torch.bfloat16)]
    for width, launches in launches_of(edges, *shapes):
        gathers = [Gather(*launch) for launch in launches]
        work = [gather.program_edges() for gather in gathers]
        assert sum(programs.sum() for programs in work) == edges.shape[1]
        assert all(programs.max() <= 4 * programs.mean() for programs in work)
        (_, slabs), arguments = launches[-1]
        lanes = sum(gather.slots() for gather in gathers) * slabs * arguments["COLUMNS"]
        assert edges.shape[1] * width >= 0.5 * lanes


@pytest.mark.parametrize("edges", [lambda: small_graphs(10_000), lambda: mesh(200_000)])
def test_a_graph_that_is_local_as_numbered_is_read_about_once(edges):
    ((_, launches),) = launches_of(edges(), (256, torch.float32))
    step = Gather(*launches[-1])
    assert launches[-1].arguments["order"] is not None
    assert 1 <= step.reads_of_z() <= 1.2


def test_the_model_sees_a_graph_that_is_not():
    edges = small_graphs(10_000)
    ((_, launches),) = launches_of(torch.randperm(300_000)[edges], (256, torch.float32))
    assert Gather(*launches[-1]).reads_of_z() > 2


def test_a_symmetric_graph_is_laid_out_once():
    edges, x = synthetic.arxiv_like(0.5), torch.empty(84_672, 1, requires_grad=True)
    launches = tally(lambda: gf.propagate(x, edges).backward(x)).launches
    assert launches[1].arguments["neighbours"] is launches[3].arguments["neighbours"]
