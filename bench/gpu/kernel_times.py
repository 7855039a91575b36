"""Where a call's time goes on the card, by torch.profiler.

It needs a process of its own, because launches stay slower after the profiler has run.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

from graphfuse._tools.cli.measure import wait_for
from graphfuse_triton.core import runtime


def _named_launches() -> AbstractContextManager[object]:
    """Shows interpreted kernels to the profiler."""
    launch = runtime.launch

    def named(kernel, *where, **arguments):
        with record_function(kernel.fn.__name__):
            launch(kernel, *where, **arguments)

    return patch.object(runtime, "launch", named)


def microseconds(run: Callable[[], object], device: torch.device) -> dict[str, list[float]]:
    """Every launch in one call, by the kernel's name."""
    is_card = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * is_card]
    wait_for(device)
    with nullcontext() if is_card else _named_launches(), profile(activities=activities) as trace:
        run()
        wait_for(device)
    times = defaultdict(list)
    for event in trace.events():
        on_card = event.device_type == DeviceType.CUDA and not event.is_user_annotation
        if on_card if is_card else event.is_user_annotation:
            times[event.name].append(event.time_range.elapsed_us())
    return times
