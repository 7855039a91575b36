"""The `graphfuse` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, demo, info, train

_COMMANDS = {
    "info": (info, "say which back ends work here, and why not"),
    "demo": (demo, "check and time the kernels, and train a small model, on generated data"),
    "bench": (bench, "compare with plain PyTorch on your own graph"),
    "train": (train, "train a model of either paper on a standard data set"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="graphfuse")
    parser.add_argument("--version", action="version", version=f"graphfuse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command][0].run(args)
    except (ImportError, MemoryError, OSError, ValueError) as error:
        print(f"graphfuse {args.command}: error: {error}", file=sys.stderr)
        return 1
