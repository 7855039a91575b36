"""Choosing a back end. Each op keeps its own kernels, and finds them by the name chosen here."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _torch
from .._public import public

NAMES = ("cpp", "triton", "torch")
_FASTEST = {"cpu": "cpp", "cuda": "triton"}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None  # torch.compile would not guard on a class attribute


_choice = _Choice()


def _checked(name: str, source: str) -> str:
    if name != "auto" and name not in NAMES:
        raise ValueError(f"{source} must be 'auto', 'cpp', 'triton' or 'torch', got {name!r}")
    return name


@public()
@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on "cpp", "triton", "torch" or "auto" inside the block.

    A back end asked for by name runs or raises. GRAPHFUSE_BACKEND sets the default.

    >>> with gf.use_backend("torch"):
    ...     gf.backend_for(torch.ones(4, 2))
    'torch'
    """
    previous, _choice.name = _choice.name, _checked(name, "the back end")
    try:
        yield
    finally:
        _choice.name = previous


@public()
def backend_for(x: Tensor) -> str:
    """The name of the back end that a call on the tensor `x` uses.

    >>> with gf.use_backend("auto"):
    ...     gf.backend_for(torch.ones(4, 2))
    'cpp'
    """
    return name_for(x.device)


def name_for(device: torch.device) -> str:
    return _resolved(_choice.name, device)  # read here, so that torch.compile guards on it


def is_automatic() -> bool:
    """Whether no back end was asked for by name."""
    return (_choice.name or _default()) == "auto"


def builder_for(device: torch.device) -> str:
    """The back end that builds a graph. A graph bound for a GPU may well start on the CPU."""
    name = _choice.name or _default()
    return _automatic(device) if name == "auto" or why_not(name, device) else name


def _default() -> str:
    return _checked(os.environ.get("GRAPHFUSE_BACKEND") or "auto", "GRAPHFUSE_BACKEND")


@_torch.constant_when_compiled
def _resolved(choice: str | None, device: torch.device) -> str:
    name = choice or _default()
    return _automatic(device) if name == "auto" else require(name, device)


def require(name: str, device: torch.device, hint: str = "") -> str:
    if problem := why_not(name, device):
        raise RuntimeError(f"the {name!r} back end cannot run on {device}: {problem}{hint}")
    return name


@functools.cache
def why_not(name: str, device: torch.device) -> str | None:
    """What keeps a back end from running on a device, if anything."""
    if _checked(name, "the back end") == "torch":
        return None
    try:
        return importlib.import_module(f".{name}", __name__).why_not(device)
    except ImportError as error:
        return str(error)


@functools.cache
def _automatic(device: torch.device) -> str:
    name = _FASTEST.get(device.type, "torch")
    if problem := why_not(name, device):
        message = f"graphfuse falls back to plain PyTorch on {device}, which is slower: {problem}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return "torch"
    return name
