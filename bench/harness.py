"""Checking, timing and weighing one contender of one case."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from gpu.cases import FULL
from gpu.timing import in_turns
from graphfuse._cli.measure import forward_backward, relative_error, wait_for
from report import OURS

# Both sides of a check are rounded, and the peers sum hubs of 18,000 neighbours in one run.
AGREEMENT = {torch.float32: 1e-4, torch.bfloat16: 1.5e-2}
_SECONDS_PER_CONTENDER = 4
_SHORT_SECONDS = 0.2  # a shorter case is at the mercy of noise, so it uses all of its time


def _kilobytes(file: str, field: str) -> int:
    line = next(line for line in Path(file).read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def in_use(device: torch.device) -> int:
    """Bytes in use now. It also restarts the peak."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    if sys.platform != "linux":
        return 0
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _kilobytes("/proc/self/status", "VmRSS")


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return _kilobytes("/proc/self/status", "VmHWM") if sys.platform == "linux" else 0


def peak_of(run: Callable[[], Any], device: torch.device) -> int:
    """On a new thread, so that the scratch memory that graphfuse keeps for a thread is counted."""
    before = in_use(device)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    return peak(device) - before


def skip_unless_it_fits(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = _kilobytes("/proc/meminfo", "MemAvailable") if sys.platform == "linux" else needed
    if needed > free:
        pytest.skip(f"does not fit: needs about {needed / 1e9:.0f} GB, {free / 1e9:.0f} GB free")


def agreeing_with(expected: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
    def check(results: Sequence[Tensor]) -> None:
        for actual, wanted in zip(results, expected, strict=True):
            assert relative_error(actual, wanted) <= AGREEMENT[torch.float32]

    return check


def epoch_of(model: nn.Module, x: Tensor, adjacency: Any, classes: int) -> Callable[[], None]:
    """One step of full-batch training, on random labels."""
    optimizer = torch.optim.Adam(model.parameters())
    labels = torch.randint(classes, (len(x),), device=x.device)

    def epoch() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x, adjacency), labels).backward()
        optimizer.step()

    return epoch


class Harness:
    def __init__(self, benchmark: Any, device: torch.device, rounds: int) -> None:
        self.benchmark, self.device, self.rounds = benchmark, device, rounds

    def time(
        self,
        case: str,
        contender: str,
        run: Callable[[], Any],
        check: Callable[[Any], None] | None = None,
        **facts: float,
    ) -> None:
        """Run once to check the result and warm up, then time, and take the peak memory."""
        start = time.perf_counter()
        result = run()
        wait_for(self.device)
        seconds = time.perf_counter() - start
        if check is not None:
            check(result)
        del result
        rounds = max(2, int(_SECONDS_PER_CONTENDER / seconds))
        if seconds > _SHORT_SECONDS or self.rounds == 1:
            rounds = min(rounds, self.rounds)
        before = in_use(self.device)
        self.benchmark.group = case
        self.benchmark.pedantic(lambda: (run(), wait_for(self.device))[1], rounds=rounds)
        most = peak_of(run, self.device) if contender == OURS else peak(self.device) - before
        self.benchmark.extra_info.update(contender=contender, peak_bytes=most, **facts)

    def time_paired(
        self,
        case: str,
        contender: str,
        runs: Callable[[str], Callable[[], Any]],
        check: Callable[[Any], None] | None = None,
    ) -> None:
        """Times `runs(contender)`. A peer then takes turns with graphfuse, for the ratios."""
        self.time(case, contender, run := runs(contender), check)
        if contender != OURS:
            size = FULL._replace(device=self.device, rounds=self.rounds)
            ratios = sorted(map(truediv, *in_turns([run, runs(OURS)], size)))
            self.benchmark.extra_info.update(paired_ratio=median(ratios), paired_ratios=ratios)

    def time_op(
        self,
        case: str,
        contender: str,
        call: Callable[[Tensor], Tensor],
        inputs: tuple[Tensor, Tensor],
        expected: tuple[Tensor, Tensor] | None,
        backward: bool,
        **facts: float,
    ) -> None:
        """`inputs` is (x, the incoming gradient), and `expected` (the output, x's gradient)."""

        def run() -> tuple[Tensor, ...]:
            if backward:
                return forward_backward(call, *inputs)
            with torch.no_grad():
                return (call(inputs[0]),)

        def check(results: tuple[Tensor, ...]) -> None:
            for actual, wanted in zip(results, expected or (), strict=False):
                assert relative_error(actual, wanted) <= AGREEMENT[inputs[0].dtype]

        self.time(case if backward else f"{case}, forward only", contender, run, check, **facts)
