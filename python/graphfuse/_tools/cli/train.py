"""``graphfuse train``: train a model from either paper and report its test score."""

import argparse
import functools
import importlib.util
import sys
import tempfile
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path

import torch

from .. import files
from ..train.dataset import Dataset, is_labelled
from ..train.settings import DATASETS, GRID, Settings, with_defaults
from . import file_flags, limits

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
        "--search",
        type=Path,
        nargs="?",
        const=Path("results"),
        metavar="DIR",
        help="first choose those of --dropout, --e and --gamma that are not given, on validation; "
        "trials are kept in DIR (./results), so the same command resumes",
    )
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (on a terminal)",
    )
    add("--features", type=Path, metavar="FILE", help="a table of each node's id and features")
    add("--labels", type=Path, metavar="FILE", help="a table of ids and labels, and any split")
    add("--unweighted", action="store_true", help="leave out the weights of a file's edges")
    file_flags.add_arguments(parser)
    group = parser.add_argument_group(
        "settings", "Defaults depend on the data set, the model and its depth; --json records them."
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
            kind = _dataset if spec.name == "dataset" else type(spec.default)
            group.add_argument(flag, type=kind, help=spec.metadata["help"])
    group.add_argument(
        "--teleport", type=float, help="APPNP's teleport probability, in place of --alpha"
    )


def run(args: argparse.Namespace) -> int:
    settings = _settings(args)
    if args.runs < 1:
        raise ValueError(f"--runs must be at least 1, got {args.runs}")
    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"graphfuse train needs {', '.join(missing)}: pip install 'graphfuse[train]'"
        )
    from ..train import loop, results, search

    # Whatever can be refused is refused before the download and the training.
    device = _device(args.device)
    _check_memory(settings, device)
    loop.build_model(settings, 2, 2)
    if args.json:
        if args.json.exists() and not args.json.is_file():
            raise ValueError(f"--json needs a regular file, and {args.json} is not one")
        inputs = filter(None, (Path(settings.dataset), args.features, args.labels))
        if args.json.resolve() in [path.expanduser().resolve() for path in inputs]:
            raise ValueError(f"--json would overwrite the data set, {args.json}")
        _check_writable(args.json.parent)
    axes = [axis for axis in GRID if settings.uses(axis) and getattr(args, axis) is None]
    if args.search and not axes:
        raise ValueError(f"--search has nothing to choose beside {search.flags(settings)}")
    for folder in filter(None, (args.plots, args.search)):
        _check_writable(folder)

    progress = sys.stderr.isatty() if args.progress is None else args.progress
    dataset, settings = _load(settings, args)
    _check_memory(settings, device, len(dataset.y), (dataset.x.shape[1], dataset.outputs))
    trainer = loop.Trainer(dataset, settings, device)
    if args.search:
        if args.runs > 1 and (settings.split == "random" or len(dataset.public_splits) > 1):
            raise ValueError(
                "the seeds have different splits, so a search on one would choose the settings on "
                "the test nodes of the others; search with --runs 1, once for each --seed"
            )
        searching = search.Search(trainer, args.seed, args.search, progress=progress)
        try:
            trainer = trainer.with_settings(searching.best(axes, seeds=max(args.runs, 3)))
        except KeyboardInterrupt:
            raise KeyboardInterrupt("interrupted; the same command resumes the search") from None
    runs: list[loop.Run] = []
    try:
        for seed in range(args.seed, args.seed + args.runs):
            result, model = trainer.fit(seed, progress=progress)
            summary = results.summarize(trainer, [*runs, result], args.runs)
            if args.json:
                results.write(args.json.resolve(), summary)
            runs.append(result)
            print(
                f"seed {seed}: test {result.test:.2f}, validation {result.valid:.2f} "
                f"(epoch {result.best_epoch} of {result.epochs}, {result.seconds:.1f} s)",
                flush=True,
            )
    except KeyboardInterrupt:
        news = f"interrupted after {len(runs)} of {args.runs} runs"
        if args.json:
            news += f"; {args.json} {'holds them' if runs else 'was not written'}"
        raise KeyboardInterrupt(news) from None
    print(
        f"{settings.dataset}, {settings.model}, norm {settings.norm}: test {summary['metric']} "
        f"{summary['test_mean']:.2f} +- {summary['test_std']:.2f} % (runs: {len(runs)})"
    )
    if args.plots:
        from ..train import plots

        for path in plots.draw(trainer, model, seed, args.plots, progress=progress):
            print(f"wrote {path}")
    return 0


