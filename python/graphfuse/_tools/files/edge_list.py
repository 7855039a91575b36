"""Edge lists: a source, a target and perhaps a weight on each line."""

import re
import shlex
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from . import node_ids
from .edges import FileEdges, Reading
from .table import NUMBER, Table, is_text

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_ROLES = {  # less any "node" or "id"
    "source": ("source", "src", "from"),
    "target": ("target", "dst", "dest", "destination", "to"),
    "weight": ("weight", "weights", "edgeweight", "w", "value"),
}
_ONE_RANGE = {("u", "v"), ("i", "j"), ("a", "b"), ("head", "tail"), ("start", "end")}
_PEEKED = 1000  # rows, which tell what the columns hold
_COLUMNS = "--columns SOURCE TARGET [WEIGHT]"
# What networkx writes after the ids, such as {'weight': 0.5}.
_ATTRIBUTES = re.compile(rb"(?m)\{(?:.*'weight': (?:np\.\w+\()?([^,})]+))?.*\}$")


class _Columns(NamedTuple):
    ends: list[int]
    weight: int | None


def read(text: bytes, reading: Reading) -> FileEdges:
    if re.search(rb"[\s,;]\{(?:'.*)?\}\n", text[-4096:]):
        text = _ATTRIBUTES.sub(lambda found: found[1] or b"1", text)
    table = Table(text)
    if not table.first_row:
        table.check_no_name_is_a_comment()
        raise ValueError("it has no edges")
    said, commented = _said_above(table), _commented_header(table, reading)
    skip = int(commented is None and _has_header(table, reading))
    header = table.first_row if skip else commented
    is_bipartite = reading.bipartite or "bip" in said
    notes: list[str] = []
    if reading.columns:
        columns = _as_asked(reading.columns, header, len(table.first_row))
    elif header:
        columns = _by_name(header, is_bipartite, notes)
    else:
        columns = _by_position(table, bool(said & {"sym", "asym", "bip"}), notes)

    for most in (_PEEKED, None):  # whole numbers are far quicker to read as such
        rows = table.read(skip, most=most)
        if any(rows[column].dtype.kind != "i" for column in columns.ends):
            rows = table.read(skip, as_text=columns.ends)
            break
    _check_whole(table, rows, header, is_chosen=bool(reading.columns))
    pairs, ids = _pairs(table, rows[columns.ends], is_bipartite)
    weight = None if columns.weight is None else table.numbers(rows[columns.weight], "a weight")
    return FileEdges(
        torch.from_numpy(pairs),
        None if weight is None else torch.tensor(weight),
        undirected=_undirected(rows, header, said),
        ids=None if is_bipartite else ids,
        is_bipartite=is_bipartite,
        notes=tuple(notes),
    )


def _said_above(table: Table) -> set[str]:
    """KONECT's first word, and SNAP's "Undirected graph"."""
    above = "\n".join(table.preamble).lower()
    undirected = re.findall(r"(?<!not )\b(undirected)\b(?![\s:=]+(?:false|no)\b)", above)
    return {*re.findall(r"\A% *(sym|asym|bip)\b", above), *undirected}


def _role(name: str) -> str | None:
    name = re.sub(r"[\W_]|node|id$", "", name.lower())
    return next((role for role, spellings in _ROLES.items() if name in spellings), None)


def _stem(first: str, second: str) -> str | None:
    """What two names such as node1 and node2, or gene_a and gene_b, have in common."""
    stems = {re.sub(r"\d|(?<=[\W_])[ab]\b|(?<=[a-z])[AB]\b", "", name) for name in (first, second)}
    return stem if first != second and len(stems) == 1 and (stem := stems.pop()) else None


def _names_the_ends(names: list[str]) -> bool:
    return {"source", "target"} <= set(map(_role, names))


def _commented_header(table: Table, reading: Reading) -> list[str] | None:
    if (names := table.commented_names()) is None or reading.header is False:
        return None
    is_asked = reading.columns and set(reading.columns) <= set(names)
    are_ids = all(re.search(r"(?:[\W_]id|I[dD])$", name) for name in names[:2])
    is_header = is_asked or are_ids or _names_the_ends(names) or _stem(*names[:2])
    if not is_header or _names_the_ends(table.first_row):
        return None
    table.preamble[-1] = ""
    return names


def _has_header(table: Table, reading: Reading) -> bool:
    first, asked = table.first_row, reading.columns or ()
    if reading.header is not None:
        return reading.header
    if _names_the_ends(first) or not all(map(str.isdecimal, asked)):
        return True
    if first in (["", "0", "1"], ["", "0", "1", "2"]):  # pandas', beside its index
        return True
    is_pandas = first in (["0", "1"], ["0", "1", "2"])
    ends = [int(x) - 1 for x in asked[:2]] or [i for i, cell in enumerate(first) if cell][:2]
    if not is_pandas and any(NUMBER.fullmatch(first[i]) for i in ends if 0 <= i < len(first)):
        return False
    rows = table.read(1, most=_PEEKED)
    if rows.empty or len(ends) < 2 or not set(ends) <= set(rows.columns):
        return False
    if any(
        cell and not NUMBER.fullmatch(cell.replace(",", ".")) and _are_numbers(rows[i])
        for i, cell in enumerate(first)
    ):
        return True
    names = [first[i] for i in ends]
    wanted = [*names, *map(int, names)] if is_pandas else names
    if rows[ends].isin(wanted).any(axis=None) or table.read(1)[ends].isin(wanted).any(axis=None):
        return False
    if (
        not is_pandas
        and (stem := _stem(*names))
        and not str(rows[ends[0]].iloc[0]).startswith(stem)
    ):
        return True
    raise ValueError(
        f"{names[0]!r} and {names[1]!r} occur only in its first row, which may be a header or an "
        "edge; pass --header or --no-header"
    )


