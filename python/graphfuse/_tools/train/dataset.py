"""A node-classification task in memory, and its splits."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

UNLABELLED = -1


class Split(NamedTuple):
    """Node ids."""

    train: Tensor
    valid: Tensor
    test: Tensor


@dataclass(frozen=True)
class Dataset:
    x: Tensor  # [N, F]; bag-of-words features are sparse COO
    edge_index: Tensor  # each edge once; without weights, no self loops
    y: Tensor  # [N] classes or UNLABELLED; or [N, tasks] of 0, 1 or NaN
    public_splits: tuple[Split, ...]
    edge_weight: Tensor | None = None

    @property
    def multi_label(self) -> bool:
        return self.y.dim() == 2

    @cached_property
    def outputs(self) -> int:
        """Two classes have a logit each, since ResNorm needs a spread."""
        return self.y.shape[1] if self.multi_label else int(self.y.max()) + 1

    @property
    def metric(self) -> str:
        return "roc_auc" if self.multi_label or self.outputs == 2 else "accuracy"

    def papers_split(self, seed: int) -> Split:
        """20 training nodes per class. Where there is a public split, as many validation and test
        nodes as it has (GCN+ paper); otherwise 30 per class and all the rest (ResNorm paper).
        """
        order, rank, _ = self._shuffled(seed)
        train, rest = order[rank < 20], order[rank >= 20]
        if not self.public_splits:
            return Split(train, order[(rank >= 20) & (rank < 50)], order[rank >= 50])
        _, valid, test = map(len, self.public_splits[0])
        return Split(train, rest[:valid], rest[valid : valid + test])

    def proportional_split(self, seed: int) -> Split:
        """60%, 20% and 20% of each class."""
        order, rank, size = self._shuffled(seed)
        fifth = (5 * rank + 2) // size  # a node goes where its middle falls
        return Split(order[fifth < 3], order[fifth == 3], order[fifth > 3])

    def _shuffled(self, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """The labelled nodes, shuffled; each one's rank in its class; and the class's size."""
        order = torch.randperm(len(self.y), generator=torch.Generator().manual_seed(seed))
        order = order[is_labelled(self.y)[order]]
        classes = torch.zeros_like(order) if self.multi_label else self.y[order]
        sizes = classes.bincount()
        rank = classes.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[classes]
        return order, rank, sizes[classes]


def is_labelled(y: Tensor) -> Tensor:
    return ~y.isnan().all(1) if y.dim() == 2 else y != UNLABELLED
