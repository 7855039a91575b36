"""Delimited text as pandas reads it, with the line of any cell that is at fault."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from .text import quoted

if TYPE_CHECKING:
    from pandas import DataFrame, Series

NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?", re.ASCII)
# These stand for no value among numbers. Among names they are names.
MISSING = {"na", "n/a", "nan", "null", "none", "?", "-", "\\n"}
_ERROR = r"N/[A-Z]\b|NV\b|[A-Z/0]+[!?]"  # Excel translates #N/A
SPREADSHEET_ERROR = re.compile(f"#(?:{_ERROR})")

_SEPARATORS = "\t;,|"  # in this order, since a later one may occur within a cell
_HASH = f"#(?!{_ERROR})".encode()
_PREAMBLE = re.compile(rb"(?:(?:[ \t]*(?:%|" + _HASH + rb').*|[ \t,;"]*|"?sep=.+)\n)*')
_COMMENT = re.compile(rb'(?m)^(?:%+(?: .*)?$|([^"\n]*?)(?:^|[ \t]+)' + _HASH + rb".*)")
_LINE_OF_COMMENT = re.compile(rb"(?m)^()(?:%+(?: .*)?$|[ \t]*" + _HASH + rb".*)")
_DECIMAL_COMMA_AFTER_SPACES = re.compile(r"\s*[^,\s]+ +[^,\s]+ +[-+]?\d+,\d+\s*")


class Table:
    """Its `preamble` is the comments above the first row. Blank rows are left out."""

    def __init__(self, text: bytes, *, has_comments_after_cells: bool = True) -> None:
        if b"\0" in text:
            raise ValueError(
                "it is not text, and its suffix names no other format; unpack any archive"
            )
        self._comment = _COMMENT if has_comments_after_cells else _LINE_OF_COMMENT
        start = found.end() if (found := _PREAMBLE.match(text)) else 0
        self.preamble = _decoded(text[:start]).split("\n")[:-1]
        self._with_comments = self._body = text[start:]
        if b"#" in self._body or b"%" in self._body:
            self._body = self._comment.sub(rb"\1", self._body)
        lines = io.BytesIO(self._body)
        first, second = (_decoded(lines.readline()).rstrip("\n") for _ in range(2))
        stated = re.search(r'(?m)^"?sep=(.)', "\n".join(self.preamble))
        self._separator = stated[1] if stated else _separator_of(first)
        self.first_row = self.cells_of(first)
        # R's write.table has no name above its column of row numbers.
        if second.startswith('"1"') and len(self.cells_of(second)) == len(self.first_row) + 1:
            self._body = f'""{self._separator}'.encode() + self._body
            self.first_row.insert(0, "")

    def commented_names(self) -> list[str] | None:
        """The last comment above the table, if it could be a header like SNAP's."""
        last = self.preamble[-1].strip() if self.preamble else ""
        names = self.cells_of(last[1:].lstrip(" ")) if last.startswith("#") else []
        return names if len(names) == len(self.first_row) > 1 else None

    def has_in_quotes(self, cell: str) -> bool:
        return f'"{cell}"'.encode() in self._body

    def cells_of(self, line: str) -> list[str]:
        return next(self._rows([line]), (0, []))[1]

    def read(self, skip: int, as_text: Iterable[int] = (), most: int | None = None) -> "DataFrame":
        """The rows after the first `skip`. A column holds numbers, or else text."""
        import pandas as pd

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # such a column is text
                table = pd.read_csv(
                    io.BytesIO(self._body),
                    sep=r"\s+" if self._separator == " " else self._separator,
                    header=None,
                    skiprows=skip,
                    nrows=most,
                    dtype=dict.fromkeys(as_text, object),
                    na_filter=False,
                    skipinitialspace=True,
                    encoding_errors="backslashreplace",
                )
        except pd.errors.EmptyDataError:
            return pd.DataFrame(columns=range(len(self.first_row)))
        except pd.errors.ParserError as error:
            if "Calling read(nbytes) on source failed" in str(error):  # pandas' name for Ctrl-C
                raise KeyboardInterrupt from None
            self._check_lengths()
            self.fail(sum(1 for _ in self._rows()) - 1, "its quote is never closed")
        table.index += skip
        last = table[table.columns[-1]]
        # pandas takes the length from the first row that it reads, and pads a shorter one.
        if table.shape[1] != len(self.first_row) or (is_text(last) and "" in last.to_numpy()):
            self._check_lengths()
            table = table[(table != "").any(axis=1)].reindex(columns=range(len(self.first_row)))
        return table

    def numbers(self, column: "Series", what: str, *, may_be_missing: bool = False) -> np.ndarray:
        """As float64. Where commas do not separate the cells, they may be decimal commas."""
        import pandas as pd

        if not is_text(column):
            return column.to_numpy(np.float64)
        cells = column.astype(str).str.strip()
        if self._separator != "," and (has_comma := cells.str.contains(",")).any():
            in_thousands = cells[has_comma].str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()
            if in_thousands or cells.str.contains(".", regex=False).any():
                self.fail(
                    has_comma.idxmax(), "a comma may mark decimals or thousands; write 1234.5"
                )
            cells = cells.str.replace(",", ".")
        values = pd.to_numeric(cells, errors="coerce")
        is_bad = values.isna() & ~(may_be_missing & cells.str.lower().isin(["", *MISSING]))
        if is_bad.any():
            row = is_bad.idxmax()
            self.fail(row, f"{what} must be a number such as 2.5, not {column[row]!r}")
        return values.to_numpy(np.float64)

    def check_no_name_is_a_comment(self) -> None:
        """Among names, `#ml` could be one."""
        comments = [line.lstrip() for line in self.preamble if line.lstrip().startswith("#")]
        count = len(self.first_row)
        above = [x for x in comments if not count or len(self.cells_of(x)) == count]
        found = self._comment.finditer(self._with_comments) if b"#" in self._with_comments else ()
        below = [_decoded(comment[0][len(comment[1] or b"") :]) for comment in found]
        for comment in (*above, *below):
            if re.match(r"\s*#\w", comment):
                raise ValueError(
                    f"{comment.strip()[:70]!r} may be a comment, or begin with a node's name; put "
                    "quotes around a name, or a space after the # of a comment"
                )

    def fail(self, row: int, cause: str) -> NoReturn:
        line = next(start for number, (start, _) in enumerate(self._rows()) if number == row)
        shown = quoted(self._body.split(b"\n", line + 1)[line])
        raise ValueError(f"line {len(self.preamble) + line + 1} is {shown}: {cause}")

    def _check_lengths(self) -> None:
        for row, (_, cells) in enumerate(self._rows()):
            if any(cells) and len(cells) != len(self.first_row):
                self.fail(
                    row,
                    f"expected {len(self.first_row)} columns as in the first row, not {len(cells)}"
                    + "; begin any line above the table with #" * (row == 1),
                )

    def _rows(self, lines: Iterable[str] | None = None) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its cells, for the messages that pandas cannot give."""
        lines = _decoded(self._body).split("\n") if lines is None else lines
        blanks = " " if self._separator == "\t" else " \t"
        reader = csv.reader(
            (line.strip(blanks) for line in lines), delimiter=self._separator, skipinitialspace=True
        )
        start = 0
        for cells in reader:
            if cells:
                yield start, [cell.strip() for cell in cells]
            start = reader.line_num


def is_text(column: "Series") -> bool:
    return column.dtype.kind not in "biuf"


def _decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


def _separator_of(line: str) -> str:
    if _DECIMAL_COMMA_AFTER_SPACES.fullmatch(line):
        return " "
    return next((mark for mark in _SEPARATORS if mark in re.sub('".*?"', "", line)), " ")
