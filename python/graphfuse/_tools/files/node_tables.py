"""Tables with a row for each node, whose id is in the first column: its features, or its labels."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from . import contents, explaining, node_ids
from .arrays import Arrays
from .edges import FileEdges
from .table import MISSING, NUMBER, SPREADSHEET_ERROR, Table, is_text
from .text import tidy

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series

_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_PARTS |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")
_LIKE_A_SPLIT = re.compile(r"(?i)(?<![a-z])(?:train|val|valid|test|split|fold)(?![a-z])")
_NAME_OF_IDS = re.compile(r"(?i)(?:.*[\W_])?id|node|name")


class _Nodes(NamedTuple):
    table: Table
    rows: "DataFrame"  # without the ids; its columns have the header's names, or else numbers
    ids: "Index"


def joined(graph: FileEdges, features: Path, labels: Path) -> tuple[FileEdges, Arrays]:
    """The nodes are the rows of `features`, in the order of their ids. Some may lack a label."""
    import pandas as pd

    in_graph = pd.Index(np.arange(graph.count_nodes()) if graph.ids is None else graph.ids)
    has_names = node_ids.are_names(in_graph.to_numpy())
    with explaining(features, "features"):
        table, rows, nodes = _read(features, in_graph, has_names)
        order = sorted(range(len(nodes)), key=[(isinstance(x, str), x) for x in nodes].__getitem__)
        rows, nodes = rows.iloc[order], nodes[order]
        if (places := nodes.get_indexer(in_graph)).min() < 0:
            raise ValueError(f"it has no row for the node {in_graph[places.argmin()]}")
        stored = _take_splits(table, rows, np.arange(len(nodes)), len(nodes), has_features=True)
        columns = {name: _feature(table, rows[name], name) for name in rows.columns}
    with explaining(labels, "labels"):
        table, rows, labelled = _read(labels, nodes, has_names)
        if (at := nodes.get_indexer(labelled)).min() < 0:
            table.fail(rows.index[at.argmin()], f"{features.name} has no row for that node")
        stored |= _take_splits(table, rows, at, len(nodes), has_features=False)
        # What is stored under such a name stays unused, which the command reports or refuses.
        for name in filter(_LIKE_A_SPLIT.search, list(rows.columns) * (rows.shape[1] > 1)):
            stored[f"the column {name}"] = rows.pop(name).to_numpy()
        found = _labels(table, rows)
        for name, values in zip(rows.columns, found.reshape(len(rows), -1).T, strict=True):
            if name in columns and not name.isdigit() and (columns[name][at] == values).all():
                stored[f"the label {name} among the features"] = columns.pop(name)
        stored["x"] = np.stack([*columns.values()], 1) if columns else np.empty((len(nodes), 0))
        stored["y"] = np.full(
            (len(nodes), *found.shape[1:]), np.nan if found.dtype.kind == "f" else "", found.dtype
        )
        stored["y"][at] = found
    pairs = torch.from_numpy(places)[graph.pairs.long()]
    return graph._replace(pairs=pairs, stated_nodes=len(nodes)), Arrays(stored)


def _read(path: Path, known: "Index", has_names: bool) -> _Nodes:
    import pandas as pd

    table = Table(tidy(contents(path)), has_comments_after_cells=False)
    if len(first := table.first_row) < 2:
        raise ValueError("expected a row for each node, with its id first")
    rows = table.read(0, as_text=[0, 1])
    if is_header := _is_header(first, rows.iloc[1:], known, has_names):
        rows = table.read(1, as_text=[0, 1])
    if rows.empty:
        raise ValueError("it has no rows")
    header = first if is_header else _commented_header(table)
    if is_header and _has_row_numbers(first, rows, known, has_names):
        rows = rows.drop(columns=0)
    node_ids.numbered(table, rows.iloc[:, :1])  # which refuses what is no id
    ids = pd.Index([_id(cell, has_names) for cell in rows.pop(rows.columns[0])], dtype=object)
    if ids.has_duplicates:
        table.fail(rows.index[ids.duplicated().argmax()], "an earlier row has that id too")
    if has_names:
        table.check_no_name_is_a_comment()
    names = [name or str(place + 1) for place, name in enumerate(header)]
    rows = rows.drop(columns=[i for i in rows.columns if not first[i] and (rows[i] == "").all()])
    named = [names[i] for i in rows.columns]
    unique = [
        x if named.count(x) == 1 else f"{x} (column {i + 1})"
        for i, x in zip(rows.columns, named, strict=True)
    ]
    return _Nodes(table, rows.set_axis(unique, axis=1), ids)


def _id(cell: str, has_names: bool) -> str | int:
    number = None if has_names else node_ids.whole_number(cell.strip())
    return cell.strip() if number is None else number


def _commented_header(table: Table) -> list[str]:
    """Empty names, if there is none."""
    if (names := table.commented_names()) is None or not _NAME_OF_IDS.fullmatch(names[0]):
        return [""] * len(table.first_row)
    table.preamble[-1] = ""
    return names


def _has_row_numbers(header: list[str], rows: "DataFrame", known: "Index", has_names: bool) -> bool:
    """pandas and R write them before the ids. If no column of ids follows, they are the ids."""

    def could_be_ids(column: "Series") -> bool:
        shared = known.isin([_id(cell, has_names) for cell in column]).sum()
        return column.is_unique and 2 * shared > min(len(rows), len(known))

    if header[0] not in ("", "Unnamed: 0") or len(header) < 3 or not could_be_ids(rows[1]):
        return False
    if _NAME_OF_IDS.fullmatch(header[1]) or not could_be_ids(rows[0]) or rows[0].equals(rows[1]):
        return True
    raise ValueError(f"the ids may be its first column or {header[1]}; name their column id")


def _is_header(first: list[str], others: "DataFrame", known: "Index", has_names: bool) -> bool:
    """A first row is a header unless its id is a known node's, or it looks like the other rows."""
    counts_up = [str(i) for i in range(len(first))]
    if first == counts_up and (others[0].str.strip() == "0").any():  # pandas' header
        return True
    if _id(first[0], has_names) in known:
        return False
    is_named = _NAME_OF_IDS.fullmatch(first[0]) or not (has_names or NUMBER.fullmatch(first[0]))
    is_new = [
        not NUMBER.fullmatch(x.replace(",", ".")) and x not in set(others[i])
        for i, x in enumerate(first)
        if i
    ]
    is_counting = len(first) > 2 and counts_up[:-1] in (first[1:], first[:-1])
    return bool(is_named) or not first[0] or any(is_new) or is_counting


