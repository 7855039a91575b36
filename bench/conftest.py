import ctypes
import os
import sys

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # gives the peers huge pages; read by torch
if sys.platform == "linux":
    # M_ARENA_MAX = 1. Other arenas keep freed pages resident, which would hide part of a peak.
    ctypes.CDLL(None).mallopt(-8, 1)

from pathlib import Path

import pytest
import torch

from graphs import Graphs
from harness import Harness


def pytest_addoption(parser):
    parser.addoption("--graphs", type=Path, help="a folder of real graphs; see docs/performance.md")
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.addoption("--quick", action="store_true", help="toy sizes, to check that it all runs")
    parser.addoption("--rounds", type=int, default=5, help="the most for a long case (default 5)")


@pytest.fixture(scope="session")
def graphs(pytestconfig):
    option = pytestconfig.getoption
    return Graphs(option("--graphs"), torch.device(option("--device")), option("--quick"))


def pytest_benchmark_update_machine_info(config, machine_info):
    device = torch.device(config.getoption("--device"))
    machine_info.update(
        torch=torch.__version__,
        threads=torch.get_num_threads(),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    )


@pytest.fixture
def harness(benchmark, graphs, pytestconfig):
    rounds = 1 if graphs.quick else pytestconfig.getoption("--rounds")
    return Harness(benchmark, graphs.device, rounds)
