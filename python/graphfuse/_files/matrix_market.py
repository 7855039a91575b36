"""Reading a user's graph from a SciPy or NumPy .npz, or a Matrix Market file."""

import gzip
import importlib.util
import io
import re
import sys
from pathlib import Path

import numpy as np
import torch

from .._graph import formats
from . import limits

_BANNER = re.compile(
    rb"\s*%%?MatrixMarket[ \t]+matrix[ \t]+(coordinate|array)"
    rb"[ \t]+(real|double|integer|unsigned-integer|pattern)"
    rb"[ \t]+(general|symmetric|skew-symmetric|hermitian)\b.*",
    re.IGNORECASE,
)
_IDS = rb"\+?0*[1-9]\d*[ \t]+\+?0*[1-9]\d*"
_NUMBER = rb"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_SIZES = {
    b"coordinate": (rb"\+?\d+(?:[ \t]+\+?\d+){2}", "the numbers of rows, columns and entries"),
    b"array": (rb"\+?\d+[ \t]+\+?\d+", "the numbers of rows and columns"),
}
_ENTRIES = {
    b"pattern": (_IDS, "just two ids counted from 1, as the first line says 'pattern'"),
    b"real": (_IDS + rb"[ \t]+" + _NUMBER, "two ids counted from 1 and a value such as 2.5e-3"),
    b"array": (_NUMBER, "one value such as 2.5e-3"),
}
_SCIPY_ARRAYS = {
    "format",
    "shape",
    "data",
    "indices",
    "indptr",
    "row",
    "col",
    "coords",
    "offsets",
    "_is_array",
}
_EDGE_ARRAYS = ("edge_index", "edge_weight", "num_nodes")


def read(path: Path) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """The checked edges of the file, its weights unless all are 1, and N."""
    name = path.name.lower()
    if not name.endswith((".npz", ".mtx", ".mtx.gz")):
        raise ValueError(f"{path}: expected a .npz, .mtx or .mtx.gz file")
    if importlib.util.find_spec("scipy") is None:
        raise ImportError("reading a graph file needs SciPy: pip install scipy")
    data = path.read_bytes()
    try:
        if name.endswith(".npz"):
            edges = _from_npz(data, path)
        else:
            text = gzip.decompress(data) if name.endswith(".gz") else data
            edges = _from_matrix_market(_tidy(text))
        num_nodes = formats.side(formats.check_ids(edges.edges, edges.size)[0])
    except MemoryError as error:
        raise MemoryError(f"{path}: the graph that it declares is too large: {error}") from error
    except Exception as error:  # zipfile, zlib, NumPy and SciPy each have their own kinds
        raise ValueError(f"{path}: cannot read a graph: {error}") from error
    weight = None if edges.weight is None else _as_weights(edges.weight.float(), path)
    return edges.edges, weight, num_nodes


def _check_size(rows: int, columns: int, entries: int) -> None:
    if formats.side((columns, rows)) == 0:
        raise ValueError("it has no nodes")
    limits.check_nodes(rows, entries)


def _as_weights(values: torch.Tensor, path: Path) -> torch.Tensor | None:
    if not values.isfinite().all():
        raise ValueError(f"{path}: some values are NaN, infinite or too large for float32")
    if (values < 0).any():  # as in most matrices that were not made as graphs
        print(f"{path}: using absolute values, since degrees cannot be negative", file=sys.stderr)
        values = values.abs()
    return None if (values == 1).all() else values


def _from_npz(data: bytes, path: Path) -> formats.EdgeList:
    import scipy.sparse

    if not data.startswith(b"PK"):
        raise ValueError("it is not a zip archive, as a .npz file is")
    with np.load(io.BytesIO(data)) as arrays:
        if "format" in arrays:
            _name_unused(path, set(arrays) - _SCIPY_ARRAYS, "SciPy's matrix")
            matrix = scipy.sparse.load_npz(io.BytesIO(data))
            _check_size(matrix.shape[0], matrix.shape[-1], matrix.nnz)
            return formats.read(matrix)
        if "edge_index" not in arrays:
            raise ValueError(
                "expected a matrix from scipy.sparse.save_npz or an array named edge_index, "
                f"found {sorted(arrays)}"
            )
        _name_unused(path, set(arrays).difference(_EDGE_ARRAYS), ", ".join(_EDGE_ARRAYS))
        weight = torch.from_numpy(arrays["edge_weight"]) if "edge_weight" in arrays else None
        index = arrays["edge_index"]
        if index.dtype.kind not in "iu" or index.ndim != 2 or len(index) != 2:
            raise ValueError(
                f"edge_index must be integers of shape [2, E], got {index.dtype} of shape "
                f"{list(index.shape)}"
            )
        num_nodes = int(index.max(initial=0)) + 1 if index.size else 0
        if "num_nodes" in arrays:
            num_nodes = _num_nodes(arrays["num_nodes"])
    _check_size(num_nodes, num_nodes, index.shape[1])
    edges = formats.read(torch.from_numpy(index.astype(np.int64, copy=False)), weight)
    return edges._replace(size=(num_nodes, num_nodes))


