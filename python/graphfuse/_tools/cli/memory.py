"""Peak memory: the growth of the resident set on a CPU, and torch's own count on a GPU."""

import ctypes
import gc
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")


def stated_bytes(file: str, field: str) -> int:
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
    return stated_bytes("/proc/self/status", "VmRSS")


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return stated_bytes("/proc/self/status", "VmHWM") if sys.platform == "linux" else 0


def weighed(run: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """The result and the peak. A new thread runs it, so that graphfuse's scratch memory counts."""
    before = in_use(device)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run).result()
    return result, _peak(device) - before
