"""A user's file as a data set: its edges, its features, and from own_labels.py the rest."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.utils import coalesce, remove_self_loops

from .. import files
from ..files import node_tables
from ..files.edges import FileEdges, Reading
from . import own_labels
from .dataset import Dataset

_FEATURES = ("x", "node_features", "features", "attr", "attr_matrix")
_LABELS = ("y", "node_labels", "labels")
_SPARSE_BELOW = 0.1  # the share of nonzero features, under which the sparse product is faster


def load(
    path: Path,
    reading: Reading = files.AS_IT_SAYS,
    tables: tuple[Path, Path] | None = None,
    *,
    own_splits: bool = True,
    own_weights: bool = True,
) -> Dataset:
    """`tables` hold the features and the labels, if `path` has only the edges."""
    graph, num_nodes, arrays = files.read(path, reading)
    if tables:
        if graph.is_bipartite:
            raise ValueError(
                "in a bipartite graph, an id in --features could be either kind of node"
            )
        files.name_unused(path, arrays)
        graph, arrays = node_tables.joined(graph, *tables)
    with files.explaining(tables[1] if tables else path, "a data set"):
        features, labels = arrays.take(*_FEATURES), arrays.take(*_LABELS)
        wanted = {"node features (x)": features, "labels (y)": labels}
        if missing := [name for name, found in wanted.items() if found is None]:
            raise ValueError(
                f"it has a graph, but no {' and no '.join(missing)}. Pass tables of them as "
                "--features and --labels, or save all with np.savez(path, edge_index=, x=, y=)"
            )
        x, count = _features(features), (*labels.shape, 0)[0]
        # Without a stated size, the last nodes may have no edges.
        if count != len(x) or len(x) < num_nodes or len(x) > (graph.stated_nodes or len(x)):
            raise ValueError(
                f"it has {num_nodes:,} nodes, {len(x):,} rows of features and {count:,} labels"
            )
        y, splits = own_labels.read(labels, arrays, own_splits)
    files.name_unused(path, arrays)
    with files.explaining(path, "a data set"):
        edge_index, weight = _edges(graph if own_weights else graph._replace(weight=None), len(x))
    return Dataset(x, edge_index, y, splits, weight)


def _edges(graph: FileEdges, num_nodes: int) -> tuple[Tensor, Tensor | None]:
    """Each edge once, and sorted. The models add loops, so only those with a weight matter."""
    pairs, weight = graph.pairs.long(), graph.weight
    if weight is not None:
        if not ((weight := weight.float()).isfinite() & (weight >= 0)).all():
            raise ValueError("weights must be finite and not negative; or pass --unweighted")
        pairs, weight = coalesce(pairs, weight, num_nodes)
        if (weight != 1).any():
            return pairs, weight
    return coalesce(remove_self_loops(pairs)[0], num_nodes=num_nodes), None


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
