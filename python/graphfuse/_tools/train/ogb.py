"""Downloading and caching OGB's node data sets, in the ``ogb`` package's folder layout."""

import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch

from . import ogb_csv
from .dataset import Dataset, Split
from .safe_io import download, reading, staged

_URL = "https://snap.stanford.edu/ogb/data/nodeproppred"
_CACHE = "graphfuse-v1.npz"  # the number is the format's version


def load_ogb(name: str, root: Path) -> Dataset:
    folder = root / name.replace("-", "_")
    if not folder.exists() or not any(folder.iterdir()):
        _fetch(name, folder)
    folder = _data_folder(folder)
    paths = {role: _find(folder / file) for role, file in ogb_csv.raw_files(name).items()}
    stamp = _stamp(list(paths.values()))
    dataset = _read_cache(folder / _CACHE, stamp)
    if dataset is None:
        dataset = ogb_csv.parse(name, paths)
        _write_cache(folder / _CACHE, stamp, dataset)
    return dataset


def _data_folder(folder: Path) -> Path:
    """Unpacking the archive by hand inside ``folder`` leaves the data one level down."""
    inner = sorted(raw.parent for raw in folder.glob("*/raw"))
    if (folder / "raw").exists() or not inner:
        return folder
    if len(inner) > 1:
        names = ", ".join(path.name for path in inner)
        raise ValueError(f"{folder} holds several data sets ({names}); move all but one elsewhere")
    return inner[0]


def _find(packed: Path) -> Path:
    """A .csv.gz file, or else the .csv that gunzip leaves."""
    for path in (packed, packed.with_suffix("")):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"{packed} is missing, and so is {packed.stem}; restore it from OGB's archive, or give "
        "another --root to download the data there"
    )


def _fetch(name: str, folder: Path) -> None:
    """Unpack OGB's archive, which is downloaded unless it already lies beside ``folder``.

    All of it: ``ogb`` offers to delete a folder that lacks the release note, and reads more files.
    """
    stem = name.removeprefix("ogbn-")
    path = folder.with_name(f"{stem}.zip")
    supplied = path.exists()
    if not supplied:
        download(f"{_URL}/{path.name}", path)
    try:
        with staged(folder) as scratch, reading(path), zipfile.ZipFile(path) as archive:
            for file in ogb_csv.raw_files(name).values():
                archive.getinfo(f"{stem}/{file}")  # raises if it is absent
            for member in archive.infolist():
                top, _, member.filename = member.filename.partition("/")
                if top == stem and member.filename:
                    archive.extract(member, scratch)
    finally:
        if not supplied:
            path.unlink()


def _stamp(paths: list[Path]) -> np.ndarray:
    """Changes whenever a raw file does."""
    stats = [path.stat() for path in paths]
    return np.array([(stat.st_size, stat.st_mtime_ns) for stat in stats])


def _read_cache(path: Path, stamp: np.ndarray) -> Dataset | None:
    if not path.exists():
        return None
    try:
        with reading(path), path.open("rb") as file, np.load(file) as arrays:  # checks CRCs
            if not np.array_equal(arrays["stamp"], stamp):
                return None
            x, edge_index, y, *split = (
                torch.from_numpy(arrays[key]) for key in ("x", "edge_index", "y", *Split._fields)
            )
    except (OSError, ValueError) as error:
        warnings.warn(f"{error}; rebuilding it from the raw files", stacklevel=2)
        return None
    return Dataset(x, edge_index, y, (Split(*split),))


def _write_cache(path: Path, stamp: np.ndarray, dataset: Dataset) -> None:
    (split,) = dataset.public_splits
    tensors = {"x": dataset.x, "edge_index": dataset.edge_index, "y": dataset.y}
    arrays = {key: t.numpy() for key, t in (tensors | split._asdict()).items()}
    try:
        with staged(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, stamp=stamp, **arrays)
    except OSError as error:
        warnings.warn(
            f"{path} could not be written, so the next run will parse again: {error}", stacklevel=2
        )
