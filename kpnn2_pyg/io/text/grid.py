"""The cells of a table, whatever file it came from."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import LiteralString, Self, SupportsIndex

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kpnn2_pyg.arguments import is_integer
from kpnn2_pyg.errors import ReadError, advice, brief, preview
from kpnn2_pyg.io.notes import left_out
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.text.cells import Cells, Mask, are_empty, as_cells, holds, trimmed

# By its title, or by its number from 0.
Column = str | int

COMMENTS = ("# ", "##", "!")
_SPACING = re.compile(r"[\s._-]+")


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(COMMENTS)


def header_key(name: str) -> str:
    """A column's name without letter case, spacing or a leading ``#``."""
    return _SPACING.sub("_", name.lstrip("# ").strip().lower())


@dataclass(frozen=True)
class Grid:
    """A table's rows that are not blank. A reader finds the header, and takes what is `below`.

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
    titles, header_line
        The header that stood above these rows, if one did.
    """

    source: Source
    top: list[list[str]]
    body: list[pa.ChunkedArray]
    lines: NDArray[np.int64]
    separator: str | None = None
    cut_short: frozenset[int] = frozenset()
    commented: Sequence[int] = ()
    as_written: Callable[[], "Grid"] | None = None
    titles: list[str] = field(default_factory=list)
    header_line: int | None = None

    @property
    def width(self) -> int:
        return len(self.body)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def notes(self) -> list[str]:
        return left_out(self.commented, f"comments, the lines of {self.source.name}")

    def error(
        self, message: str, row: SupportsIndex | None = None, offenders: Sequence[object] = ()
    ) -> ReadError:
        """About a row, or else about the header."""
        line = self.header_line if row is None else self.lines[int(row)]
        return self.source.error(message, line, offenders)

    def refuse(self, cells: Cells, faulty: Mask, template: LiteralString, *values: object) -> None:
        """Raise at the first faulty cell, which is the first value of this `advice`."""
        if faulty.any():
            row = int(faulty.argmax())
            raise self.error(advice(template, brief(cells[row].as_py()), *values), row)

    def first_row(self, filled: int) -> int:
        """The first row that is no title or comment: one with this many filled cells."""
        for row, cells in enumerate(self.top):
            fits = self.width - 1 <= len(cells) <= self.width
            if fits and sum(map(bool, cells)) >= filled and not is_comment(cells):
                return row
        return 0

    def first_data_row(self) -> int:
        """As `first_row`, without a header: a row of several cells right above it is no title."""
        row = self.first_row(min(2, self.width))
        while row and self.lines[row - 1] + 1 == self.lines[row]:
            if is_comment(self.top[row - 1]) or sum(map(bool, self.top[row - 1])) < 2:
                break
            row -= 1
        return row

    def header(self, row: int) -> list[str]:
        """A row as one name per column. R leaves out the name above the row names."""
        cells = self.top[row]
        return ["", *cells] if len(cells) == self.width - 1 else cells

    def from_row(self, start: int) -> Self:
        """The rows from this one on. There must be some, all of one length."""
        if start >= len(self):
            raise self.source.error("There are no rows below the header. Export the file again.")
        for row, cells in enumerate(self.top[start:], start):
            if len(cells) != self.width:
                raise ragged_error(self.source, self.lines[row], cells, self.width)
        beyond, reread = start - len(self.top), self.as_written
        return replace(
            self,
            top=self.top[start:],
            body=[column[beyond:] for column in self.body] if beyond > 0 else self.body,
            lines=self.lines[start:],
            as_written=reread and (lambda: reread().from_row(start)),
        )

    def below(self, row: int | None) -> Self:
        """The rows below this header, or all but titles if there is none."""
        if row is None:
            return self.from_row(self.first_data_row())
        return replace(self.from_row(row + 1), titles=self.header(row), header_line=self.lines[row])

    def select(self, keep: Mask) -> Self:
        top = [cells for cells, kept in zip(self.top, keep, strict=False) if kept]
        body = [column.filter(keep[len(self.top) :]) for column in self.body]
        return replace(self, top=top, body=body, lines=self.lines[keep]).from_row(0)

    def cells(self, column: int) -> pa.ChunkedArray:
        """A column as trimmed text."""
        body = self.body[column]
        if body.type != pa.string() and self.as_written:
            return self.as_written().cells(column)
        if body.type != pa.string() or body.null_count:
            body = _as_text(body)
        top = as_cells([cells[column] for cells in self.top])
        return pa.chunked_array([top, *map(trimmed, body.chunks)], pa.string())

    def texts(self, column: int) -> list[str]:
        return self.cells(column).to_pylist()

    def count_distinct(self, column: int) -> int:
        return len(self.cells(column).unique())

    def position(self, column: Column, argument: str) -> int:
        """The column that an argument names."""
        if is_integer(column) and 0 <= int(column) < self.width:
            return int(column)
        if isinstance(column, str):
            found = [i for i, title in enumerate(self.titles) if title == column] or [
                i for i, title in enumerate(self.titles) if header_key(title) == header_key(column)
            ]
            if len(found) == 1:
                return found[0]
            if found:
                raise self.source.error(f"Several columns are named {brief(column)}. Keep one.")
        known = f"one of {preview(self.titles)}, or " if self.titles else ""
        fix = advice("Give `{}=` {}a number from 0 to {}.", argument, known, self.width - 1)
        raise self.source.error(f"There is no column {brief(column)}. " + fix)

    def names(self, column: int, what: str, fix: str = "") -> pa.ChunkedArray:
        """As `cells`, for a column in which every cell must be filled."""
        cells = self.cells(column)
        if (empty := are_empty(cells)).any():
            lines = self.lines[empty].tolist()
            others = f", as in lines {preview(lines[1:])}" if lines[1:] else ""
            raise self.error(
                f"The {what} is missing{others}. Fill it in, or delete rows that are not part of "
                "the table, such as units and totals." + fix,
                empty.argmax(),
                lines,
            )
        if self.separator and self.lines[-1] - self.lines[0] >= len(cells):
            swallowed = holds(cells, "\n") & holds(cells, self.separator)
            if swallowed.any():
                message = f"The {what} runs over several rows. Remove its stray quote mark."
                raise self.error(message, swallowed.argmax())
        return cells


def _as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return cells.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        texts = ["" if cell is None else str(cell) for cell in cells.to_pylist()]
        return pa.chunked_array([texts], pa.string())


def ragged_error(source: Source, line: int, cells: list[str], width: int) -> ReadError:
    return source.error(
        f"This row has {len(cells):,} cells ({preview(cells)}), but the table's rows have "
        f"{width:,}. Quote names and numbers that hold the separator, delete rows that are not "
        "part of the table, or fetch the file again if it was cut short.",
        line,
    )
