"""CSV, TSV and the like.

Python's ``csv`` reads the top of a file and defines the result. Arrow reads the rest, unless
that has irregular rows.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kpnn2_pyg.errors import Kpnn2Error, advice, brief
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.text.cells import (
    Mask,
    are_empty,
    as_cells,
    as_mask,
    raw_bytes,
    start_with,
    trimmed,
)
from kpnn2_pyg.io.text.grid import COMMENTS, Grid, is_comment, ragged_error
from kpnn2_pyg.io.text.numbers import MISSING

# A line's number and cells; and several rows as columns, with their lines.
Row = tuple[int, list[str]]
Body = tuple[list[pa.ChunkedArray], np.ndarray]

TOP_ROWS = 100
_TOP_BYTES = 20_000
_FEWEST_TOP_ROWS = 8
_CELLS_AT_ONCE = 2**20
_LONGEST_CELL = 2**31 - 1
# Names and notes stand at the sides of a matrix, so these many columns there stay text.
_MARGIN = 8
_QUOTED = re.compile(r'"(?<![^\s,;|]")(?:[^"]|"")*+"')
_NOT_A_ROW = re.compile(r'```.*|"?sep=.?"?')


@contextmanager
def _long_cells() -> Iterator[None]:
    """Lift the limit of ``csv`` on a cell's length, which Arrow does not have either."""
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_long_cells()
def read_delimited(source: Source, sep: str | None, spaces: bool, matrix: bool) -> Grid:
    """With ``spaces``, a file without any other separator is split at spaces.

    With ``matrix``, the inner columns are read as float32 at once, if they all are.
    """
    if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and sep not in '"\r\n'):
        fault = advice("`sep=` must be one character, such as ',' or '\\t', not {}.", brief(sep))
        raise Kpnn2Error(fault)
    text = source.read_utf8()
    sep = sep or _separator(source, text, spaces)
    lines = _Lines(text)
    rows = _rows(source, lines, sep)
    top = list(_top(rows, lines))
    width = _table_width(top, source)
    inner = range(_MARGIN, width - _MARGIN) if matrix and sep != ";" else range(0)
    body = (
        (inner and _read_regular(lines, sep, width, inner))
        or _read_regular(lines, sep, width, range(0))
        or columns_of(rows, width, source)
    )
    grid = assemble(source, top, body, sep)
    grid = replace(grid, commented=[*lines.commented, *grid.commented])
    as_written = cache(lambda: read_delimited(source, sep, spaces, matrix=False))
    return replace(grid, as_written=as_written) if inner else grid


class _Lines:
    """The lines of a text, without a copy of it, and how far they have been read."""

    def __init__(self, text: bytes) -> None:
        self.text, self.offset, self.count = text, 0, 0
        self.commented: list[int] = []

    def __iter__(self) -> Iterator[str]:
        for line in io.BytesIO(self.text):
            self.offset += len(line)
            self.count += 1
            yield line.decode()


def _rows(source: Source, lines: _Lines, sep: str) -> Iterator[Row]:
    stripped = (line.strip(" \r\n") + "\n" for line in lines) if sep == " " else lines
    reader = csv.reader(stripped, delimiter=sep, skipinitialspace=True)
    line, in_text, in_table = 1, False, False
    try:
        for cells in reader:
            if lines.count > line and _unclosed(lines, cells):
                raise csv.Error("a quote is not closed")
            cells = list(map(str.strip, cells))
            is_row = any(cells[1:]) or (any(cells) and not _NOT_A_ROW.fullmatch(cells[0]))
            # A comment at the top may be the header.
            if is_row and not is_comment(cells):
                in_text, in_table = True, in_table or any(cells[1:])
                yield line, cells
            elif is_row and not (in_table if any(cells[1:]) else in_text):
                yield line, cells
            elif any(cells[1:]):
                lines.commented.append(line)
            line = lines.count + 1
    except csv.Error as cause:
        raise source.error(
            f"This row cannot be split into cells ({cause}). Close or remove its quote mark.", line
        ) from None


def _unclosed(lines: _Lines, cells: list[str]) -> bool:
    """Whether a cell of several lines ran to the end of the file."""
    return lines.offset == len(lines.text) and cells[-1].encode().endswith(lines.text[-2:])


def _top(rows: Iterator[Row], lines: _Lines) -> Iterator[Row]:
    count = 0
    for row in rows:
        yield row
        count += not row[1][0].startswith(("#", "!"))
        if count >= (TOP_ROWS if lines.offset < _TOP_BYTES else _FEWEST_TOP_ROWS):
            return


