"""Inputs and comparisons that the tests share."""

import torch

import graphfuse as gf

# Relative RMS error against float64. The worst error may be four times as large.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES = list(TOLERANCE)


def assert_close(actual, expected, dtype=None, what="result"):
    """Bounds both the RMS and the worst error, and wants NaN and Inf in the same places."""
    tolerance = TOLERANCE[dtype or actual.dtype]
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite), f"{what}: non-finite in other places"
    if not finite.any():
        return
    error, expected = (actual - expected)[finite], expected[finite]
    rms, worst = error.norm(), error.abs().max()
    assert rms <= tolerance * expected.norm(), f"{what}: RMS error {rms / expected.norm():.3g}"
    bound = 4 * tolerance * expected.abs().max()
    assert worst <= bound, f"{what}: worst error {worst / expected.abs().max():.3g}"


def random_edges(num_nodes, num_edges, *, seed=0, device="cpu"):
    """Directed, unsorted and long-tailed, with duplicates, self loops and an isolated last node."""
    generator = torch.Generator().manual_seed(seed)
    skewed = torch.rand(2, num_edges, generator=generator) ** 2
    edges = (skewed * max(num_nodes - 1, 1)).long()
    edges[1, :2] = edges[0, :2]
    return edges.to(device)


def features(*shape, dtype=torch.float32, device="cpu"):
    """Rows of differing mean and NStd. Row 0's NStd is the largest by a safe margin."""
    rows = (*shape[:-1], 1)
    x = torch.randn(shape) * (0.5 + torch.rand(rows)) + torch.randn(rows)
    x[..., :1, :] += 40 * (-1) ** torch.arange(shape[-1])
    return x.to(device, dtype)


def check_against_reference(call, *inputs, grad=None):
    """Compares `call(gf, *inputs)` with `call(gf.reference, *inputs)` in float64, gradients too."""
    ours = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = call(gf, *ours), call(gf.reference, *exact)
    dtype = inputs[0].dtype
    assert actual.dtype == dtype
    assert_close(actual, expected, what="output")
    grad = torch.randn(actual.shape).to(actual) if grad is None else grad
    found = torch.autograd.grad(actual, ours, grad, materialize_grads=True)
    wanted = torch.autograd.grad(expected, exact, grad.double(), materialize_grads=True)
    for position, (x, one, other) in enumerate(zip(inputs, found, wanted, strict=True)):
        assert one.dtype == x.dtype
        assert_close(one, other, dtype, what=f"gradient {position}")
