"""The ResNorm paper's grid search, on the validation nodes of one split. It can be resumed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any

from .loop import Diverged, Trainer
from .safe_io import reading, staged
from .settings import GRID, Settings

FORMAT_VERSION = 1
_FIRST_SEED = 1000  # unlike the reported seeds, so that luck does not carry over
_FINALISTS = 4  # one seed is noisy, so these few get more


class Search:
    """Each trial is stored under `folder` as it ends, and is never trained again."""

    def __init__(self, trainer: Trainer, seed: int, folder: Path, *, progress: bool = False):
        self.trainer, self.progress = trainer, progress
        split = trainer.split(seed)
        self.split = split._replace(test=split.valid)
        settings = trainer.settings
        name = f"{Path(settings.dataset).stem}-{settings.model}-{self._fingerprint()}"
        self.path = folder / f"search-{name}.json"
        self.scores = self._stored() if self.path.exists() else {}
        self._done = self._total = 0

    def best(self, *passes: Sequence[str], seeds: int = 3) -> Settings:
        """Each pass tries every combination of its axes, with the others at the best so far."""
        sizes = [prod(len(GRID[axis]) for axis in axes) for axes in passes]
        self._done, self._total = 0, sum(sizes) + min(_FINALISTS, max(sizes)) * (seeds - 1)
        leader, first = self.trainer.settings, {}
        for axes in passes:
            for values in product(*(GRID[axis] for axis in axes)):
                changes: dict[str, Any] = dict(zip(axes, values, strict=True))
                point = replace(leader, **changes)
                first[point] = self._score(point, _FIRST_SEED)
            leader = max(first, key=first.__getitem__)
        more = range(_FIRST_SEED + 1, _FIRST_SEED + seeds)
        means = {
            point: fmean([first[point], *(self._score(point, seed) for seed in more)])
            for point in sorted(first, key=first.__getitem__, reverse=True)[:_FINALISTS]
        }
        leader = max(means, key=means.__getitem__)
        print(f"search chose {flags(leader)}: validation {means[leader]:.2f}", flush=True)
        return leader

    def _score(self, point: Settings, seed: int) -> float:
        trial = f"{flags(point)} --seed {seed}"
        if not (was_stored := trial in self.scores):
            trainer = self.trainer.with_settings(point)
            try:
                run, _ = trainer.fit(seed, self.split, progress=self.progress)
                self.scores[trial] = run.valid
            except Diverged:
                self.scores[trial] = 0.0
            self._store()
        self._done += 1
        print(
            f"search {self._done}/{self._total}: {trial}: validation {self.scores[trial]:.2f}"
            + " (stored)" * was_stored,
            flush=True,
        )
        return self.scores[trial]

    def _fingerprint(self) -> str:
        """A hash of all that a trial depends on, besides the grid and its seed."""
        dataset, fixed = self.trainer.dataset, asdict(self.trainer.settings)
        fixed = {name: value for name, value in fixed.items() if name not in (*GRID, "dataset")}
        digest = hashlib.sha256(json.dumps(fixed, sort_keys=True).encode())
        x = dataset.x
        features = (x.coalesce().indices(), x.coalesce().values()) if x.is_sparse else (x,)
        weights = () if dataset.edge_weight is None else (dataset.edge_weight,)
        for tensor in (*features, dataset.edge_index, dataset.y, *self.split, *weights):
            digest.update(str(tuple(tensor.shape)).encode())
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:12]

    def _store(self) -> None:
        settings = asdict(self.trainer.settings)
        log = {
            "format_version": FORMAT_VERSION,
            "settings": {name: value for name, value in settings.items() if name not in GRID},
            "validation": self.scores,
        }
        with staged(self.path) as scratch:
            scratch.write_text(json.dumps(log, indent=2) + "\n")

    def _stored(self) -> dict[str, float]:
        with reading(self.path):
            log = json.loads(self.path.read_text())
            if (version := log["format_version"]) == FORMAT_VERSION:
                return {trial: float(score) for trial, score in log["validation"].items()}
        raise ValueError(
            f"{self.path} has format version {version}; this release reads {FORMAT_VERSION}"
        )


def flags(point: Settings) -> str:
    """The flags that select this point of the grid."""
    return " ".join(f"--{axis} {getattr(point, axis)}" for axis in GRID if point.uses(axis))
