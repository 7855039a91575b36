"""The public functions on the code that Triton compiles for a card, against float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import compiled_cases as cases
import emulator
import hooks
import pytest
import torch
from torch import bfloat16, float16, float32, float64

import graphfuse as gf
import hub_cases
import message_cases
from graphfuse_triton.dropout import elementwise, epilogue
from support import TOLERANCE, check_against_reference, seeded


class Case(NamedTuple):
    call: Callable
    width: int
    dtype: torch.dtype
    tuning: str

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.call.__name__}-{self.width}-{dtype}-{self.tuning.split()[0]}"


# Nearly all of the time goes to Triton, about a second for each distinct kernel, so the targets
# divide the widths and dtypes between them. Cases that share both share kernels too.
SPREAD = {
    "sm_90": [
        Case(cases.every_step_repulsion, 256, float32, "large graph"),
        Case(cases.learnable_weights, 47, bfloat16, "large graph"),
        Case(cases.edge_dropout, 7, float32, "small graph"),
        Case(cases.resnorm, 256, float32, "small graph"),
        Case(cases.gcn_plus, 64, float32, "small graph"),
        Case(cases.gcn_plus, 16, float32, "shared rows"),
        Case(cases.last_step, 40, float16, "small graph"),
        Case(cases.resnorm_unshifted_batch, 3, float64, "large graph"),
        Case(cases.node_stats, 47, bfloat16, "small graph"),
        Case(cases.whole_line, 256, float32, "small graph"),
        Case(cases.dropout_elu, 47, float32, "small graph"),
        Case(cases.dropout_relu, 47, float32, "small graph"),
        Case(cases.spmm_min_by_head, 21, bfloat16, "large graph"),
        Case(cases.gat, 32, float32, "large graph"),
        Case(cases.dot_with_learnt_features, 50, float32, "small graph"),
        Case(cases.edge_softmax, 3, float16, "small graph"),
    ],
    "sm_80": [
        Case(cases.resnorm, 1433, float32, "large graph"),
        Case(cases.learnable_weights, 7, float32, "large graph"),
        Case(cases.edge_dropout, 7, float32, "small graph"),
        Case(cases.every_step_repulsion_batch, 21, float64, "large graph"),
        Case(cases.every_step, 128, bfloat16, "small graph"),
        Case(cases.repulsion, 112, float16, "large graph"),
        Case(cases.gcn_plus, 1, float32, "small graph"),
        Case(cases.resnorm_gelu, 128, bfloat16, "small graph"),
        Case(cases.dropout_leaky, 21, float64, "small graph"),
        Case(cases.dropout_relu, 21, bfloat16, "small graph"),
        Case(cases.spmm_mean, 40, float32, "small graph"),
        Case(cases.gatv2_with_features, 20, bfloat16, "large graph"),
        Case(cases.gat_with_learnt_features, 8, float64, "small graph"),
        Case(cases.dot_with_learnt_features, 12, float32, "small graph"),
        Case(cases.edge_softmax, 4, float32, "large graph"),
    ],
}


@functools.cache
def check(target, case):
    """Returns the kernels that ran."""
    executed = set()
    for reverse in (False, True):
        torch.manual_seed(0)
        with emulator.gpu(target, reverse=reverse) as gpu, hooks.tuned_for(case.tuning):
            check_against_reference(*case.call(cases.problem(case.width, case.dtype)))
        executed.update(gpu.executed)
    return executed


@pytest.mark.parametrize(
    ("target", "case"), [(target, case) for target in SPREAD for case in SPREAD[target]], ids=str
)
def test_matches_float64_whichever_program_runs_first(target, case):
    assert check(target, case)


@pytest.mark.parametrize("target", SPREAD)
def test_every_kernel_is_executed(target):
    """Runs the cases that this process has not run, since other workers may have had them."""
    missing = hooks.all_kernels()
    assert missing
    for case in SPREAD[target]:
        if missing:
            missing -= check(target, case)
    assert not missing, f"add a case to SPREAD that runs {sorted(f.__name__ for f in missing)}"


def test_backward_forms_the_very_scores_of_forward():
    """A lone edge has a weight of 1. One bit off a score of thousands would make that 1.0005."""
    p = cases.problem(50, float32)
    edges = p.graph._edges
    p = p._replace(graph=gf.Graph(edges[:, edges[1] % 10 != 0], num_nodes=len(p.x)))
    call, query, *others = cases.dot_with_learnt_features(p)
    is_lone = p.graph._edges[1].bincount(minlength=len(query)) == 0  # but for its loop
    assert is_lone.sum() > 20
    grad = torch.randn(query.shape) * is_lone[:, None, None]
    leaves = [x.requires_grad_() for x in (3000 * query, *others)]
    with emulator.gpu("sm_90"), hooks.tuned_for("small graph"):
        d_query, _, d_value, *_ = torch.autograd.grad(call(gf, *leaves), leaves, grad)
    assert torch.equal(d_value, grad)
    assert not d_query.any()


@pytest.mark.parametrize(
    ("target", "name", "width", "dtype"),
    [
        ("sm_90", "gine", 64, float32),
        ("sm_90", "attention", 10, float64),
        ("sm_80", "pna", 5, float32),
        ("sm_80", "look up", 32, float32),
    ],
)
def test_a_printed_message_matches_float64(target, name, width, dtype):
    with emulator.gpu(target) as gpu, hooks.tuned_for("large graph"):
        message_cases.check(message_cases.CASES[name], "triton", "cpu", width, dtype)
    assert "run_program" in {kernel.__name__ for kernel in gpu.executed}


def test_fresh_memory_is_nan():
    assert torch.empty_like(torch.zeros(9)).isnan().all()
    assert torch.zeros(9).new_empty(9).isnan().all()


def test_a_seed_by_value_gives_the_mask_of_a_seed_in_memory(monkeypatch):
    """By value is how an eager call on a GPU passes it."""

    def by_value(drawn, _):
        return epilogue.epilogue_arguments(drawn, torch.device("meta"))

    x, call = torch.randn(300), seeded(gf.dropout)
    with emulator.gpu("sm_90"), hooks.tuned_for("small graph"):
        expected = call(x)
        monkeypatch.setattr(elementwise, "epilogue_arguments", by_value)
        monkeypatch.setattr(epilogue, "_never_read", lambda _: torch.tensor(0))
        assert torch.equal(call(x), expected)


@pytest.mark.parametrize("name", ["spmm", "gat"])
def test_a_hub_of_four_million_equal_terms(name):
    with emulator.gpu("sm_90"):
        assert max(hub_cases.errors(hub_cases.MEANS[name])) <= TOLERANCE[float32]
