"""Inputs and comparisons that the tests share."""

import functools
import sys

import torch

import graphfuse as gf
from graphfuse._core import tensors

# Relative RMS error against float64. The worst error may be four times as large.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES = list(TOLERANCE)
# No row may be further off than this share of its own length, however long the others are.
ROW_LIMIT = 0.05


def assert_close(actual, expected, dtype=None, what="result"):
    """Bounds the RMS error, the worst error and each row's error. NaN, +Inf and -Inf must match.

    A row lies along the last dimension, and each entry of a vector is one. Its error may be
    TOLERANCE times its length or the median row's, but never more than ROW_LIMIT times its own.
    """
    _compare(actual, expected, dtype, what, rounding=lambda: 0)


def _compare(actual, expected, dtype, what, rounding):
    """`rounding()` gives the further error that each row is allowed, and is seldom needed."""
    dtype = dtype or actual.dtype
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    for name, test in (("NaN", torch.isnan), ("+Inf", torch.isposinf), ("-Inf", torch.isneginf)):
        assert torch.equal(test(actual), test(expected)), f"{what}: {name} in other places"
    finite = expected.isfinite()
    if not finite.any():
        return
    error, expected = (actual - expected).where(finite, 0), expected.where(finite, 0)
    rms, worst, tolerance = error.norm(), error.abs().max(), TOLERANCE[dtype]
    assert rms <= tolerance * expected.norm(), f"{what}: RMS error {rms / expected.norm():.3g}"
    bound = 4 * tolerance * expected.abs().max()
    assert worst <= bound, f"{what}: worst error {worst / expected.abs().max():.3g}"

    errors, allowed = _row_lengths(error), _row_bounds(expected, dtype)
    if (errors > allowed).any():
        wrong = (errors > allowed + rounding()).nonzero()[:, 0].tolist()
        assert not wrong, (
            f"{what}: {len(wrong)} of {len(errors)} rows are wrong; row {wrong[0]} has length "
            f"{_row_lengths(expected)[wrong[0]]:.3g} and error {errors[wrong[0]]:.3g}"
        )


def _rows(x):
    return x.flatten(0, -2) if x.dim() > 1 else x.reshape(-1, 1)


def _row_lengths(x):
    return _rows(x).norm(dim=1)


def _row_bounds(expected, dtype):
    lengths, width = _row_lengths(expected), _rows(expected).shape[1]
    # Sums that cancel leave rounding errors of the size of their terms, for which the median row
    # stands. A single number can cancel entirely, to what float64 cannot tell from zero.
    is_zero = lengths <= (1e-14 * lengths.max() if width == 1 else 0)
    typical = lengths[~is_zero].median().nan_to_num()
    bounds = TOLERANCE[dtype] * lengths.maximum(typical)
    smallest_step = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    return bounds.where(is_zero, bounds.minimum(ROW_LIMIT * lengths)) + smallest_step * width**0.5


def random_edges(num_nodes, num_edges, *, seed=0, device="cpu"):
    """Directed, unsorted and long-tailed, with duplicates, self loops and an isolated last node."""
    generator = torch.Generator().manual_seed(seed)
    skewed = torch.rand(2, num_edges, generator=generator) ** 2
    edges = (skewed * max(num_nodes - 1, 1)).long()
    edges[1, :2] = edges[0, :2]
    return edges.to(device)


def features(*shape, dtype=torch.float32, device="cpu"):
    """Rows of differing mean and NStd. Row 0's is at least twice any other's: no near ties."""
    rows = (*shape[:-1], 1)
    noise, mean = torch.randn(shape) * (0.5 + torch.rand(rows)), torch.randn(rows)
    if noise.numel() and shape[-1] > 1:
        nstd = noise.std(-1, correction=0, keepdim=True)
        first = noise[..., :1, :]
        first -= first.mean(-1, keepdim=True)
        first *= 2 * nstd.amax(-2, keepdim=True) / nstd[..., :1, :]
    return (noise + mean).to(device, dtype)


def seeded(call):
    """`call`, from the same state of torch's generator each time, which it then puts back."""

    def from_one_state(*arguments, **options):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return call(*arguments, **options)

    return from_one_state


def check_against_reference(call, *inputs, grad=None):
    """Compares `call(gf, *inputs)` with `call(gf.reference, *inputs)` in float64, gradients too.

    The bounds are those of `assert_close`. A row that comes from cancellation may also be off by
    twice as much as rounding the inputs moves that same row of the reference.
    """
    dtype = inputs[0].dtype
    ours = [x.detach().requires_grad_() for x in inputs]
    actual = call(gf, *ours)
    assert actual.dtype == dtype
    grad = torch.randn(actual.shape).to(actual) if grad is None else grad
    found = [actual, *torch.autograd.grad(actual, ours, grad, materialize_grads=True)]
    assert [one.dtype for one in found[1:]] == [x.dtype for x in inputs]
    wanted = _reference(call, *(x.double() for x in (grad, *inputs)))

    def rounding(position):
        generator = torch.Generator().manual_seed(0)
        moves = []
        for _ in range(8):
            nearby = _reference(call, *(_jittered(x, dtype, generator) for x in (grad, *inputs)))
            moves.append(_row_lengths((nearby[position] - wanted[position]).nan_to_num(0, 0, 0)))
        return 2 * torch.stack(moves).amax(0).cpu()

    for position, (one, other) in enumerate(zip(found, wanted, strict=True)):
        what = f"gradient {position - 1}" if position else "output"
        _compare(one, other, dtype, what, functools.partial(rounding, position))


def _reference(call, grad, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = call(gf.reference, *inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad, materialize_grads=True)]


def _jittered(x, dtype, generator):
    """x off by one rounding to `dtype` and a few in arithmetic, in the dtype of that arithmetic."""
    wide = torch.promote_types(dtype, torch.float32)
    size = torch.finfo(dtype).eps / 4 + torch.finfo(wide).eps
    noise = torch.randn(x.shape, generator=generator, dtype=torch.float64).to(x.device)
    return (x.double() * (1 + size * noise)).to(wide)


def poison_allocations():
    """Fills what the library allocates with NaN, so that an element that no kernel wrote shows."""
    allocate = tensors.empty

    def poisoned(*arguments, **options):
        out = allocate(*arguments, **options)
        return out.fill_(torch.nan) if out.is_floating_point() else out

    for name, module in list(sys.modules.items()):
        if name.startswith("graphfuse.") and vars(module).get("empty") is allocate:
            module.empty = poisoned
