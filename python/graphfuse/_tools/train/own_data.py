"""A user's file as a data set: its features, labels and splits."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.utils import remove_self_loops, to_undirected

from .. import files
from ..files.arrays import Arrays
from .dataset import UNLABELLED, Dataset, Split, is_labelled

_FEATURES = ("x", "node_features", "features", "attr", "attr_matrix")
_LABELS = ("y", "node_labels", "labels")
_MASKS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}
_SPARSE_BELOW = 0.1  # the share of nonzero features, under which the sparse product is faster


def load(path: Path, *, own_splits: bool = True) -> Dataset:
    graph, num_nodes, arrays = files.read(path)
    with files.explaining(path, "a data set"):
        features, labels = arrays.take(*_FEATURES), arrays.take(*_LABELS)
        wanted = {"node features (x)": features, "labels (y)": labels}
        if missing := [name for name, found in wanted.items() if found is None]:
            raise ValueError(
                f"it has a graph, but no {' and no '.join(missing)}. Save them beside the edges: "
                "np.savez(path, edge_index=..., x=..., y=...), or torch.save of a PyG Data"
            )
        x, y = _features(features), _labels(labels)
        # Without a stated size, the last nodes may have no edges.
        if len(y) != len(x) or len(x) < num_nodes or (graph.stated_nodes and len(x) > num_nodes):
            raise ValueError(
                f"it has {num_nodes:,} nodes, {len(x):,} rows of features and {len(y):,} labels"
            )
        splits = _splits(arrays, is_labelled(y)) if own_splits else ()
    files.name_unused(path, arrays)
    if graph.weight is not None and (graph.weight != 1).any():
        files.tell(path, "ignoring the edges' weights")
    edge_index = to_undirected(remove_self_loops(graph.pairs.long())[0], num_nodes=len(y))
    return Dataset(x, edge_index, y, splits)


def _features(stored: Any) -> Tensor:
    if stored.dtype.kind not in "biuf" or stored.ndim not in (1, 2) or 0 in stored.shape:
        raise ValueError(
            f"features must be numbers of shape [N, F], got {stored.dtype} of shape "
            f"{list(stored.shape)}"
        )
    if scipy.sparse.issparse(stored):
        entries = stored.tocoo()
        ids, values = (
            torch.from_numpy(np.stack([entries.row, entries.col])).long(),
            _floats(entries.data),
        )
        x = torch.sparse_coo_tensor(ids, values, stored.shape, check_invariants=True).coalesce()
        filled = len(values)
    else:
        x = values = _floats(stored).reshape(len(stored), -1)
        filled = int(x.count_nonzero())
    if count := int((~values.isfinite()).sum()):
        raise ValueError(f"{count:,} feature values are NaN, infinite or too large for float32")
    return x.to_sparse_coo() if filled < _SPARSE_BELOW * x.numel() else x.to_dense()


def _floats(array: np.ndarray) -> Tensor:
    with np.errstate(over="ignore"):  # the caller refuses what became infinite
        return torch.from_numpy(array.astype(np.float32, order="C"))


def _labels(stored: Any) -> Tensor:
    """Classes renumbered from 0, or a column for each task. NaN or a negative number is none."""
    labels = stored.toarray() if scipy.sparse.issparse(stored) else stored
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    is_text = labels.dtype.kind in "US" and labels.ndim == 1
    if not is_text and (labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2)):
        raise ValueError(
            f"labels must be classes of shape [N], or [N, tasks] of 0 and 1, got {labels.dtype} "
            f"of shape {list(labels.shape)}"
        )
    known = np.char.str_len(labels) > 0 if is_text else labels >= 0
    if labels.ndim == 2:
        if len(strays := labels[known & (labels != 0) & (labels != 1)]):
            raise ValueError(f"labels of shape [N, tasks] must be 0 or 1, but one is {strays[0]}")
        is_one_hot = known.all(1) & (labels.sum(1) == 1)
        if not (is_one_hot | ~known.any(1)).all():
            return _floats(np.where(known, labels, np.nan))
        known, labels = is_one_hot, labels.argmax(1)
    names, classes = np.unique(labels[known], return_inverse=True)
    if names.dtype.kind == "f" and len(strays := names[np.isinf(names) | (names != names.round())]):
        raise ValueError(f"labels must be classes, but one is {strays[0]}; there is no regression")
    if len(names) < 2:
        raise ValueError(
            f"it needs two classes or more, and has {len(names)}; a negative label counts as none"
        )
    y = np.full(len(labels), UNLABELLED)
    y[known] = classes
    return torch.from_numpy(y).long()


def _splits(arrays: Arrays, labelled: Tensor) -> tuple[Split, ...]:
    stored = {
        f"{part}_mask": arrays.take(*(f"{name}_mask{end}" for name in names for end in ("", "s")))
        for part, names in _MASKS.items()
    }
    if missing := [name for name, mask in stored.items() if mask is None]:
        if len(missing) == len(stored):
            return ()
        raise ValueError(f"its split lacks {' and '.join(missing)}; or pass --split random")
    masks = [_masks(name, mask, len(labelled)) for name, mask in stored.items()]
    counts = [len(mask) for mask in masks]
    if len(set(counts) - {1}) > 1:  # one mask may serve every split, as WikiCS's test mask does
        raise ValueError(f"{', '.join(stored)} hold different numbers of splits: {counts}")
    together = torch.stack(torch.broadcast_tensors(*masks), 1)  # [splits, 3, N]
    if len(shared := (together.sum(1) > 1).nonzero()):
        raise ValueError(f"node {int(shared[0, 1])} is in two of {', '.join(stored)}")
    return tuple(Split(*(mask.nonzero()[:, 0] for mask in one & labelled)) for one in together)


def _masks(name: str, mask: np.ndarray, nodes: int) -> Tensor:
    """[splits, N], from [N], PyG's [N, splits] or tolokers' [splits, N]."""
    is_shaped = mask.ndim in (1, 2) and nodes in mask.shape and mask.size > 0
    if not is_shaped or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"{name} must hold true or false for each of the {nodes:,} nodes, got {mask.dtype} of "
            f"shape {list(mask.shape)}"
        )
    by_split = mask.T if len(mask) == nodes else mask
    return torch.from_numpy(by_split.astype(bool)).reshape(-1, nodes)
