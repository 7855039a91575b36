"""Executes the PTX that Triton compiles for a GPU, on CPU tensors, and checks every access.

    with emulator.gpu("sm_90"):
        y = gf.resnorm(x)

launch.py compiles a launch, parse.py and decode.py turn its PTX into instructions, and machine.cpp
interprets them a warp at a time. To add an instruction, add a line to the header of its family:
integers.h, floats.h, conversions.h, collectives.h, global_memory.h or shared_memory.h.
"""

from . import faults
from .launch import gpu, run

__all__ = ["faults", "gpu", "run"]
