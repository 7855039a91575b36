"""A node-classification task in memory, and its splits."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Split(NamedTuple):
    """Node ids."""

    train: Tensor
    valid: Tensor
    test: Tensor


@dataclass(frozen=True)
class Dataset:
    x: Tensor  # [N, F]; bag-of-words features are sparse COO
    edge_index: Tensor  # each edge in both directions, no self loops
    y: Tensor  # [N] classes, or [N, tasks] of 0 and 1
    public_split: Split | None

    @property
    def multi_label(self) -> bool:
        return self.y.dim() == 2

    @property
    def outputs(self) -> int:
        return self.y.shape[1] if self.multi_label else int(self.y.max()) + 1

    @property
    def metric(self) -> str:
        return "roc_auc" if self.multi_label else "accuracy"

    def random_split(self, seed: int) -> Split:
        """20 training nodes per class. Where there is a public split, as many validation and test
        nodes as it has (GCN+ paper); otherwise 30 per class and all the rest (ResNorm paper).
        """
        order = torch.randperm(len(self.y), generator=torch.Generator().manual_seed(seed))
        one_hot = torch.nn.functional.one_hot(self.y[order])
        rank_in_class = (one_hot.cumsum(0) * one_hot).sum(1)
        train, rest = order[rank_in_class <= 20], order[rank_in_class > 20]
        if self.public_split is None:
            is_valid = (rank_in_class > 20) & (rank_in_class <= 50)
            return Split(train, order[is_valid], order[rank_in_class > 50])
        valid, test = len(self.public_split.valid), len(self.public_split.test)
        return Split(train, rest[:valid], rest[valid : valid + test])
