"""Each Triton primitive against its plain twin in float64."""

import pytest
import torch
import triton_cases as cases
from triton_cases import DEVICE, MINIATURE, PLAIN, TRITON, Problem

from graphfuse._graph.groups import ONE_GROUP
from graphfuse._graph.structure import Adjacency, Structure
from graphfuse._ops.propagate.spec import Operator
from graphfuse_triton.core import runtime
from support import assert_close

TUNINGS = {"default": runtime.tuning_on(torch.device(DEVICE)), "miniature": MINIATURE}


@pytest.fixture(autouse=True)
def _fresh_memory_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # which also makes `empty` fill with NaN
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture(params=TUNINGS)
def tuning(request):
    with runtime.use_tuning(TUNINGS[request.param]):
        yield


def compare(call, num_nodes, width, dtype, change=lambda problem: None):
    ours = Problem(num_nodes, width, dtype, DEVICE)
    exact = Problem(num_nodes, width, dtype, exact=True)
    change(ours)
    change(exact)
    results = zip(call(TRITON, ours), call(PLAIN, exact), strict=True)
    for position, (actual, expected) in enumerate(results):
        assert_close(actual, expected, dtype, what=f"result {position}")


@pytest.mark.parametrize("call", cases.CALLS)
@pytest.mark.parametrize(
    ("name", "num_nodes", "width", "dtype"),
    [
        ("miniature", 40, 47, torch.float32),
        ("miniature", 20, 70, torch.bfloat16),
        ("miniature", 40, 7, torch.float64),
        ("default", 300, 40, torch.float16),
        ("default", 30, 1, torch.float32),
        ("default", 1, 3, torch.float32),
    ],
    ids=str,
)
def test_matches_plain(call, name, num_nodes, width, dtype):
    with runtime.use_tuning(TUNINGS[name]):
        compare(call, num_nodes, width, dtype)


@pytest.mark.parametrize("call", [cases.every_step_forward, cases.resnorm, cases.edge_values])
def test_rows_wider_than_a_program(call):
    compare(call, 6, 8415, torch.float32)


@pytest.mark.parametrize("call", [cases.linear_with_everything, cases.every_step_backward])
def test_unaligned_operands(call):
    def shift(problem):
        for name in ("x", "h", "grad"):
            matrix = getattr(problem, name)
            moved = matrix.new_empty(matrix.numel() + 1)[1:].view_as(matrix).copy_(matrix)
            setattr(problem, name, moved)

    compare(call, 30, 8, torch.float32, shift)


@pytest.mark.parametrize("call", [cases.linear, cases.every_step_forward, cases.grouped_resnorm])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_spread_as_in_plain(call, value):
    def poison(problem):
        problem.x[[5, -1], 0] = value  # the last node has no edges and no loop

    with runtime.use_tuning(MINIATURE):
        compare(call, 24, 5, torch.float32, poison)


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("power", [0.0, 0.6])
def test_centered_sums_come_from_the_epilogue(power):
    p = Problem(40, 47, torch.float32, DEVICE)
    out, (mean, nstd), sums = TRITON.step(p.operator(), p.x, h=p.h, eps=1e-5, power=power)
    expected = (out.double() - mean[:, None]) / nstd.double()[:, None] ** power
    assert_close(sums, expected.sum(0, keepdim=True))


@pytest.mark.usefixtures("tuning")
def test_constant_rows_have_exact_means_and_tie():
    x = torch.full((35, 150), 1234.567, device=DEVICE)
    moments = TRITON.norm.moments(x, 1e-5)
    assert torch.equal(moments[0], x[:, 0])
    assert TRITON.norm.summarize(moments, ONE_GROUP)[0, 2:].tolist() == [35, 35]


@pytest.mark.usefixtures("tuning")
def test_a_mean_far_above_the_nstd_loses_nothing():
    x = torch.randn(20, 150) + 1000
    assert_close(
        TRITON.norm.moments(x.to(DEVICE), 1e-5)[1], PLAIN.norm.moments(x.double(), 1e-5)[1]
    )


def test_float16_survives_division_by_a_hubs_degree():
    # As in the gradient of "rw": the hub's row times its col_scale is below float16's range.
    structure = Structure(torch.tensor([[0, 1], [1, 0]], dtype=torch.int32, device=DEVICE), (2, 2))
    scale = torch.tensor([1e-5, 1.0], device=DEVICE)
    operator = Operator(Adjacency.of(structure), False, 1.0, 1 / scale.flip(0), scale, 0 * scale)
    x = torch.tensor([[1e-3, 2e-3], [3e-3, 4e-3]], dtype=torch.float16, device=DEVICE)
    assert_close(TRITON.iterate(operator, x, [0.0, 0.0, 1.0], None)[0], x)
