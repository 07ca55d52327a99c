"""The cells of a table, whatever file it came from."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kpnn2_pyg.arguments import is_integer
from kpnn2_pyg.errors import ReadError, brief, preview
from kpnn2_pyg.io.notes import left_out
from kpnn2_pyg.io.source import Source

COMMENTS = ("# ", "##", "!")
_PANDAS_TEXT = pd.Series([""]).dtype
_SPACING = re.compile(r"[\s._-]+")


def flags(condition: Any) -> NDArray[np.bool_]:
    """An Arrow condition as a NumPy mask; null is false."""
    filled = condition.fill_null(False) if condition.null_count else condition
    return filled.to_numpy(zero_copy_only=False)


def are_empty(cells: Any) -> NDArray[np.bool_]:
    return pc.binary_length(cells).to_numpy() == 0


def coded(cells: Any) -> Any:
    """Text as one Arrow array of ``indices`` into the ``dictionary`` of its distinct cells."""
    cells = (pa.array(cells, pa.string()) if isinstance(cells, list) else cells).dictionary_encode()
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def decoded(cells: Any) -> Any:
    """A `coded` array as the values of a pandas column."""
    if isinstance(_PANDAS_TEXT, pd.StringDtype):
        return pd.array(cells.dictionary.cast(pa.large_string()).take(cells.indices), _PANDAS_TEXT)
    return cells.dictionary.to_numpy(zero_copy_only=False).take(cells.indices.to_numpy())


def letters(cells: Any) -> NDArray[np.int8]:
    """The bytes behind an Arrow array of text. Those outside ASCII are negative."""
    return np.frombuffer(cells.buffers()[2] or b"", np.int8)


def trimmed(cells: Any) -> Any:
    """An Arrow array of text without spaces around its cells. Most hold no space at all."""
    return cells if letters(cells).min(initial=127) > ord(" ") else pc.utf8_trim_whitespace(cells)


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(COMMENTS)


def start_with(cells: Any, prefixes: Sequence[str]) -> NDArray[np.bool_]:
    return np.logical_or.reduce([flags(pc.starts_with(cells, prefix)) for prefix in prefixes])


def header_key(name: str) -> str:
    """A column's name without letter case, spacing or a leading ``#``."""
    return _SPACING.sub("_", name.lstrip("# ").strip().lower())


