"""A rehearsal of bench/gpu_report.py, so that a GPU's time is not spent on finding a typo.

`make bench ARGS=--toy` runs every case that the report times. Here some run on the interpreter.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from triton_cases import recorded_launches  # skips or fails without Triton

# isort: split
import pytest

import gpu_report
import graphfuse as gf
import synthetic
import test_bench_tuning
from graphfuse._tools.cli.measure import forward_backward
from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import CUDA, Tuning

pytestmark = pytest.mark.slow

SECTIONS = {section.name: section for part in gpu_report.PARTS.values() for section in part}


def rehearse(folder, *options):
    command = [sys.executable, gpu_report.__file__, "--toy", "--out", folder, *options]
    variables = os.environ | {"PYTEST_XDIST_WORKER": ""}  # in a worker, nothing would be timed
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


def sections_of(path):
    return json.loads(path.read_text())["sections"]


def test_both_parts_run_their_sections_and_save_their_tables(tmp_path):
    chosen = (
        "constant_rows or gather_on_a_gpu or dense_graph or (test_resnorm and 40)"
        " or (test_a_change and (None-None or head_threads or stream_threads))"
    )
    names = ["primitives", "compile-sweep", "sweep", "machine", "propagation", "resnorm", "kernels"]
    done = rehearse(tmp_path, "--seconds", "36000", "-k", chosen, "--only", *names)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in sections_of(tmp_path / "tests.json")["primitives"]["summaries"][0]
    tests, timings = ((tmp_path / f"{part}.md").read_text() for part in gpu_report.PARTS)
    assert "say nothing about a GPU" in tests
    assert "say nothing about a GPU" in timings
    assert len(re.findall(r": no change \| [\d.,]+ \| the default", tests)) == 13
    assert "gatv2, arxiv-like: head_threads = 64" in tests
    for row in (
        r"A bare gather of 128-byte rows from L2 .*",
        r"GCN\+, proteins-like, D = 256, K = 4 \| a bare gather from L2",
        r"The same from a CUDA graph \| [\d.,]+ \| compiled",
        r"step_kernel \| 8",
        r"affine_kernel \| 2",
    ):
        assert re.search(rf"^\| {row} \|", timings, re.MULTILINE), row


def test_every_section_names_tests_that_exist():
    for section in SECTIONS.values():
        for test in section.tests:
            path, _, name = test.partition("::")
            assert f"def {name}{'(' * bool(name)}" in (gpu_report.ROOT / path).read_text()


def test_the_tests_come_first_on_kernels_that_are_compiled():
    first, second, third = next(iter(gpu_report.PARTS.values()))[:3]
    assert "--compile-only" in first.options
    assert first.tests == second.tests + third.tests


def test_the_sweep_covers_the_tuning():
    limits = {"warp_size", "launch_programs", "widest", "fit"}
    for_other_calls = {"gather_rows", "row_bytes", "rows_per_sum", "column_run", "term_elements"}
    swept = {field for _, _, field, _ in test_bench_tuning.ROWS}
    assert set(Tuning._fields) - swept == limits | for_other_calls


def test_a_thin_graph_needs_the_kernels_of_the_whole_one():
    def forms(density):
        edges, tuning = synthetic.proteins_like(0.03, density=density), CUDA._replace(small_edges=0)
        x = torch.empty(int(edges.max()) + 1, 256)
        with (
            gf.use_backend("triton"),
            runtime.use_tuning(tuning),
            recorded_launches(run=False) as seen,
        ):
            forward_backward(lambda x: gf.gcn_plus(x, edges, K=3), x, x)
        return {
            repr(
                [
                    (k, getattr(v, "dtype", v))
                    for k, v in one.arguments.items()
                    if k.isupper() or torch.is_tensor(v)
                ]
            )
            for one in seen
        }

    assert forms(0.02) == forms(1.0) != set()


def shards(folder, *arguments):
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables["PYTHONPATH"] = str(Path(gpu_report.__file__).parent)
    command = [sys.executable, "-m", "gpu.shards", *arguments]
    return subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)


def test_shards_run_each_test_once_and_pass_on_a_failure(tmp_path):
    tests = [f"def test_{n}(): assert {n} != 1" for n in range(3)]
    (tmp_path / "test_three.py").write_text("\n".join(tests))
    with shards(tmp_path, "2", "-v") as process:
        outcomes = sorted(re.findall(r"test_(\d) (PASSED|FAILED)", process.stdout.read()))
    assert process.returncode == 1
    assert outcomes == [("0", "PASSED"), ("1", "FAILED"), ("2", "PASSED")]


def test_a_failure_is_saved_although_its_section_never_ends(tmp_path, monkeypatch):
    """Once the first test's failure is saved, the second ends the run as a time limit would."""
    (tests := tmp_path / "test_two.py").write_text(
        "import os, pathlib, time\n"
        "def test_wrong(): assert 6 * 7 == 43\n"
        "def test_killed():\n"
        f"    while not pathlib.Path({str(tmp_path / 'part.md')!r}).exists(): time.sleep(0.05)\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    monkeypatch.setattr(gpu_report, "PARTS", {"part": [gpu_report.Section("s", 1, [str(tests)])]})
    monkeypatch.setattr(sys, "argv", ["gpu_report.py", "--toy", "--out", str(tmp_path)])
    assert gpu_report.main() == 1
    (why,) = sections_of(tmp_path / "part.json")["s"]["failures"].values()
    assert "assert (6 * 7) == 43" in why
    assert why in (tmp_path / "part.md").read_text()


def test_a_report_that_runs_out_of_time_is_saved_and_says_so(tmp_path):
    assert rehearse(tmp_path, "--seconds", "0", "--part", "timings").returncode == 1
    results = sections_of(tmp_path / "timings.json")
    assert list(results) == [section.name for section in gpu_report.PARTS["timings"]]
    assert {result["status"] for result in results.values()} == {"out of time"}


def test_the_sanitizer_is_found_in_the_toolkit(tmp_path, monkeypatch):
    sanitizer = tmp_path / "bin" / "compute-sanitizer"
    sanitizer.parent.mkdir()
    sanitizer.touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert gpu_report.command_of(SECTIONS[sanitizer.name], "", False, "")[0] == str(sanitizer)
