"""ResNorm, and activation and dropout: after it, and alone."""

from functools import partial

import pytest
import torch
from torch.nn.functional import dropout, layer_norm, relu

import contenders
import graphfuse as gf
from graphfuse._tools.cli.measure import forward_backward
from harness import agreeing_with, cases, ceiling, from_a_cuda_graph, peer, quick, yardstick

TOPIC = "resnorm"


def matrices(harness, rows, width):
    return [torch.randn(500 if harness.toy else rows, width, device=harness.device) for _ in "xg"]


def warm(run):
    """Compiling is no part of a peer's time."""
    run()
    return run


def forward_only(call, x, grad):
    with torch.no_grad():
        return (call(x),)


@cases(
    "rows width passes",
    quick(132_534, 256, forward_backward),
    quick(169_343, 40, forward_backward),
    (132_534, 256, forward_only),
)
def test_resnorm(harness, rows, width, passes):
    x, grad = matrices(harness, rows, width)
    has_backward = passes is forward_backward

    def run_of(call):
        return partial(passes, call, x, grad)

    # The least that it can do is to read or write a matrix 3 times forward, and 5 times backward.
    copies, copy = (8 if has_backward else 3) / 2, partial(torch.empty_like(x).copy_, x)
    rivals = [
        peer("compiled", partial(warm, run_of(harness.compile(contenders.resnorm)))),
        yardstick("`F.layer_norm`", run_of(lambda x: layer_norm(x, [width]))),
        ceiling(f"{copies:g} copies", lambda: copy, copies),
    ]
    if harness.on_triton:
        rivals.append(from_a_cuda_graph(run_of(gf.resnorm)))
    harness.compare(
        TOPIC,
        f"ResNorm, {len(x):,} x {width}{'' if has_backward else ', forward only'}",
        run_of(gf.resnorm),
        rivals,
        check=agreeing_with(passes(gf.reference.resnorm, x.double(), grad.double())),
        charted=has_backward,
    )


def relu_and_dropout(x):
    return dropout(relu(x))


def check_of_dropout(before, x, grad):
    def check(results):
        """Each contender has masks of its own, so the mask is read from its result."""
        kept = results[0] != 0
        agreeing_with(forward_backward(lambda x: before(x) * kept * 2, x, grad))(results)
        assert abs(kept.float().mean() - 0.25) < 0.01
        assert results[0].min() == 0

    return check


@pytest.mark.quick
def test_relu_and_dropout(harness):
    x, grad = matrices(harness, 132_534, 256)
    ours, eager, compiled = (
        partial(forward_backward, call, x, grad)
        for call in (
            partial(gf.dropout, activation="relu"),
            relu_and_dropout,
            harness.compile(relu_and_dropout),
        )
    )
    rivals = [peer("F.relu, F.dropout", lambda: eager), peer("compiled", partial(warm, compiled))]
    check = check_of_dropout(torch.clone, x, grad)
    harness.compare(TOPIC, f"ReLU and dropout, {len(x):,} x 256", ours, rivals, check=check)


def test_resnorm_relu_and_dropout(harness):
    x, grad = matrices(harness, 132_534, 256)
    norm = harness.compile(contenders.resnorm)
    whole = harness.compile(lambda x: relu_and_dropout(contenders.resnorm(x)))

    def run_of(call):
        return partial(forward_backward, call, x, grad)

    in_parts = run_of(lambda x: relu_and_dropout(norm(x)))
    rivals = [
        peer("compiled, then F.relu, F.dropout", partial(warm, in_parts)),
        peer("compiled", partial(warm, run_of(whole))),
        yardstick("graphfuse's ResNorm alone", run_of(gf.resnorm)),
    ]
    harness.compare(
        TOPIC,
        f"ResNorm, ReLU and dropout, {len(x):,} x 256",
        run_of(partial(gf.resnorm, activation="relu", dropout=0.5)),
        rivals,
        check=check_of_dropout(gf.reference.resnorm, x, grad),
        charted=True,
    )
