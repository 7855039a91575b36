"""Awkward feature tensors, in every op and on every back end."""

import os

import pytest
import torch

import graphfuse as gf
from support import assert_close, check_against_reference, features, random_edges

N = 24

CALLS = {
    "node_stats": lambda api, x, g: torch.stack(api.node_stats(x, node_dim=-2), -1),
    "resnorm": lambda api, x, g: api.resnorm(x, node_dim=-2),
    "step": lambda api, x, g: api.gcn_plus_step(x, x, g),
    "gcn_plus": lambda api, x, g: api.gcn_plus(x, g, K=2, repulsion=0.5),
    "last_step": lambda api, x, g: api.gcn_plus_resnorm(x, g, K=2),
    "every_step": lambda api, x, g: api.gcn_plus_resnorm(x, g, K=2, every_step=True),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)

VIEWS = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:, :1].expand_as(x),
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
}


@pytest.fixture
def graph(device):
    return gf.Graph(random_edges(N, 70, device=device), num_nodes=N)


def run(call, x, graph, grad):
    x = x.detach().requires_grad_()
    y = call(gf, x, graph)
    return y, *torch.autograd.grad(y, x, grad)


@each_call
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_give_the_same_bits(device, graph, call, view):
    x = view(features(N, 10, device=device))
    grad = view(torch.randn_like(call(gf.reference, x, graph)).contiguous())
    strided, dense = run(call, x, graph, grad), run(call, x.contiguous(), graph, grad.contiguous())
    assert all(map(torch.equal, strided, dense))


@each_call
def test_inputs_are_never_written(device, graph, call):
    x = features(N, 10, device=device)
    grad = torch.randn_like(call(gf.reference, x, graph))
    before = x.clone(), grad.clone()
    run(call, x, graph, grad)
    assert all(map(torch.equal, (x, grad), before))


@each_call
@pytest.mark.parametrize("leading", [(), (2,)], ids=str)
def test_output_changed_in_place(device, graph, call, leading):
    x = features(*leading, N, 10, device=device)
    check_against_reference(lambda api, x: call(api, x, graph).relu_(), x)


@each_call
@pytest.mark.parametrize("shape", [(0, 4), (1, 4), (5, 4), (0, 5, 4), (2, 0, 4)], ids=str)
def test_no_edges_and_few_nodes(device, call, shape):
    edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
    check_against_reference(lambda api, x: call(api, x, edges), features(*shape, device=device))


@pytest.mark.parametrize("width", [1, 3, 7, 40, 47, 112, 1433, 8415])
def test_widths(device, graph, width):
    x = features(N, width, device=device)
    for name in ("gcn_plus", "last_step", "every_step")[: 2 if width == 1 else 3]:
        check_against_reference(lambda api, x, name=name: CALLS[name](api, x, graph), x)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("self_loops", [False, True])
def test_nan_and_inf_spread_as_in_the_reference(device, value, self_loops):
    graph = gf.Graph(random_edges(N, 30, device=device), num_nodes=N, self_loops=self_loops)
    x = features(N, 9, device=device)
    x[5, 0] = value
    batch = torch.arange(N, device=device) % 2
    for call in [
        *CALLS.values(),
        lambda api, x, g: api.propagate(x, g),
        lambda api, x, g: api.propagate(x, g, (0, 0, 1)),
        lambda api, x, g: api.resnorm(x, gamma=0),
        lambda api, x, g: api.resnorm(x, gamma=0, shift=False),
        lambda api, x, g: api.resnorm(x, batch),
    ]:
        assert_close(call(gf, x, graph), call(gf.reference, x.double(), graph))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("self_loops", [False, True])
