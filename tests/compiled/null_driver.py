"""Triton's real CUDA driver and C launcher over a libcuda that does nothing.

with null_driver.active() as driver:
    gf.resnorm(x)  # all of the host's work for an sm_90 card; the result is not computed
"""

import ctypes
import functools
import os
from contextlib import contextmanager, nullcontext, suppress
from ctypes import POINTER, Structure, c_int, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import hooks
import torch
from triton.backends.nvidia import driver as nvidia

import native


class Received(NamedTuple):
    """One call of cuLaunchKernelEx."""

    function: int
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    stream: int
    parameters: list[bytes]


class _Config(Structure):  # how CUlaunchConfig begins
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
    )


class _Function(Structure):
    _fields_ = (
        ("name", ctypes.c_char * 128),
        ("num_parameters", c_int),
        ("parameter_sizes", c_int * 128),
    )


_Observer = ctypes.CFUNCTYPE(None, POINTER(_Config), POINTER(_Function), POINTER(c_void_p))


def _received(config, function, parameters):
    sizes = function.parameter_sizes[: function.num_parameters]
    return Received(
        ctypes.addressof(function),
        function.name.decode(),
        tuple(config.grid),
        tuple(config.block),
        config.shared_bytes,
        config.stream or 0,
        [ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes)],
    )


@functools.cache
def _load():
    """Once it is loaded, whatever asks for libcuda.so.1 in this process gets it, for good."""
    headers = Path(nvidia.__file__).parent / "include"
    flags = ["-O2", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
    source = Path(__file__).with_suffix(".c")
    path = native.build("libcuda.so.1", source, flags, [headers / "cuda.h"])
    with suppress(FileExistsError):
        path.with_name("libcuda.so").symlink_to(path.name)  # Triton 3.4 links with -lcuda
    ctypes.CDLL(str(path))
    library = ctypes.CDLL("libcuda.so.1")
    if not hasattr(library, "null_driver_launches"):
        raise RuntimeError("this process has loaded a real CUDA driver already")
    return library, path.parent


class NullDriver(nvidia.CudaDriver):
    """Replaces only what Triton would ask of torch.cuda."""

    def __init__(self, library):
        super().__init__()
        self._library = library
        self.stream = 0
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda index: self.stream
        self.get_device_capability = lambda index: (9, 0)

    @property
    def launches(self):
        """How many this process has made."""
        return ctypes.c_long.in_dll(self._library, "null_driver_launches").value

    @contextmanager
    def recording(self):
        """A list that gains a `Received` at each launch."""
        launches = []

        @_Observer
        def observe(config, function, parameters):
            launches.append(_received(config.contents, function.contents, parameters))

        observer = c_void_p.in_dll(self._library, "null_driver_observer")
        previous, observer.value = observer.value, ctypes.cast(observe, c_void_p).value
        try:
            yield launches
        finally:
            observer.value = previous


@contextmanager
def active():
    """Sends graphfuse's calls on CPU tensors down the whole launch path of a card."""
    library, folder = _load()
    with patch.dict(os.environ, TRITON_LIBCUDA_PATH=str(folder)):
        driver = NullDriver(library)
        with (
            hooks.triton_driver(driver),
            hooks.triton_on_cpu_tensors(),
            patch.object(torch.cuda, "device", nullcontext),  # it would refuse the CPU
        ):
            yield driver