def _are_numbers(column: "Series") -> bool:
    cells = column.astype(str).str.strip().str.replace(",", ".")
    return not is_text(column) or cells.map(NUMBER.fullmatch).notna().mean() > 0.9


def _as_asked(asked: tuple[str, ...], header: list[str] | None, count: int) -> _Columns:
    places = []
    for name in asked:
        if name.isdecimal() and 1 <= int(name) <= count:
            places.append(int(name) - 1)
        elif not name.isdecimal() and header and header.count(name) == 1:
            places.append(header.index(name))
        else:
            names = f", and named {', '.join(header)}" if header else ""
            raise ValueError(f"--columns has {name}, but its columns are 1 to {count}{names}")
    if len(set(places)) < len(places):
        raise ValueError("--columns names one column twice")
    return _Columns(places[:2], (*places, None)[2])


def _by_position(table: Table, is_konect: bool, notes: list[str]) -> _Columns:
    filled = [i for i, cell in enumerate(table.first_row) if cell]
    filled = filled[:3] if is_konect else filled  # its fourth column is a time
    if len(filled) not in (2, 3) or filled[-1] - filled[0] >= len(filled):
        table.fail(0, f"expected a source, a target and perhaps a weight; or pass {_COLUMNS}")
    last = table.first_row[filled[-1]].lower()
    if len(filled) == 3 and not re.fullmatch(r"[-+]?(?:[\d.,]+(?:e[-+]?\d+)?|nan|inf\w*)", last):
        table.fail(0, f"its third column is no weight; pass {_COLUMNS}")
    notes += ["reading its third column as weights"] * (len(filled) == 3)
    return _Columns(filled[:2], (*filled, None)[2])


def _by_name(header: list[str], is_bipartite: bool, notes: list[str]) -> _Columns:
    if [name for name in header if name] in (["0", "1"], ["0", "1", "2"]):
        header = [name and list(_ROLES)[int(name)] for name in header]
    roles = [_role(name) for name in header]
    if twice := [role for role in _ROLES if roles.count(role) > 1]:
        raise ValueError(f"more than one column could be the {twice[0]}; pass {_COLUMNS}")
    others = [i for i, name in enumerate(header) if name and not roles[i]]
    if _names_the_ends(header):
        ends = [roles.index("source"), roles.index("target")]
    else:
        ends, others = others[:2], others[2:]
        first, second, *_ = (*(header[i] for i in ends), "", "")
        is_one_range = _stem(first, second) or (first.lower(), second.lower()) in _ONE_RANGE
        if "source" in roles or "target" in roles or not second or (others and not is_one_range):
            raise ValueError(f"its header names no source and target; pass {_COLUMNS}")
        if not (is_one_range or is_bipartite):
            raise ValueError(
                f"{first} and {second} may be two kinds of node; pass --bipartite if so, or else "
                f"--columns {shlex.join([first, second])}"
            )
        notes.append(f"reading {first} as the source and {second} as the target")
    notes += [f"ignoring the column {header[i]}" for i in others if header[i].lower() != "type"]
    return _Columns(ends, roles.index("weight") if "weight" in roles else None)


def _check_whole(
    table: Table, rows: "DataFrame", header: list[str] | None, is_chosen: bool
) -> None:
    if rows.empty:
        table.check_no_name_is_a_comment()
        raise ValueError("it has no edges")
    if header and is_text(rows[0]):
        alike = rows[rows[0].to_numpy() == header[0]]
        if (is_header := (alike == header).all(axis=1)).any():
            table.fail(is_header.idxmax(), "it has the header again")
    stated = re.search(r"(?m)^#\s*Nodes:\s*\d+\s+Edges:\s*(\d+)", "\n".join(table.preamble))
    if stated and len(rows) < int(stated[1]):
        raise ValueError(
            f"it is truncated: its header says {int(stated[1]):,} edges, but it has {len(rows):,}"
        )
    for column, name in enumerate(header or table.first_row):
        is_index = header and column == 0  # pandas' index has no name
        if not (name or is_index or is_chosen) and (is_filled := rows[column] != "").any():
            table.fail(is_filled.idxmax(), "it has a value where the first line has nothing")


def _pairs(table: Table, ends: "DataFrame", is_bipartite: bool) -> tuple[np.ndarray, np.ndarray]:
    """In a bipartite graph the targets' numbers follow the sources'."""
    sides = [ends[[column]] for column in ends.columns] if is_bipartite else [ends]
    (pairs, ids), *others = found = [node_ids.numbered(table, side) for side in sides]
    if any(node_ids.are_names(names) for _, names in found):
        table.check_no_name_is_a_comment()
    return np.concatenate([pairs, others[0][0] + len(ids)]) if others else pairs, ids


def _undirected(rows: "DataFrame", header: list[str] | None, said: set[str]) -> torch.Tensor | bool:
    """Gephi says so of each edge, in its column Type."""
    for column, name in enumerate(header or ()):
        if name.lower() == "type" and is_text(rows[column]):
            return torch.tensor((rows[column].str.strip().str.lower() == "undirected").to_numpy())
    return bool(said - {"asym"})
