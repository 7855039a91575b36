"""Reading a user's graph from a file, for `graphfuse bench` and `graphfuse train`."""

import gzip
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from . import edge_list, matrix_market, saved_data
from .arrays import Arrays
from .edges import FileEdges
from .text import tidy

_EDGE_LISTS = (".csv", ".tsv", ".txt", ".edges", ".edgelist")
_SAVED = (".pt", ".pth")
_SUFFIXES = (*_EDGE_LISTS, ".mtx", ".npz", *_SAVED)
KINDS = (
    f"an edge list ({', '.join(_EDGE_LISTS)}), Matrix Market (.mtx), NumPy or SciPy arrays (.npz) "
    f"or a PyG Data ({', '.join(_SAVED)})"
)


class GraphFile(NamedTuple):
    graph: FileEdges
    num_nodes: int
    arrays: Arrays  # whatever else it holds


def has_known_suffix(path: Path) -> bool:
    return _suffix(path) in _SUFFIXES


def read(path: Path) -> GraphFile:
    if not has_known_suffix(path):
        raise ValueError(f"{path}: expected {KINDS}")
    suffix, data = _suffix(path), path.expanduser().read_bytes()
    with explaining(path, "a graph"):
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
        if suffix in _EDGE_LISTS:
            graph, notes = edge_list.read(tidy(data))
            arrays = Arrays({})
            for note in notes:
                tell(path, note)
        elif suffix == ".mtx":
            graph, arrays = matrix_market.read(tidy(data)), Arrays({})
        else:
            arrays = saved_data.load(data) if suffix in _SAVED else Arrays.of_npz(data)
            graph = arrays.take_graph()
        return GraphFile(graph, graph.count_nodes(), arrays)


def tell(path: Path, note: str) -> None:
    print(f"{path}: {note}", file=sys.stderr)


def name_unused(path: Path, arrays: Arrays) -> None:
    if arrays.unused:
        tell(path, f"ignoring {', '.join(sorted(arrays.unused))}")


@contextmanager
def explaining(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a parser raises into an error that names the file."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"{path}: what it declares is too large: {error}") from error
    except ModuleNotFoundError as error:
        raise ImportError(
            f"reading {path} needs {error.name}: pip install 'graphfuse[train]'"
        ) from error
    except Exception as error:  # zipfile, zlib, NumPy, SciPy and torch each have their own kinds
        raise ValueError(f"{path}: cannot read {what}: {error}") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
