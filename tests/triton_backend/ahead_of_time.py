"""Compile recorded launches for a GPU that is not here, and report on the machine code.

Run as `python ahead_of_time.py sm_90` without TRITON_INTERPRET; prints JSON. A stand-in driver
names the target, so Triton's launch path specialises the arguments as it would on that card.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import triton
import triton_cases as cases
from triton.backends.compiler import GPUTarget

from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import CUDA, ROCM

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}

# As PTX and AMDGCN spell them. `exchanges` move values between threads.
INSTRUCTIONS = {
    "loads": r"ld\.global|(?:global|buffer)_load",
    "wide_loads": r"ld\.global\S*\.(?:v4\.b32|v2\.b64)|(?:global|buffer)_load_(?:dwordx4|b128)",
    "atomics": r"\b(?:atom|red)\.global|(?:global|buffer|flat)_atomic",
    "barriers": r"bar\.sync|s_barrier",
    "hints": r"evict_first",
    "exchanges": r"shfl\.|bar\.sync|\.shared|\bds_\w+|_dpp|s_barrier",
}

PIECES = ("pieces", "piece_rows", "d_value_pieces")  # what a walk of rows adds up first
LARGE = 30_000  # nodes from which a graph here is laid out as a large one

# Calls, values of N, D, dtype. Every N after the first must reuse the first one's kernels.
# At 30,000 nodes and D = 256 a float32 gather runs in slabs.
SPREAD = [
    ([cases.linear, cases.every_step_forward, cases.resnorm], [30_000, 32_768], 256, torch.float32),
    ([cases.linear_with_everything, cases.edge_values], [300, 320], 47, torch.bfloat16),
    ([cases.every_step_forward, cases.every_step_backward], [3000, 4097], 40, torch.float16),
    ([cases.every_step_forward, cases.grouped_resnorm], [300], 8415, torch.float64),
    ([cases.resnorm_with_epilogue, cases.dropout, cases.rectifier], [300, 1], 256, torch.float32),
    ([cases.resnorm_with_gelu], [300], 8415, torch.float64),
    ([cases.spmm_maxima], [300, 320], 47, torch.bfloat16),
    ([cases.gat], [30_000, 32_768], 32, torch.float32),
    ([cases.dot_with_learnt_features, cases.edge_softmax], [300, 320], 150, torch.bfloat16),
    ([cases.linear], [300], 1, torch.float32),
    ([cases.linear, cases.unshifted_resnorm], [999, 1, 16], 7, torch.float32),
]


class StandInDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target  # only a key to Triton's caches

    def get_current_stream(self, device):
        return 0


def record(target, calls, num_nodes, width, dtype):
    tuning = CUDA if target.backend == "cuda" else ROCM._replace(warp_size=target.warp_size)
    if num_nodes >= LARGE:
        tuning = tuning._replace(small_edges=0)
    with runtime.use_tuning(tuning), cases.recorded_launches(run=False) as launches:
        problem = cases.Problem(num_nodes, width, dtype)
        for call in calls:
            call(cases.TRITON, problem)
    return launches


def compile_launch(target, launch):
    triton.runtime.driver.set_active(StandInDriver(target))
    return launch.kernel.warmup(grid=launch.grid, **launch.arguments)


def innermost_loops(assembly):
    """The text of each loop that holds no other, found by the comments LLVM puts on its blocks."""
    loops, inner = defaultdict(str), []
    for block in re.split(r"^(?=(?:\$L__|\.L)BB\w+:|(?://|;) %bb\.)", assembly, flags=re.MULTILINE):
        if "This Inner Loop Header" in block:
            header = re.search(r"BB\w+", block)[0]
            inner.append(header)
            loops[header] += block
        elif member := re.search(r"in Loop: Header=(BB\w+)", block):
            loops[member[1]] += block
    return [loops[header] for header in inner]


def nvidia_resources(compiled):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spilled = int(re.search(r"STACK:(\d+)", usage)[1]) + int(re.search(r"LOCAL:(\d+)", usage)[1])
    return int(re.search(r"REG:(\d+)", usage)[1]), spilled


def amd_resources(compiled):
    fields = ["vgpr_count", "private_segment_fixed_size"]
    return [int(re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])[1]) for name in fields]


def describe(target, compiled):
    nvidia = target.backend == "cuda"
    assembly = compiled.asm["ptx" if nvidia else "amdgcn"]
    registers, spilled_bytes = (nvidia_resources if nvidia else amd_resources)(compiled)

    def count(text):
        return {kind: len(re.findall(pattern, text)) for kind, pattern in INSTRUCTIONS.items()}

    loops = [count(loop) for loop in innermost_loops(assembly)]
    return {
        "registers": registers,
        "spilled_bytes": spilled_bytes,
        **count(assembly),
        "loops": [loop for loop in loops if loop["loads"]],
    }


def survey(target, spread):
    """One record for each distinct compiled kernel."""
    records = {}
    for calls, sizes, width, dtype in spread:
        for num_nodes in sizes:
            for launch in record(target, calls, num_nodes, width, dtype):
                compiled, arguments = compile_launch(target, launch), launch.arguments
                if compiled.hash not in records:
                    records[compiled.hash] = {
                        "kernel": launch.name,
                        "case": f"{launch.name}, N = {num_nodes}, D = {width}, {dtype}",
                        "first_size": num_nodes == sizes[0],
                        "neighbours": arguments.get("NEIGHBOURS"),
                        "kind": arguments.get("KIND"),
                        "width": arguments.get("WIDTH"),
                        "row_bytes": launch.matrix_row_bytes,
                        "has_pieces": any(arguments.get(name) is not None for name in PIECES),
                        "walks_pieces": arguments.get("owners") is not None,
                        "takes_stats": arguments.get("stats") is not None,
                        **describe(target, compiled),
                    }
    return list(records.values())


if __name__ == "__main__":
    print(json.dumps(survey(TARGETS[sys.argv[1]], SPREAD)))
