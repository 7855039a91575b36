"""Edge weights that a training loop learns."""

import pytest
import torch

import graphfuse as gf
from support import assert_close, random_edges
from training_cases import E, N, smooth


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("fused_optimiser", [True, False])
def test_learning_edge_weights(x, raw, fused_optimiser, layouts):
    edges = random_edges(N, E)
    graph = edges if raw else gf.Graph(edges, num_nodes=N)
    layer = gf.FusedGCNPlus(2, repulsion=0.1, norm=gf.FusedResNorm(), every_step=True)

    def train(forward):
        weight = torch.nn.Parameter(torch.ones(E, dtype=torch.float64))
        optimizer = torch.optim.Adam([weight], lr=0.05, eps=1e-2, fused=fused_optimiser)
        for _ in range(5):
            optimizer.zero_grad()
            forward(weight).sin().sum().backward()
            optimizer.step()
        return weight - 1

    actual = train(lambda w: layer(x, graph, w) if raw else layer(x, graph.with_weights(w)))
    assert len(layouts) == 1
    assert actual.abs().max() > 0.1
    assert_close(actual, train(lambda w: smooth(gf.reference, x, gf.Graph(edges, w, num_nodes=N))))


def test_a_graph_with_learnable_weights_serves_several_backward_passes(x):
    weight = torch.nn.Parameter(torch.rand(E, dtype=torch.float64) + 0.5)
    graph = gf.Graph(random_edges(N, E), weight, num_nodes=N)
    first, second = (torch.autograd.grad(smooth(gf, x, graph).sum(), weight)[0] for _ in range(2))
    assert torch.equal(first, second)
