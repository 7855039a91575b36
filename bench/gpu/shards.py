"""Runs pytest in several processes without pytest-xdist. Compiling is most of the tests' time.

python -m gpu.shards PROCESSES PYTEST_ARGUMENTS...
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest


@pytest.hookimpl(trylast=True)  # after `-k` has chosen
def pytest_collection_modifyitems(items: list[Any]) -> None:
    shard, count = map(int, os.environ["GPU_REPORT_SHARD"].split("/"))
    items[:] = items[shard::count]


def main() -> int:
    count, arguments = int(sys.argv[1]), sys.argv[2:]

    def run(shard: int) -> int:
        command = [sys.executable, "-m", "pytest", "-p", "gpu.shards", *arguments]
        variables = dict(os.environ, GPU_REPORT_SHARD=f"{shard}/{count}", OMP_NUM_THREADS="1")
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
            for line in process.stdout or ():
                os.write(sys.stdout.fileno(), line)  # whole lines, so that shards do not mix
        return process.returncode

    with ThreadPoolExecutor(count) as pool:
        return int(any(list(pool.map(run, range(count)))))


if __name__ == "__main__":
    sys.exit(main())
