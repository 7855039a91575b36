"""Rows that are constant, alike, or far from zero."""

import pytest
import torch

from support import check_against_reference, features

N = 24


@pytest.mark.parametrize("options", [{}, {"e": 1, "gamma": 1}, {"shift": False}], ids=str)
@pytest.mark.parametrize("kind", ["zeros", "some constant", "all constant", "all alike"])
def test_degenerate_rows(device, kind, options):
    x = features(N, 47, device=device)
    if kind == "zeros":
        x.zero_()
    elif kind == "some constant":
        x[3], x[4] = 0, 0.7
    else:
        x = (x[:, :1] if kind == "all constant" else x[1:2]).expand_as(x).contiguous()
    check_against_reference(lambda api, x: api.resnorm(x, **options), x)


def test_the_mean_of_a_constant_row_has_a_gradient_without_eps(device):
    x = torch.zeros(2, 4, device=device)
    check_against_reference(lambda api, x: api.node_stats(x, eps=0)[0], x)


@pytest.mark.parametrize("width", [47, 256, 5000])
def test_a_large_mean_costs_no_digits_of_the_nstd_or_the_gradient(device, width):
    x = 1000 + torch.randn(N, width, device=device)
    check_against_reference(lambda api, x: api.node_stats(x)[1], x)
    check_against_reference(lambda api, x: api.resnorm(x), x)
