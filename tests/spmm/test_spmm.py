"""What spmm computes, on every back end."""

import pytest
import torch
from spmm_cases import REDUCTIONS, E, S, T, block, coarse, each_reduction, run, with_hubs

import graphfuse as gf
from support import DTYPES, assert_close, check_against_reference, features


@pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize(
    ("reduce", "out", "d_x", "d_weight"),
    [
        ("sum", [8, -3, 0], [2, 1, 1, 5], [2, 4, 2, -3, 0]),
        ("mean", [8 / 3, -1.5, 0], [2 / 3, 1 / 3, 0.5, 2.5], [2 / 3, 4 / 3, 2 / 3, -1.5, 0]),
        ("max", [4, 0, 0], [1, 0.5, 0, 5], [1, 2, 0, 0, 0]),
        ("min", [0, -3, 0], [0, 0, 1, 0], [0, 0, 2, -3, 0]),
    ],
)
def test_by_hand(device, api, reduce, out, d_x, d_weight):
    edges = torch.tensor([[0, 1, 0, 2, 3], [0, 0, 0, 1, 1]], device=device)
    x = torch.tensor([[2.0], [4.0], [-3.0], [0.0]], device=device)
    weight = torch.tensor([2.0, 1.0, 0.0, 1.0, 5.0], device=device)
    found = run(api, edges, x, reduce, x.new_ones(3, 1), weight, num_targets=3)
    for actual, expected in zip(found, (out, d_x, d_weight), strict=True):
        assert actual.flatten().tolist() == pytest.approx(expected)


@each_reduction
@pytest.mark.parametrize("heads", [None, (), (3,)], ids=["unweighted", "weighted", "by head"])
def test_matches_the_reference(device, reduce, heads):
    """Each dtype meets each kind of weights once."""
    dtype = DTYPES[(REDUCTIONS.index(reduce) + (0 if heads is None else 1 + len(heads))) % 4]
    graph = gf.Graph(block(device=device), num_nodes=(S, T))
    x = coarse(S, 3, 7, dtype=dtype, device=device)
    weights = [] if heads is None else [coarse(E, *heads, dtype=dtype, device=device)]
    check_against_reference(
        lambda api, x, w=None: api.spmm(graph, x, reduce, edge_weight=w), x, *weights
    )


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_inexact_products_find_their_maximum_again(device, reduce):
    edges, weight = block(device=device), torch.randn(E, device=device)
    check_against_reference(
        lambda api, x, w: api.spmm(edges, x, reduce, edge_weight=w, num_targets=T),
        features(S, 20, device=device),
        weight,
    )


@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_hubs(device, reduce):
    edges = with_hubs(block(device=device), S, T, 520)
    x, weight = coarse(S, 2, 19, device=device), coarse(edges.shape[1], 2, device=device)
    check_against_reference(
        lambda api, x, w: api.spmm(edges, x, reduce, edge_weight=w, num_targets=T), x, weight
    )


@each_reduction
@pytest.mark.parametrize("plan", [{"block_rows": 5}, {"streams": True}], ids=str)
def test_each_cpu_layout(force_plan, reduce, plan):
    force_plan(**plan)
    edges = with_hubs(block(), S, T, 600)
    for width, dtype in [(1, torch.float64), (47, torch.bfloat16), (48, torch.float32)]:
        x, weight = coarse(S, 2, width, dtype=dtype), coarse(edges.shape[1], 2, dtype=dtype)
        for inputs in ([x], [x, weight]):
            check_against_reference(
                lambda api, x, w=None: api.spmm(edges, x, reduce, edge_weight=w, num_targets=T),
                *inputs,
            )


@pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])
@pytest.mark.parametrize("reduce", ["max", "min"])
def test_ties_share_the_gradient_equally(device, api, reduce):
    edges = torch.tensor([[0, 1, 1, 2], [0, 0, 0, 0]], device=device)
    x = torch.tensor([0.0, 1.5, -torch.inf, torch.inf], device=device).repeat(3, 1)
    out, d_x = run(api, edges, x, reduce, x.new_ones(1, 4), num_targets=1)
    assert torch.equal(out, x[:1])
    assert d_x.T.tolist() == [[0.25, 0.5, 0.25]] * 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_messages_that_round_to_one_value_are_no_tie(device, dtype):
    edges, x = torch.tensor([[0, 1], [0, 0]], device=device), torch.ones(2, 1).to(device, dtype)
    weight = torch.tensor([1 + 2**-20, 1 + 2**-19], device=device)
    out, d_x, d_weight = run(gf, edges, x, "max", x[:1], weight, num_targets=1)
    assert out.item() == 1
    assert d_x.flatten().tolist() == d_weight.tolist() == [0, 1]


@pytest.mark.parametrize(("reduce", "weighted"), [("mean", True), ("max", False), ("min", True)])
def test_nan_and_inf_spread_as_in_the_reference(device, reduce, weighted):
    edges = with_hubs(block(device=device), S - 5, T - 5, 520)
    x, grad = coarse(S, 4, 3, device=device), torch.randn(T, 4, 3, device=device)
    x[0, 0] = x[9, 1] = grad[3, 2] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    weights = [coarse(edges.shape[1], 4, device=device)] * weighted
    found = run(gf, edges, x, reduce, grad, *weights, num_targets=T)
    doubles = [w.double() for w in weights]
    wanted = run(gf.reference, edges, x.double(), reduce, grad, *doubles, num_targets=T)
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual.flatten(1), expected.flatten(1))


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("size", [(0, 0), (0, 3), (3, 0), (4, 2)], ids=str)
def test_no_edges(device, reduce, size):
    edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
    x, weight, grad = (
        torch.ones(n, device=device) for n in [(size[0], 2, 3), (0, 2), (size[1], 2, 3)]
    )
    found = run(gf, edges, x, reduce, grad, weight, num_targets=size[1])
    for actual, like in zip(found, (grad, x, weight), strict=True):
        assert torch.equal(actual, torch.zeros_like(like))
