"""Peak memory: the growth of the resident set on a CPU, and torch's own count on a GPU."""

import ctypes
import gc
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch


def _bytes(file: str, field: str) -> int:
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
    return _bytes("/proc/self/status", "VmRSS")


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return _bytes("/proc/self/status", "VmHWM") if sys.platform == "linux" else 0


def weighed(run: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """The result and the peak. A new thread runs it, so that graphfuse's scratch memory counts."""
    before = in_use(device)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run).result()
    return result, _peak(device) - before


def skip_unless_it_fits(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = _bytes("/proc/meminfo", "MemAvailable") if sys.platform == "linux" else needed
    if needed > free:
        pytest.skip(f"needs about {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB were free")