def _load(settings: Settings, args: argparse.Namespace) -> tuple[Dataset, Settings]:
    """The data, and the settings with the kind of split that it allows."""
    from torch_geometric.utils import is_undirected

    from ..train import own_data, readers

    reading, tables = file_flags.reading(args), (args.features, args.labels)
    if not settings.is_file:
        if reading != files.AS_IT_SAYS or any(tables) or args.unweighted:
            raise ValueError(
                f"{settings.dataset} is read as its paper has it, with no flag for files"
            )
        return readers.load_dataset(settings.dataset, args.root), settings
    if any(tables) and not all(tables):
        raise ValueError("--features and --labels go together")
    dataset = own_data.load(
        path := Path(settings.dataset),
        reading,
        tables if all(tables) else None,
        own_splits=settings.split == "public",
        own_weights=not args.unweighted,
    )
    is_directed = not is_undirected(dataset.edge_index, num_nodes=len(dataset.y))
    files.tell(
        path,
        f"{dataset.edge_index.shape[1]:,} {'weighted ' * (dataset.edge_weight is not None)}edges"
        + ", which are directed; --undirected mirrors them" * is_directed,
    )
    files.tell(
        path,
        f"{len(dataset.y):,} nodes, of which {int(is_labelled(dataset.y).sum()):,} have labels; "
        f"{dataset.outputs:,} {'tasks' if dataset.multi_label else 'classes'}",
    )
    if dataset.public_splits:
        return dataset, settings
    if args.split == "public":
        raise ValueError(f"{path} has no train_mask, val_mask and test_mask for --split public")
    files.tell(
        path,
        ("" if args.split else "it has no splits, so ")
        + "each seed draws 60% of the labelled nodes to train, 20% to validate and 20% to test",
    )
    return dataset, replace(settings, split="random")


def _settings(args: argparse.Namespace) -> Settings:
    flags = {spec.name: getattr(args, spec.name) for spec in fields(Settings)}
    given = {name: value for name, value in flags.items() if value is not None}
    settings = with_defaults(**given)
    if args.teleport is not None:
        if args.alpha is not None:
            raise ValueError("--teleport and --alpha set the same thing; pass only one of them")
        if not settings.uses("alpha"):
            raise ValueError(f"teleport would have no effect on model {settings.model}")
        if not 0 < args.teleport < 1:
            raise ValueError(f"--teleport must lie between 0 and 1, got {args.teleport}")
        return replace(settings, alpha=(1 - args.teleport) / args.teleport)
    if settings.model == "appnp" and 0 < (alpha := settings.alpha) < 1:
        raise ValueError(
            f"--alpha {alpha:g} is a smoothing weight, which would teleport with probability "
            f"{1 / (1 + alpha):.2f}; for APPNP's own alpha, pass --teleport {alpha:g}"
        )
    return settings


def _check_memory(
    settings: Settings, device: torch.device, nodes: int = 0, ends: tuple[int, int] = (0, 0)
) -> None:
    """Counts the weights and the saved activations. `ends` are the input and output widths."""
    hidden = [settings.hidden] * (settings.layers - 1)
    weights = sum(a * b for a, b in pairwise([ends[0], *hidden, ends[1]]))
    saved = sum(hidden) * (max(settings.K, 1) if settings.every_step else 1) + ends[1]
    depth = f"--layers {settings.layers:,}" if settings.uses("layers") else f"--K {settings.K:,}"
    data = f" on {nodes:,} nodes, {ends[0]:,} features and {ends[1]:,} outputs" if nodes else ""
    floats = 4 * weights + nodes * saved  # a weight has a gradient and Adam's two moments
    limits.check_memory(floats, device, f"--hidden {settings.hidden:,} with {depth}{data}")


def _any_case(choices: tuple[str, ...], text: str) -> str:
    return next((choice for choice in choices if choice.lower() == text.lower()), text)


def _dataset(text: str) -> str:
    if (name := _any_case(DATASETS, text)) in DATASETS or Path(text).expanduser().is_file():
        return name
    raise argparse.ArgumentTypeError(
        f"expected one of {', '.join(DATASETS)}, or a file; there is no file {text!r}"
    )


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
