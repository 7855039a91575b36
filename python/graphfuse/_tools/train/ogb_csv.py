"""Parsing and checking the CSV files of ogbn-arxiv and ogbn-proteins."""

import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from .dataset import Dataset, Split
from .safe_io import reading

_CHUNK_ROWS = 1 << 20  # proteins has 40M rows of edge features, which are never all in memory
_LARGEST = float(np.finfo(np.float32).max)
_SHARED = ("num-node-list", "num-edge-list", "edge", "node-label")
_NO_HEADER = "if its first row is a header, remove that"


def raw_files(name: str) -> dict[str, str]:
    """The role and relative path of every file that is read."""
    features, split = ("node-feat", "time") if name == "ogbn-arxiv" else ("edge-feat", "species")
    files = {role: f"raw/{role}.csv.gz" for role in (*_SHARED, features)}
    return files | {role: f"split/{split}/{role}.csv.gz" for role in Split._fields}


def parse(name: str, paths: dict[str, Path]) -> Dataset:
    """``paths`` has the roles of `raw_files`."""
    nodes, edge_count = _count(paths["num-node-list"]), _count(paths["num-edge-list"])
    by_nodes, by_edges = paths["num-node-list"], paths["num-edge-list"]

    arxiv = name == "ogbn-arxiv"
    y = _ids(paths["node-label"], *((1, 40) if arxiv else (112, 2)))
    _check_rows(paths["node-label"], len(y), nodes, by_nodes)
    split = _split(paths, nodes)
    edges = _ids(paths["edge"], 2, nodes)
    _check_rows(paths["edge"], len(edges), edge_count, by_edges)
    if arxiv:
        x = np.concatenate(list(_chunks(paths["node-feat"], 128)), dtype=np.float32)
        _check_rows(paths["node-feat"], len(x), nodes, by_nodes)
    else:
        x = _mean_over_edges(paths["edge-feat"], edges, nodes, by_edges)
    labels = torch.from_numpy(y[:, 0]).long() if arxiv else torch.from_numpy(y).float()
    features = torch.from_numpy(x).contiguous()
    return Dataset(features, _undirected(edges, nodes), labels.contiguous(), (split,))


def _chunks(path: Path, columns: int) -> Iterator[np.ndarray]:
    """Blocks of finite float64 rows, which hold every int32 exactly."""
    done = 0
    with reading(path):
        try:
            with pd.read_csv(path, header=None, dtype=np.float64, chunksize=_CHUNK_ROWS) as blocks:
                for block in blocks:
                    values = block.to_numpy()
                    if values.shape[1] != columns or not (np.abs(values) <= _LARGEST).all():
                        raise ValueError(f"it should hold {columns} finite numbers a line")
                    done += len(values)
                    yield values
        except ValueError as error:
            if "Calling read(nbytes) on source failed" in str(error):  # pandas' name for Ctrl-C
                raise KeyboardInterrupt from None
            raise ValueError(_first_bad_line(path, columns, done) or error) from error


def _first_bad_line(path: Path, columns: int, good_lines: int) -> str | None:
    """Pandas names no line for a bad value, and takes the first line's width for the right one."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        for number, line in itertools.islice(enumerate(file, 1), good_lines, None):
            cells = line.split(",")
            if line.strip() and (len(cells) != columns or not all(map(_is_number, cells))):
                wanted = f"{columns} comma-separated finite numbers" if columns > 1 else "a number"
                bad = next((cell.strip() for cell in cells if not _is_number(cell)), None)
                found = f"{len(cells)} of them" if columns > 1 else "a comma"
                if bad is not None:
                    found = repr(bad[:60]) if bad else "an empty field"
                return f"line {number} should hold {wanted}, but has {found}"
    return None


def _is_number(cell: str) -> bool:
    try:
        return cell.isascii() and "_" not in cell and abs(float(cell.strip('" \n'))) <= _LARGEST
    except ValueError:
        return False


def _ids(path: Path, columns: int, limit: int) -> np.ndarray:
    """A table of whole numbers in [0, limit)."""
    blocks, done = [], 0
    for values in _chunks(path, columns):
        bad = (values < 0) | (values >= limit) | (values != np.floor(values))
        if bad.any():
            row, column = np.argwhere(bad)[0]
            raise ValueError(
                f"{path}: row {done + row + 1}, column {column + 1} should be a whole number from "
                f"0 to {limit - 1}; found {values[row, column]:.12g}"
            )
        blocks.append(values.astype(np.int32))
        done += len(values)
    return np.concatenate(blocks)


def _count(path: Path) -> int:
    table = _ids(path, 1, 2**31)
    if len(table) != 1:
        raise ValueError(f"{path} should hold one number, but has {len(table)} rows")
    return int(table[0, 0])


def _check_rows(path: Path, found: int, expected: int, authority: Path) -> None:
    if found != expected:
        hint = f"; {_NO_HEADER}" if found == expected + 1 else ""
        raise ValueError(f"{path} has {found} rows, but {authority.name} says {expected}{hint}")


def _split(paths: dict[str, Path], nodes: int) -> Split:
    """OGB puts every node in exactly one part, so a short or overlapping file shows."""
    parts = {paths[role]: _ids(paths[role], 1, nodes)[:, 0] for role in Split._fields}
    uses = np.bincount(np.concatenate(list(parts.values())), minlength=nodes)
    if uses.max() > 1:
        raise ValueError(_listed_twice(parts, int((uses > 1).argmax())))
    if uses.min() == 0:
        names = ", ".join(str(paths[role]) for role in Split._fields)
        raise ValueError(f"node {uses.argmin()} is in none of {names}; one is incomplete")
    return Split(*(torch.from_numpy(ids).long() for ids in parts.values()))


def _listed_twice(parts: dict[Path, np.ndarray], node: int) -> str:
    places = [(path, row + 1) for path, ids in parts.items() for row in np.flatnonzero(ids == node)]
    # Pandas heads an unnamed column with 0, which reads as a node.
    places.sort(key=lambda place: node == 0 and place[1] == 1)
    (first, first_row), (path, row) = places[0], places[-1]
    hint = f"; {_NO_HEADER}" if node == 0 and row == 1 else ""
    return (
        f"{path} lists node {node} in row {row}, but it is already in the split (row {first_row} "
        f"of {first.name}){hint}"
    )


def _mean_over_edges(path: Path, edges: np.ndarray, nodes: int, authority: Path) -> np.ndarray:
    sums, degree, done = np.zeros((8, nodes)), np.zeros(nodes), 0
    for values in _chunks(path, 8):
        ends = edges[done : done + len(values)]
        done += len(values)
        if done > len(edges):
            continue  # only counting, for the message below
        for end in ends.T.astype(np.intp, order="C"):
            degree += np.bincount(end, minlength=nodes)
            for total, column in zip(sums, values.T, strict=True):
                total += np.bincount(end, column, minlength=nodes)
    _check_rows(path, done, len(edges), authority)
    return (sums / np.maximum(degree, 1)).T.astype(np.float32)


def _undirected(edges: np.ndarray, nodes: int) -> torch.Tensor:
    """Each linked pair once in each direction, as int32: half the memory of PyG's helpers."""
    low, high = np.minimum(*edges.T), np.maximum(*edges.T)
    keys = (low.astype(np.int64) * nodes + high)[low != high]
    keys.sort()
    first = np.ones(len(keys), dtype=bool)
    first[1:] = keys[1:] != keys[:-1]
    keys = keys[first]
    pairs = torch.from_numpy(np.array(np.divmod(keys, nodes), dtype=np.int32))
    return torch.cat([pairs, pairs.flip(0)], dim=1)