def test_nan_and_inf_in_the_incoming_gradient_are_never_hidden(device, value, self_loops):
    """A loss scaler must see them. Whether Inf - Inf arises depends on the order of the sums."""
    graph = gf.Graph(random_edges(N, 30, device=device), num_nodes=N, self_loops=self_loops)
    x, batch = features(N, 9, device=device), torch.arange(N, device=device) % 2
    for call in [
        *CALLS.values(),
        lambda api, x, g: api.propagate(x, g, (0, 0, 1)),
        lambda api, x, g: api.propagate(x, g, x.new_ones(3, 9)),
        lambda api, x, g: api.resnorm(x, batch),
    ]:
        exact = x.double().requires_grad_()
        out = call(gf.reference, exact, graph)
        grad = torch.randn_like(out)
        grad[0, 0] = value
        (expected,), (_, found) = (
            torch.autograd.grad(out, exact, grad),
            run(call, x, graph, grad.float()),
        )
        assert not expected.isfinite().all()
        assert_close(*(one.where(one.isfinite(), torch.nan) for one in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_million_rows_in_a_column_sum(device, backend, dtype):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow in the interpreter")
    x = torch.full((1_000_000, 2), 1.1, dtype=dtype, device=device)
    graph = gf.Graph(torch.zeros(2, 0, dtype=torch.int64, device=device), num_nodes=len(x))
    for K in (1, 2):
        assert_close(gf.gcn_plus(x, graph, K=K, alpha=0.1, repulsion=0.99), x.double())
    coefficients = torch.ones(2, 2, device=device, requires_grad=True)
    gf.propagate(x, graph, coefficients).backward(torch.ones_like(x))
    assert_close(coefficients.grad, x.double().sum(0).expand(2, 2))
    x[:, 0] = 0
    assert_close(gf.resnorm(x), gf.reference.resnorm(x.double()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_keeps_the_dtype_of_x(device, graph, dtype):
    x = features(N, 40, device=device)
    with torch.autocast(device.type, dtype):
        for call in CALLS.values():
            check_against_reference(lambda api, x, call=call: call(api, x, graph), x)


@pytest.mark.skipif(not os.getenv("GRAPHFUSE_TEST_HUGE"), reason="10 GB: set GRAPHFUSE_TEST_HUGE=1")
def test_more_than_2_to_the_31_elements(cpp):
    pattern, repeats = features(64, 2048, dtype=torch.bfloat16), 2**14 + 1
    x = pattern.repeat(repeats, 1)
    assert x.numel() > 2**31
    edges = random_edges(64, 300)
    graph = gf.Graph(edges + len(x) - 64, num_nodes=len(x))  # among the last rows only
    assert_close(gf.resnorm(x)[-64:], gf.reference.resnorm(pattern.double()))
    for K in (1, 2):
        expected = gf.reference.gcn_plus(pattern.double(), edges, K=K)
        assert_close(gf.gcn_plus(x, graph, K=K)[-64:], expected)


@each_call
@pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(N, 3, dtype=torch.int64), TypeError, "got torch.int64"),
        (torch.ones(N), ValueError, r"\[N, D\]"),
        (torch.ones(N, 0), ValueError, "D >= 1"),
        (torch.ones(N, 3).to_sparse(), TypeError, "dense"),
        ([[1.0]], TypeError, "must be a tensor"),
    ],
)
def test_bad_features_are_refused(api, call, x, error, message):
    with pytest.raises(error, match=message):
        call(api, x, random_edges(N, 10))


def test_mismatched_features_are_refused():
    x, edges = torch.ones(N, 3), random_edges(N, 10)
    with pytest.raises(TypeError, match="one dtype"):
        gf.gcn_plus_step(x, x.double(), edges)
    with pytest.raises(ValueError, match="one shape"):
        gf.gcn_plus_step(x, x[:, :2], edges)
    with pytest.raises(ValueError, match="in_channels is 4"):
        gf.FusedResNorm(4)(x)
    with pytest.raises(ValueError, match="device"):
        gf.propagate(x.to("meta"), gf.Graph(edges, num_nodes=N))
    with pytest.raises(ValueError, match="D = 1"):
        gf.gcn_plus_resnorm(x[:, :1], edges, K=2, every_step=True)
