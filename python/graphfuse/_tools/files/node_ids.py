"""Node ids in a table. They are compared as whole numbers if all are such, and else as text."""

import re
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

from .table import MISSING, NUMBER, SPREADSHEET_ERROR, Table

if TYPE_CHECKING:
    from pandas import DataFrame

_ROUNDED = re.compile(r"[-+]?\d[.,]\d{2,}[eE]\+\d+")  # R's 1e+05 is exact
_NO_NAME = re.compile(r"(?i)%.*|\d+ +\d+|(?:grand )?totals?:?")  # among numbers


def numbered(table: Table, rows: "DataFrame") -> tuple[np.ndarray, np.ndarray]:
    """For columns of ids: [columns, rows] numbers from 0, and the id that each number stands for.

    Ids keep their order, since those that are near each other are often neighbours.
    """
    import pandas as pd

    cells = np.concatenate([rows[column].to_numpy() for column in rows.columns])
    # By default the hash table has room for every cell, and outgrows the caches.
    codes, ids = pd.factorize(cells, sort=cells.dtype.kind == "i", size_hint=1 << 10)
    if cells.dtype.kind != "i":
        names = [name.strip() for name in ids]
        is_numeric = all(NUMBER.fullmatch(x) or _is_no_name(x) for x in names)
        is_numeric = is_numeric and any(whole_number(x) is not None for x in names)
        if not is_numeric:
            _refuse_strays(table, rows, names, codes)
        for code, name in enumerate(names):
            if (is_numeric or not name[:1].isalpha()) and (cause := _fault(name, is_numeric)):
                place = np.flatnonzero(codes == code) % len(rows)
                table.fail(rows.index[place.min()], cause)
        values = [whole_number(x) or 0 for x in names] if is_numeric else names
        ids = np.array(sorted(set(values)), object)
        codes = pd.Index(ids, dtype=object).get_indexer(pd.Index(values, dtype=object))[codes]
    return codes.reshape(rows.shape[::-1]), ids


def _refuse_strays(table: Table, rows: "DataFrame", names: list[str], codes: np.ndarray) -> None:
    """Among numbers, a name in under one cell of a hundred is more likely a slip."""
    is_name = np.array([not NUMBER.fullmatch(name) for name in names])
    if is_name.mean() < 0.01 and is_name[codes].mean() < 0.01:
        for place in np.flatnonzero(is_name[codes]):
            if not table.has_in_quotes(name := names[codes[place]]):
                table.fail(
                    rows.index[place % len(rows)],
                    f"nearly all ids are numbers, but one is {name!r}; if it is a node, quote it",
                )


def are_names(ids: np.ndarray) -> bool:
    return len(ids) > 0 and isinstance(ids[0], str)


def whole_number(text: str) -> int | None:
    if text.isascii() and text.isdigit():
        return int(text)
    return int(x) if NUMBER.fullmatch(text) and (x := Decimal(text)) == int(x) else None


def _is_no_name(text: str) -> bool:
    is_slip = SPREADSHEET_ERROR.fullmatch(text) or _NO_NAME.fullmatch(text)
    return not text or text.lower() in MISSING or bool(is_slip)


def _fault(name: str, is_among_numbers: bool) -> str | None:
    if not name or SPREADSHEET_ERROR.fullmatch(name):
        return f"{name!r} is no node id"
    if _ROUNDED.fullmatch(name):
        digits = Decimal(name.replace(",", "."))
        if len(digits.as_tuple().digits) <= digits.adjusted():
            return f"the id {name} has lost its last digits; save the column as text"
    if is_among_numbers and whole_number(name) is None:
        return f"the other ids are whole numbers, but one is {name!r}"
    return None
