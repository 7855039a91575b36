"""How kernels are declared and launched, and the tuning in force."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from .config import (
    CUDA,
    INTERPRETER,
    ROCM,
    VECTOR_BYTES,
    Tile,
    Tuning,
    Work,
    launch_config,
    padded_width,
)

INTERPRETED: bool = triton.knobs.runtime.interpret  # Triton decides as each kernel is defined
tuning = INTERPRETER if INTERPRETED else ROCM if torch.version.hip else CUDA
_interpreter_lock = threading.Lock()


@contextmanager
def use_tuning(alternative: Tuning) -> Iterator[None]:
    """For sweeps and tests. Process-wide, because autograd runs backward on its own threads."""
    global tuning
    previous, tuning = tuning, alternative
    try:
        yield
    finally:
        tuning = previous


def tile_for(work: Work, num_rows: int, width: int = 1, itemsize: int = 4) -> Tile:
    return launch_config(work, num_rows, width, itemsize, tuning)


def kernel(*matrices: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised on constants and on the alignment of `matrices` alone.

    By default Triton also specialises on each integer and pointer, which would compile again for
    an N that is 1 or a multiple of 16, or for a row of a [3, N] table.
    """

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        varying = [p.name for p in parameters if p.annotation is tl.tensor]
        return triton.jit(function, do_not_specialize=[n for n in varying if n not in matrices])

    return declare


@functools.cache
def why_no_launch(device: torch.device) -> str | None:
    """What would make the first launch on this GPU fail, if anything."""
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a GPU of compute capability 7.0 or later"
    try:
        triton.runtime.driver.active.get_current_device()  # compiles a C module on first use
    except Exception as error:  # of several types, from the compiler or the search for a driver
        return (
            f"Triton cannot start ({type(error).__name__}: {error}). It needs the GPU's driver "
            "library, a C compiler and Python's headers, such as Debian's gcc and python3-dev"
        )
    return None


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    """Run `kernel` on the current stream of `device`."""
    if INTERPRETED:
        # The interpreter keeps its state in globals, and NumPy would warn about masked lanes.
        with _interpreter_lock, np.errstate(all="ignore"):
            kernel[grid](**arguments)
    else:
        with torch.cuda.device(device):
            kernel[grid](**arguments)


def launch_in_parts(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    """`launch` for any number of programs. The kernel adds `first_program` to its id."""
    for first in range(0, programs, tuning.launch_programs):
        grid = (min(programs - first, tuning.launch_programs),)
        launch(kernel, grid, device, first_program=first, **arguments)


def compute_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy padded with zero columns, whose rows can be read with 128-bit loads."""
    width = x.shape[1]
    padding = padded_width(width, x.element_size()) - width
    if padding:
        return pad(x, (0, padding))
    return x.clone() if x.data_ptr() % VECTOR_BYTES else x
