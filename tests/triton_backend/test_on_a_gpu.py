"""What a GPU does differently. Without one, every test here runs on a stand-in, at a small size."""

import ast
import copy
from pathlib import Path

import pytest
import torch
import triton_cases
from cards import best_card
from torch.utils.checkpoint import checkpoint

import graphfuse as gf
import graphfuse_triton
import message_cases
import synthetic
from graphfuse._tools.cli import peers
from graphfuse_triton.core import runtime
from support import assert_close, check_against_reference, features, random_edges, seeded

pytestmark = pytest.mark.slow

TESTS_RUN = set()
FUNCTIONS = {
    "resnorm": lambda api, x, graph: api.resnorm(x),
    "gcn_plus": lambda api, x, graph: api.gcn_plus(x, graph, K=4, repulsion=0.5),
    "last_step": lambda api, x, graph: api.gcn_plus_resnorm(x, graph, K=4),
    "every_step": lambda api, x, graph: api.gcn_plus_resnorm(
        x, graph, K=3, repulsion=0.5, every_step=True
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


@pytest.fixture(scope="module")
def card():
    with best_card() as card:
        yield card


@pytest.fixture(autouse=True)
def _count_the_test(request, card):
    TESTS_RUN.add(request.function.__name__)


@pytest.fixture(scope="module")
def edges(card):
    """On a card it has hubs, and runs in slabs at D = 256."""
    return synthetic.arxiv_like(0.2 if card.is_real else 2e-4).to(card.device)


@pytest.fixture(params=["small", "large"])
def graph(edges, request):
    """In each of the two layouts."""
    small_edges = 2**31 if request.param == "small" else 0
    with runtime.use_tuning(runtime.tuning_on(edges.device)._replace(small_edges=small_edges)):
        yield gf.Graph(edges)


def training_step(x, graph, weight, batch):
    """Outputs and gradients of every kernel."""
    x, weight = leaves = [t.detach().requires_grad_() for t in (x, weight)]
    y = attention(gf, gf.resnorm(x, batch, 3), graph)
    for function in FUNCTIONS.values():
        y = function(gf, y, graph.with_weights(weight))
    return [y.detach(), *torch.autograd.grad(y, leaves, x.detach())]


@pytest.fixture
def operands(card, graph):
    x = features(graph.num_nodes, 256 if card.is_real else 32, device=card.device)
    weight = 1 + torch.rand(graph.num_edges, device=card.device)
    return x, graph, weight, torch.randint(3, (graph.num_nodes,), device=card.device)


def assert_same_bits(actual, expected):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("width", "dtype"), [(256, torch.float32), (47, torch.bfloat16)], ids=str)
def test_matches_the_reference_on_a_long_tailed_graph(graph, name, width, dtype):
    x = features(graph.num_nodes, width, device=graph.device)
    x[0] *= 30  # so that it keeps the largest NStd, by a margin, through the steps
    check_against_reference(lambda api, x: FUNCTIONS[name](api, x, graph), x.to(dtype))


@pytest.mark.parametrize(("width", "dtype"), [(128, torch.float32), (200, torch.float64)], ids=str)
def test_attention_matches_the_reference_on_a_long_tailed_graph(graph, width, dtype):
    x = torch.randn(graph.num_nodes, width, device=graph.device, dtype=dtype)
    check_against_reference(lambda api, x: attention(api, x, graph), x)


def test_a_step_never_waits_and_has_the_same_bits_on_another_stream(card, operands):
    x, *rest = operands
    with card.waits(0):
        expected = training_step(x, *rest)
    assert all(result.isfinite().all() for result in expected)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would now read zeros
        results = training_step(late.copy_(x), *rest)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.parametrize("graph", ["large"], indirect=True)
def test_a_training_step_replays_from_a_cuda_graph(card, operands):
    x, _, weight, _ = operands
    training_step(*operands)  # compiles
    replay = card.captured(lambda: training_step(*operands))
    x.copy_(x.flip(0))
    weight.copy_(weight.flip(0))
    assert_same_bits(replay(), training_step(*operands))


@pytest.mark.parametrize("graph", ["large"], indirect=True)
def test_kernels_run_on_the_tensors_device(card, operands):
    moved = [operand.to(card.second_device()) for operand in operands]
    assert_same_bits(training_step(*moved), training_step(*operands))


def test_more_than_two_billion_elements(card):
    if card.is_real and torch.cuda.mem_get_info()[0] < 36 << 30:
        pytest.skip("needs 36 GB of GPU memory")
    # Copies of one small ring, so that the last rows must equal the reference on that ring.
    period, copies, width = 64, 2**15 + 1 if card.is_real else 2**5 + 1, 1024
    node = torch.arange(period * copies, device=card.device)
    edges = torch.stack([node, node - node % period + (node + 1) % period])
    ring = features(period, width, dtype=torch.bfloat16, device=card.device)
    grad = torch.randn_like(ring)

    def last_rows(api, x, grad, edges):
        y = api.gcn_plus_resnorm(x.requires_grad_(), gf.Graph(edges), K=2)
        return y[-period:], torch.autograd.grad(y, x, grad)[0][-period:]

    actual = last_rows(gf, ring.repeat(copies, 1), grad.repeat(copies, 1), edges)
    expected = last_rows(gf.reference, ring.double(), grad.double(), edges[:, :period])
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other)


