"""Where a call's time goes on the card, by torch.profiler.

It needs a process of its own, because launches stay slower after the profiler has run.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

from graphfuse._cli.measure import wait_for
from graphfuse_triton.core import runtime

from .cases import ARXIV, CORA, FRESH, PROTEINS, PROTEINS_BFLOAT16, RESNORM, Size
from .timing import Row, Run, checked
from .workloads import problem_of

SHOWN = 8  # a fresh graph's layout takes dozens of torch's kernels


def _named_launches() -> AbstractContextManager[Any]:
    """Shows interpreted kernels to the profiler."""
    launch = runtime.launch

    def named(kernel: Any, *where: Any, **arguments: Any) -> None:
        with record_function(kernel.fn.__name__):
            launch(kernel, *where, **arguments)

    return patch.object(runtime, "launch", named)


def _microseconds(run: Run, size: Size) -> dict[str, list[float]]:
    """Every launch in `size.rounds` calls, by the kernel's name."""
    activities = [ProfilerActivity.CPU, *([] if size.toy else [ProfilerActivity.CUDA])]
    wait_for(size.device)
    with _named_launches() if size.toy else nullcontext(), profile(activities=activities) as trace:
        for _ in range(size.rounds):
            run()
        wait_for(size.device)
    times = defaultdict(list)
    for event in trace.events():
        on_card = event.device_type == DeviceType.CUDA and not event.is_user_annotation
        if event.is_user_annotation if size.toy else on_card:
            times[event.name].append(event.time_range.elapsed_us())
    return times


def rows(size: Size, scratch: Path) -> Iterator[Row]:
    size = size._replace(rounds=min(size.rounds, 3))
    for case in (PROTEINS, PROTEINS_BFLOAT16, ARXIV, RESNORM, CORA, FRESH):
        problem = problem_of(case, size, scratch)
        row, run = checked(problem.answer, "graphfuse", problem.ours)
        if run is None:
            yield row
            continue
        kernels = sorted(_microseconds(run, size).items(), key=lambda item: -sum(item[1]))
        if not kernels:
            why = "it saw no kernel; CUPTI may be missing or forbidden"
            yield {"case": row["case"], "candidate": "torch.profiler", "problem": why}
            continue
        everything = [time for _, times in kernels for time in times]
        for name, times in [*kernels[:SHOWN], ("all kernels", everything)]:
            yield {
                "case": row["case"],
                "kernel": name[:80],
                "launches a call": len(times) / size.rounds,
                "us a launch": sum(times) / len(times),
                "ms a call": sum(times) / size.rounds / 1000,
                "share": sum(times) / sum(everything),
            }