def _name_unused(path: Path, unused: set[str], used: str) -> None:
    if unused:
        print(
            f"{path}: ignoring {', '.join(sorted(unused))}; it reads only {used}", file=sys.stderr
        )


def _num_nodes(array: np.ndarray) -> int:
    if array.size != 1 or not (array.item() >= 0 and array.item() % 1 == 0):
        raise ValueError(f"num_nodes must be one whole number, 0 or more, got {array}")
    return int(array.item())


def _from_matrix_market(text: bytes) -> formats.EdgeList:
    import scipy.io
    import scipy.sparse

    banner = _BANNER.match(text)
    if banner is None:
        raise ValueError(
            "it must start like '%%MatrixMarket matrix coordinate real general', with real, "
            f"integer or pattern entries, but starts with {_quoted(text.lstrip(), 0)}"
        )
    layout, field, symmetry = banner.group(1, 2, 3)
    layout, symmetry = layout.lower(), symmetry.lower()
    field = b"pattern" if field.lower() == b"pattern" else b"real"  # as an integer, 0.5 would be 0
    blank_lines = b"\n" * banner[0].count(b"\n")  # keeps the line numbers
    body = blank_lines + text[banner.end() :]
    _check_counts(*_checked_lines(body, layout, field), symmetry)
    body = body.replace(b"+", b"")  # SciPy takes none before a number, and needs none within
    file = io.BytesIO(b" ".join([b"%%MatrixMarket matrix", layout, field, symmetry]) + body)
    matrix = scipy.sparse.coo_array(scipy.io.mmread(file))
    edges = formats.read(matrix)
    if symmetry != b"general" and matrix.tocsr().nnz < matrix.nnz:
        raise ValueError(
            f"it is declared {symmetry.decode()}, so each entry is mirrored, but it lists some "
            "pair of nodes twice; keep one triangle, or declare it general"
        )
    return edges


def _checked_lines(body: bytes, layout: bytes, field: bytes) -> tuple[list[int], int]:
    """The declared sizes, and the number of entries that follow.

    SciPy reads as much of a line as it understands, and silently drops the rest.
    """
    sizes = re.search(rb"\n[ \t]*[^%\s].*", body)
    if sizes is None:
        raise ValueError("it ends before the line with the matrix's size")
    entry = _ENTRIES[layout if layout == b"array" else field]
    checks = (_SIZES[layout], sizes.start(), sizes.end()), (entry, sizes.end(), len(body))
    for (form, wanted), start, stop in checks:
        bad_line = re.compile(rb"\n(?![ \t]*(?:%s[ \t]*)?(?:\n|\Z))" % form)
        if bad := bad_line.search(body, start, stop):
            line = body.count(b"\n", 0, bad.end()) + 1
            raise ValueError(f"line {line} should hold {wanted}, but is {_quoted(body, bad.end())}")
    blank_lines = len(re.compile(rb"\n(?=[ \t]*(?:\n|\Z))").findall(body, sizes.end()))
    return [int(size) for size in sizes[0].split()], body.count(b"\n", sizes.end()) - blank_lines


def _check_counts(sizes: list[int], found: int, symmetry: bytes) -> None:
    """SciPy allocates what is declared, and fills a short symmetric array with zeros."""
    rows, columns, *stated = sizes
    _check_size(rows, columns, found)
    below = rows * (rows - 1) // 2
    in_array = {b"general": rows * rows, b"skew-symmetric": below}.get(symmetry, below + rows)
    declared = stated[0] if stated else in_array
    if found != declared:
        fault = "truncated" if found < declared else "too long"
        raise ValueError(
            f"it is {fault}: its size calls for {declared:,} entries, but it has {found:,}"
        )


def _quoted(text: bytes, start: int) -> str:
    return repr(text[start : start + 70].partition(b"\n")[0].decode(errors="replace"))


def _tidy(data: bytes) -> bytes:
    """Undo what editors do to a text file."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16").encode()
    data = data.removeprefix(b"\xef\xbb\xbf").replace("\N{NO-BREAK SPACE}".encode(), b" ")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").rstrip() + b"\n"
