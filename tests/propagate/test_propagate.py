"""propagate, gcn_plus and their kin against the reference."""

from itertools import product

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import graphfuse as gf
from support import DTYPES, assert_close, check_against_reference, features, random_edges

N, E = 40, 160

CALLS = {
    "propagate": lambda api, x, g, **_: api.propagate(x, g, (0.5, 0.0, -1.5, 2.0)),
    "step": lambda api, x, g, **kw: api.gcn_plus_step(x, x.flip(-1), g, **kw),
    "gcn_plus": lambda api, x, g, **kw: api.gcn_plus(x, g, K=3, **kw),
    "last_step": lambda api, x, g, **kw: api.gcn_plus_resnorm(x, g, K=3, **kw),
    "every_step": lambda api, x, g, **kw: api.gcn_plus_resnorm(x, g, K=3, every_step=True, **kw),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def make_graph(device, weighted=False, **options):
    weight = 1 + torch.rand(E, device=device) if weighted else None
    return gf.Graph(random_edges(N, E, device=device), weight, num_nodes=N, **options)


@each_call
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(device, call, dtype):
    graph, x = make_graph(device), features(N, 21, dtype=dtype, device=device)
    check_against_reference(lambda api, x: call(api, x, graph), x)


@each_call
@pytest.mark.parametrize("normalization", ["sym", "rw"])
@pytest.mark.parametrize(("weighted", "self_loops"), [(False, False), (True, True)])
def test_repulsion(device, call, normalization, weighted, self_loops):
    graph = make_graph(device, weighted, normalization=normalization, self_loops=self_loops)
    x = features(N, 9, device=device)
    check_against_reference(lambda api, x: call(api, x, graph, alpha=2.0, repulsion=0.8), x)


@each_call
def test_signed_weights_without_normalization(device, call):
    weight = 0.3 * torch.randn(E, device=device)
    graph = gf.Graph(random_edges(N, E, device=device), weight, num_nodes=N, normalization=None)
    check_against_reference(lambda api, x: call(api, x, graph), features(N, 8, device=device))


@each_call
def test_leading_dimensions(device, call):
    graph, x = make_graph(device), features(2, 1, N, 5, device=device)
    check_against_reference(lambda api, x: call(api, x, graph, beta=0.5 / N), x)


@each_call
@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_weight_gradient(device, call, normalization):
    graph = make_graph(device, normalization=normalization)
    options = {"repulsion": 0.4} if normalization else {}
    x, weight = features(N, 6, device=device), 0.5 + torch.rand(E, device=device)
    check_against_reference(
        lambda api, x, w: call(api, x, graph.with_weights(w), **options), x, weight
    )


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_32_steps_stay_within_tolerance(device, every_step, dtype):
    graph, x = make_graph(device), features(N, 16, dtype=dtype, device=device)
    check_against_reference(
        lambda api, x: api.gcn_plus_resnorm(x, graph, K=32, every_step=every_step), x
    )


@pytest.mark.parametrize("name", ["gcn_plus", "last_step", "every_step"])
@pytest.mark.parametrize("push", [{}, {"beta": 0.02}, {"repulsion": 0.7}], ids=str)
def test_batch_equals_each_graph_alone(device, name, push):
    sizes, call = (17, 1, 22), CALLS[name]
    place = torch.randperm(N, device=device).split(sizes)
    edges = [random_edges(n, 3 * n, device=device) for n in sizes]
    batch = torch.empty(N, dtype=torch.int64, device=device)
    for graph_id, nodes in zip((0, 2, 3), place, strict=True):
        batch[nodes] = graph_id
    union = torch.cat([nodes[own] for nodes, own in zip(place, edges, strict=True)], 1)
    graph, x = gf.Graph(union, num_nodes=N), features(N, 7, device=device)

    together = call(gf, x, graph, batch=batch, batch_size=5, **push)
    for nodes, own in zip(place, edges, strict=True):
        assert_close(together[nodes], call(gf.reference, x[nodes].double(), own, **push))
    weight = 1 + torch.rand(union.shape[1], device=device)
    check_against_reference(lambda api, x: call(api, x, graph, batch=batch, **push), x)
    check_against_reference(
        lambda api, x, w: call(api, x, graph.with_weights(w), batch=batch, **push), x, weight
    )


@each_call
@pytest.mark.parametrize(
    ("backend", "check"),
    # Triton's second derivatives are compared with the reference's in every_op/, which is quicker.
    [("triton", gradcheck), *product(["cpp", "torch"], [gradcheck, gradgradcheck])],
    indirect=["backend"],
)
def test_derivatives_match_finite_differences(device, call, check):
    graph = gf.Graph(random_edges(6, 14, device=device), num_nodes=6)
    x = features(6, 3, dtype=torch.float64, device=device).requires_grad_()
    weight = (1 + torch.rand(14, dtype=torch.float64, device=device)).requires_grad_()
    assert check(lambda x: call(gf, x, graph, repulsion=0.5), x, fast_mode=True)
    assert check(
        lambda x, w: call(gf, x, graph.with_weights(w), repulsion=0.5), (x, weight), fast_mode=True
    )


def test_limit_minimises_the_objective(cpp):
    """|Z - H|^2 weighted by degree, + alpha tr(Z' L Z) - beta tr(Z' L_complement Z)."""
    alpha, beta = 3.0, 0.6 / N
    links = (torch.rand(N, N) < 0.1).triu(1)
    links = (links | links.T).double()
    others = 1 - links - torch.eye(N)
    degree = torch.diag(links.sum(1) + 1)
    laplacian, complement = (torch.diag(m.sum(1)) - m for m in (links, others))
    h = features(N, 4, dtype=torch.float64)
    minimiser = torch.linalg.solve(degree + alpha * laplacian - beta * complement, degree @ h)
    graph = gf.Graph(links.to_sparse(), normalization="rw")
    assert_close(gf.gcn_plus(h, graph, K=600, alpha=alpha, beta=beta), minimiser)


def test_beta_zero_is_appnp(device):
    appnp = pytest.importorskip("torch_geometric.nn").APPNP(K=10, alpha=0.1)
    edges = random_edges(N, E, device=device).unique(dim=1)
    x = features(N, 16, device=device).requires_grad_()
    ours, theirs = gf.gcn_plus(x, edges, K=10, alpha=9), appnp(x.double(), edges)
    assert_close(ours, theirs)
    grad = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(y, x, grad.to(y))[0] for y in (ours, theirs)))


