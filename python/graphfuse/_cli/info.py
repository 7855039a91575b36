"""graphfuse info"""

import argparse
import platform

import torch

from .. import __version__, _backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    print(f"graphfuse {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    cpu = torch.device("cpu")
    gpu = torch.device("cuda") if torch.cuda.is_available() else None
    for name, device in (("cpp", cpu), ("triton", gpu or cpu), ("torch", cpu)):
        problem = _backends.why_not(name, device)
        state = f"unavailable: {problem}" if problem else f"works ({_details(name, device)})"
        print(f"  {name:<7}{state}")
    for device in filter(None, (cpu, gpu)):
        try:
            print(f"Calls on {device} use the {_backends.name_for(device)} back end.")
        except RuntimeError as error:
            print(f"Calls on {device} fail: {error}")
    return 0


def _details(name: str, device: torch.device) -> str:
    if name == "cpp":
        from .._backends import cpp

        is_threaded = cpp.function("is_threaded")()
        threads = f"{torch.get_num_threads()} threads"
        return f"{cpp.ISAS[cpp.isa]}, {threads if is_threaded else 'built without OpenMP'}"
    if name == "triton":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return "any device"
