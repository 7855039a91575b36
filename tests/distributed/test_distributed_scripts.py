"""The example, the benchmark and the manual's snippets, run as their users run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rank_pool import LOOPBACK, PATIENCE, RankPool, whole

import graphfuse as gf
from support import assert_close, features, random_edges

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def output_of(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_example_learns_under_torchrun():
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    example = "examples/distributed.py --nodes 2000 --epochs 20"
    output = output_of(*f"{torchrun} {loopback} {example}".split())
    assert "rank=0/2" in output
    assert "rank=1/2" in output
    # Without the graph, the best possible classifier gets 0.55.
    assert float(re.search(r"test accuracy (\S+)", output)[1]) > 0.85


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_benchmark_reports_every_rank():
    arguments = "--ranks 2 --scale 0.01 -K 2"
    output = output_of("bench/distributed_traffic.py", *arguments.split())
    rows = re.findall(r"\| 2 \| \d \| \S+ \| (\S+)% \| \S+ \| (\S+) \|", output)
    assert len(rows) == 2
    assert all(float(share) <= 60 and float(received) > 0 for share, received in rows)


def run_snippets(group):
    page, names = (ROOT / "docs/distributed.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    edges = random_edges(30, 100)
    x = features(int(edges.max()) + 1, 4)
    out = names["embed"](edges[:, group.rank() :: 3], x.__getitem__)
    expected = gf.reference.gcn_plus_resnorm(x.double(), edges, K=10, repulsion=0.1)
    assert_close(whole(out, group), expected)
    assert names["make_norm"]().process_group is group


def test_snippets_in_the_manual():
    with RankPool() as pool:
        pool.run(3, run_snippets)
