"""Reading a user's graph from a file, for `graphfuse bench` and `graphfuse train`."""

import gzip
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import edge_list, matrix_market, saved_data
from .arrays import Arrays
from .edges import FileEdges, Reading
from .text import tidy

KINDS = (
    "Matrix Market (.mtx), MATLAB (.mat), NumPy or SciPy (.npy, .npz), a PyG Data or an edge_index "
    "(.pt, .pth), or else an edge list"
)
_ARRAYS: dict[str, Callable[[bytes], Arrays]] = {
    ".mat": Arrays.of_matlab,
    ".npy": lambda data: Arrays.of_array(np.load(io.BytesIO(data), allow_pickle=False)),
    ".npz": Arrays.of_npz,
    ".pt": saved_data.load,
    ".pth": saved_data.load,
}
AS_IT_SAYS = Reading()


class GraphFile(NamedTuple):
    graph: FileEdges
    num_nodes: int
    arrays: Arrays  # whatever else it holds


def read(path: Path, reading: Reading = AS_IT_SAYS) -> GraphFile:
    suffix, data = Path(path.name.lower().removesuffix(".gz")).suffix, contents(path)
    if b"%matrixmarket" in data[:20].lower():
        suffix = ".mtx"
    arrays, is_list = Arrays({}), suffix not in (*_ARRAYS, ".mtx")
    if not is_list and reading._replace(directed=None) != AS_IT_SAYS:
        raise ValueError(f"{path}: --header, --columns and --bipartite are for edge lists")
    with explaining(path, "a graph"):
        if is_list:
            listed = edge_list.read(tidy(data), reading)
        elif suffix == ".mtx":
            listed = matrix_market.read(tidy(data))
        else:
            listed = (arrays := _ARRAYS[suffix](data)).take_graph()
        graph = listed.mirrored(
            listed.undirected if reading.directed is None else not reading.directed
        )
        count = graph.count_nodes() if graph.ids is None else len(graph.ids)
    for note in graph.notes:
        tell(path, note)
    if reading.directed is None and (added := graph.pairs.shape[1] - listed.pairs.shape[1]):
        tell(path, f"reading it as undirected, which adds {added:,} edges; --directed adds none")
    return GraphFile(graph, count, arrays)


def contents(path: Path) -> bytes:
    data = path.expanduser().read_bytes()
    with explaining(path, "it"):
        return gzip.decompress(data) if path.suffix.lower() == ".gz" else data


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
