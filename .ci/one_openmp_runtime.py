"""Fails unless the installed C++ kernels run on threads of the OpenMP runtime that torch loaded."""

import re
import warnings
from pathlib import Path

import torch


def runtimes() -> set[str]:
    return set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", Path("/proc/self/maps").read_text()))


torch.set_num_threads(2)
of_torch = runtimes()
warnings.filterwarnings("error", "graphfuse")  # such as that it was built without OpenMP

import graphfuse as gf  # noqa: E402

with gf.use_backend("cpp"):
    gf.resnorm(torch.randn(10_000, 64))
assert runtimes() == of_torch, f"torch loaded {of_torch}, and graphfuse {runtimes() - of_torch}"
assert len(of_torch) == 1, of_torch
print("One OpenMP runtime:", *of_torch)
