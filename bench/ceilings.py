"""What the processor can do at best, measured by code that is not graphfuse's."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

LEVELS = ("L1", "L2", "L3", "memory")
_ROW_BYTES = 128
_SPARE_IDS = 64  # what gather.cpp may look ahead


@functools.cache
def _compiled_gather():
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler = [*os.getenv("CXX", "c++").split(), "-std=c++17", "-O2", native, "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("gather.cpp"), f"{folder}/gather.so"
        subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", library], check=True)
        gather = ctypes.CDLL(library).gather
    gather.argtypes, gather.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 4, ctypes.c_double
    return gather


def _table_bytes(level: str) -> int:
    """Half of a cache, or 32 times the last one."""
    sizes = {
        f"L{(cache / 'level').read_text().strip()}": int((cache / "size").read_text()[:-2]) << 10
        for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        if not (cache / "type").read_text().startswith("Instruction")
    }
    if not sizes or level not in (*sizes, "memory"):
        pytest.skip(f"the system names no size for {level}")
    return 32 * max(sizes.values()) if level == "memory" else sizes[level] // 2


class Gather:
    """Reads at least `wanted` bytes as random rows of a table, on torch's number of threads."""

    def __init__(self, level: str, wanted: int, most_bytes: int = 2 << 30) -> None:
        rows = min(_table_bytes(level), most_bytes) // _ROW_BYTES
        self.threads, self.prefetches = torch.get_num_threads(), level in ("L3", "memory")
        self.count = 4 * max(rows // 4, 2048)
        each_repeat = self.threads * self.count * _ROW_BYTES
        self.repeats = -(-wanted // each_repeat)
        self.moved_bytes = self.repeats * each_repeat
        marks = torch.randint(2, (rows,), dtype=torch.float32)  # which add up without rounding
        self.table = marks[:, None].repeat(1, _ROW_BYTES // 4)
        self.ids = torch.randint(rows, (self.threads * self.count + _SPARE_IDS,), dtype=torch.int32)
        marked = int(marks[self.ids[:-_SPARE_IDS]].count_nonzero())
        self.total = marked * self.table.shape[1] * self.repeats

    def __call__(self) -> float:
        arrays = self.table.data_ptr(), self.ids.data_ptr()
        return _compiled_gather()(*arrays, self.count, self.repeats, self.threads, self.prefetches)

    def check(self, total: float) -> None:
        assert total == self.total
