"""Test, tune and time the Triton back end on this machine's GPU.

    python bench/gpu_report.py --out gpu-report --part tests     # tests and the sweep
    python bench/gpu_report.py --out gpu-report --part timings   # beside the peers

Each part stops within nine minutes, and without `--part` both run. They need torch, Triton, NumPy,
SciPy, PyG, pytest and pytest-benchmark, but no network and no installed graphfuse. A part writes
PART.md, PART.json and PART.log, and saves after every failure and every section. `--toy` rehearses
it on the CPU, through Triton's interpreter. Exits with 1 if a section failed or ran out of time.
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
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import report as tables

ROOT = Path(__file__).resolve().parents[1]
REHEARSAL = "Rehearsal in Triton's interpreter on a CPU: these figures say nothing about a GPU."


class Section(NamedTuple):
    name: str
    ends_by: float  # a share of the part's time; what one section saves, the next may use
    tests: list[str]  # as pytest names them
    options: tuple[str, ...] = ()
    processes: int = 1


def _bench(file: str, *names: str) -> list[str]:
    path = f"bench/test_bench_{file}.py"
    return [f"{path}::test_{name}" for name in names] or [path]


ON_A_GPU = ["tests/triton_backend/test_on_a_gpu.py"]
PRIMITIVES = ["tests/triton_backend/test_triton_primitives.py"]
EPOCHS = _bench("training", "epoch", "mini_batches")
PROPAGATION = _bench("propagation", "gcn_plus", "dense_graph", "bfloat16", "fresh_edge_index")
AGGREGATION = (
    _bench("spmm", "spmm") + _bench("attention", "attention") + _bench("messages", "layer")
)
RESNORM = _bench("resnorm", "resnorm", "relu_and_dropout")
COMPILE = ("--compile-only",), 16
PARTS = {
    "tests": [
        Section("compile-tests", 0.25, ON_A_GPU + PRIMITIVES, *COMPILE),
        Section("tests", 0.42, ON_A_GPU, processes=4),  # more could fill the GPU's memory
        Section("primitives", 0.5, PRIMITIVES, processes=12),
        Section(
            "compute-sanitizer", 0.58, PRIMITIVES, ("-k", "matches_plain and miniature and 47")
        ),
        Section("compile-sweep", 0.72, _bench("tuning"), *COMPILE),
        Section("sweep", 1.0, _bench("tuning"), ("--rounds", "5")),
    ],
    "timings": [
        Section("compile-timings", 0.25, EPOCHS + PROPAGATION + AGGREGATION + RESNORM, *COMPILE),
        Section("machine", 0.29, _bench("ceilings")),
        Section("epochs", 0.6, EPOCHS, ("--rounds", "7")),
        Section("propagation", 0.75, PROPAGATION, ("--rounds", "7")),
        Section("aggregation", 0.83, AGGREGATION, ("--rounds", "7")),
        Section("resnorm", 0.9, RESNORM),
        Section("kernels", 1.0, PROPAGATION + AGGREGATION + RESNORM, ("--profile",)),
    ],
}


@dataclass
class Result:
    status: str = "unfinished"
    summaries: list[str] = field(default_factory=list)  # the last line of each pytest
    failures: dict[str, str] = field(default_factory=dict)
    tables: str = ""


def command_of(section: Section, scratch: str, toy: bool, keyword: str) -> list[str] | None:
    """None if the section's program is not installed."""
    processes = 1 if toy else min(section.processes, len(os.sched_getaffinity(0)))
    command = [sys.executable, "-m", "gpu.shards", str(processes), *section.tests]
    command += ["-v", "--tb=short", "-p", "no:cacheprovider", "-k", keyword, *section.options]
    if section.tests[0].startswith("bench/"):
        command += ["--toy" if toy else "--full", f"--cache={scratch}", "--benchmark-quiet"]
        command += [] if processes > 1 else [f"--benchmark-json={scratch}/{section.name}.json"]
    if section.name != "compute-sanitizer":
        return command
    toolkit = Path(os.getenv("CUDA_HOME", "/usr/local/cuda"), "bin")  # often not on PATH
    sanitizer = shutil.which(
        section.name, path=os.pathsep.join([*os.get_exec_path(), str(toolkit)])
    )
    options = ["--tool=memcheck", "--error-exitcode=1", "--target-processes=all"]
    return [sanitizer, *options, *command] if sanitizer and not toy else None


