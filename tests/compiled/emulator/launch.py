"""From a launch in Python to a run of the machine."""

import ctypes
import struct
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import hooks
from triton.backends.compiler import GPUTarget

from . import faults, machine
from .decode import LAUNCH_REGISTERS, decode

_WARP_SIZE = 32
_LARGEST_GRID = (2**31 - 1, 65_535, 65_535)


def _parameters(compiled, sizes, arguments):
    """The bits of each parameter, and the regions of memory that they point to."""
    values, regions = [], []
    for name, kind, value in hooks.passed_arguments(compiled, arguments):
        if kind.startswith("*"):
            if not value.is_cpu:
                raise ValueError(f"{compiled.name}: `{name}` is on {value.device}, not the CPU")
            regions.append(machine.region(len(regions), name, value))
            values.append(regions[-1].address)
        else:
            values.append(int.from_bytes(struct.pack(hooks.SCALAR_FORMATS[kind], value), "little"))
    # Triton appends pointers to scratch memory. They are null here, so any use of one faults.
    values += [0] * (len(sizes) - len(values))
    return dict(zip(sizes, values, strict=True)), regions


def run(compiled, grid, arguments, *, ptx=None, reverse=False):
    """Executes a compiled kernel, or `ptx` in its place, on the CPU tensors in `arguments`."""
    code = decode(ptx or compiled.asm["ptx"])
    grid = (*grid, 1, 1)[:3]
    if not all(0 <= size <= limit for size, limit in zip(grid, _LARGEST_GRID, strict=True)):
        raise ValueError(f"{compiled.name}: CUDA does not allow a grid of {grid}")
    threads = code.kernel.threads or compiled.metadata.num_warps * _WARP_SIZE
    named, regions = _parameters(compiled, code.kernel.parameters, arguments)
    named.update(zip(LAUNCH_REGISTERS, [*grid, threads], strict=True))
    constants = [named[c] if isinstance(c, str) else c for c in code.constants]
    fault = machine.run_grid(
        machine.Launch(
            code=code.instructions,
            constants=machine.array(ctypes.c_uint64, constants),
            regions=machine.array(machine.Region, regions),
            num_constants=len(constants),
            num_registers=code.num_registers,
            num_regions=len(regions),
            grid=grid,
            warps=threads // _WARP_SIZE,
            shared_bytes=compiled.metadata.shared,
            reverse=reverse,
        )
    )
    if fault:
        kind, detail = getattr(faults, fault.kind.decode()), fault.detail.decode()
        raise kind(code.kernel, fault.line, detail, tuple(fault.program), fault.thread)


@dataclass
class Gpu:
    """Stands in both for Triton's driver, to name the target, and for the card."""

    target: GPUTarget
    reverse: bool = False  # run the last program first, and in each the last warp
    executed: Counter = field(default_factory=Counter)  # launches, by the kernel's Python function

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target  # Triton keeps its compiled kernels under this key

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, grid, device, **arguments):
        run(kernel.warmup(grid=grid, **arguments), grid, arguments, reverse=self.reverse)
        self.executed[kernel.fn] += 1


@contextmanager
def gpu(architecture, *, reverse=False):
    """Runs graphfuse's calls on CPU tensors through the PTX for a card such as "sm_90"."""
    card = Gpu(GPUTarget("cuda", int(architecture.removeprefix("sm_")), _WARP_SIZE), reverse)
    with hooks.triton_driver(card), hooks.triton_on_cpu_tensors(), hooks.launching(card.launch):
        yield card
