"""Loading a data set by name; Planetoid and Coauthor Physics in PyG's folder layout.

PyG's dataset classes are bypassed for its parsers: they write a dense cache (1.1 GB for Physics)
in place, need a writable root, and do not say which file is damaged.
"""

from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from torch_geometric.datasets import Coauthor, Planetoid
from torch_geometric.io import planetoid
from torch_geometric.utils import remove_self_loops, to_undirected

from .dataset import Dataset, Split
from .files import download, reading
from .ogb import load_ogb
from .settings import PLANETOID

_PLANETOID_PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")


def load_dataset(name: str, root: Path) -> Dataset:
    """Read a data set under ``root``, downloading it first if it is absent."""
    root = root.expanduser()
    if name in PLANETOID:
        return _load_planetoid(root / name / "raw", name.lower())
    if name == "Physics":
        return _load_physics(root / name / "raw" / "ms_academic_phy.npz")
    return load_ogb(name, root)


def _load_planetoid(folder: Path, prefix: str) -> Dataset:
    paths = {part: folder / f"ind.{prefix}.{part}" for part in _PLANETOID_PARTS}
    rows = {}
    for part, path in paths.items():
        if not path.exists():
            download(f"{Planetoid.url}/{path.name}", path)
        with reading(path):
            rows[part] = len(planetoid.read_file(str(folder), prefix, part))
    for one, other in (("x", "y"), ("tx", "ty"), ("allx", "ally"), ("test.index", "tx")):
        if rows[one] != rows[other]:
            raise ValueError(
                f"{paths[one]} has {rows[one]} rows, but {paths[other]} has {rows[other]}"
            )
    # PyG pads CiteSeer's features up to the largest of these ids.
    test_ids = planetoid.read_file(str(folder), prefix, "test.index")
    if (strays := test_ids[(test_ids < 0) | (test_ids >= rows["graph"])]).numel():
        raise ValueError(
            f"{paths['test.index']} lists node {int(strays[0])}, but {paths['graph']} has "
            f"{rows['graph']} nodes"
        )
    try:
        data = planetoid.read_planetoid_data(str(folder), prefix)
    except (IndexError, RuntimeError) as error:
        raise ValueError(f"the files {folder}/ind.{prefix}.* do not agree: {error}") from error
    if rows["graph"] != len(data.y) or data.edge_index.max() >= len(data.y):
        raise ValueError(f"{paths['graph']} is not a graph of the {len(data.y)} labelled nodes")
    if data.test_mask.sum() != rows["tx"] or data.test_mask[: rows["allx"]].any():
        raise ValueError(f"{paths['test.index']} must list distinct nodes from {rows['allx']} up")
    masks = data.train_mask, data.val_mask, data.test_mask
    split = Split(*(mask.nonzero()[:, 0] for mask in masks))
    return Dataset(data.x.to_sparse_coo(), data.edge_index, data.y, split)


def _load_physics(path: Path) -> Dataset:
    if not path.exists():
        download(Coauthor.url + path.name, path)
    with reading(path), path.open("rb") as file, np.load(file) as arrays:
        words, links = _nonzero(arrays, "attr"), _nonzero(arrays, "adj")
        y = torch.from_numpy(arrays["labels"]).long()
        if links.shape != (len(y), len(y)) or len(words) != len(y):
            raise ValueError(
                f"{len(y)} labels, {len(words)} feature rows and a {tuple(links.shape)} adjacency"
            )
    edge_index = to_undirected(remove_self_loops(links.indices())[0], num_nodes=len(y))
    return Dataset(words, edge_index, y, public_split=None)


def _nonzero(arrays: np.lib.npyio.NpzFile, name: str) -> torch.Tensor:
    """A stored CSR matrix with each non-zero replaced by one, as PyG reads it."""
    parts = tuple(arrays[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
    matrix = scipy.sparse.csr_array(parts, shape=tuple(arrays[f"{name}_shape"]))
    matrix.check_format()
    matrix.sum_duplicates()
    ids = torch.from_numpy(np.stack(matrix.nonzero())).long()
    ones = torch.ones(ids.shape[1])
    return torch.sparse_coo_tensor(ids, ones, matrix.shape, check_invariants=True).coalesce()
