"""No released subcommand, flag, default, choice or environment variable may go or change.

`python tests/released/test_command_line.py` prints the present command_line.json.
"""

import argparse
import contextlib
import json
import os
import re
import runpy
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import torch

from graphfuse._train.settings import GRID, with_defaults

PINNED = Path(__file__).with_name("command_line.json")


def parsers():
    """Those of `python -m graphfuse` and of its subcommands, on a machine without a GPU."""
    with (
        mock.patch("argparse.ArgumentParser.parse_args", autospec=True) as parse_args,
        mock.patch("torch.cuda.is_available", return_value=False),
        contextlib.suppress(SystemExit),
    ):
        parse_args.side_effect = SystemExit
        runpy.run_module("graphfuse", run_name="__main__")
    main = parse_args.call_args.args[0]
    [commands] = [one for one in main._actions if isinstance(one, argparse._SubParsersAction)]
    return {"graphfuse": main} | {f"graphfuse {name}": p for name, p in commands.choices.items()}


def flags():
    return {
        f"{command} {flag}": {
            "nargs": action.nargs,
            "required": action.required,
            "default": str(action.default),
            "choices": list(action.choices or ()),
        }
        for command, parser in parsers().items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def train_defaults(released):
    """The settings of a bare `graphfuse train`, and how each data set, model and norm differs."""
    bare = asdict(with_defaults())
    found = {"": bare}
    for dataset in released["graphfuse train --dataset"]["choices"]:
        for model in released["graphfuse train --model"]["choices"]:
            for norm in ("none", "resnorm"):
                case = {"dataset": dataset, "model": model, "norm": norm}
                settings = asdict(with_defaults(**case))
                found[" ".join(case.values())] = dict(
                    sorted(settings.items() - (bare | case).items())
                )
    return found


def test_flags():
    present = flags()
    for flag, released in json.loads(PINNED.read_text())["flags"].items():
        now = present.pop(flag)
        choices, more = released.pop("choices"), now.pop("choices")
        assert now == released, flag
        assert set(choices) <= set(more) or not more, flag
        assert choices or not more, f"{flag} used to take any value"
    old_commands = {"info", "demo", "bench", "train"}
    for flag, added in present.items():
        assert not (added["required"] and flag.split()[1] in old_commands), flag


def test_the_defaults_of_train():
    released = json.loads(PINNED.read_text())
    names = released["train defaults"][""].keys()
    for case, present in train_defaults(released["flags"]).items():
        # The changelog gives the upgrade step for those that a search has since chosen.
        is_searched = re.fullmatch(r"(Cora|CiteSeer) (appnp .*|(gcn|sage|gatv2) resnorm)", case)
        for name in names - (GRID if is_searched else ()):
            assert present.get(name) == released["train defaults"][case].get(name), (case, name)


@pytest.mark.parametrize(
    ("backend", "isa", "used"),
    [("auto", "baseline", "cpp"), ("torch", "avx2", "torch"), ("cpp", "avx512", "cpp")],
)
def test_environment_variables(cpp, backend, isa, used):
    known = {"AVX512": ("avx2", "avx512"), "AVX2": ("avx2",)}
    if isa not in known.get(torch.backends.cpu.get_cpu_capability(), ()):
        isa = "baseline"
    variables = os.environ | {"GRAPHFUSE_BACKEND": backend, "GRAPHFUSE_CPU_ISA": isa}
    command = [sys.executable, "-m", "graphfuse", "info"]
    report = subprocess.check_output(command, env=variables, text=True)
    assert f"works ({isa}," in report
    assert f"Calls on cpu use the {used} back end" in report


if __name__ == "__main__":
    sections = {"flags": flags(), "train defaults": train_defaults(flags())}
    blocks = [
        f'"{title}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in entries.items())
        + "\n}"
        for title, entries in sections.items()
    ]
    print("{" + ",\n".join(blocks) + "}")
