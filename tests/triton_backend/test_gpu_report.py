"""A rehearsal of bench/gpu_report.py, so that a GPU's time is not spent on finding a typo."""

import importlib.util
import json
import operator
import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from triton_cases import DEVICE  # skips or fails without Triton

# isort: split
import graphfuse as gf
from gpu import precompile, sections, sweep, timing, workloads
from gpu.cases import ARXIV, CORA, FULL, RESNORM, TOY
from graphfuse_triton.core import runtime
from graphfuse_triton.core.config import CUDA, Tuning

SCRIPT = Path(__file__).parents[2] / "bench" / "gpu_report.py"


def rehearse(folder, seconds, *options):
    command = [
        sys.executable,
        SCRIPT,
        "--toy",
        "--out",
        folder,
        "--seconds",
        str(seconds),
        *options,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done, json.loads((folder / "report.json").read_text())["sections"]


def one_change_a_field(default, changes=sweep.changes):
    """Each field's first value, in the last case that tries it. The whole sweep takes too long."""
    chosen, cases = {}, defaultdict(list)
    for case, alternatives in changes(default).items():
        chosen |= {tuple(change): (case, change) for change in reversed(alternatives)}
    for case, change in chosen.values():
        cases[case].append(change)
    return cases


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """Every measuring section. One process spares most of the time, which goes on imports."""
    if not runtime.INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    scratch = tmp_path_factory.mktemp("report")
    with patch.object(sweep, "changes", one_change_a_field):
        return {name: list(sections.rows(name, TOY, scratch)) for name in sections.SECTIONS}


def test_the_script_runs_sections_and_saves_their_rows(tmp_path):
    done, results = rehearse(tmp_path, 36_000, "--only", "machine", "primitives")
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "report.md").read_text()
    assert "say nothing about a GPU" in text
    assert "### L2 gather rate" in text
    assert "passed" in results["primitives"]["rows"][0]["pytest"]


SPEED_UP, TARGET = "graphfuse's speed-up", "H100 target"
L2_SHARE, COPY_SHARE = "share of L2 gather rate", "share of copy rate"
# The section, part of the case, the candidate, its figure and its target.
TIMED_ROWS = [
    ("machine", "Copy rate", "one copy", "GB/s", None),
    ("machine", "L2 gather rate", "8 warps, 16 loads in flight", "GB/s", None),
    ("propagation", "proteins-like, float32", "graphfuse", L2_SHARE, "share of 0.85"),
    ("propagation", "proteins-like, float32", "cuSPARSE loop, float32", SPEED_UP, "speed-up of 1"),
    ("propagation", "proteins-like, bfloat16", "graphfuse", L2_SHARE, "share of 0.85"),
    ("propagation", "bfloat16", "cuSPARSE loop, bfloat16", SPEED_UP, "speed-up of 1"),
    ("propagation", "bfloat16", "cuSPARSE loop, float32", SPEED_UP, "speed-up of 1"),
    ("propagation", "arxiv-like", "graphfuse", L2_SHARE, None),
    ("propagation", "arxiv-like", "cuSPARSE loop, float32", SPEED_UP, "speed-up of 2"),
    ("propagation", "arxiv-like", "PyG's APPNP on CSR", SPEED_UP, None),
    ("spmm", "mean", "graphfuse", "ms", None),
    ("spmm", "mean", "cuSPARSE", SPEED_UP, "speed-up of 1"),
    ("spmm", "max", "graphfuse", "ms", None),
    ("spmm", "max", "scatter_reduce", SPEED_UP, "speed-up of 1"),
    *(
        ("attention", f"`{name}`", *row)
        for name in ("gat", "gatv2", "dot_attention")
        for row in [("graphfuse", "ms", None), ("PyG's ops", SPEED_UP, "speed-up of 2")]
    ),
    ("small-graphs", "cora-like", "graphfuse", "ms", None),
    ("small-graphs", "cora-like", "graphfuse, CUDA graph", "ms", None),
    ("small-graphs", "cora-like", "cuSPARSE loop, float32", SPEED_UP, None),
    ("small-graphs", "cora-like", "PyG's APPNP", SPEED_UP, "speed-up of 2"),
    ("small-graphs", "fresh", "graphfuse", "ms", None),
    ("small-graphs", "fresh", "PyG's APPNP", SPEED_UP, "speed-up of 2"),
    ("resnorm", "ResNorm", "graphfuse", COPY_SHARE, "share of 0.85"),
    ("resnorm", "ResNorm", "graphfuse, CUDA graph", COPY_SHARE, "share of 0.85"),
    ("resnorm", "ResNorm", "eager PyTorch", SPEED_UP, None),
    ("resnorm", "ResNorm", "layer_norm, a simpler function", SPEED_UP, None),
    ("resnorm", "ResNorm", "torch.compile", SPEED_UP, None),
]


@pytest.mark.parametrize(("section", "case", "candidate", "figure", "target"), TIMED_ROWS)
def test_a_row_is_checked_and_timed(rehearsal, section, case, candidate, figure, target):
    rows = [row for row in rehearsal[section] if case in row.get("case", "")]
    (row,) = [row for row in rows if row["candidate"] == candidate]
    assert row.get(TARGET) == target
    if "PyG" in candidate and importlib.util.find_spec("torch_geometric") is None:
        assert row["problem"] == "torch_geometric is not installed"
    else:
        assert row["ms"] > 0
        assert row[figure] > 0
        assert (row["error"] > 0) == (candidate != "one copy")  # float32 is not float64