def _separator(source: Source, text: bytes, spaces: bool) -> str:
    """The character that splits most of the first rows into the same number of cells."""
    lines = _Lines(text)
    sample = [
        line.strip(" \r\n")
        for _, (line,) in _top(((0, [line]) for line in lines if not line.isspace()), lines)
    ]
    sample = [line for line in sample if not line.startswith(("#", "!"))] or sample
    unquoted = _QUOTED.sub("x", "\n".join(sample))
    sample, fits = unquoted.split("\n"), {}
    for sep in (sep for sep in "\t,;|" if sep in unquoted):
        counts = Counter([line.count(sep) for line in sample])
        fits[sep] = max((rows, cells) for cells, rows in counts.items() if cells)
    # A title may hold any character, but only in a row or two.
    fits = {sep: fit for sep, fit in fits.items() if sep in sample[-1] or 2 * fit[0] >= len(sample)}
    if "\t" in fits:
        return "\t"
    if not fits:
        # R writes a header that is one name short.
        return " " if spaces and all(" " in line for line in sample[1:] or sample) else "\t"
    best = [sep for sep, fit in fits.items() if fit == max(fits.values())]
    if best == [",", ";"] and all(re.search(r";.*\d,\d", line) for line in sample[1:]):
        return ";"
    if len(best) > 1 and best[1:] != ["|"]:
        both = f"Both {best[0]!r} and {best[1]!r} split its rows. "
        raise source.error(both + advice("Choose with `sep=`."))
    return best[0]


def _table_width(top: list[Row], source: Source) -> int:
    """The usual length of the first rows. Lower rows count more, as titles come first."""
    if not top:
        raise source.error("The file has no rows. Fetch or export it again.")
    votes: Counter[int] = Counter()
    for weight, (_, cells) in enumerate(top, len(top)):
        votes[len(cells)] += weight
    return votes.most_common(1)[0][0]


def _read_regular(lines: _Lines, sep: str, width: int, numeric: range) -> Body | None:
    """The remaining rows, if each is one line of ``width`` cells."""
    text, start = lines.text, lines.offset
    quoted = text.find(b'"', start) >= 0
    if start == len(text) or sep == " " or not sep.isascii() or b"```" in text[-100:]:
        return None
    # GEO ends a matrix with a comment, which should not cost the fast path.
    last = text.rfind(b"\n", start, len(text) - 1) + 1
    is_comment_last = last and text.startswith(b"!", last) and sep.encode() not in text[last:]
    end = last if is_comment_last else len(text)
    if quoted and text.find(b" ", start) >= 0 and text.find(sep.encode() + b' "', start) >= 0:
        return None
    kinds = {str(i): pa.float32() if i in numeric else pa.string() for i in range(width)}
    block = min(2**13 * width + 2**20, 2**28)
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text)[start:end],
            pyarrow.csv.ReadOptions(column_names=list(kinds), block_size=block),
            pyarrow.csv.ParseOptions(delimiter=sep, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=kinds, null_values=MISSING),
        )
    except pa.ArrowInvalid:
        return None
    if quoted and len(table) != text.count(b"\n", start, end - 1) + 1:
        return None
    return table.columns, np.arange(lines.count + 1, lines.count + 1 + len(table))


def columns_of(rows: Iterable[Row], width: int, source: Source) -> Body:
    """Rows as Arrow columns, and their lines."""
    rows, lines = iter(rows), []
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    while batch := list(islice(rows, _CELLS_AT_ONCE // width + 64)):
        for line, cells in batch:
            if len(cells) < width or any(cells[width:]):
                raise ragged_error(source, line, cells, width)
            lines.append(line)
        columns = zip(*(cells[:width] for _, cells in batch), strict=True)
        for chunk, column in zip(chunks, columns, strict=True):
            chunk.append(as_cells(column))
    return [pa.chunked_array(chunk, pa.string()) for chunk in chunks], np.array(lines, np.int64)


def _are_blank(cells: pa.ChunkedArray) -> Mask:
    if cells.type != pa.string():
        return as_mask(cells.is_null())
    return are_empty(cells) | as_mask(pc.utf8_is_space(cells))


def assemble(source: Source, top: list[Row], rest: Body, sep: str | None) -> Grid:
    """A grid without blank rows and comments, and without the blank columns at its sides."""
    body, lines = rest
    blank = np.flatnonzero(_are_blank(body[0]))
    for column in body[1:]:
        if len(blank):
            cells = column if len(blank) == len(lines) else column.take(blank)
            blank = blank[_are_blank(cells)]
    marks = {ord(prefix[0]) for prefix in COMMENTS}
    commented = np.zeros(0, np.intp)
    if sep is not None and any(m in raw_bytes(chunk) for chunk in body[0].chunks for m in marks):
        firsts = pa.chunked_array(map(trimmed, body[0].chunks))
        commented = np.flatnonzero(start_with(firsts, *COMMENTS))
    blank, skipped = np.r_[blank, commented], lines[commented].tolist()
    if len(blank):
        keep = np.delete(np.arange(len(lines)), blank)
        body, lines = [column.take(keep) for column in body], lines[keep]

    def is_blank(column: int) -> bool:
        above = (cells[column] for _, cells in top if len(cells) >= len(body))
        return not any(above) and bool(_are_blank(body[column]).all())

    first, last = 0, len(body)
    while last - first > 1 and is_blank(last - 1):
        last -= 1
    while last - first > 1 and is_blank(first):
        first += 1
    rows = [cells for _, cells in top]
    if last - first < len(body) or max(map(len, rows)) > last:
        rows = [row if any(row[:first]) or any(row[last:]) else row[first:last] for row in rows]
    short = frozenset(row for row, (_, cells) in enumerate(top) if len(cells) == last < len(body))
    lines = np.concatenate([[line for line, _ in top], lines])
    return Grid(source, rows, body[first:last], lines, sep, short, skipped)
