"""Matrix Market files."""

import io
import re

from .edges import FileEdges, check_size
from .text import quoted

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


def read(text: bytes) -> FileEdges:
    import scipy.io
    import scipy.sparse

    banner = _BANNER.match(text)
    if banner is None:
        raise ValueError(
            "it must start like '%%MatrixMarket matrix coordinate real general', with real, "
            f"integer or pattern entries, but starts with {quoted(text.lstrip(), 0)}"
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
    edges = FileEdges.of_matrix(matrix)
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
            raise ValueError(f"line {line} should hold {wanted}, but is {quoted(body, bad.end())}")
    blank_lines = len(re.compile(rb"\n(?=[ \t]*(?:\n|\Z))").findall(body, sizes.end()))
    return [int(size) for size in sizes[0].split()], body.count(b"\n", sizes.end()) - blank_lines


def _check_counts(sizes: list[int], found: int, symmetry: bytes) -> None:
    """SciPy allocates what is declared, and fills a short symmetric array with zeros."""
    rows, columns, *stated = sizes
    check_size(rows, columns, found)
    below = rows * (rows - 1) // 2
    in_array = {b"general": rows * rows, b"skew-symmetric": below}.get(symmetry, below + rows)
    declared = stated[0] if stated else in_array
    if found != declared:
        fault = "truncated" if found < declared else "too long"
        raise ValueError(
            f"it is {fault}: its size calls for {declared:,} entries, but it has {found:,}"
        )
