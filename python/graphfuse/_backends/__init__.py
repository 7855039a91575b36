"""Choosing a back end."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from .._primitives import Backend

NAMES = ("cpp", "triton", "torch")
_MODULES = {"cpp": ".cpp", "triton": ".triton", "torch": ".plain"}
_FASTEST = {"cpu": "cpp", "cuda": "triton"}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None  # torch.compile would not guard on a class attribute


_choice = _Choice()


def _checked(name: str, source: str) -> str:
    if name != "auto" and name not in NAMES:
        raise ValueError(f"{source} must be 'auto', 'cpp', 'triton' or 'torch', got {name!r}")
    return name


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on "cpp", "triton", "torch" or "auto" inside the block.

    A back end asked for by name runs or raises. GRAPHFUSE_BACKEND sets the default.
    """
    previous, _choice.name = _choice.name, _checked(name, "the back end")
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(x: Tensor) -> str:
    """The name of the back end that a call on `x` uses."""
    return name_for(x.device)


def name_for(device: torch.device) -> str:
    return _resolved(_choice.name, device)  # read here, so that torch.compile guards on it


def builder_for(device: torch.device) -> Backend:
    """The back end that builds a graph. A graph bound for a GPU may well start on the CPU."""
    name = _choice.name or _default()
    return load(_automatic(device) if name == "auto" or why_not(name, device) else name)


def _default() -> str:
    return _checked(os.getenv("GRAPHFUSE_BACKEND") or "auto", "GRAPHFUSE_BACKEND")


def _resolved(choice: str | None, device: torch.device) -> str:
    name = choice or _default()
    if name == "auto":
        return _automatic(device)
    if problem := why_not(name, device):
        raise RuntimeError(f"the {name!r} back end cannot run on {device}: {problem}")
    return name


# This is `torch.compiler.assume_constant_result`, which would import Dynamo, and with it Triton.
_resolved._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name], __name__))


def why_not(name: str, device: torch.device) -> str | None:
    """What keeps a back end from running on a device, if anything."""
    try:
        load(name).check_device(device)
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


@functools.cache
def _automatic(device: torch.device) -> str:
    name = _FASTEST.get(device.type, "torch")
    if problem := why_not(name, device):
        warnings.warn(
            f"graphfuse falls back to plain PyTorch on {device}, which is slower: {problem}",
            RuntimeWarning,
            stacklevel=2,
        )
        return "torch"
    return name
