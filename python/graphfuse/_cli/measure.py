"""Timing and comparing, for the demo and the benchmarks."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor

from .._precision import float64_device

TOLERANCE = 1e-5  # relative RMS error of a float32 result against float64


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    def device(name: str) -> torch.device:
        try:
            return torch.zeros(1, device=name).device
        except (AssertionError, RuntimeError) as error:
            raise argparse.ArgumentTypeError(f"cannot use {name!r}: {error}") from error

    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=device, default=default, help=f"default: {default}")


def forward_backward(
    call: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    out = call(x)
    return out.detach(), torch.autograd.grad(out, x, grad)[0]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = (x.to(float64_device(x.device)) for x in (actual, expected))
    error = torch.linalg.vector_norm(actual - expected, dtype=torch.float64)
    return float(error / torch.linalg.vector_norm(expected, dtype=torch.float64).clamp(min=1e-300))


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*([] if device.type == "mps" else [device]))


def best_seconds(call: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor, rounds: int) -> float:
    """The fastest of several runs of forward plus backward."""
    times = []
    for _ in range(rounds):
        wait_for(x.device)
        start = time.perf_counter()
        forward_backward(call, x, grad)
        wait_for(x.device)
        times.append(time.perf_counter() - start)
    return min(times)
