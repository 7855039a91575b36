"""The JSON result file."""

import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import graphfuse as gf

from .loop import Run, Trainer
from .safe_io import reading, staged

FORMAT_VERSION = 1


def summarize(trainer: Trainer, runs: list[Run], requested: int) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "complete": len(runs) >= requested,
        "runs_requested": requested,
        "metric": trainer.dataset.metric,
        **mean_and_std(runs),
        "runs": [asdict(run) for run in runs],
        "settings": asdict(trainer.settings),
        "environment": {
            "graphfuse": gf.__version__,
            "torch": torch.__version__,
            "device": str(trainer.device),
            "backend": gf.backend_for(torch.ones(1, 1, device=trainer.device)),
        },
    }


def mean_and_std(runs: list[Run]) -> dict[str, float]:
    """In percent. The deviation is the sample's, and 0 for a single run."""
    summary = {}
    for part in ("test", "valid"):
        scores = [getattr(run, part) for run in runs]
        summary[f"{part}_mean"] = round(statistics.fmean(scores), 6)
        summary[f"{part}_std"] = round(statistics.stdev(scores), 6) if len(scores) > 1 else 0.0
    return summary


def write(path: Path, summary: dict[str, Any]) -> None:
    with staged(path) as scratch:
        scratch.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n")


def read_runs(path: Path) -> list[Run]:
    with reading(path):
        summary = json.loads(path.read_text())
        version = summary["format_version"]
        if version == FORMAT_VERSION:
            return [Run(**run) for run in summary["runs"]]
    raise ValueError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}")
