"""Reading a user's graph from a SciPy or NumPy .npz, or a Matrix Market file."""

import gzip
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._graph import formats


def read(path: Path) -> formats.EdgeList:
    """The checked edges of the file, with `num_nodes` filled in, and no weights if all are 1."""
    name = path.name.lower()
    if not name.endswith((".npz", ".mtx", ".mtx.gz")):
        raise ValueError(f"{path}: expected a .npz, .mtx or .mtx.gz file")
    try:
        import scipy.io
        import scipy.sparse
    except ImportError as error:
        raise ImportError("reading a graph file needs SciPy: pip install scipy") from error
    data = path.read_bytes()
    try:
        if name.endswith(".npz"):
            edges = _from_npz(data, scipy.sparse.load_npz)
        else:
            text = _tidy(gzip.decompress(data) if name.endswith(".gz") else data)
            edges = formats.read(scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(text))))
        num_nodes = formats.checked_num_nodes(edges.index, edges.num_nodes)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and SciPy each have their own kinds
        raise ValueError(f"{path}: cannot read a graph: {error}") from error
    if num_nodes == 0:
        raise ValueError(f"{path}: the graph has no nodes")
    weight = edges.weight
    weight = None if weight is None or (weight == 1).all() else weight.float()
    return formats.EdgeList(edges.index, weight, num_nodes)


def _from_npz(data: bytes, load_matrix: Any) -> formats.EdgeList:
    if not data.startswith(b"PK"):
        raise ValueError("it is not a zip archive, as a .npz file is")
    with np.load(io.BytesIO(data)) as arrays:
        if "format" in arrays:
            return formats.read(load_matrix(io.BytesIO(data)))
        if "edge_index" not in arrays:
            raise ValueError(
                "expected a matrix from scipy.sparse.save_npz or an array named edge_index, "
                f"found {sorted(arrays)}"
            )
        weight = torch.from_numpy(arrays["edge_weight"]) if "edge_weight" in arrays else None
        edges = formats.read(torch.from_numpy(arrays["edge_index"]), weight)
        return edges._replace(num_nodes=int(arrays["num_nodes"]) if "num_nodes" in arrays else None)


def _tidy(data: bytes) -> bytes:
    """Undo what editors do to a text file, and refuse what SciPy would silently misread."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16").encode()
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n").strip()
    if stray := re.search(rb"(?m)^(?![ \t]*%).*[^-+.0-9eE \t\n].*", data):
        line = data.count(b"\n", 0, stray.start()) + 1
        raise ValueError(
            f"line {line} is neither a % comment nor finite numbers with decimal points: "
            f"{stray[0][:60].decode(errors='replace')!r}"
        )
    return data + b"\n"
