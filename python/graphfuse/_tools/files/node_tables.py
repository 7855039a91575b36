"""Tables with a row for each node, whose id is in the first column: its features, or its labels."""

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
        stored = _take_splits(table, rows, np.arange(len(nodes)), len(nodes))
        columns = [table.numbers(rows[name], f"the feature {name}") for name in rows.columns]
        stored["x"] = np.stack(columns, 1) if columns else np.empty((len(nodes), 0))
    with explaining(labels, "labels"):
        table, rows, labelled = _read(labels, nodes, has_names)
        if (at := nodes.get_indexer(labelled)).min() < 0:
            table.fail(rows.index[at.argmin()], f"{features.name} has no row for that node")
        stored |= _take_splits(table, rows, at, len(nodes))
        found = _labels(table, rows)
        stored["y"] = np.full(
            (len(nodes), *found.shape[1:]), np.nan if found.dtype.kind == "f" else "", found.dtype
        )
        stored["y"][at] = found
    pairs = torch.from_numpy(places)[graph.pairs.long()]
    return graph._replace(pairs=pairs, stated_nodes=len(nodes)), Arrays(stored)


def _read(path: Path, known: "Index", has_names: bool) -> _Nodes:
    import pandas as pd

    table = Table(tidy(contents(path)))
    if len(first := table.first_row) < 2:
        raise ValueError("expected a row for each node, with its id first")
    rows = table.read(0, as_text=range(len(first)) if len(first) == 2 else [0])
    if is_header := _is_header(first, rows.iloc[1:], known, has_names):
        rows = table.read(1, as_text=range(len(first)) if len(first) == 2 else [0])
    if rows.empty:
        raise ValueError("it has no rows")
    node_ids.numbered(table, rows[[0]])  # which refuses what is no id
    ids = pd.Index([_id(cell, has_names) for cell in rows[0]], dtype=object)
    if ids.has_duplicates:
        table.fail(rows.index[ids.duplicated().argmax()], "an earlier row has that id too")
    names = [name if is_header and name else str(place + 1) for place, name in enumerate(first)]
    rows = rows.drop(
        columns=[
            0,
            *(i for i, name in enumerate(first) if i and not name and (rows[i] == "").all()),
        ]
    )
    named = [names[i] for i in rows.columns]
    unique = [
        x if named.count(x) == 1 else f"{x} (column {i + 1})"
        for i, x in zip(rows.columns, named, strict=True)
    ]
    return _Nodes(table, rows.set_axis(unique, axis=1), ids)


def _id(cell: str, has_names: bool) -> str | int:
    number = None if has_names else node_ids.whole_number(cell.strip())
    return cell.strip() if number is None else number


def _is_header(first: list[str], others: "DataFrame", known: "Index", has_names: bool) -> bool:
    """A first row is a header unless its id is a known node's, or it looks like the other rows."""
    counts_up = [str(i) for i in range(len(first))]
    if first == counts_up and (others[0].str.strip() == "0").any():  # pandas' header
        return True
    if _id(first[0], has_names) in known:
        return False
    is_named = not has_names and not NUMBER.fullmatch(first[0])
    is_new = [
        not NUMBER.fullmatch(x.replace(",", ".")) and x not in set(others[i])
        for i, x in enumerate(first)
        if i
    ]
    return (
        is_named or not first[0] or any(is_new) or (len(first) > 2 and first[1:] == counts_up[:-1])
    )


def _take_splits(
    table: Table, rows: "DataFrame", at: np.ndarray, count: int
) -> dict[str, np.ndarray]:
    """Masks from a column of train, val and test, or from columns such as train_mask."""
    masks: dict[str, np.ndarray] = {}
    for name in list(rows.columns):
        if name.lower() in ("split", "set", "subset", "partition"):
            parts = rows.pop(name).astype(str).str.strip().str.lower()
            if (is_bad := ~parts.isin([*_PARTS, "", *MISSING])).any():
                table.fail(is_bad.idxmax(), f"{name} must be train, val, test or empty")
            masks |= {part: parts.map(_PARTS) == part for part in ("train", "val", "test")}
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
            return cells.to_numpy(str)
    tasks = [
        table.numbers(_truths(rows[x]), f"the label {x}", may_be_missing=True) for x in rows.columns
    ]
    return np.stack(tasks, 1)