def environment(name: str, toy: bool) -> dict[str, str]:
    paths = [str(ROOT / folder) for folder in ("python", "kernels", "bench")]
    variables = dict(os.environ, TRITON_INTERPRET=str(int(toy)), PYTHONUNBUFFERED="1")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))
    if toy:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if toy and name != "tests":  # whose stand-in for a card makes Triton the automatic choice
        variables["GRAPHFUSE_BACKEND"] = "triton"
    if name == "compute-sanitizer":
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or overruns stay inside torch's pool
    return variables


def run(
    command: list[str], variables: dict[str, str], seconds: float, result: Result
) -> Iterator[str]:
    """The output of `command`, line by line. Sets `result.status` at the end.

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
    result.status = "done" if process.returncode == 0 else "out of time" if late else "failed"


def tables_of(path: Path) -> str:
    try:
        return tables.tables(*tables.load([path]))
    except (FileNotFoundError, json.JSONDecodeError):  # no case ended, or saving was cut short
        return ""


def save(results: dict[str, Result], path: Path, toy: bool) -> None:
    blocks = [f"# graphfuse on a GPU: {path.name}", *[REHEARSAL] * toy]
    for name, result in results.items():
        blocks += [f"## {name}: {result.status}", *result.summaries, result.tables]
        blocks += [f"### {test}\n\n```text\n{why}\n```" for test, why in result.failures.items()]
    sections = {name: asdict(result) for name, result in results.items()}
    for suffix, text in (
        (".json", json.dumps({"rehearsal": toy, "sections": sections}, indent=1)),
        (".md", "\n\n".join(filter(None, blocks))),
    ):
        path.with_suffix(".part").write_text(text + "\n")
        path.with_suffix(".part").replace(path.with_suffix(suffix))


def run_part(part: str, scratch: str, arguments: argparse.Namespace) -> dict[str, Result]:
    results: dict[str, Result] = {}
    start, path, toy = time.monotonic(), arguments.out / part, arguments.toy
    with open(path.with_suffix(".log"), "w", buffering=1) as log:
        for section in PARTS[part]:
            if arguments.only and section.name not in arguments.only:
                continue
            print(f"{time.monotonic() - start:4.0f} s  {section.name}", file=sys.stderr)
            command = command_of(section, scratch, toy, arguments.k)
            result = results[section.name] = Result("unfinished" if command else "not available")
            seconds = start + section.ends_by * arguments.seconds - time.monotonic()
            for line in (
                run(command, environment(section.name, toy), seconds, result) if command else ()
            ):
                log.write(line)
                if line.startswith('{"failed"'):
                    failure = json.loads(line)
                    result.failures[failure["failed"]] = failure["why"]
                    save(results, path, toy)
                elif re.match(r"=+ .* in [\d.]+s", line) and section.options != COMPILE[0]:
                    result.summaries.append(line.strip("= \n"))
            result.tables = tables_of(Path(scratch, f"{section.name}.json"))
            save(results, path, toy)
    print(path.with_suffix(".md").read_text())
    return results


def sees_a_gpu() -> bool:
    import torch  # slow to import, and a rehearsal need not ask

    return torch.cuda.is_available()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [section.name for sections in PARTS.values() for section in sections]
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="a folder")
    parser.add_argument("--part", choices=PARTS)
    parser.add_argument("--only", nargs="+", choices=names, help="these sections")
    parser.add_argument("-k", default="", help="as for pytest, within each section")
    parser.add_argument("--seconds", type=float, default=520, help="for each part")
    parser.add_argument("--toy", action="store_true", help="rehearse without a GPU")
    arguments = parser.parse_args()
    if not (arguments.toy or sees_a_gpu()):
        parser.error("torch sees no GPU; --toy rehearses the report on the CPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    parts = [
        part
        for part, sections in PARTS.items()
        if arguments.part in (None, part)
        and any(section.name in (arguments.only or names) for section in sections)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        # The largest graph takes a minute, which the first sections hide.
        size = "toy" if arguments.toy else "full"
        script = f"import graphs; graphs.generated('proteins', {size!r}, {scratch!r})"
        generator = subprocess.Popen([sys.executable, "-c", script], env=environment("", True))
        try:
            results = [one for part in parts for one in run_part(part, scratch, arguments).values()]
        finally:
            generator.kill()
            generator.wait()
    return int(any(result.status not in ("done", "not available") for result in results))


if __name__ == "__main__":
    sys.exit(main())
