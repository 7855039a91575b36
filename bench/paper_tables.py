"""Run cells of the ResNorm and GCN+ papers' tables and print each paper's figure beside ours.

    python bench/paper_tables.py --root data --table resnorm-2 --dataset Cora --row 'gcn/2/*'

Every finished seed is stored under --results, so the same command resumes where it stopped. A
stored result is reused only for exactly the same settings.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch

from graphfuse._tools.train import results
from graphfuse._tools.train.loop import Run, Trainer
from graphfuse._tools.train.readers import load_dataset
from graphfuse._tools.train.search import Search
from graphfuse._tools.train.settings import DATASETS, PLANETOID, Settings, with_defaults

# ResNorm, Table II: 2, 4 and 8 layers, each with these norms.
RESNORM_2_NORMS = ("nodenorm", "graphnorm", "pairnorm", "diffgroupnorm", "resnorm")
RESNORM_2 = """
Cora     gcn   82.2 76.6 75.1 81.5 83.1  80.8 78.5 73.4 79.7 82.6  78.7 72.8 72.2 73.5 78.6
Cora     gatv2 82.3 77.8 75.3 80.9 83.6  80.7 77.4 75.0 78.9 80.8  75.4 74.6 71.7 71.3 75.1
Cora     sage  81.9 76.1 74.0 80.6 82.6  81.2 76.8 73.2 80.2 82.2  46.5 72.2 65.3 68.3 67.2
CiteSeer gcn   70.1 63.1 63.6 69.3 73.2  68.5 63.6 65.0 62.1 70.0  59.8 58.1 58.9 46.0 63.7
CiteSeer gatv2 70.0 63.7 64.5 68.0 72.4  68.2 65.4 66.5 62.8 69.4  40.5 58.6 60.4 48.5 57.1
CiteSeer sage  70.8 62.4 61.9 68.2 72.9  67.2 61.2 62.9 63.0 69.0  38.7 55.1 52.2 46.5 39.8
PubMed   gcn   78.1 76.7 76.0 78.0 80.0  77.3 77.2 76.4 76.9 78.3  75.1 75.2 75.5 75.2 75.3
PubMed   gatv2 78.3 76.4 75.4 76.4 78.9  78.0 76.6 76.0 75.4 78.1  70.9 76.1 75.6 75.1 74.5
PubMed   sage  78.3 75.6 74.4 76.9 79.3  76.8 76.2 74.4 75.0 78.0  61.9 74.5 74.3 72.1 68.0
Physics  gcn   93.8 87.1 83.4 94.0 94.2  93.5 90.1 90.0 93.2 94.5  93.4 90.2 89.0 92.1 93.7
Physics  gatv2 91.3 87.8 86.6 91.4 92.3  92.0 90.1 88.6 91.3 92.5  91.5 89.1 88.1 92.1 92.6
Physics  sage  93.2 84.7 82.0 93.4 93.3  92.8 89.6 86.4 92.2 93.9  92.5 89.6 84.5 85.8 93.1
"""
# ResNorm, Table III: Cora, CiteSeer and PubMed, each at depth 16 and 32.
RESNORM_3 = """
gcn   pairnorm         62.5 42.1  39.0 18.1  73.2 67.8
gcn   pairnorm-resnorm 77.5 59.3  63.5 39.3  77.9 77.4
appnp none             82.4 82.4  69.6 69.7  79.2 79.2
appnp resnorm          84.9 85.1  74.3 74.8  80.3 80.5
"""
# GCN+, Table 2: Cora, CiteSeer and PubMed, each on the public and on random splits.
# Its GAT, SGC, JKNet and DAGNN rows are other people's models, which graphfuse does not have.
GCN_PLUS_2 = """
mlp            61.6 59.8  61.0 58.8  74.2 70.1
gcn            81.3 79.1  71.1 68.2  78.8 77.1
appnp          83.3 81.9  71.8 69.8  80.1 79.5
gcn-plus-beta0 85.2 83.3  73.3 72.3  80.4 80.1
gcn-plus       85.6 83.6  73.5 72.5  80.5 80.3
"""
# GCN+, Table 3: ogbn-arxiv and ogbn-proteins.
GCN_PLUS_3 = """
gcn            71.74 72.51
sage           71.49 77.68
gcn-plus-beta0 71.85 78.63
gcn-plus       71.95 79.07
"""
GCN_PLUS_ROWS: dict[str, dict[str, Any]] = {
    "mlp": {"model": "appnp", "K": 0},
    "gcn-plus-beta0": {"model": "gcn-plus", "repulsion": 0.0},
}
TABLES = ("resnorm-2", "resnorm-3", "gcn-plus-2", "gcn-plus-3", "extra")


class Cell(NamedTuple):
    table: str
    row: str
    paper: str
    settings: Settings


def all_cells() -> Iterator[Cell]:
    def cell(table: str, row: str, paper: str, **given: Any) -> Cell:
        return Cell(table, row, paper, with_defaults(**given))

    def lines(table: str) -> list[list[str]]:
        return [line.split() for line in table.strip().splitlines()]

    for dataset, model, *figures in lines(RESNORM_2):
        columns = [(layers, norm) for layers in (2, 4, 8) for norm in RESNORM_2_NORMS]
        for (layers, norm), paper in zip(columns, figures, strict=True):
            given = {"dataset": dataset, "model": model, "layers": layers, "norm": norm}
            yield cell("resnorm-2", f"{model}/{layers}/{norm}", paper, **given)
    for model, norm, *figures in lines(RESNORM_3):
        depths = [(dataset, depth) for dataset in PLANETOID for depth in (16, 32)]
        for (dataset, depth), paper in zip(depths, figures, strict=True):
            given = {"dataset": dataset, "model": model, "norm": norm}
            given["K" if model == "appnp" else "layers"] = depth
            yield cell("resnorm-3", f"{model}/{depth}/{norm}", paper, **given)
    for name, *figures in lines(GCN_PLUS_2):
        splits = [(dataset, split) for dataset in PLANETOID for split in ("public", "random")]
        for (dataset, split), paper in zip(splits, figures, strict=True):
            given = GCN_PLUS_ROWS.get(name, {"model": name})
            yield cell(
                "gcn-plus-2", f"{name}/{split}", paper, dataset=dataset, split=split, **given
            )
    for name, *figures in lines(GCN_PLUS_3):
        for dataset, paper in zip(("ogbn-arxiv", "ogbn-proteins"), figures, strict=True):
            given = GCN_PLUS_ROWS.get(name, {"model": name})
            yield cell("gcn-plus-3", name, paper, dataset=dataset, **given)
    for dataset in PLANETOID:
        yield cell("extra", "gcn-plus/resnorm", "", dataset=dataset, norm="resnorm")
    yield cell("extra", "gcn/2/none", "", dataset="Physics", model="gcn")


def result_path(folder: Path, settings: Settings) -> Path:
    digest = hashlib.sha256(json.dumps(asdict(settings), sort_keys=True).encode()).hexdigest()
    return folder / f"{settings.dataset}-{settings.model}-{settings.norm}-{digest[:12]}.json"


# Cells are visited one data set at a time, so each is read once.
_load = functools.lru_cache(maxsize=1)(load_dataset)


def searched(settings: Settings, args: argparse.Namespace) -> Settings:
    """A pruned grid, as docs/papers.md describes it."""
    start = replace(settings, layers=min(settings.layers, 16), K=min(settings.K, 16))
    passes = [("dropout",)]
    if settings.uses("gamma"):
        start = replace(start, gamma=0.3)
        passes = [("dropout", "e")] + [("e", "gamma")] * (start.layers < 16)
    seeds = 10 if settings.model == "sage" and settings.layers <= 4 else 3
    trainer = Trainer(_load(settings.dataset, args.root), start, torch.device(args.device))
    with contextlib.redirect_stdout(sys.stderr):  # stdout is the table
        best = Search(trainer, 0, args.results).best(*passes, seeds=seeds)
    return replace(best, layers=settings.layers, K=settings.K)


def complete(settings: Settings, args: argparse.Namespace) -> list[Run]:
    """The runs of seeds 0 to --runs - 1, training those that are not stored yet."""
    path = result_path(args.results, settings)
    runs = results.read_runs(path) if path.exists() else []
    if len(runs) < args.runs and not args.no_train:
        trainer = Trainer(_load(settings.dataset, args.root), settings, torch.device(args.device))
        for seed in range(len(runs), args.runs):
            runs.append(trainer.fit(seed, progress=sys.stderr.isatty())[0])
            results.write(path, results.summarize(trainer, runs, args.runs))
    return runs[: args.runs]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--root", type=Path, default=Path("data"), help="data folder (./data)")
    add("--results", type=Path, default=Path("results"), help="finished runs (./results)")
    add("--table", nargs="+", choices=TABLES, default=TABLES)
    add("--dataset", nargs="+", choices=DATASETS, default=DATASETS)
    add("--row", nargs="+", default=["*"], metavar="GLOB", help="such as 'appnp/16/*'")
    add("--runs", type=int, default=10, help="seeds per cell (10)")
    add("--device", default="cpu")
    add("--search", action="store_true", help="choose dropout, e and gamma on validation first")
    add("--no-train", action="store_true", help="list the cells with whatever is stored")
    args = parser.parse_args(argv)
    if args.runs < 1:
        parser.error(f"--runs must be at least 1, got {args.runs}")
    cells = [
        cell
        for dataset in args.dataset
        for cell in all_cells()
        if cell.settings.dataset == dataset
        and cell.table in args.table
        and any(fnmatchcase(cell.row, pattern) for pattern in args.row)
    ]
    if not cells:
        parser.error("no cell matches; --no-train without --row lists them")

    print("| table | data set | row | paper | graphfuse | runs |\n|---|---|---|---|---|---|")
    for table, row, paper, settings in cells:
        try:
            runs = complete(searched(settings, args) if args.search else settings, args)
        except (OSError, ValueError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        ours = "not run"
        if runs:
            ours = "{test_mean:.1f} ± {test_std:.1f}".format(**results.mean_and_std(runs))
        columns = (table, settings.dataset, row, paper, ours, str(len(runs)))
        print(f"| {' | '.join(columns)} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
