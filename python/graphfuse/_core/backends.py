"""The one switch of back ends: which is chosen for a call, and where its kernels are."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from . import compat
from .public import public

P = ParamSpec("P")
T = TypeVar("T")

NAMES = ("cpp", "triton", "torch")
REFERENCE = "reference"  # the formulas in differentiable PyTorch, which users cannot choose by name
_FASTEST = {"cpu": "cpp", "cuda": "triton"}
_LOADERS = {"cpp": f"{__package__}.cpp", "triton": "graphfuse_triton.core.runtime"}


class Switch(dict[str, T]):
    """One family's kernels by back end, each imported on first use.

    `module` lies in the family's folder, beside `cpp.py` and `plain.py`. The Triton kernels have a
    folder of the same name in their own package.
    """

    def __init__(self, module: str) -> None:
        self._folder = module.rpartition(".")[0]

    def __missing__(self, backend: str) -> T:
        family = self._folder.rpartition(".")[2].lstrip("_")
        homes = {"cpp": f"{self._folder}.cpp", "triton": f"graphfuse_triton.{family}"}
        module = importlib.import_module(homes.get(backend, f"{self._folder}.plain"))
        return self.setdefault(backend, module)  # type: ignore[arg-type]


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
    # `_choice` is read here, so that torch.compile guards on it.
    return REFERENCE if is_reference() else _resolved(_choice.name, device)


def is_reference() -> bool:
    """ONNX has none of our ops, so its exporters record the reference."""
    return _choice.name == REFERENCE or compat.is_exporting_onnx()


def is_automatic() -> bool:
    """Whether no back end was asked for by name."""
    return (_choice.name or _default()) == "auto"


def on_the_reference(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        previous, _choice.name = _choice.name, REFERENCE
        try:
            return function(*args, **kwargs)
        finally:
            _choice.name = previous

    return call


def builder_for(device: torch.device) -> str:
    """The back end that builds a graph. A graph bound for a GPU may well start on the CPU."""
    name = _choice.name or _default()
    return _automatic(device) if name not in NAMES or why_not(name, device) else name


def _default() -> str:
    name = os.environ.get("GRAPHFUSE_BACKEND")
    return _checked(name, "GRAPHFUSE_BACKEND") if name else "auto"


@compat.constant_when_compiled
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
        return importlib.import_module(_LOADERS[name]).why_not(device)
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


@public()
def describe_backends() -> str:
    """Which back ends work on this machine and why not, as `graphfuse info` prints it.

    >>> "torch  works (any device)" in gf.describe_backends()
    True
    """
    cpu, lines = torch.device("cpu"), []
    gpu = torch.device("cuda") if torch.cuda.is_available() else cpu
    for name, device in zip(NAMES, (cpu, gpu, cpu), strict=True):
        if problem := why_not(name, device):
            lines.append(f"  {name:<7}unavailable: {problem}")
        else:
            loader = importlib.import_module(_LOADERS[name]) if name in _LOADERS else None
            lines.append(
                f"  {name:<7}works ({loader.describe(device) if loader else 'any device'})"
            )
    for device in dict.fromkeys([cpu, gpu]):
        try:
            lines.append(f"Calls on {device} use the {name_for(device)} back end.")
        except RuntimeError as error:
            lines.append(f"Calls on {device} fail: {error}")
    return "\n".join(lines)
