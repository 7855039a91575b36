"""node_stats and resnorm against the reference."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import graphfuse as gf
from support import DTYPES, assert_close, check_against_reference, features


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(50, 7), (33, 64), (2, 3, 9, 47)], ids=str)
def test_node_stats(device, dtype, shape):
    x = features(*shape, dtype=dtype, device=device)
    check_against_reference(lambda api, x: torch.stack(api.node_stats(x, node_dim=-2)), x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(50, 7), (33, 256), (2, 3, 9, 47)], ids=str)
def test_resnorm(device, dtype, shape):
    x = features(*shape, dtype=dtype, device=device)
    check_against_reference(lambda api, x: api.resnorm(x, node_dim=-2), x)


@pytest.mark.parametrize("shift", [True, False])
@pytest.mark.parametrize(("e", "gamma"), [(0, 0), (0.5, 0), (0, 0.7), (1, 1)])
def test_options(device, e, gamma, shift):
    x = features(40, 12, device=device)
    check_against_reference(lambda api, x: api.resnorm(x, e=e, gamma=gamma, shift=shift), x)


@pytest.mark.parametrize("leading", [(), (2,)], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_batch_equals_each_graph_alone(device, leading, index_dtype):
    # Unsorted; graphs 2 and 5 are empty, and graph 4 has one node.
    batch = torch.tensor([3, 0, 1] * 9 + [4], dtype=index_dtype, device=device)
    x = features(*leading, len(batch), 10, device=device)
    check_against_reference(lambda api, x: api.resnorm(x, batch, 6), x)
    together = gf.resnorm(x, batch)
    for graph in (0, 1, 3, 4):
        alone = gf.reference.resnorm(x[..., batch == graph, :].double(), node_dim=-2)
        assert_close(together[..., batch == graph, :], alone)


def test_tied_maxima_share_the_gradient(device):
    x = features(30, 19, device=device)
    x[[7, 29]] = x[0].clone()
    check_against_reference(lambda api, x: api.resnorm(x), x)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_derivatives_match_finite_differences(device, check):
    x = features(5, 3, dtype=torch.float64, device=device).requires_grad_()
    batch = torch.tensor([0, 1, 0, 1, 1], device=device)
    assert check(lambda x: gf.resnorm(x, batch, e=0.4), x, fast_mode=True)
    assert check(gf.node_stats, x, fast_mode=True)