def test_aggregation_matches_torch_scatter(cpp):
    scatter = pytest.importorskip("torch_scatter").scatter
    edges, x = random_edges(N, E), features(N, 16)
    graph = gf.Graph(edges, num_nodes=N, normalization="rw", self_loops=False)
    expected = scatter(x.double()[edges[0]], edges[1], 0, dim_size=N, reduce="mean")
    assert_close(gf.propagate(x, graph), expected)


@pytest.mark.parametrize("route", ["plain", "batch", "weight", "every_step"])
def test_bfloat16_rounding_does_not_add_up_under_heavy_smoothing(device, route):
    graph, x = make_graph(device), features(N, 32, dtype=torch.bfloat16, device=device)
    options = {"K": 32, "alpha": 100.0, "repulsion": 0.3}
    if route == "batch":
        options["batch"] = torch.arange(N, device=device) % 2
    if route == "weight":
        graph = graph.with_weights(torch.ones(E, device=device, requires_grad=True))
    if route == "every_step":
        options["every_step"] = True
    name = "gcn_plus_resnorm" if route == "every_step" else "gcn_plus"
    check_against_reference(lambda api, x: getattr(api, name)(x, graph, **options), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_few_steps_move_small_integers_exactly(dtype, device):
    node = torch.arange(20, device=device)
    shift = gf.Graph(torch.stack([node, node.roll(1)]), normalization=None, self_loops=False)
    x = torch.randint(100, (20, 8), device=device).to(dtype)
    assert torch.equal(gf.propagate(x, shift, [0] * 8 + [1]), x.roll(-8, 0))
