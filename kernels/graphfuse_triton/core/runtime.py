"""How kernels are declared and launched, and the tuning in force."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton import knobs
from triton.runtime import driver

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

INTERPRETED: bool = knobs.runtime.interpret  # Triton decides as each kernel is defined

# Triton's ordinary launch costs the host more than a small kernel costs the GPU. Going round it
# relies on private names, so that is done only where the tests drive the real launcher.
DIRECT_VERSIONS = ("3.4.", "3.5.", "3.6.", "3.7.", "3.8.", "3.9.")
launches_directly = triton.__version__.startswith(DIRECT_VERSIONS) and not torch.version.hip

_forced_tuning: Tuning | None = None
_interpreter_lock = threading.Lock()


@contextmanager
def use_tuning(alternative: Tuning) -> Iterator[None]:
    """For sweeps and tests. Process-wide, because autograd runs backward on its own threads."""
    global _forced_tuning
    previous, _forced_tuning = _forced_tuning, alternative
    try:
        yield
    finally:
        _forced_tuning = previous


def tuning_on(device: torch.device) -> Tuning:
    return _forced_tuning or _default_tuning(device)


@functools.cache
def _default_tuning(device: torch.device) -> Tuning:
    tuning = INTERPRETER if INTERPRETED else ROCM if torch.version.hip else CUDA
    if INTERPRETED or device.type != "cuda":
        return tuning
    card = torch.cuda.get_device_properties(device)  # AMD's CDNA has 64 lanes, and its RDNA 32
    return tuning._replace(cache_bytes=card.L2_cache_size, warp_size=card.warp_size)


def tile_for(
    work: Work, like: Tensor, num_rows: int, width: int = 1, activates: bool = False
) -> Tile:
    tuning = tuning_on(like.device)
    return launch_config(work, num_rows, width, like.element_size(), tuning, activates)


class _Declaration(NamedTuple):
    """Which arguments choose among a kernel's compiled forms, and the forms met so far."""

    in_order: Callable[[dict[str, Any]], tuple[Any, ...]]
    constants: Callable[[dict[str, Any]], Hashable]
    pointers: Callable[[dict[str, Any]], tuple[Tensor | None, ...]]
    matrices: tuple[str, ...]
    compiled: dict[Hashable, Any]


def kernel(*matrices: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised on constants, on dtypes, and on the alignment of `matrices` alone.

    By default Triton also specialises on each integer and pointer, which would compile again for
    an N that is 1 or a multiple of 16, or for a row of a [3, N] table. Annotate pointers as
    `tl.tensor`, and numbers with their dtype.
    """

    def declare(function: Callable[..., None]) -> Any:
        kinds = {p.name: p.annotation for p in inspect.signature(function).parameters.values()}
        constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        pointers = [name for name, kind in kinds.items() if kind is tl.tensor]
        varying = [name for name in kinds if name not in (*constants, *matrices)]
        declared = triton.jit(function, do_not_specialize=varying)
        declared.declaration = _Declaration(
            itemgetter(*kinds),
            itemgetter(*constants, "num_warps", "enable_fp_fusion"),
            itemgetter(*pointers, pointers[0]),  # with one name it would not return a tuple
            matrices,
            {},
        )
        return declared

    return declare


def launch(kernel: Any, grid: tuple[int, int], device: torch.device, **arguments: Any) -> None:
    """Run `kernel` on the current stream of `device`."""
    if INTERPRETED:
        # The interpreter keeps its state in globals, and NumPy would warn about masked lanes.
        with _interpreter_lock, np.errstate(all="ignore"):
            kernel[grid](**arguments)
        return
    current = driver.active.get_current_device()
    if device.index in (current, None):
        _launch_here(kernel, grid, current, arguments)
    else:
        with torch.cuda.device(device):
            _launch_here(kernel, grid, device.index, arguments)


def _launch_here(kernel: Any, grid: tuple[int, int], gpu: int, arguments: dict[str, Any]) -> None:
    hook = knobs.runtime.launch_enter_hook  # a profiler's: None, a function, or a chain of them
    if not launches_directly or getattr(hook, "calls", hook):
        kernel[grid](**arguments)
        return
    in_order, constants, pointers, matrices, compiled = kernel.declaration
    form = (
        gpu,
        constants(arguments),
        arguments.get("maxnreg"),
        *[None if x is None else x.dtype for x in pointers(arguments)],
        *[(x := arguments[name]) is None or x.data_ptr() % VECTOR_BYTES == 0 for name in matrices],
    )
    binary = compiled.get(form)
    if binary is None:
        compiled[form] = kernel[grid](**arguments)
        return
    stream, no_hooks = driver.active.get_current_stream(gpu), (None, None, None)
    binary.run(
        *grid, 1, stream, binary.function, binary.packed_metadata, *no_hooks, *in_order(arguments)
    )


def launch_in_parts(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    """`launch` for any number of programs. The kernel adds `first_program` to its id."""
    most = tuning_on(device).launch_programs
    for first in range(0, programs, most):
        launch(kernel, (min(programs - first, most), 1), device, first_program=first, **arguments)


def why_not(device: torch.device) -> str | None:
    """What would make the first launch on this device fail, if anything."""
    # torch calls a ROCm device "cuda" too.
    if device.type != "cuda" and not (device.type == "cpu" and INTERPRETED):
        return (
            f"the triton back end runs on CUDA and ROCm devices, not on {device}. To interpret "
            "its kernels on the CPU, set TRITON_INTERPRET=1 before Triton is imported."
        )
    if INTERPRETED or not torch.cuda.is_available():  # tracing may name a GPU that is not there
        return None
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a GPU of compute capability 7.0 or later"
    try:
        driver.active.get_current_device()  # compiles a C module on first use
    except Exception as error:  # of several types, from the compiler or the search for a driver
        return (
            f"Triton cannot start ({type(error).__name__}: {error}). It needs the GPU's driver "
            "library, a C compiler and Python's headers, such as Debian's gcc and python3-dev"
        )
    return None


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


def aligned(x: Tensor, padded: int | None = None) -> Tensor:
    """`x`, or a copy padded with zero columns, whose rows can be read with 128-bit loads."""
    width = x.shape[-1]
    padding = (padded or padded_width(width, x.element_size())) - width
    if padding:
        return pad(x, (0, padding))
    return x.clone() if x.data_ptr() % VECTOR_BYTES else x
