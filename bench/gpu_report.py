"""Time, tune and test the Triton back end on this machine's GPU, within eight minutes.

    python bench/gpu_report.py --out gpu-report

Needs torch, Triton, NumPy and pytest, but no network and no installed graphfuse. PyG's rows need
PyG. Writes report.json, report.md and a log for each section, and saves after every row. `--toy`
rehearses the report on the CPU, through Triton's interpreter. Exits with 1 if graphfuse failed or
gave a wrong result, or if a section ran out of time.
"""

import argparse
import contextlib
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

ROOT = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 2
REHEARSAL = "Rehearsal in Triton's interpreter on a CPU: these figures say nothing about a GPU."
LEGEND = (
    "Times are medians for forward plus backward, host time included; only the section `kernels` "
    "leaves it out. A speed-up is the median over paired, alternating runs. An error is relative "
    "RMS against float64. A target is an aim, not a measurement."
)


class Section(NamedTuple):
    name: str
    command: list[str] | None  # None if its program is not installed
    ends_by: float  # a share of the time allowed; what one section saves, the next may use


def plan(scratch: str, toy: bool) -> list[Section]:
    def timed(name: str) -> list[str]:
        return [sys.executable, "-m", "gpu.sections", name, scratch, *(["--toy"] if toy else [])]

    def sharded(processes: int, *arguments: str) -> list[str]:
        processes = 1 if toy else min(processes, len(os.sched_getaffinity(0)))
        return [sys.executable, "-m", "gpu.shards", str(processes), *options, *arguments]

    options = ["-v", "--tb=short", "-p", "no:cacheprovider"]
    pytest = [sys.executable, "-m", "pytest", *options]
    on_gpu, primitives = (
        f"tests/triton_backend/test_{name}.py" for name in ("on_a_gpu", "triton_primitives")
    )
    selection = ["-k", "constant_rows"] if toy else []
    sanitized = None
    toolkit = Path(os.getenv("CUDA_HOME", "/usr/local/cuda"), "bin")  # often not on PATH
    folders = os.pathsep.join([*os.get_exec_path(), str(toolkit)])
    if not toy and (sanitizer := shutil.which("compute-sanitizer", path=folders)):
        check = [sanitizer, "--tool=memcheck", "--error-exitcode=1"]
        sanitized = [*check, *pytest, primitives, "-k", "matches_plain and miniature and 47"]
    return [
        Section("compile", timed("compile"), 0.16),
        Section("machine", timed("machine"), 0.19),
        Section("propagation", timed("propagation"), 0.32),
        Section("spmm", timed("spmm"), 0.36),
        Section("attention", timed("attention"), 0.43),
        Section("small-graphs", timed("small-graphs"), 0.47),
        Section("resnorm", timed("resnorm"), 0.55),
        Section("kernels", timed("kernels"), 0.59),
        Section("sweep", timed("sweep"), 0.73),
        Section("tests", sharded(4, on_gpu), 0.84),  # more could fill the GPU's memory
        Section("primitives", sharded(12, primitives, *selection), 0.94),
        Section("compute-sanitizer", sanitized, 1.0),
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
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return "" if value is None else " ".join(str(value).replace("|", "/").split())

    columns = list(dict.fromkeys(key for row in rows for key in row if key != "case"))
    columns.sort(key=lambda column: column in ("H100 target", "problem"))
    lines = [columns, ["---"] * len(columns), *([cell(r.get(c)) for c in columns] for r in rows)]
    return [f"| {' | '.join(line)} |" for line in lines]


def save(report: dict[str, Any], folder: Path) -> None:
    lines = ["# graphfuse on a GPU", "", LEGEND]
    lines += ["", REHEARSAL] if report["rehearsal"] else []
    for name, result in report["sections"].items():
        lines += ["", f"## {name}: {result['status']}"]
        for case in dict.fromkeys(row.get("case") for row in result["rows"]):
            lines += ["", f"### {case}"] if case else []
            lines += ["", *table([row for row in result["rows"] if row.get("case") == case])]
    for name, text in (
        ("report.json", json.dumps(report, indent=1)),
        ("report.md", "\n".join(lines)),
    ):
        (folder / f"{name}.part").write_text(text + "\n")
        (folder / f"{name}.part").replace(folder / name)


def failed(results: dict[str, dict[str, Any]]) -> bool:
    """A peer may be absent or out of memory. The ceilings and the sweep have no peers."""
    return any(r["status"] not in ("done", "not available") for r in results.values()) or any(
        "problem" in row
        and (name in ("machine", "sweep") or row["candidate"].startswith("graphfuse"))
        for name, result in results.items()
        for row in result["rows"]
    )


def sees_a_gpu() -> bool:
    import torch  # slow to import, and a rehearsal need not ask

    return torch.cuda.is_available()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="a folder")
    parser.add_argument("--seconds", type=float, default=460, help="for all sections together")
    parser.add_argument("--toy", action="store_true", help="rehearse without a GPU")
    names = [section.name for section in plan("", toy=True)]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these sections")
    arguments = parser.parse_args()
    if not (arguments.toy or sees_a_gpu()):
        parser.error("torch sees no GPU; --toy rehearses the report on the CPU")

    arguments.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any]] = {}
    report = {"version": FORMAT_VERSION, "rehearsal": arguments.toy, "sections": results}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for section in plan(scratch, arguments.toy):
            if section.name not in arguments.only:
                continue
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
