"""Timing and comparing, for the demo and the benchmarks."""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor

TOLERANCE = 1e-5  # relative RMS error of a float32 result against float64
_WORK_BEFORE_CLUSTERING = 1024  # K x D, as docs/performance.md states it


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


def float64_device(device: torch.device) -> torch.device:
    """Not every other accelerator has float64."""
    return device if device.type == "cuda" else torch.device("cpu")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = (x.to(float64_device(x.device)) for x in (actual, expected))
    error = torch.linalg.vector_norm(actual - expected, dtype=torch.float64)
    return float(error / torch.linalg.vector_norm(expected, dtype=torch.float64).clamp(min=1e-300))


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*([] if device.type == "mps" else [device]))


def seconds(run: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The mean time of so many calls in a row."""
    wait_for(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait_for(device)
    return (time.perf_counter() - start) / calls


def calls_until_warm(width: int, steps: int = 1) -> int:
    """The calls in float32 after which a graph has the layout that training would run on."""
    return 1 + math.ceil(_WORK_BEFORE_CLUSTERING / (steps * width))


def median_seconds(
    calls: Sequence[Callable[[Tensor], Tensor]], x: Tensor, grad: Tensor, rounds: int
) -> list[float]:
    """Of forward plus backward. The calls take turns, so that a slow spell hits them all."""
    runs = [partial(forward_backward, call, x, grad) for call in calls]
    times = [[seconds(run, x.device) for run in runs] for _ in range(rounds)]
    return [median(own) for own in zip(*times, strict=True)]
