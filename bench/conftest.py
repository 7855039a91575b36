import ctypes
import os
import sys

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # gives the peers huge pages; read by torch
if sys.platform == "linux":
    # M_ARENA_MAX = 1. Other arenas keep freed pages resident, which would hide part of a peak.
    ctypes.CDLL(None).mallopt(-8, 1)

import functools
import gc
from pathlib import Path

import pytest
import torch

import graphs
from harness import Harness


def pytest_addoption(parser):
    parser.addoption("--graphs", type=Path, help="a folder of real graphs; see docs/performance.md")
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.addoption("--full", action="store_true", help="every case, not only the quick set")
    parser.addoption("--toy", action="store_true", help="every case, at toy sizes")
    parser.addoption("--profile", action="store_true", help="each GPU kernel's time, and no peer")
    parser.addoption("--cache", type=Path, help="a folder that keeps generated graphs")
    parser.addoption("--rounds", type=int, help="of every case (default: 3 to 21, by its length)")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: in the quick set")
    if (folder := config.getoption("--graphs")) is not None and not folder.is_dir():
        raise pytest.UsageError(f"--graphs: {folder} is not a folder")


def pytest_collection_modifyitems(config, items):
    """Chooses the set, and orders it so that each graph is loaded once."""

    def place(item):
        name = item.callspec.params.get("graph", "") if hasattr(item, "callspec") else ""
        return ["", *graphs.SOURCES].index(name.partition("+")[0])

    if not (config.getoption("--full") or config.getoption("--toy")):
        config.hook.pytest_deselected(items=[i for i in items if not i.get_closest_marker("quick")])
        items[:] = [item for item in items if item.get_closest_marker("quick")]
    items.sort(key=place)
    gc.freeze()  # so that a collection between cases need not walk all of torch


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_benchmark_update_machine_info(config, machine_info):
    device = torch.device(config.getoption("--device"))
    machine_info.update(
        torch=torch.__version__,
        threads=torch.get_num_threads(),
        wait_policy=os.getenv("OMP_WAIT_POLICY"),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    )
    if device.type == "cpu":
        from graphfuse._core import cpp

        machine_info["isa"] = cpp.ISAS[cpp.isa]


@pytest.fixture(scope="session")
def save_results(pytestconfig):
    """pytest-benchmark itself saves only at the end, which a process out of memory never sees."""
    session = pytestconfig._benchmarksession
    session.get_machine_info = functools.cache(session.get_machine_info)
    return lambda: session.json and session.benchmarks and session.handle_saving()


@pytest.fixture
def harness(benchmark, pytestconfig, save_results):
    torch.manual_seed(0)
    yield Harness(benchmark, pytestconfig)
    save_results()
    if not pytestconfig.getoption("--toy"):
        gc.collect()


@pytest.fixture
def graph(request, harness, pytestconfig):
    size = "toy" if harness.toy else "thin" if harness.only_compiles else "full"
    folders = pytestconfig.getoption("--graphs"), pytestconfig.getoption("--cache")
    return graphs.load(request.param, harness.device, size, *folders)


def pytest_generate_tests(metafunc):
    """`@cases(...)` names a graph, and the fixture of that name loads it."""
    if table := getattr(metafunc.function, "cases", None):
        names, rows = table
        metafunc.parametrize(names, rows, indirect=["graph"] * ("graph" in names))
