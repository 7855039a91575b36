"""Figures computed independently, in float64, from the papers' formulas."""

import pytest
import torch

import graphfuse as gf

EDGES = torch.tensor([[0, 1, 2, 0], [1, 0, 1, 2]])
H = torch.tensor([[1.0, 2, 6], [0, -1, 4], [3, 3, 3], [2, 0, -5]])
NORM = {"e": 0.5, "gamma": 0.3}
STEPS = {"K": 2, "alpha": 9, "beta": 0.125}

pytestmark = pytest.mark.parametrize("api", [gf, gf.reference], ids=["fused", "reference"])


def assert_rows(actual, rows):
    expected = torch.tensor([[float(value) for value in row.split()] for row in rows.split("/")])
    torch.testing.assert_close(actual.detach().cpu(), expected, atol=1e-5, rtol=0)


def test_resnorm(api, device):
    assert_rows(
        api.resnorm(H.to(device), **NORM),
        "0.13009 0.77604 3.35982 / -0.17195 -0.81790 2.41183 / "
        "0.38547 0.38547 0.38547 / 1.00853 0.00000 -2.52132",
    )


def test_gcn_plus(api, device):
    assert_rows(
        api.gcn_plus(H.to(device), EDGES.to(device), **STEPS),
        "0.84849 1.04542 4.66917 / 1.41665 1.56199 5.32522 / "
        "1.51553 1.84288 4.51500 / 2.04638 -0.10512 -5.68464",
    )


def test_resnorm_after_every_step(api, device):
    assert_rows(
        api.gcn_plus_resnorm(H.to(device), EDGES.to(device), every_step=True, **STEPS, **NORM),
        "-0.15000 -0.00750 2.45021 / -0.08451 0.04190 2.58652 / "
        "-0.15978 0.17982 2.45781 / 0.80411 -0.02330 -2.18300",
    )


def test_gradient_with_resnorm_after_the_last_step(api, device):
    h = H.to(device, copy=True).requires_grad_()
    api.gcn_plus_resnorm(h, EDGES.to(device), **STEPS, **NORM)[:, 0].sum().backward()
    assert_rows(
        h.grad,
        "0.74562 -0.40763 0.24999 / 0.42563 -0.22442 0.13977 / "
        "0.42134 -0.23734 0.13979 / 0.07251 -0.13839 0.56839",
    )
