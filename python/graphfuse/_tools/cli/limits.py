"""The sizes that the commands refuse, before they allocate. docs/limits.md states them."""

import argparse
import os

import torch

_FLAGS = {
    "width": 2**16,
    "hidden": 2**16,
    "layers": 10**4,
    "steps": 10**5,
    "K": 10**5,
    "rounds": 10**6,
    "runs": 10**6,
    "epochs": 2**63 - 1,  # these two cost nothing, and a huge value is a way to say "no limit"
    "patience": 2**63 - 1,
}


def check_flags(args: argparse.Namespace) -> None:
    for name, limit in _FLAGS.items():
        if (value := getattr(args, name, None) or 0) > limit:
            raise ValueError(f"--{name} is {value:,}, and the limit is {limit:,}")


def check_memory(floats: int, device: torch.device, what: str) -> None:
    """A GPU refuses what does not fit. The host grants it, and later kills the process."""
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return
    needed, memory = 4 * floats, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise MemoryError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, and the limit is this machine's "
            f"memory, {memory / 1e9:,.1f} GB"
        )
