"""Runs pytest in several processes without pytest-xdist, and reports each failure as it happens.

python -m gpu.shards PROCESSES PYTEST_ARGUMENTS...

With `--compile-only` each launch just compiles its kernel into Triton's cache, and no outcome
counts. Compiling is most of the time of a first run, and it needs little of a GPU's memory.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", metavar="INDEX/COUNT")
    parser.addoption("--compile-only", action="store_true")


@pytest.hookimpl(trylast=True)  # after `-k` has chosen
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--shard").split("/"))
    items[:] = items[index::count]


@pytest.fixture(autouse=True)
def _launches_only_compile(pytestconfig, monkeypatch):
    if pytestconfig.getoption("--compile-only"):
        from graphfuse_triton.core import runtime

        def compile_only(kernel, grid, device, **arguments):
            if not runtime.INTERPRETED:
                kernel.warmup(grid=grid, **arguments)

        monkeypatch.setattr(runtime, "launch", compile_only)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and item.config.getoption("--compile-only"):
        report.outcome = "passed"
    return report


def pytest_runtest_logreport(report):
    """pytest itself keeps the tracebacks for its end, which a run out of time never reaches."""
    if report.failed:
        failure = {"failed": report.nodeid, "why": report.longreprtext}
        print(f"\n{json.dumps(failure)}", flush=True)


def main() -> int:
    count, arguments = sys.argv[1], sys.argv[2:]
    variables = os.environ | ({} if count == "1" else {"OMP_NUM_THREADS": "1"})

    def run(index: int) -> bool:
        command = [sys.executable, "-m", "pytest", "-p", "gpu.shards", f"--shard={index}/{count}"]
        with subprocess.Popen([*command, *arguments], env=variables, stdout=subprocess.PIPE) as one:
            for line in one.stdout:
                sys.stdout.buffer.write(line)  # whole lines, so that shards do not mix
                sys.stdout.buffer.flush()
        is_idle = index > 0 and one.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
        return one.returncode == 0 or is_idle

    with ThreadPoolExecutor(int(count)) as pool:
        return int(not all(list(pool.map(run, range(int(count))))))


if __name__ == "__main__":
    sys.exit(main())
