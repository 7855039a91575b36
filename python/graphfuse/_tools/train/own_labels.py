"""The classes or tasks of a user's file, and its splits."""

import re
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..files.arrays import Arrays
from .dataset import UNLABELLED, Split, is_labelled

_PARTS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}
_MASKS = ("{}_mask", "{}_masks")
_IDS = ("{}_idx", "{}_index", "{}_indices", "{}_ids", "idx_{}")


def read(stored: Any, arrays: Arrays, own_splits: bool) -> tuple[Tensor, tuple[Split, ...]]:
    """Classes renumbered from 0, or a column for each task; and any splits."""
    labels = stored.toarray() if scipy.sparse.issparse(stored) else stored
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    masks = _masks(arrays, len(labels)) if own_splits else None
    if labels.dtype.kind in "US" and labels.ndim == 1:
        y = _classes(labels, np.char.str_len(labels) > 0)
    elif labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2):
        raise ValueError(
            f"labels must be classes of shape [N], or [N, tasks] of 0 and 1, got {labels.dtype} "
            f"of shape {list(labels.shape)}"
        )
    elif labels.ndim == 2:
        y = _tasks(labels)
    else:
        y = _classes(labels, _known(labels, None if masks is None else masks.any(1).any(0).numpy()))
    if masks is None:
        return y, ()
    return y, tuple(
        Split(*(mask.nonzero()[:, 0] for mask in one & is_labelled(y))) for one in masks
    )


def _known(labels: np.ndarray, is_in_a_split: np.ndarray | None) -> np.ndarray:
    """NaN is no label. A negative number may be a class, or stand for none."""
    values = np.unique(labels[labels == labels]).tolist()
    if sum(value < 0 for value in values) > 1 or values == [-1, 1]:
        return labels == labels
    is_unclear = values == [-1, 0, 1] if is_in_a_split is None else -1 in labels[is_in_a_split]
    if is_unclear:
        raise ValueError(
            "the label -1 may be a class, or stand for none; count the classes from 0, and write "
            "NaN or -100 for none"
        )
    return labels >= 0


def _classes(labels: np.ndarray, known: np.ndarray) -> Tensor:
    names, classes = np.unique(labels[known], return_inverse=True)
    if names.dtype.kind == "f" and len(strays := names[np.isinf(names) | (names != names.round())]):
        raise ValueError(f"labels must be classes, but one is {strays[0]}; there is no regression")
    if len(names) < 2:
        raise ValueError(f"it needs two classes or more, and has {len(names)}")
    y = np.full(len(labels), UNLABELLED)
    y[known] = classes
    return torch.from_numpy(y).long()


def _tasks(labels: np.ndarray) -> Tensor:
    """Rows with at most a single 1 are one-hot, and an empty one has no label."""
    if np.unique(labels[labels == labels]).tolist() == [-1, 1]:
        labels = (labels + 1) / 2
    known = labels >= 0
    if len(strays := labels[known & (labels != 0) & (labels != 1)]):
        raise ValueError(f"labels of shape [N, tasks] must be 0 or 1, but one is {strays[0]}")
    ones = (labels == 1).sum(1)
    if ones.max() <= 1 and (known.all(1) | ~known.any(1)).all():
        return _classes(labels.argmax(1), ones == 1)
    return torch.from_numpy(np.where(known, labels, np.nan).astype(np.float32, order="C"))


def _masks(arrays: Arrays, nodes: int) -> Tensor | None:
    """[splits, 3, N]"""
    stored = {part: _part(arrays, names, nodes) for part, names in _PARTS.items()}
    masks = [mask for mask in stored.values() if mask is not None]
    if not masks:
        if strays := [x for x in arrays.unused if re.search("train|test|split|fold", x.lower())]:
            raise ValueError(
                f"{min(strays)} may be a split, in a form that is not read; store train_mask, "
                "val_mask and test_mask, or pass --split random"
            )
        return None
    if missing := [f"{part}_mask" for part, mask in stored.items() if mask is None]:
        raise ValueError(f"its split lacks {' and '.join(missing)}; or pass --split random")
    counts = [len(mask) for mask in masks]
    if len(set(counts) - {1}) > 1:  # one mask may serve every split, as WikiCS's test mask does
        raise ValueError(f"its three parts hold different numbers of splits: {counts}")
    together = torch.stack(torch.broadcast_tensors(*masks), 1)
    if len(shared := (together.sum(1) > 1).nonzero()):
        raise ValueError(f"node {int(shared[0, 1])} is in two of training, validation and test")
    return together


def _part(arrays: Arrays, names: tuple[str, ...], nodes: int) -> Tensor | None:
    """[splits, N], from ids, or from a mask of [N], PyG's [N, splits] or tolokers' [splits, N]."""
    if (mask := arrays.take(*(form.format(x) for x in names for form in _MASKS))) is None:
        if (mask := arrays.take(*(form.format(x) for x in names for form in _IDS))) is None:
            return None
        if mask.dtype.kind != "b":
            return _of_ids(names[0], mask, nodes)
    is_shaped = mask.ndim in (1, 2) and nodes in mask.shape and mask.size > 0
    if not is_shaped or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"{names[0]}_mask must hold true or false for each of the {nodes:,} nodes, got "
            f"{mask.dtype} of shape {list(mask.shape)}"
        )
    by_split = mask.T if len(mask) == nodes else mask
    return torch.from_numpy(by_split.astype(bool)).reshape(-1, nodes)


def _of_ids(name: str, ids: np.ndarray, nodes: int) -> Tensor:
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or ((ids < 0) | (ids >= nodes)).any():
        raise ValueError(
            f"{name}_idx must list nodes from 0 to {nodes - 1:,}, in a row for each split"
        )
    by_split = torch.from_numpy(np.atleast_2d(ids.squeeze()).astype(np.int64))
    return torch.zeros(len(by_split), nodes, dtype=torch.bool).scatter_(1, by_split, True)