@dataclass(frozen=True)
class Grid:
    """A table's rows that are not blank. Readers decide which is the header.

    Attributes
    ----------
    top
        The first rows as text, with titles, which may be shorter or longer than the table's rows.
    body
        The other rows, as one Arrow array per column.
    lines
        The line in the file of each row.
    cut_short
        The top rows that lacked a cell for a blank last column, which is not in the grid.
    commented
        The lines of comments that stand within the table, with cells as its rows have.
    as_written
        Reads the file again as text, where columns were read as numbers: 7 may have been 007.
    """

    source: Source
    top: list[list[str]]
    body: list[Any]
    lines: NDArray[np.int64]
    separator: str | None = None
    cut_short: frozenset[int] = frozenset()
    commented: Sequence[int] = ()
    as_written: Callable[[], "Grid"] | None = None

    @property
    def width(self) -> int:
        return len(self.body)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def notes(self) -> list[str]:
        return left_out(self.commented, f"comments, the lines of {self.source.name}")

    def error(self, message: str, row: Any, offenders: Sequence[Any] = ()) -> ReadError:
        return self.source.error(message, self.lines[row], offenders)

    def first_row(self, filled: int) -> int:
        """The first row that is no title or comment: one with this many filled cells."""
        for row, cells in enumerate(self.top):
            fits = self.width - 1 <= len(cells) <= self.width
            if fits and sum(map(bool, cells)) >= filled and not is_comment(cells):
                return row
        return 0

    def first_data_row(self, filled: int) -> int:
        """As `first_row`, without a header: a row of several cells right above it is no title."""
        row = self.first_row(filled)
        while row and self.lines[row - 1] + 1 == self.lines[row]:
            if is_comment(self.top[row - 1]) or sum(map(bool, self.top[row - 1])) < 2:
                break
            row -= 1
        return row

    def header(self, row: int) -> list[str]:
        """A row as one name per column. R leaves out the name above the row names."""
        cells = self.top[row]
        return ["", *cells] if len(cells) == self.width - 1 else cells

    def check_rows(self, start: int) -> None:
        """Refuse a table that from ``start`` on is empty or has a row of another length."""
        if start >= len(self):
            raise self.source.error("There are no rows below the header. Export the file again.")
        for row, cells in enumerate(self.top[start:], start):
            if len(cells) != self.width:
                raise ragged_error(self.source, self.lines[row], cells, self.width)

    def select(self, start: int, keep: NDArray[np.bool_]) -> "Grid":
        """With only these of the rows from ``start`` on."""
        keep = np.r_[np.ones(start, dtype=bool), keep]
        top = [cells for cells, kept in zip(self.top, keep, strict=False) if kept]
        body = [column.filter(keep[len(self.top) :]) for column in self.body]
        return replace(self, top=top, body=body, lines=self.lines[keep])

    def text(self, column: int, start: int) -> Any:
        """A column from row ``start`` on, as an Arrow array of trimmed text."""
        body = self.body[column]
        if body.type != pa.string() and self.as_written:
            return self.as_written().text(column, start)
        if body.type != pa.string() or body.null_count:
            body = _as_text(body)
        top = pa.array([cells[column] for cells in self.top[start:]], pa.string())
        body = body[max(0, start - len(self.top)) :]
        return pa.chunked_array([top, *map(trimmed, body.chunks)], pa.string())

    def position(self, column: Any, header: list[str] | None, argument: str) -> int:
        """The column that an argument names, by its header or by its number from 0."""
        if is_integer(column) and 0 <= column < self.width:
            return int(column)
        if isinstance(column, str) and header is not None:
            found = [i for i, name in enumerate(header) if name == column] or [
                i for i, name in enumerate(header) if header_key(name) == header_key(column)
            ]
            if len(found) == 1:
                return found[0]
            if found:
                raise self.source.error(f"Several columns are named {brief(column)}. Keep one.")
        known = f"one of {preview(header)}, or " if header else ""
        raise self.source.error(
            f"There is no column {brief(column)}. Give `{argument}=` {known}a number from 0 to "
            f"{self.width - 1}."
        )

    def names(self, column: int, start: int, what: str, advice: str = "") -> Any:
        """As `text`, for a column in which every cell must be filled."""
        values = self.text(column, start)
        if (empty := are_empty(values)).any():
            rows = np.flatnonzero(empty) + start
            lines = self.lines[rows].tolist()
            others = f", as in lines {preview(lines[1:])}" if lines[1:] else ""
            raise self.error(
                f"The {what} is missing{others}. Fill it in, or delete rows that are not part of "
                f"the table, such as units and totals.{advice}",
                rows[0],
                lines,
            )
        if self.separator and self.lines[-1] - self.lines[start] >= len(values):
            swallowed = pc.and_(*(pc.match_substring(values, c) for c in ("\n", self.separator)))
            if len(rows := np.flatnonzero(flags(swallowed))):
                raise self.error(
                    f"The {what} runs over several rows. Remove its stray quote mark.",
                    start + rows[0],
                )
        return values


def _as_text(cells: Any) -> Any:
    try:
        return cells.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        texts = ["" if cell is None else str(cell) for cell in cells.to_pylist()]
        return pa.chunked_array([texts], pa.string())


def ragged_error(source: Source, line: Any, cells: list[str], width: int) -> ReadError:
    return source.error(
        f"This row has {len(cells):,} cells ({preview(cells)}), but the table's rows have "
        f"{width:,}. Quote names and numbers that hold the separator, delete rows that are not "
        "part of the table, or fetch the file again if it was cut short.",
        line,
    )
