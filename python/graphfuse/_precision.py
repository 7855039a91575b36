"""Which dtype holds what."""

import torch

_LONGEST_MEMORY = 8  # steps whose 16-bit rounding stays within the documented bounds


def compute_dtype(storage: torch.dtype) -> torch.dtype:
    """The dtype of sums and statistics."""
    return torch.float64 if storage == torch.float64 else torch.float32


def total_dtype(device: torch.device) -> torch.dtype:
    """The dtype of degrees and of sums over all nodes."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def float64_device(device: torch.device) -> torch.device:
    """Where to work in float64 on a tensor of this device."""
    return device if total_dtype(device) == torch.float64 else torch.device("cpu")


def state_dtype(storage: torch.dtype, *, stores: int, normalized: bool) -> torch.dtype:
    """The dtype of a state that passes between kernels, and so is rounded, `stores` times.

    16 bits serve for one rounding. Several add up, and ResNorm magnifies even one, because
    smoothing flattens rows.
    """
    return compute_dtype(storage) if stores > 1 or normalized else storage


def rounding_adds_up(gain: float, steps: int) -> bool:
    """Whether too many steps' errors reach the result, if each step rounds to 16 bits."""
    return sum(min(abs(gain), 1.0) ** age for age in range(steps)) > _LONGEST_MEMORY