def test_leading_dimensions_that_make_millions_of_columns(card):
    ring = torch.arange(8, device=card.device)
    graph = gf.Graph(torch.stack([ring, ring.roll(1)]))
    x = torch.randn(2**15 + 1 if card.is_real else 33, 8, 64, device=card.device)
    check_against_reference(lambda api, x: api.gcn_plus(x, graph, K=2), x)


def dropped(x):
    both = gf.dropout(x, 0.3, activation="relu"), gf.resnorm(x, activation="elu", dropout=0.3)
    return [result == 0 for result in both]


def test_dropout_never_waits_and_follows_the_devices_generator(card):
    x, on_host = features(300, 40, device=card.device), torch.get_rng_state()
    with card.waits(0):
        first, second = dropped(x), dropped(x)
    assert not any(map(torch.equal, first, second))
    if card.is_real:  # the stand-in's generator is the CPU's
        assert torch.equal(torch.get_rng_state(), on_host)
    with gf.use_backend("torch"):
        expected = seeded(dropped)(x)
    assert_same_bits(seeded(dropped)(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_forwards_mask_again(card, reentrant):
    x = torch.ones(300, 40, device=card.device, requires_grad=True)
    y = checkpoint(lambda x: gf.dropout(x) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_each_replay_draws_a_fresh_mask(card):
    x = features(300, 40, device=card.device)
    dropped(x)  # compiles
    replay = card.captured(lambda: dropped(x))
    assert not any(map(torch.equal, replay(), replay()))


@pytest.fixture
def raw(card):
    """Features, an edge_index with loops, and its weights."""
    weight = 1 + torch.rand(120, device=card.device)
    return features(30, 8, device=card.device), random_edges(30, 120, device=card.device), weight


def test_a_raw_graph_costs_one_wait_and_is_never_stale(card, raw):
    x, edges, weight = raw
    for edit in (lambda: None, lambda: weight.data[-1].mul_(8), lambda: edges.data[1, -1].add_(1)):
        edit()
        out = gf.propagate(x, edges, edge_weight=weight)
        assert_close(out, gf.reference.propagate(x.double(), edges, edge_weight=weight))
        with card.waits(1):
            gf.propagate(x, edges, edge_weight=weight)


def test_a_capture_refuses_a_raw_graph(card, raw):
    x, edges, _ = raw
    gf.propagate(x, edges)
    with pytest.raises(RuntimeError, match=r"cannot be captured.*graphfuse\.Graph"):
        card.captured(lambda: [gf.propagate(x + 1, edges)])


def test_a_graph_follows_a_fused_optimiser_without_waiting(card, raw):
    x, edges, weight = raw
    weight = torch.nn.Parameter(weight)
    graph, optimizer = gf.Graph(edges, weight, num_nodes=30), torch.optim.Adam([weight], fused=True)
    for _ in range(2):
        with card.waits(0):
            out = gf.propagate(x, graph)
        assert_close(out, gf.reference.propagate(x.double(), edges, edge_weight=weight.detach()))
        out.square().sum().backward()
        optimizer.step()


def test_bad_new_weights_spread_as_nan_without_a_wait(card, raw):
    x, edges, weight = raw
    graph = gf.Graph(edges, num_nodes=30)
    for bad in (weight / 0, -10 * weight):
        with card.waits(0):
            out = gf.propagate(x, graph.with_weights(bad))
        assert out.isnan().any()


@pytest.mark.parametrize("where", ["host", "host, by column", "device"])
def test_coefficients_on_either_side(card, raw, where):
    x, edges, _ = raw
    terms = torch.rand(3, 8) if "column" in where else torch.rand(3)
    graph = gf.Graph(edges, num_nodes=30)
    if where == "device":
        check_against_reference(lambda api, x, c: api.propagate(x, graph, c), x, terms.to(x.device))
    else:
        check_against_reference(lambda api, x: api.propagate(x, graph, card.on_host(terms)), x)


def test_the_plain_back_end_and_the_sparse_loop_agree(raw):
    x, edges, weight = raw
    loop = peers.gcn_plus_loop(peers.propagation_matrices(edges, weight, 30), "sparse.mm", 3)
    with gf.use_backend("torch"):
        assert_close(gf.gcn_plus(x, gf.Graph(edges, weight, num_nodes=30), K=3), loop(x))


LAYERS = {
    "GCNConv": {},
    "TAGConv": {"K": 2},
    "ChebConv": {"K": 2},
    "SAGEConv": {"aggr": "max"},
    "GATConv": {"heads": 2},
    "GATv2Conv": {"heads": 2},
    "TransformerConv": {"heads": 2},
}


def twins(name, device):
    """A layer after `accelerate`, and PyG's own."""
    theirs = getattr(pytest.importorskip("torch_geometric.nn"), name)(8, 8, **LAYERS[name])
    return gf.accelerate(copy.deepcopy(theirs)).to(device), theirs.to(device)


def output_and_gradient(layer, x, edges, weight):
    x, is_weighted = x.detach().requires_grad_(), type(layer).__name__ in list(LAYERS)[:3]
    out = layer(x, edges, weight) if is_weighted else layer(x, edges)
    return [out.detach(), *torch.autograd.grad(out, x, out.detach())]


@pytest.fixture
def deterministic(request):
    torch.use_deterministic_algorithms(request.param, warn_only=True)
    yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("deterministic", [False, True], indirect=True)
def test_a_small_graph_reaches_the_kernels_only_if_bits_must_repeat(raw, name, deterministic):
    ours, theirs = twins(name, raw[0].device)
    with triton_cases.recorded_launches(run=True) as launches:
        found = output_and_gradient(ours, *raw)
    assert bool(launches) == deterministic
    for actual, expected in zip(found, output_and_gradient(theirs, *raw), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_a_captured_layer_follows_its_edge_index(card, raw, name):
    ours, theirs = twins(name, card.device)
    with card.waits(0):
        output_and_gradient(ours, *raw)
    replay = card.captured(lambda: output_and_gradient(ours, *raw))
    raw[1].copy_(raw[1].flip(0))
    for actual, expected in zip(replay(), output_and_gradient(theirs, *raw), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_the_kernels_under_autocast(card, raw, name):
    (ours, theirs), (x, edges, _) = twins(name, card.device), raw
    exact = theirs(x, edges)
    with torch.autocast(card.device, torch.bfloat16), gf.use_backend("triton"):
        actual, expected = ours(x, edges), theirs(x, edges)
    assert_close(actual, exact, torch.bfloat16)
    if card.is_real:  # autocast has other rules on a CPU
        assert actual.dtype == expected.dtype


def test_a_narrowing_layer_on_two_kinds_of_node_does_not_wait_to_look_for_nans(card, raw):
    theirs = pytest.importorskip("torch_geometric.nn").SAGEConv(8, 2).to(card.device)
    ours, (x, edges, _) = gf.accelerate(copy.deepcopy(theirs)), raw
    with card.waits(0):
        out = ours((x, x.cos()), edges)
    assert_close(out, theirs((x, x.cos()), edges))


def test_a_bad_id_in_a_small_graph_is_left_to_torch(card, raw):
    if card.is_real:
        pytest.skip("torch's assertion would leave the process unable to use the GPU")
    with pytest.raises((IndexError, RuntimeError), match="index"), card.waits(0):
        twins("SAGEConv", card.device)[0](raw[0], raw[1] + 30)


@pytest.mark.parametrize("name", ["gen", "pna", "edge conv"])
def test_messages(card, name):
    message_cases.check(message_cases.CASES[name], "triton", card.device, hub=20)


@pytest.mark.parametrize("backend_name", ["auto", "triton"])
def test_any_other_layer_reaches_the_kernels_if_they_gain(card, raw, backend_name):
    theirs = pytest.importorskip("torch_geometric.nn").GENConv(8, 8, norm="layer").to(card.device)
    with gf.use_backend(backend_name), triton_cases.recorded_launches(run=True) as launches:
        found = output_and_gradient(gf.accelerate(copy.deepcopy(theirs)), *raw)
    assert bool(launches) == (backend_name == "triton")
    for actual, expected in zip(found, output_and_gradient(theirs, *raw), strict=True):
        assert_close(actual, expected)


class CallsDropout(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x)


@pytest.mark.parametrize("form", ["on the GPU", "on the host", "traced"])
def test_calls_of_torchs_dropout_stay(card, form):
    model, x = CallsDropout(), features(30, 8, device=card.device)
    expected = seeded(model)(x)
    weight = torch.nn.Parameter(x.clone() if form == "on the GPU" else torch.ones(1))
    model.weight = weight if form == "on the GPU" else card.on_host(weight)
    model = torch.fx.symbolic_trace(model) if form == "traced" else model
    assert seeded(gf.accelerate(model, dropout=True))(x).equal(expected)


def test_the_tests_above_reach_every_question_about_a_tensors_device(card):
    if card.is_real or {name for name in globals() if name.startswith("test_")} - TESTS_RUN:
        pytest.skip("needs all of this file's tests, on the stand-in")
    roots = (Path(package.__file__).parent for package in (gf, graphfuse_triton))
    questions = {
        (str(path), node.end_lineno)
        for root in roots
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in ("is_cuda", "is_cpu")
    }
    assert len(questions) > 15
    assert sorted(questions - card.gpu.questions) == []
