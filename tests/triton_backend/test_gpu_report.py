"""A rehearsal of bench/gpu_report.py, so that a GPU's time is not spent on finding a typo."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import triton_cases  # noqa: F401 (skips or fails without Triton)

SCRIPT = Path(__file__).parents[2] / "bench" / "gpu_report.py"


def rehearse(folder, seconds):
    command = [sys.executable, SCRIPT, "--toy", "--out", folder, "--seconds", str(seconds)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done, json.loads((folder / "report.json").read_text())["sections"]


def test_every_section_runs_and_checks_its_results(tmp_path):
    done, sections = rehearse(tmp_path, 36_000)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "say nothing about a GPU" in (tmp_path / "report.md").read_text()
    assert "skipped" in sections["tests"]["rows"][0]["pytest"]
    assert "passed" in sections["primitives"]["rows"][0]["pytest"]
    for name in ("propagation", "resnorm", "sweep"):
        rows = sections[name]["rows"]
        assert [row for row in rows if "problem" in row] == []
        ours = [row for row in rows if row["candidate"] in ("graphfuse", "default")]
        assert ours
        assert all(row["ms"] > 0 and row["error"] > 0 for row in ours)


def test_a_report_that_runs_out_of_time_is_saved_and_says_so(tmp_path):
    done, sections = rehearse(tmp_path, 0)
    assert done.returncode == 1
    assert sections["sweep"] == {"status": "out of time", "rows": []}


@pytest.mark.parametrize(
    ("section", "candidate", "fails"),
    [
        ("resnorm", "graphfuse", True),
        ("resnorm", "graphfuse, CUDA graph", True),
        ("sweep", "{'neighbours': 8}", True),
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
