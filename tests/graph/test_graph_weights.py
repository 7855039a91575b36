"""Edge weights that a training loop learns."""

import copy
import io
import pickle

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
}
CALLS = {
    "propagate": lambda api, x, graph, **weight: api.propagate(x, graph, **weight),
    "spmm": lambda api, x, graph, **weight: api.spmm(graph, x, **weight),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_graph_follows_its_parameter(x, move, build, call, layouts):
    edges, weight = random_edges(N, E), torch.nn.Parameter(1 + torch.rand(E, dtype=x.dtype))
    graph, step = build(edges, weight), move(weight)
    for _ in range(3):
        out, expected = call(gf, x, graph), call(gf.reference, x, edges, edge_weight=weight)
        assert_close(out, expected)
        (weight.grad,) = torch.autograd.grad(out.square().sum(), weight)
        assert_close(weight.grad, *torch.autograd.grad(expected.square().sum(), weight))
        step()
    assert len(layouts) == 1


class Learner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(1 + torch.rand(E))
        self.graph = gf.Graph(random_edges(N, E), self.weight, num_nodes=N)

    def forward(self, x):
        return gf.spmm(self.graph, x)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_of_a_model_learns_its_own_weights(x, clone):
    model = Learner()
    twin = clone(model).double()
    with torch.no_grad():
        twin.weight.mul_(2)
    assert_close(twin(x), 2 * model(x))
    twin(x).sum().backward()
    assert twin.weight.grad.any()
    assert model.weight.grad is None


@pytest.mark.parametrize(
    "build",
    [
        lambda edges, w: gf.Graph(edges, w.sigmoid()),
        lambda edges, w: gf.Graph(torch.sparse_coo_tensor(edges, w, (N, N), check_invariants=True)),
    ],
)
def test_other_weights_that_need_a_gradient_are_refused(build):
    with pytest.raises(ValueError, match="with_weights"):
        build(random_edges(N, E), torch.nn.Parameter(torch.rand(E)))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_weight_that_is_not_finite_spreads(device, bad, build):
    edges, weight = torch.tensor([[0, 2], [1, 3]]), torch.tensor([bad, 1.0])
    out = gf.propagate(torch.ones(N, 2, device=device), build(edges.to(device), weight.to(device)))
    assert out.isnan().all(1).nonzero().tolist() == [[1]]


def test_weights_in_dgls_shape(x):
    edges, weight = random_edges(N, E), torch.rand(E, dtype=x.dtype)
    expected = gf.spmm(edges, x, edge_weight=weight)
    for build in BUILDS.values():
        assert torch.equal(gf.spmm(build(edges, weight[:, None]), x), expected)
    assert torch.equal(gf.spmm(edges, x, edge_weight=weight[:, None]), expected)
    by_head = gf.spmm(edges, torch.stack([x, x], 1), edge_weight=weight.repeat(2, 1).T[..., None])
    assert_close(by_head[:, 1], expected)


def test_a_view_of_a_parameter_is_not_copied_loose():
    weight = torch.nn.Parameter(torch.ones(2, 1))
    graph = gf.Graph(torch.tensor([[0, 1], [1, 0]])).with_weights(weight.view(-1))
    with pytest.raises(RuntimeError, match="the Parameter itself"):
        copy.deepcopy(graph)


def test_a_frozen_parameter_in_a_data_is_held():
    data = pytest.importorskip("torch_geometric.data")
    weight = torch.nn.Parameter(torch.ones(1, 1), requires_grad=False)
    graph = gf.Graph(
        data.Data(edge_index=torch.zeros(2, 1).long(), edge_weight=weight, num_nodes=1)
    )
    weight.data.fill_(5)
    assert gf.spmm(graph, torch.ones(1, 1)) == 5


def test_a_trace_on_weights_of_one_heeds_later_weights(x):
    def run(x, edges, weight):
        return gf.propagate(x, gf.Graph(edges, weight, num_nodes=N))

    edges, weight = random_edges(N, E), torch.rand(E, dtype=x.dtype)
    traced = torch.jit.trace(run, (x, edges, torch.ones_like(weight)))
    assert_close(traced(x, edges, weight), run(x, edges, weight))


def test_a_trace_refuses_to_freeze_the_count_of_nodes(x):
    def run(x, edges):
        return gf.propagate(x, gf.Graph(edges, num_nodes=x.shape[0]))

    with pytest.raises(RuntimeError, match="would freeze num_nodes"):
        torch.jit.trace(run, (x, random_edges(N, E)))


def test_an_export_follows_a_held_parameter_or_refuses(x):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.rand(E, dtype=x.dtype))
            self.graph = gf.Graph(edges, self.weight, num_nodes=N)

        def forward(self, x, names_it=False):
            return gf.propagate(x, self.graph.with_weights(self.weight) if names_it else self.graph)

    edges = random_edges(N, E)
    with pytest.raises(RuntimeError, match="would make a constant"):
        torch.export.export(Model(), (x,), strict=False)
    program, other = torch.export.export(Model(), (x, True), strict=False).module(), Model()
    program.load_state_dict(other.state_dict(), strict=False)
    assert_close(program(x, True), other(x))
