"""Whether a case fits the machine."""

import sys

import pytest
import torch

from graphfuse._tools.cli.memory import stated_bytes


def skip_unless_it_fits(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = stated_bytes("/proc/meminfo", "MemAvailable") if sys.platform == "linux" else needed
    if needed > free:
        pytest.skip(f"needs about {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB were free")
