"""Edge weights that a training loop learns."""

import pytest
import torch

import graphfuse as gf
from support import assert_close, random_edges
from training_cases import E, N, smooth


@pytest.mark.filterwarnings("error:.*with_weights")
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


def adam(weight, **options):
    return torch.optim.Adam([weight], lr=0.1, **options).step


MOVES = {
    "optimiser": adam,
    "fused optimiser": lambda weight: adam(weight, fused=True),
    "through data": lambda weight: lambda: weight.data.sub_(weight.grad.sign(), alpha=0.1),
}
BUILDS = {
    "constructor": lambda edges, w: gf.Graph(edges, w, num_nodes=N),
    "with_weights": lambda edges, w: gf.Graph(edges, num_nodes=N).with_weights(w),
    "derived": lambda edges, w: gf.Graph(edges, (w + 1).view(-1).float(), num_nodes=N),
    "matrix": lambda edges, w: gf.Graph(
        torch.sparse_coo_tensor(edges, w, (N, N), check_invariants=True)
    ),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_graph_whose_parameter_has_moved_warns_once(x, move, build, recwarn):
    weight = torch.nn.Parameter(1 + torch.rand(E, dtype=x.dtype))
    graph, step, counts = build(random_edges(N, E), weight), move(weight), []
    for turn in range(4):
        gf.propagate(x, graph).square().sum().backward(retain_graph=True)
        counts.append(sum("with_weights" in str(warning.message) for warning in recwarn))
        if turn:  # the first two only add up gradients
            step()
    assert counts == [0, 0, 1, 1]


@pytest.mark.gpu
def test_a_gpu_tells_of_a_fused_optimisers_step_in_a_later_call(x):
    weight = torch.nn.Parameter(1 + torch.rand(E, device="cuda"))
    graph, step = gf.Graph(random_edges(N, E).cuda(), weight, num_nodes=N), adam(weight, fused=True)

    def train():
        for _ in range(5):
            gf.propagate(x.cuda(), graph).square().sum().backward()
            step()
            torch.cuda.synchronize()

    with pytest.warns(UserWarning, match="with_weights"):
        train()
