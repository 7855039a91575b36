"""The `graphfuse` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from graphfuse import __version__

from . import bench, demo, info, limits, train

_COMMANDS = {
    "info": (info, "say which back ends work here, and why not"),
    "demo": (demo, "check and time the kernels, and train a small model, on generated data"),
    "bench": (bench, "compare with plain PyTorch on your own graph"),
    "train": (train, "train a model of either paper on a standard data set, or your own"),
}
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="graphfuse")
    parser.add_argument("--version", action="version", version=f"graphfuse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    name = parser.prog
    try:
        args = parser.parse_args(argv)  # this call is slow where it starts a GPU
        name += f" {args.command}"
        limits.check_flags(args)
        return _COMMANDS[args.command][0].run(args)
    except KeyboardInterrupt as interrupt:
        print(f"{name}: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        return _INTERRUPTED
    except (ImportError, OSError, ValueError) as error:
        problem = str(error)
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:
        problem = str(error) or "out of memory"
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # torch has no exception class for this
            raise
        problem = f"out of memory: {str(error).splitlines()[0]}"
    print(f"{name}: error: {problem}", file=sys.stderr)
    return 1
