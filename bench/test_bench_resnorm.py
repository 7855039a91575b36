"""ResNorm, and the ceiling that it is measured against."""

import functools

import pytest
import torch
from torch.nn.functional import layer_norm

import graphfuse as gf
from graphfuse._cli.measure import forward_backward

CONTENDERS = {
    "graphfuse": lambda: gf.resnorm,
    "compiled reference": lambda: torch.compile(gf.reference.resnorm, dynamic=False),
    "eager reference": lambda: gf.reference.resnorm,
    "F.layer_norm": lambda: lambda x: layer_norm(x, x.shape[-1:]),  # a yardstick: it does less
}


@functools.lru_cache(maxsize=1)
def prepared(rows, width, device):
    torch.manual_seed(0)
    x, grad = torch.randn(2, rows, width, device=device)
    return (x, grad), forward_backward(gf.reference.resnorm, x.double(), grad.double())


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize(
    ("rows", "width", "backward"),
    [(132_534, 256, True), (132_534, 256, False), (169_343, 40, True)],
)
def test_resnorm(harness, graphs, rows, width, backward, name):
    rows = 500 if graphs.quick else rows
    inputs, expected = prepared(rows, width, graphs.device)
    harness.time_op(
        f"ResNorm, {rows:,} x {width}",
        name,
        CONTENDERS[name](),
        inputs,
        None if name == "F.layer_norm" else expected,
        backward,
        moved_bytes=inputs[0].nbytes * (8 if backward else 3),
    )


def test_copy_ceiling(harness, graphs):
    source, target = torch.randn(2, 500 if graphs.quick else 132_534, 256, device=graphs.device)
    run = functools.partial(target.copy_, source)
    harness.time("Ceiling: copy", "copy_", run, moved_bytes=2 * source.nbytes)
