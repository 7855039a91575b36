"""No nodes, no steps, large hubs, and rows that smoothing flattens."""

import pytest
import torch

import graphfuse as gf
from support import assert_close, check_against_reference, features, random_edges

N = 24


@pytest.fixture
def graph(device):
    return gf.Graph(random_edges(N, 70, device=device), num_nodes=N)


@pytest.mark.parametrize("create_graph", [False, True])
def test_no_nodes_with_every_option(device, create_graph):
    x = torch.zeros(0, 4, device=device, requires_grad=True)
    weight = torch.zeros(0, device=device, requires_grad=True)
    edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
    layer = gf.FusedGCNPlus(2, repulsion=0.5, norm=gf.FusedResNorm(), every_step=True, dropout=0.5)
    for batch in (None, edges[0]):
        loss = layer(x, edges, weight, batch).sum()
        d_x, d_weight = torch.autograd.grad(loss, (x, weight), create_graph=create_graph)
        assert (d_x.shape, d_weight.shape) == (x.shape, weight.shape)


@pytest.mark.parametrize("every_step", [False, True])
def test_zero_steps(device, graph, every_step):
    x = features(N, 5, device=device)
    assert torch.equal(gf.gcn_plus(x, graph, K=0), x)
    assert gf.gcn_plus(x, graph, K=0).data_ptr() != x.data_ptr()
    check_against_reference(
        lambda api, x: api.gcn_plus_resnorm(x, graph, K=0, every_step=every_step), x
    )


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_rows_that_smoothing_flattens(device, dtype, every_step):
    graph = gf.Graph(torch.randint(N, (2, 40 * N), device=device), num_nodes=N)
    x = 10 + torch.randn(N, 64, device=device)
    x[0] *= 2
    check_against_reference(
        lambda api, x: api.gcn_plus_resnorm(x, graph, K=3, alpha=50, every_step=every_step),
        x.to(dtype),
    )


@pytest.mark.parametrize("every_step", [False, True])
def test_a_float16_hub_that_only_resnorm_brings_back_in_range(cpp, every_step):
    leaves = torch.arange(1, 100_001)
    star = torch.stack([leaves, torch.zeros_like(leaves)])
    graph = gf.Graph(torch.cat([star, star.flip(0)], 1))
    x = (1000 * torch.rand(100_001, 32)).half()
    options = {"K": 1, "e": 0.5, "every_step": every_step}
    expected = gf.reference.gcn_plus_resnorm(x.double(), graph, **options)
    assert_close(gf.gcn_plus_resnorm(x, graph, **options), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("K", [1, 2])
def test_a_hub_of_100000_neither_overflows_nor_drifts(device, backend, dtype, K):
    if backend == "triton" and device.type == "cpu" and (K, dtype) != (2, torch.float16):
        pytest.skip("slow in the interpreter, which runs the hardest of these cases")
    leaves = torch.arange(1, 100_001, device=device)
    graph = gf.Graph(torch.stack([leaves, torch.zeros_like(leaves)]), normalization="rw")
    x = torch.full((100_001, 2), 1.1, dtype=dtype, device=device)
    # Every row of P sums to 1, so constant columns are a fixed point.
    assert_close(gf.gcn_plus(x, graph, K=K)[:3], x[:3].double())