def _take_splits(
    table: Table, rows: "DataFrame", at: np.ndarray, count: int, *, has_features: bool
) -> dict[str, np.ndarray]:
    """Masks from a column of train, val and test, or from columns such as train_mask."""
    masks: dict[str, np.ndarray] = {}
    # Features may count words, such as "set" or "training".
    are_words = has_features and len({_PARTS.get(x.lower()) for x in rows.columns} - {None}) < 3
    for name in list(rows.columns):
        if name.lower() in ("split", "set", "subset", "partition"):
            parts = rows[name].astype(str).str.strip().str.lower()
            if has_features and parts.str.fullmatch(NUMBER.pattern).all():
                continue
            if (is_bad := ~parts.isin([*_PARTS, "", *MISSING])).any():
                table.fail(is_bad.idxmax(), f"{name} must be train, val, test or empty")
            masks |= {
                part: parts.map(_PARTS) == part for part in parts.map(_PARTS).dropna().unique()
            }
            del rows[name]
        elif are_words and name.lower() in _PARTS:
            continue
        elif part := _PARTS.get(name.lower().removesuffix("_mask").removeprefix("is_")):
            masks[part] = table.numbers(_truths(rows.pop(name)), name)
    stored = {f"{part}_mask": np.zeros(count) for part in masks}
    for whole, mask in zip(stored.values(), masks.values(), strict=True):
        whole[at] = mask
    return stored


def _truths(column: "Series") -> "Series":
    return (
        column.str.strip().str.lower().replace({"true": "1", "false": "0"})
        if is_text(column)
        else column
    )


def _feature(table: Table, column: "Series", name: str) -> np.ndarray:
    values = table.numbers(_truths(column), f"the feature {name}")
    if (is_infinite := np.isinf(values)).any():
        table.fail(column.index[is_infinite.argmax()], f"the feature {name} is infinite")
    return values


def _text_classes(table: Table, cells: "Series") -> np.ndarray:
    """R puts text in quotes, and writes NA without them for no label."""
    names = set(cells) - {""}
    unclear = {x for x in names if x.lower() in ("na", "n/a", "nan", "null", "\\n")}
    unclear = {x for x in unclear if not table.has_in_quotes(x)}
    if unclear and not all(map(table.has_in_quotes, names - unclear)):
        row = cells.isin(unclear).idxmax()
        table.fail(row, f"{cells[row]} may be a class or none; quote a class, or leave it empty")
    return cells.mask(cells.isin(unclear), "").to_numpy(str)


def _labels(table: Table, rows: "DataFrame") -> np.ndarray:
    """One column of classes, as text or as numbers, or a column for each task."""
    if rows.shape[1] == 0:
        raise ValueError("it has no column of labels")
    if rows.shape[1] == 1 and is_text(column := rows.iloc[:, 0]):
        cells = column.astype(str).str.strip()
        if (is_error := cells.str.fullmatch(SPREADSHEET_ERROR.pattern)).any():
            table.fail(is_error.idxmax(), f"{cells[is_error.idxmax()]} is no label")
        is_number = cells.str.replace(",", ".").str.fullmatch(NUMBER.pattern)
        if not (is_number | cells.str.lower().isin(["", *MISSING])).all():
            return _text_classes(table, cells)
    what = (
        "the label {}" if rows.shape[1] == 1 else f"as one of {rows.shape[1]} tasks, the label {{}}"
    )
    tasks = [
        table.numbers(_truths(rows[x]), what.format(x), may_be_missing=True) for x in rows.columns
    ]
    return np.stack(tasks, 1)