def test_each_case_has_its_kernels_times(rehearsal):
    launches = defaultdict(dict)
    for row in rehearsal["kernels"]:
        assert row["ms a call"] > 0
        launches[row["case"]][row["kernel"]] = row["launches a call"]
    assert len(launches) == 6
    for case, counts in launches.items():
        kernel, count = ("affine_kernel", 2) if "ResNorm" in case else ("step_kernel", 2 * TOY.K)
        assert counts[kernel] == count
        assert counts.pop("all kernels") == sum(counts.values())


def test_the_sweep_covers_the_tuning(rehearsal):
    rows = rehearsal["sweep"]
    assert all(row["error"] > 0 and row["speed-up over default"] > 0 for row in rows)
    names = {row["candidate"] for row in rows}
    assert {"default", "cache_bytes = 2048"} <= names
    assert {"cache_bytes": 0} in sweep.changes(CUDA)[ARXIV]
    limits = {"warp_size", "launch_programs", "widest", "fit"}
    for_other_calls = {"gather_rows", "row_bytes", "rows_per_sum", "column_run"}
    for_other_calls |= {"head_threads", "head_programs", "term_elements"}
    assert set(Tuning._fields) - {name.split()[0] for name in names} == limits | for_other_calls


def test_every_kind_of_job_runs_ahead_of_the_timings(rehearsal):
    assert [row.get("problem") for row in rehearsal["compile"]] == [None] * 4


@pytest.mark.parametrize(
    ("case", "change"),
    [(RESNORM, {}), (ARXIV, {}), (ARXIV, {"cache_bytes": 0, "small_edges": 1 << 30})],
    ids=str,
)
def test_a_miniature_launches_the_kernels_of_its_case(case, change, tmp_path, monkeypatch):
    def form(kernel, grid, device, **arguments):
        chosen = {k: v for k, v in arguments.items() if k.isupper() or k == "num_warps"}
        tensors = {k: v.dtype for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        forms.add(repr((kernel.fn.__name__, chosen, tensors)))

    size, tuning, forms = FULL._replace(device=torch.device(DEVICE)), CUDA._replace(**change), set()
    monkeypatch.setattr(runtime, "launch", form)
    precompile.run_miniature(case, tuning, size)
    miniature, forms = forms, set()
    with gf.use_backend("triton"), runtime.use_tuning(tuning):
        workloads.problem_of(case, size, tmp_path).ours()()
    assert forms
    assert forms == miniature


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_gradient_that_is_wrong_in_its_last_column_is_not_timed(tmp_path, factor):
    problem = workloads.propagation_of(ARXIV, TOY, tmp_path)
    results = problem.sparse_loop(torch.float32)()
    assert timing.checked(problem.answer, "right", lambda: lambda: results).run
    results[1][:, -1] *= factor
    row = timing.timed(timing.checked(problem.answer, "wrong", lambda: lambda: results), TOY)
    assert row["problem"] == "wrong result"
    assert "ms" not in row


def test_an_absent_peer_gets_a_row_that_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric.nn", None)
    problem = workloads.propagation_of(CORA, TOY, tmp_path)
    absent = timing.checked(problem.answer, "PyG", problem.pyg_on_edges)
    assert timing.timed(absent, TOY)["problem"] == "torch_geometric.nn is not installed"


def test_a_speed_up_is_the_median_of_alternating_pairs(monkeypatch):
    clock, order = [0.0], []

    def taking(name, *seconds):
        times = iter(seconds)

        def run():
            order.append(name)
            clock[0] += next(times)

        return timing.Candidate({}, run)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    one, other = taking("a", 2, 30, 8), taking("b", 1, 10, 16)
    row = timing.paired(one, other, TOY._replace(rounds=3), "ratio", operator.truediv)
    assert "".join(order) == "abbaab"
    assert row == {"ms": 8000, "ratio": 2}  # the ratio of the medians would be 0.8


def test_shards_run_each_test_once_and_pass_on_a_failure(tmp_path):
    tests = [f"def test_{n}(): assert {n} != 1" for n in range(3)]
    (tmp_path / "test_three.py").write_text("\n".join(tests))
    variables = dict(os.environ, PYTHONPATH=str(SCRIPT.parent), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    command = [sys.executable, "-m", "gpu.shards", "2", "-v"]
    done = subprocess.run(
        command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    outcomes = sorted(re.findall(r"test_(\d) (PASSED|FAILED)", done.stdout))
    assert outcomes == [("0", "PASSED"), ("1", "FAILED"), ("2", "PASSED")]


def test_a_report_that_runs_out_of_time_is_saved_and_says_so(tmp_path):
    done, results = rehearse(tmp_path, 0)
    assert done.returncode == 1
    assert results["sweep"] == {"status": "out of time", "rows": []}
    assert list(results) == [*sections.SECTIONS, "tests", "primitives", "compute-sanitizer"]


@pytest.mark.parametrize(
    ("section", "candidate", "fails"),
    [
        ("resnorm", "graphfuse", True),
        ("resnorm", "graphfuse, CUDA graph", True),
        ("sweep", "neighbours = 8", True),
        ("machine", "one copy", True),
        ("resnorm", "torch.compile", False),
    ],
)
def test_a_wrong_result_fails_the_report_unless_it_is_a_peers(section, candidate, fails):
    result = {"status": "done", "rows": [{"candidate": candidate, "problem": "wrong result"}]}
    assert runpy.run_path(SCRIPT)["failed"]({section: result}) == fails


def test_the_sanitizer_is_found_in_the_toolkit(tmp_path, monkeypatch):
    sanitizer = tmp_path / "bin" / "compute-sanitizer"
    sanitizer.parent.mkdir()
    sanitizer.touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    plan = runpy.run_path(SCRIPT)["plan"](str(tmp_path), toy=False)
    assert str(sanitizer) in [section.command[0] for section in plan]
