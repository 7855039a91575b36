"""The measuring sections of the report. Each runs in its own process and prints a JSON line a row.

python -m gpu.sections SECTION SCRATCH [--toy]
"""

import argparse
import json
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

import graphfuse as gf
from graphfuse_triton.core import runtime

from . import ceilings, comparisons, kernel_times, precompile, sweep
from .cases import FULL, TOY, Size
from .timing import Row


def machine(size: Size, scratch: Path) -> Iterator[Row]:
    yield {
        "device": "interpreter" if size.toy else torch.cuda.get_device_name(size.device),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "graphfuse": gf.__version__,
        "direct launches": runtime.launches_directly and not runtime.INTERPRETED,
        "tuning": repr(runtime.tuning_on(size.device)),
    }
    yield from ceilings.rows(size, scratch)


SECTIONS = {
    "compile": precompile.rows,
    "machine": machine,
    "propagation": comparisons.propagation,
    "spmm": comparisons.spmm,
    "attention": comparisons.attention,
    "small-graphs": comparisons.small_graphs,
    "resnorm": comparisons.resnorm,
    "kernels": kernel_times.rows,
    "sweep": sweep.rows,
}


def rows(section: str, size: Size, scratch: Path) -> Iterator[Row]:
    tuning = runtime.tuning_on(size.device)
    if size.toy:  # so that toys have a cache to halve, and some get the layout of a large graph
        tuning = tuning._replace(cache_bytes=4096, small_edges=8)
    torch.manual_seed(0)
    with gf.use_backend("triton"), runtime.use_tuning(tuning):
        yield from SECTIONS[section](size, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    for row in rows(arguments.section, TOY if arguments.toy else FULL, arguments.scratch):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
