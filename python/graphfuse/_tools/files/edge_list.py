"""Edge lists: a source, a target and perhaps a weight on each line."""

import csv
import io
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from .edges import FileEdges
from .text import quoted

_NAMES = {  # less any "node" or "id"
    "source": ("source", "src", "from"),
    "target": ("target", "dst", "dest", "destination", "to"),
    "weight": ("weight", "weights", "edgeweight", "w", "value"),
}
_DELIMITERS = "\t;,"  # in this order, since a later one may occur within a field
_COMMENT = re.compile(rb"(?:^|\s+)#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's #REF!
_BLANK = re.compile(rb'(?:[\s,;]|"")*')
_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?\s*", re.ASCII)
_SNAP_COUNT = re.compile(rb"^#\s*Nodes:\s*\d+\s+Edges:\s*(\d+)", re.MULTILINE)


class _Rows:
    """The rows that hold data. It knows the last that it gave, which is where a parser stopped."""

    def __init__(self, text: bytes) -> None:
        self._lines = enumerate(io.BytesIO(text), 1)
        self.line_number, self.last, self.comment = 0, b"", b""

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> str:
        while True:
            self.line_number, row = next(self._lines)
            self.last = row
            if (found := b"#" in row and _COMMENT.search(row)) and b'"' not in row[: found.start()]:
                row, self.comment = row[: found.start()], found[0]
            is_open = row.count(b'"') % 2
            parts = [row]
            while is_open:  # a quoted cell goes on in the next line
                if (line := next(self._lines, None)) is None:
                    raise ValueError("its quote is never closed")
                parts.append(line[1].replace(b"\n", b" "))
                is_open ^= line[1].count(b'"') % 2
            if not _BLANK.fullmatch(row):
                return b"".join(parts).replace(b"\n", b"").decode(errors="replace")


class _Ids(dict[str, int]):
    """Numbers the ids as they are met. They may have more than 64 bits, so NumPy cannot."""

    def __init__(self) -> None:
        self.places: dict[int, int] = {}

    def __missing__(self, text: str) -> int:
        if not _NUMBER.fullmatch(text) or (value := Decimal(text)) != int(value):
            raise ValueError(f"a node id must be a whole number, not {text!r}")
        if 2 < len(value.as_tuple().digits) <= value.adjusted():  # R's 1e+05 is exact
            raise ValueError(f"the id {text} has lost its last digits; save the column as text")
        return self.setdefault(text, self.places.setdefault(int(value), len(self.places)))

    def ranks(self) -> np.ndarray:
        """For each place, its id's rank. Ids that are near each other are often neighbours."""
        return np.argsort([self.places[value] for value in sorted(self.places)])


class _Columns(NamedTuple):
    by_role: dict[str, int]
    empty: list[int]  # which must be so in every row
    notes: list[str]


def read(text: bytes) -> tuple[FileEdges, list[str]]:
    """The edges, with the ids renumbered from 0 in their order, and notes for the user."""
    rows, ids = _Rows(text), _Ids()
    try:
        found, notes = _parse(rows, ids)
    except StopIteration:
        raise ValueError("it has no edges") from None
    except ValueError as error:
        cause = error.__cause__ or re.sub(
            r".*requires (\d+) columns but (\d+) were.*", r"expected \1 columns, not \2", str(error)
        )
        raise ValueError(f"line {rows.line_number} is {quoted(rows.last)}: {cause}") from error
    edges = torch.from_numpy(ids.ranks()[np.stack([found["source"], found["target"]])])
    if (count := _SNAP_COUNT.search(text, 0, 4096)) and edges.shape[1] < int(count[1]):
        raise ValueError(
            f"it is truncated: its header says {int(count[1]):,} edges, but it has "
            f"{edges.shape[1]:,}"
        )
    return FileEdges(edges, torch.from_numpy(found["weight"]) if "weight" in found else None), notes


def _parse(rows: _Rows, ids: _Ids) -> tuple[dict[str, np.ndarray], list[str]]:
    first = next(rows)
    delimiter = next((mark for mark in _DELIMITERS if mark in re.sub('".*?"', "", first)), None)
    fields = _split(first, delimiter)
    # SNAP and np.savetxt write the header as a comment.
    commented = _split(rows.comment.decode(errors="replace").lstrip()[1:], delimiter)
    if any(map(str.isalpha, first)) and not any(map(_NUMBER.fullmatch, fields)):
        columns, first = _by_name(fields), next(rows)
    elif len(commented) == len(fields) and {"source", "target"} <= set(map(_role, commented)):
        columns = _by_name(commented)
    else:
        columns = _by_position(fields)

    types = ["U1"] * len(fields)  # every column is read, so that a short or long row fails
    converters: dict[int | str, Callable[[str], Any]] = dict.fromkeys(columns.empty, _nothing)
    for role, column in columns.by_role.items():
        kind = ("f8", _weight) if role == "weight" else ("i8", ids.__getitem__)
        types[column], converters[column] = kind
    table = np.loadtxt(
        chain([first], rows),
        dtype=",".join(types),
        comments=None,
        delimiter=delimiter,
        converters=converters,
        quotechar='"',
        encoding=None,
        ndmin=1,
    )
    return {role: table[f"f{i}"].copy() for role, i in columns.by_role.items()}, columns.notes


def _split(row: str, delimiter: str | None) -> list[str]:
    reader = csv.reader([row.strip(" ")], delimiter=delimiter or " ", skipinitialspace=True)
    return [field.strip() for field in next(reader)]


def _weight(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"a weight must be a number such as 2.5, not {text!r}") from None


def _nothing(text: str) -> str:
    if text.strip():
        raise ValueError(f"it has {text!r} in a column where the first line has nothing")
    return ""


def _role(name: str) -> str | None:
    name = re.sub(r"[\W_]|node|id$", "", name.lower())
    return next((role for role, spellings in _NAMES.items() if name in spellings), None)


def _by_position(fields: list[str]) -> _Columns:
    filled = [i for i, field in enumerate(fields) if field]
    if len(filled) not in (2, 3) or filled[-1] - filled[0] >= len(filled):
        raise ValueError(
            "expected a source, a target and perhaps a weight; other columns need a header that "
            "names those"
        )
    empty = [i for i, field in enumerate(fields) if not field]
    notes = ["reading its third column as weights"] * (len(filled) == 3)
    return _Columns(dict(zip(_NAMES, filled, strict=False)), empty, notes)


def _by_name(header: list[str]) -> _Columns:
    roles = [_role(name) for name in header]
    if twice := [role for role in _NAMES if roles.count(role) > 1]:
        raise ValueError(f"more than one column could be the {twice[0]}; rename the others")
    by_role = {role: i for i, role in enumerate(roles) if role}
    others = [i for i, name in enumerate(header) if name and not roles[i]]
    empty = [i for i, name in enumerate(header) if i and not name]  # pandas' index has no name
    if "source" in by_role and "target" in by_role:
        return _Columns(by_role, empty, [f"ignoring the column {header[i]}" for i in others])
    if "source" in by_role or "target" in by_role or len(others) != 2:
        raise ValueError(
            "a header must name the columns source and target, and any weight; begin any line "
            "above it with #"
        )
    note = f"reading {header[others[0]]} as the source and {header[others[1]]} as the target"
    return _Columns(by_role | {"source": others[0], "target": others[1]}, empty, [note])
