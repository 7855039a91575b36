"""Edge lists: a source, a target and perhaps a weight on each line."""

import csv
import io
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import torch

from .._graph import formats
from .text import quoted

_NAMES = {
    "source": ("source", "src", "from", "fromnodeid", "sourceid"),
    "target": ("target", "dst", "dest", "destination", "to", "tonodeid", "targetid"),
    "weight": ("weight", "weights", "edgeweight", "w", "value"),
}
_DELIMITERS = "\t;,"  # in this order, since a later one may occur within a field
_NO_DATA = re.compile(rb'[\s,;"]*(?:#|$)')  # a comment, or a spreadsheet's empty row
_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?\s*", re.ASCII)
_SNAP_COUNT = re.compile(rb"^#\s*Nodes:\s*\d+\s+Edges:\s*(\d+)", re.MULTILINE)


class _Lines:
    """The lines that hold data. It knows the last that it gave, which is where a parser stopped."""

    def __init__(self, text: bytes) -> None:
        self._numbered = enumerate(io.BytesIO(text), 1)
        self.number, self.last = 0, b""

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.number, self.last = next(self._numbered)
        while _NO_DATA.match(self.last):
            self.number, self.last = next(self._numbered)
        return self.last.decode(errors="replace")


class _Ids(dict[str, int]):
    """Numbers the ids as they are met. They may have more than 64 bits, so NumPy cannot."""

    def __init__(self) -> None:
        self.places: dict[int, int] = {}

    def __missing__(self, text: str) -> int:
        if not _NUMBER.fullmatch(text) or (value := Decimal(text)) != int(value):
            raise ValueError(f"a node id must be a whole number, not {text!r}")
        if len(value.as_tuple().digits) <= value.adjusted():
            raise ValueError(f"the id {text} has lost its last digits; save the column as text")
        return self.setdefault(text, self.places.setdefault(int(value), len(self.places)))

    def ranks(self) -> np.ndarray:
        """For each place, its id's rank. Ids that are near each other are often neighbours."""
        return np.argsort([self.places[value] for value in sorted(self.places)])


def read(text: bytes) -> tuple[formats.EdgeList, list[str]]:
    """The edges, with the ids renumbered from 0 in their order, and notes for the user."""
    lines, ids = _Lines(text), _Ids()
    if (first := next(lines, None)) is None:
        raise ValueError("it has no edges")
    unquoted = re.sub(r'"[^"]*"|#.*', "", first)
    delimiter = next((mark for mark in _DELIMITERS if mark in unquoted), None)
    try:
        fields = _split(first, delimiter)
        has_header = any(map(str.isalpha, first)) and not any(map(_NUMBER.fullmatch, fields))
        columns, notes = _by_name(fields) if has_header else _by_position(fields)
        row = next(lines, None) if has_header else first
        if row is None:
            raise ValueError("no edges follow this header")
        types = ["U1"] * len(fields)  # every column is read, so that a short or long row fails
        for role, column in columns.items():
            types[column] = "f8" if role == "weight" else "i8"
        converters: dict[int | str, Callable[[str], Any]] = {
            column: _weight if role == "weight" else ids.__getitem__
            for role, column in columns.items()
        }
        if not has_header:
            converters |= {column: _nothing for column, field in enumerate(fields) if not field}
        table = np.loadtxt(
            chain([row], lines),
            dtype=",".join(types),
            delimiter=delimiter,
            quotechar='"',
            converters=converters,
            encoding=None,
            ndmin=1,
        )
    except ValueError as error:
        cause = error.__cause__ or re.sub(
            r".*requires (\d+) columns but (\d+) were.*", r"expected \1 columns, not \2", str(error)
        )
        raise ValueError(f"line {lines.number} is {quoted(lines.last)}: {cause}") from error
    if (count := _SNAP_COUNT.search(text, 0, 4096)) and len(table) < int(count[1]):
        raise ValueError(
            f"it is truncated: its header says {int(count[1]):,} edges, but it has {len(table):,}"
        )
    found = {role: table[f"f{column}"] for role, column in columns.items()}
    edges = torch.from_numpy(ids.ranks()[np.stack([found["source"], found["target"]])])
    return formats.EdgeList(edges, formats.as_tensor(found.get("weight"))), notes


def _split(line: str, delimiter: str | None) -> list[str]:
    line = re.sub(r"\s#.*", "", line).strip(" \n")
    fields = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True))
    return [field.strip() for field in fields]


def _weight(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"a weight must be a number such as 2.5, not {text!r}") from None


def _nothing(text: str) -> str:
    if text.strip():
        raise ValueError(f"it has {text!r} in a column where the first line has nothing")
    return ""


def _by_position(fields: list[str]) -> tuple[dict[str, int], list[str]]:
    filled = [column for column, field in enumerate(fields) if field]
    if len(filled) not in (2, 3) or filled[-1] - filled[0] >= len(filled):
        raise ValueError(
            "expected a source, a target and perhaps a weight; other columns need a header that "
            "names those"
        )
    notes = ["reading its third column as weights"] * (len(filled) == 3)
    return dict(zip(_NAMES, filled, strict=False)), notes


def _by_name(header: list[str]) -> tuple[dict[str, int], list[str]]:
    """Two columns of other names are the source and the target. pandas' index has no name."""
    names = [re.sub(r"[\W_]", "", name).lower() for name in header]
    columns: dict[str, int] = {}
    for role, spellings in _NAMES.items():
        matches = [column for column, name in enumerate(names) if name in spellings]
        if len(matches) > 1:
            raise ValueError(f"more than one column could be the {role}; rename the others")
        if matches:
            columns[role] = matches[0]
    others = [i for i, name in enumerate(header) if name and i not in columns.values()]
    if len(missing := [end for end in ("source", "target") if end not in columns]) == len(others):
        return columns | dict(zip(missing, others, strict=True)), []
    if missing:
        raise ValueError(
            "a header must name the columns source and target, and any weight; begin any line "
            "above it with #"
        )
    return columns, [f"ignoring the column {header[column]}" for column in others]
