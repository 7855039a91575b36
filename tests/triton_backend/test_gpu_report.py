"""A rehearsal of bench/gpu_report.py, so that a GPU's time is not spent on finding a typo."""

import json
import subprocess
import sys
from pathlib import Path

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
