"""What only a GPU can show."""

import pytest
import torch

import graphfuse as gf
import synthetic
from support import assert_close, check_against_reference, features, seeded

pytestmark = pytest.mark.gpu

GPU = "cuda"
FUNCTIONS = {
    "resnorm": lambda api, x, graph: api.resnorm(x),
    "gcn_plus": lambda api, x, graph: api.gcn_plus(x, graph, K=4, repulsion=0.5),
    "last_step": lambda api, x, graph: api.gcn_plus_resnorm(x, graph, K=4),
    "every_step": lambda api, x, graph: api.gcn_plus_resnorm(
        x, graph, K=4, repulsion=0.5, every_step=True
    ),
    "spmm": lambda api, x, graph: api.spmm(graph, api.spmm(graph, x, "max"), "mean"),
}


def attention(api, x, graph):
    """All four functions, on 4 heads. Among so many of gatv2's sums, some would round to the other
    side of its kink, so its slope is 1."""
    heads = x.view(len(x), 4, -1)
    attr = x.flatten()[: 3 * graph.num_edges].view(-1, 3)
    term = {"edge_attr": attr, "edge_proj": heads[:3] / 8}
    y, weights = api.dot_attention(heads / 8, heads, heads, graph, return_weights=True, **term)
    term["edge_attr"] = attr.detach()
    y = y + api.gatv2(heads, heads, heads[3] / 64, graph, negative_slope=1.0, **term)
    y = y + api.gat(heads, heads[..., 0], heads[..., 1], graph)
    return (y + api.spmm(graph, heads, edge_weight=api.edge_softmax(weights, graph))).flatten(1)


@pytest.fixture(autouse=True)
def _on_triton():
    with gf.use_backend("triton"):
        yield


@pytest.fixture(scope="module")
def edges():
    return synthetic.arxiv_like(0.2)  # has hubs, and runs in slabs at D = 256


@pytest.fixture(params=["small", "large"])
def graph(edges, request):
    """In each of the two layouts."""
    from graphfuse_triton.core import runtime

    small_edges = 2**31 if request.param == "small" else 0
    with runtime.use_tuning(runtime.tuning_on(torch.device(GPU))._replace(small_edges=small_edges)):
        yield gf.Graph(edges.to(GPU))


def training_step(x, graph, weight=None, batch=None):
    """Outputs and gradients of every kernel."""
    leaves = [t.detach().requires_grad_() for t in (x, weight) if t is not None]
    graph = graph if weight is None else graph.with_weights(leaves[1])
    y = gf.resnorm(leaves[0], batch, None if batch is None else 3)
    for function in (attention, *FUNCTIONS.values()):
        y = function(gf, y, graph)
    return [y.detach(), *torch.autograd.grad(y, leaves, x)]


def operands(graph, device=GPU):
    x = features(graph.num_nodes, 256, device=device)
    weight = 1 + torch.rand(graph.num_edges, device=device)
    return x, graph, weight, torch.randint(3, (graph.num_nodes,), device=device)


def assert_same_bits(actual, expected):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("width", "dtype"), [(256, torch.float32), (47, torch.bfloat16)], ids=str)
def test_matches_the_reference_on_a_long_tailed_graph(graph, name, width, dtype):
    x = features(graph.num_nodes, width, device=GPU)
    x[0] *= 30  # so that it keeps the largest NStd, by a margin, through the steps
    check_against_reference(lambda api, x: FUNCTIONS[name](api, x, graph), x.to(dtype))


@pytest.mark.parametrize(("width", "dtype"), [(128, torch.float32), (200, torch.float64)], ids=str)
def test_attention_matches_the_reference_on_a_long_tailed_graph(graph, width, dtype):
    x = torch.randn(graph.num_nodes, width, device=GPU, dtype=dtype)
    check_against_reference(lambda api, x: attention(api, x, graph), x)


def test_two_runs_give_the_same_bits(graph):
    inputs = operands(graph)
    assert_same_bits(training_step(*inputs), training_step(*inputs))


def test_the_host_never_waits_once_the_graph_exists(graph):
    inputs = operands(graph)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = training_step(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def test_a_training_step_replays_from_a_cuda_graph(graph):
    x, _, weight, _ = inputs = operands(graph)
    training_step(*inputs)  # compiles
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        results = training_step(*inputs)
    x.copy_(x.flip(0))
    weight.copy_(weight.flip(0))
    captured.replay()
    assert_same_bits(results, training_step(*inputs))


def dropped(x):
    return torch.stack([gf.dropout(x, 0.3), gf.resnorm(x, activation="elu", dropout=0.3)]) == 0


def test_dropout_never_waits_and_has_the_masks_of_the_cpu():
    x = features(300, 40, device=GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = seeded(dropped)(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with gf.use_backend("torch"):
        assert torch.equal(found.cpu(), seeded(dropped)(x.cpu()))


def test_each_replay_draws_a_fresh_mask():
    x, captured, masks = features(300, 40, device=GPU), torch.cuda.CUDAGraph(), []
    dropped(x)  # compiles
    with torch.cuda.graph(captured):
        found = dropped(x)
    for _ in range(2):
        captured.replay()
        masks.append(found.clone())
    assert (masks[0] != masks[1]).flatten(1).any(1).all()


def test_kernels_run_on_the_current_stream(graph):
    x, *rest = operands(graph)
    expected, late = training_step(x, *rest), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would now read zeros
        results = training_step(late.copy_(x), *rest)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_kernels_run_on_the_tensors_device(graph):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = operands(graph)
    assert_same_bits(training_step(*(t.to("cuda:1") for t in inputs)), training_step(*inputs))


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 36 << 30:
        pytest.skip("needs 36 GB of GPU memory")
    # Copies of one small ring, so that the last rows must equal the reference on that ring.
    period, copies, width = 64, 2**15 + 1, 1024
    node = torch.arange(period * copies, device=GPU)
    edges = torch.stack([node, node - node % period + (node + 1) % period])
    ring = features(period, width, dtype=torch.bfloat16, device=GPU)
    grad = torch.randn_like(ring)

    def last_rows(api, x, grad, edges):
        y = api.gcn_plus_resnorm(x.requires_grad_(), gf.Graph(edges), K=2)
        return y[-period:], torch.autograd.grad(y, x, grad)[0][-period:]

    actual = last_rows(gf, ring.repeat(copies, 1), grad.repeat(copies, 1), edges)
    expected = last_rows(gf.reference, ring.double(), grad.double(), edges[:, :period])
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other)


def test_leading_dimensions_that_make_millions_of_columns():
    ring = torch.arange(8, device=GPU)
    graph = gf.Graph(torch.stack([ring, ring.roll(1)]))
    x = torch.randn(2**15 + 1, 8, 64, device=GPU)
    check_against_reference(lambda api, x: api.gcn_plus(x, graph, K=2), x)
