"""Loading a data set by name; Planetoid and Coauthor Physics in PyG's folder layout.

PyG's dataset classes are bypassed for its parsers: they write a dense cache (1.1 GB for Physics)
in place, need a writable root, and do not say which file is damaged.
"""

import pickle
import re
from dataclasses import replace
from pathlib import Path

from torch_geometric.datasets import Coauthor, Planetoid
from torch_geometric.io import planetoid

from ..files.edges import Reading
from . import own_data
from .dataset import Dataset, Split
from .ogb import load_ogb
from .safe_io import download, reading
from .settings import PLANETOID

_PLANETOID_PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
_PICKLED = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|scipy\.sparse\._?csr\.csr_(matrix|array)|collections\.defaultdict|_codecs\.encode"
    r"|(__builtin__|builtins)\.list"
)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if not _PICKLED.fullmatch(f"{module}.{name}"):
            raise ValueError(f"it names {module}.{name}, and loading that could run code")
        return super().find_class(module, name)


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
            if part != "test.index":  # PyG would load any object that a pickle names
                with path.open("rb") as file:
                    _ArraysOnly(file, encoding="latin1").load()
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
    return Dataset(data.x.to_sparse_coo(), data.edge_index, data.y, (split,))


def _load_physics(path: Path) -> Dataset:
    if not path.exists():
        download(Coauthor.url + path.name, path)
    dataset = own_data.load(path, Reading(directed=False), own_weights=False)
    return replace(dataset, x=dataset.x.sign().to_sparse_coo())  # as PyG reads the word counts
