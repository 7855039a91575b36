"""Test, time and tune the Triton back end on this machine's GPU, within eight minutes.

    python bench/gpu_report.py --out gpu-report

Needs torch, Triton, NumPy and pytest, but no network and no installed graphfuse. Writes
report.json, report.md and a log for each section, and saves after every row. `--toy` rehearses the
report on the CPU, through Triton's interpreter. Exits with 1 if graphfuse failed or gave a wrong
result, or if a section ran out of time.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 1
REHEARSAL = "Rehearsal in Triton's interpreter on a CPU: these figures say nothing about a GPU."


class Section(NamedTuple):
    name: str
    command: list[str] | None  # None if its program is not installed
    ends_by: float  # a share of the time allowed; what one section saves, the next may use


def plan(scratch: str, toy: bool) -> list[Section]:
    def timed(name: str) -> list[str]:
        return [sys.executable, "-m", "gpu.sections", name, scratch, *(["--toy"] if toy else [])]

    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    on_gpu, primitives = (
        f"tests/triton_backend/test_{name}.py" for name in ("on_a_gpu", "triton_primitives")
    )
    # Most of their time goes on compiling, which spreads over cores.
    workers = ["-n", "auto", "--maxprocesses=8"] if importlib.util.find_spec("xdist") else []
    selection = ["-k", "unaligned"] if toy else workers
    sanitized = None
    toolkit = Path(os.getenv("CUDA_HOME", "/usr/local/cuda"), "bin")  # often not on PATH
    folders = os.pathsep.join([*os.get_exec_path(), str(toolkit)])
    if not toy and (sanitizer := shutil.which("compute-sanitizer", path=folders)):
        check = [sanitizer, "--tool=memcheck", "--error-exitcode=1"]
        sanitized = [*check, *pytest, primitives, "-k", "matches_plain and miniature and 47"]
    return [
        Section("machine", timed("machine"), 0.05),
        Section("tests", [*pytest, on_gpu], 0.25),
        Section("propagation", timed("propagation"), 0.42),
        Section("resnorm", timed("resnorm"), 0.52),
        Section("primitives", [*pytest, primitives, *selection], 0.66),
        Section("compute-sanitizer", sanitized, 0.76),
        Section("sweep", timed("sweep"), 1.0),
    ]


def environment(section: Section, toy: bool) -> dict[str, str]:
    paths = [str(ROOT / folder) for folder in ("python", "kernels", "bench")]
    variables = dict(os.environ, TRITON_INTERPRET=str(int(toy)), PYTHONUNBUFFERED="1")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))
    if toy:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if section.name == "compute-sanitizer":
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or overruns stay inside torch's pool
    return variables


def run(
    command: list[str], variables: dict[str, str], seconds: float, result: dict[str, Any]
) -> Iterator[str]:
    """The output of `command`, line by line. Sets `result["status"]` at the end.

    A process for each section keeps the time limit, and keeps a GPU fault from the others.
    """
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:

        def stop() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        deadline = time.monotonic() + seconds
        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            yield from process.stdout or ()
            process.wait()
        finally:
            timer.cancel()
            if process.returncode is None:
                stop()
    late = time.monotonic() >= deadline
    result["status"] = "done" if process.returncode == 0 else "out of time" if late else "failed"


def table(rows: list[dict[str, Any]]) -> list[str]:
    def cell(value: Any) -> str:
        text = f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)
        return " ".join(text.replace("|", "/").split())

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(r.get(c)) for c in columns] for r in rows)]
    return [f"| {' | '.join(line)} |" for line in lines] if rows else []


def save(report: dict[str, Any], folder: Path) -> None:
    lines = ["# graphfuse on a GPU", "", "Times are for forward plus backward."]
    lines += ["", REHEARSAL] if report["rehearsal"] else []
    for name, result in report["sections"].items():
        lines += ["", f"## {name}: {result['status']}", "", *table(result["rows"])]
    for name, text in (
        ("report.json", json.dumps(report, indent=1)),
        ("report.md", "\n".join(lines)),
    ):
        (folder / f"{name}.part").write_text(text + "\n")
        (folder / f"{name}.part").replace(folder / name)


def failed(results: dict[str, dict[str, Any]]) -> bool:
    """A peer may be absent or out of memory. In the sweep every candidate is graphfuse."""
    return any(r["status"] not in ("done", "not available") for r in results.values()) or any(
        "problem" in row and (name == "sweep" or row["candidate"].startswith("graphfuse"))
        for name, result in results.items()
        for row in result["rows"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="a folder")
    parser.add_argument("--seconds", type=float, default=460, help="for all sections together")
    parser.add_argument("--toy", action="store_true", help="rehearse without a GPU")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --toy rehearses the report on the CPU")

    arguments.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any]] = {}
    report = {"version": FORMAT_VERSION, "rehearsal": arguments.toy, "sections": results}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for section in plan(scratch, arguments.toy):
            print(f"{time.monotonic() - start:4.0f} s  {section.name}", file=sys.stderr)
            result = results[section.name] = {"status": "not available", "rows": []}
            if section.command is not None:
                result["status"] = "unfinished"
                seconds = start + section.ends_by * arguments.seconds - time.monotonic()
                variables = environment(section, arguments.toy)
                with open(arguments.out / f"{section.name}.log", "w", buffering=1) as log:
                    for line in run(section.command, variables, seconds, result):
                        log.write(line)
                        if line.startswith('{"'):
                            result["rows"].append(json.loads(line))
                            save(report, arguments.out)
                        elif re.match(r"=+ .* in [\d.]+s", line):  # the last line of pytest
                            result["rows"].append({"pytest": line.strip("= \n")})
            save(report, arguments.out)
    print((arguments.out / "report.md").read_text())
    return int(failed(results))


if __name__ == "__main__":
    sys.exit(main())
