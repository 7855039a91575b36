"""``graphfuse train``: train a model from either paper and report its test score."""

import argparse
import functools
import importlib.util
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import torch

from graphfuse._train.settings import Settings, with_defaults

_EXTRA = ("torch_geometric", "matplotlib", "pandas", "scipy", "tqdm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--root", type=Path, default=Path("data"), metavar="DIR", help="data folder (./data)")
    add("--runs", type=int, default=1, help="number of seeds (1)")
    add("--seed", type=int, default=0, help="the first seed (0)")
    add("--device", default="cpu", help="torch device, such as cuda (cpu)")
    add("--json", type=Path, metavar="FILE", help="write scores and settings here after each run")
    add("--plots", type=Path, metavar="DIR", help="draw three diagnostic plots in this folder")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (on a terminal)",
    )
    group = parser.add_argument_group(
        "settings", "Defaults depend on the data set and the model; --json records them."
    )
    for spec in fields(Settings):
        flag, choices = "--" + spec.name.replace("_", "-"), spec.metadata["choices"]
        if spec.type is bool:
            action = argparse.BooleanOptionalAction
            group.add_argument(flag, action=action, help=spec.metadata["help"])
        elif choices:
            spelled = functools.partial(_any_case, choices)
            group.add_argument(flag, type=spelled, choices=choices, help=spec.metadata["help"])
        else:
            group.add_argument(flag, type=type(spec.default), help=spec.metadata["help"])


def run(args: argparse.Namespace) -> int:
    given = {spec.name: getattr(args, spec.name) for spec in fields(Settings)}
    settings = with_defaults(**{name: value for name, value in given.items() if value is not None})
    if args.runs < 1:
        raise ValueError(f"--runs must be at least 1, got {args.runs}")
    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"graphfuse train needs {', '.join(missing)}: pip install 'graphfuse[train]'"
        )
    from graphfuse._train import loop, readers, results

    # Whatever can be refused is refused before the download and the training.
    device = _device(args.device)
    loop.build_model(settings, 2, 2)
    if args.json:
        if args.json.exists() and not args.json.is_file():
            raise ValueError(f"--json needs a regular file, and {args.json} is not one")
        _check_writable(args.json.parent)
    if args.plots:
        _check_writable(args.plots)

    progress = sys.stderr.isatty() if args.progress is None else args.progress
    trainer = loop.Trainer(readers.load_dataset(settings.dataset, args.root), settings, device)
    runs = []
    for seed in range(args.seed, args.seed + args.runs):
        result, model = trainer.fit(seed, progress=progress)
        runs.append(result)
        summary = results.summarize(trainer, runs)
        if args.json:
            results.write(args.json.resolve(), summary)
        print(
            f"seed {seed}: test {result.test:.2f}, validation {result.valid:.2f} "
            f"(epoch {result.best_epoch} of {result.epochs}, {result.seconds:.1f} s)",
            flush=True,
        )
    print(
        f"{settings.dataset}, {settings.model}, norm {settings.norm}: test {summary['metric']} "
        f"{summary['test_mean']:.2f} +- {summary['test_std']:.2f} % (runs: {len(runs)})"
    )
    if args.plots:
        from graphfuse._train import plots

        for path in plots.draw(trainer, model, seed, args.plots, progress=progress):
            print(f"wrote {path}")
    return 0


def _any_case(choices: tuple[str, ...], text: str) -> str:
    return next((choice for choice in choices if choice.lower() == text.lower()), text)


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from error
    return device


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write to the folder {folder}: {error.strerror}") from error
