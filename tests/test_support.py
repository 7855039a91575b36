"""The comparisons in support.py catch what is wrong, and let honest rounding pass."""

import itertools

import pytest
import torch

import graphfuse as gf
from support import DTYPES, TOLERANCE, assert_close, check_against_reference, features, random_edges

N = 40
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def scaled(x, row, factor=1.1):
    factors = torch.ones(len(x), dtype=torch.float64)
    factors[row] = factor
    return (x.movedim(0, -1) * factors).movedim(-1, 0).to(x.dtype)


def spoilt(call, spoil):
    """`call`, with a fault in the fused result alone."""
    return lambda api, x: spoil(call(api, x)) if api is gf else call(api, x)


@each_dtype
@pytest.mark.parametrize("shape", [(N,), (N, 1), (N, 3), (N, 64), (N, 2, 5)], ids=str)
def test_one_wrong_row_of_any_size_is_caught(dtype, shape):
    decades = 3 if dtype == torch.float16 else 6 if torch.Size(shape[1:]).numel() == 1 else 30
    sizes = torch.logspace(-decades, decades, N, dtype=torch.float64)
    values = (1 + torch.rand(shape, dtype=torch.float64)) * torch.randn(shape).sign()
    expected = (values.movedim(0, -1) * sizes).movedim(-1, 0)
    assert_close(expected.to(dtype), expected)
    for row, factor in itertools.product(range(N), (1.1, 0.9, 0)):
        with pytest.raises(AssertionError, match="error"):
            assert_close(scaled(expected.to(dtype), row, factor), expected)


@each_dtype
def test_an_ordinary_row_is_held_to_the_tolerance(dtype):
    expected = torch.randn(N, 16, dtype=torch.float64).sign()
    assert_close(scaled(expected, 7, 1 + 0.9 * TOLERANCE[dtype]), expected, dtype)
    with pytest.raises(AssertionError, match="1 of 40 rows are wrong; row 7"):
        assert_close(scaled(expected, 7, 1 + 1.1 * TOLERANCE[dtype]), expected, dtype)


@each_dtype
@pytest.mark.parametrize("name", ["resnorm", "gcn_plus", "gcn_plus_resnorm"])
@pytest.mark.parametrize("where", ["output", "gradient 0"])
def test_one_wrong_row_of_a_real_result_is_caught(dtype, name, where):
    graph, x = gf.Graph(random_edges(N, 4 * N), num_nodes=N), features(N, 8, dtype=dtype)

    def call(api, x):
        return api.resnorm(x) if name == "resnorm" else getattr(api, name)(x, graph, K=2)

    check_against_reference(call, x)
    for row in range(N):

        def wrong(api, x, row=row):
            if api is gf and where == "gradient 0":
                x.register_hook(lambda grad: scaled(grad, row))
            return scaled(call(api, x), row) if api is gf and where == "output" else call(api, x)

        with pytest.raises(AssertionError, match=f"{where}: .*error"):
            check_against_reference(wrong, x)


@pytest.mark.parametrize("width", [1, 4])
def test_a_row_of_zeros_may_hold_rounding_errors_and_no_more(width):
    expected = torch.ones(N, width, dtype=torch.float64)
    expected[3] = 1e-17 if width == 1 else 0
    assert_close(expected.float().index_fill(0, torch.tensor(3), 1e-7), expected)
    with pytest.raises(AssertionError, match="row 3"):
        assert_close(expected.float().index_fill(0, torch.tensor(3), 2e-5), expected)


@pytest.mark.parametrize("width", [1, 4])
def test_only_a_row_that_cancels_is_excused(width):
    """Rows 0 and 1 of the result are equally small, but only row 0 is a difference."""
    x = torch.ones(2, N, width, dtype=torch.bfloat16)
    x[1, 0], x[0, 1], x[1, 1] = -1 + 2**-7, 2**-8, 2**-8

    def call(api, x):
        return x[0] + x[1]

    def one_rounding_off(row):
        return spoilt(call, lambda y: y + 2**-9 * (torch.arange(N) == row)[:, None].to(y))

    check_against_reference(one_rounding_off(0), x)
    with pytest.raises(AssertionError, match="row 1"):
        check_against_reference(one_rounding_off(1), x)


@each_dtype
def test_nan_and_both_infinities_are_told_apart(dtype):
    for one, other in itertools.product([torch.nan, torch.inf, -torch.inf, 1.0], repeat=2):
        actual, expected = torch.tensor([[one, 2]], dtype=dtype), torch.tensor([[other, 2]])
        if one is other or one == other:
            assert_close(actual, expected)
        else:
            with pytest.raises(AssertionError, match="in other places"):
                assert_close(actual, expected)


def test_the_finite_part_of_a_row_still_counts():
    expected = torch.ones(N, 2, dtype=torch.float64)
    expected[5] = torch.tensor([torch.inf, 1e-3])
    with pytest.raises(AssertionError, match="row 5"):
        assert_close(scaled(expected.bfloat16(), 5), expected)


def test_an_error_that_every_row_bound_allows_still_meets_the_others():
    expected = torch.ones(N, 100, dtype=torch.float64)
    actual = expected.clone()
    actual[0, 0] += 5 * TOLERANCE[torch.float32]
    with pytest.raises(AssertionError, match="worst error"):
        assert_close(actual, expected, torch.float32)
    expected[: N // 2 - 1] = 0
    with pytest.raises(AssertionError, match="RMS error"):
        assert_close(expected + 0.9 * TOLERANCE[torch.float32], expected, torch.float32)


@each_dtype
@pytest.mark.parametrize("shape", [(150, 2), (150, 3), (150, 64), (2, 3, 9, 47)], ids=str)
def test_row_0_has_the_largest_nstd_but_does_not_dwarf_the_rest(dtype, shape):
    nstd = features(*shape, dtype=dtype).double().std(-1, correction=0)
    margin = nstd[..., 0] / nstd[..., 1:].amax(-1)
    assert 1.9 < margin.min() <= margin.max() < 3
