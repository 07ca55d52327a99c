"""Cells as numbers. What could be read in two ways is refused."""

from collections.abc import Sequence
from itertools import groupby, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.io.text.grid import Grid, flags

_NO_VALUE = ["", "NA", "N/A", "NaN", "None", "null", "#N/A", "<NA>", "Filtered"]
MISSING = sorted({spell(word) for word in _NO_VALUE for spell in (str, str.lower, str.upper)})
_MISSING_CELLS = pa.array(MISSING)
_TRUTH = pa.array(["False", "True", "FALSE", "TRUE", "false", "true"])
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)$"
_LIKE_A_NUMBER = (
    r"^[(<>+\-\x{2212}\p{Sc} ]*[.,]?\p{Nd}[\p{Nd}.,'\p{Zs}]*([eE][+-]?\d+)?[)%\-]?$|^#[A-Z/0]+[!?]$"
)
_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+$"
_MANY_HUNDREDS = 10


def as_text_array(texts: Sequence[str]) -> Any:
    return pa.array(texts, pa.string())


def is_word(cell: str) -> bool:
    return cell[:1].isalpha() and cell not in MISSING


def is_missing(cells: Any) -> Any:
    return pc.is_in(cells, _MISSING_CELLS)


def like_numbers(cells: Any) -> NDArray[np.bool_]:
    """Per text cell, whether it was meant as a number, in whatever notation."""
    return flags(pc.or_(pc.match_substring_regex(cells, _LIKE_A_NUMBER), pc.is_in(cells, _TRUTH)))


def holds_text(grid: Grid, column: int, start: int) -> bool:
    """Whether a column has filled cells, none of which was meant as a number."""
    kind = grid.body[column].type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return False
    if any(cells[column].replace(".", "", 1).isdigit() for cells in grid.top[start:]):
        return False
    cells = grid.text(column, start)
    return (_has_words(cells[:1]) or _has_words(cells)) and not like_numbers(cells).any()


def _has_words(cells: Any) -> bool:
    return not flags(pc.or_(is_missing(cells), matches(cells, _NUMBER))).all()


def check_decimal(decimal: Any) -> None:
    if decimal not in (None, ".", ","):
        raise Kpnn2Error(f"`decimal=` must be '.' or ',', not {brief(decimal)}.")


def read_numbers(
    grid: Grid, columns: Sequence[int], start: int, decimal: str | None, dtype: Any = np.float32
) -> NDArray[Any]:
    """``[columns, rows]`` from row ``start`` on. Missing cells are NaN."""
    check_decimal(decimal)
    kind = pa.from_numpy_dtype(dtype)
    out = np.empty((len(columns), len(grid) - start), dtype)
    if decimal is None and grid.separator == ";":
        decimal = decimal_mark(grid, columns, start)
    if decimal != "," and _fill_plain(out, grid, columns, start, kind):
        if decimal is None and grid.separator and _may_be_grouped(out, grid, columns, start):
            for column in columns:
                refuse_doubtful(grid, column, start, ".")
        return out
    decimal = decimal or decimal_mark(grid, columns, start)
    for values, column in zip(out, columns, strict=True):
        values[:] = _spelled_numbers(grid, column, start, decimal).cast(kind).to_numpy()
    return out


def _may_be_grouped(values: Any, grid: Grid, columns: Sequence[int], start: int) -> bool:
    """Whether whole numbers run up to 999, and then seem to go on with 1.000."""
    top = values[:, : max(0, len(grid.top) - start)]
    if (top >= 1000).any() or ((top >= 100) & (top == top.round())).sum() < _MANY_HUNDREDS:
        return False
    if (values >= 1000).any() or not (values % 1 > 0).any():
        return False
    return not any(shown_mark(grid.text(column, start)) for column in columns)


def _fill_plain(out: Any, grid: Grid, columns: Sequence[int], start: int, kind: Any) -> bool:
    """Fill ``out`` if every cell is missing or a number as programs write it."""

    def convert(cells: Any) -> Any:
        try:
            return cells.cast(kind, safe=False).to_numpy()
        except pa.ArrowInvalid:
            cells = pc.utf8_trim_whitespace(cells)
            return pc.if_else(is_missing(cells), None, cells).cast(kind).to_numpy()

    top = [[cells[column] for cells in grid.top[start:]] for column in columns]
    above, skipped = max(0, len(grid.top) - start), max(0, start - len(grid.top))
    body = [grid.body[c][skipped:] if skipped else grid.body[c] for c in columns]
    # Several columns per call, since a call costs as much as a thousand cells.
    step = 2**18 // out.shape[1] + 1
    try:
        flat = pa.chunked_array([[cell for cells in top for cell in cells]], pa.string())
        out[:, :above] = convert(flat).reshape(len(columns), above)
        for first in range(0, len(columns), step):
            chosen = range(first, min(first + step, len(columns)))
            for own, run in groupby(chosen, lambda i: body[i].type):
                places = list(run)
                parts = [part for i in places for part in body[i].chunks]
                values = convert(pa.chunked_array(parts, own)).reshape(len(places), -1)
                out[places[0] : places[-1] + 1, above:] = values
    except pa.ArrowException:
        return False
    return True


def respelled(cells: Any, decimal: str) -> Any:
    """Numbers as programs write them. A cell with a misplaced mark stays unreadable."""
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    other = "," if decimal == "." else "."
    grouped = matches(cells, rf"^[+-]?[1-9]\d{{0,2}}([\{other}\p{{Zs}}]\d{{3}})+(\{decimal}\d*)?$")
    if flags(grouped).any():
        joined = pc.replace_substring_regex(cells, rf"[\{other}\p{{Zs}}]", "")
        cells = pc.if_else(grouped, joined, cells)
    return pc.replace_substring(pc.replace_substring(cells, other, "?"), decimal, ".")


def _spelled_numbers(grid: Grid, column: int, start: int, decimal: str) -> Any:
    """A column as text that Arrow reads as numbers."""
    written = grid.text(column, start)
    truth = pc.bit_wise_and(pc.index_in(written, _TRUTH), 1).cast(pa.string())
    cells = pc.if_else(is_missing(written), "nan", pc.coalesce(truth, respelled(written, decimal)))
    if len(bad := np.flatnonzero(~flags(matches(cells, _NUMBER)))):
        raise grid.error(
            f"{brief(written[int(bad[0])].as_py())} in column {column + 1} is not a number with "
            f"the decimal mark {decimal!r}. Correct it, or leave a missing value blank. Delete "
            "rows that are not data, such as units or a second header; among measurements, leave "
            f"out this column with `drop={column}`.",
            start + bad[0],
        )
    return cells


def shown_mark(cells: Any) -> str | None:
    """The mark that some number shows to be decimal; 1,234 shows nothing."""
    for part in (cells[:100], cells[100:]):
        for mark in ".,":
            marked = flags(matches(part, rf"^[^\pL]*\{mark}\d+([eE][+-]?\d+)?$"))
            if marked.any() and (marked & ~_may_be_thousands(part, mark)).any():
                return mark
    return None


def _may_be_thousands(cells: Any, mark: str) -> NDArray[np.bool_]:
    return flags(matches(cells, _THOUSANDS.format(mark=mark)))


def decimal_mark(grid: Grid, columns: Sequence[int], start: int) -> str:
    """The first that a column shows. Without one, a number that could have either is refused."""
    for column in columns:
        if mark := shown_mark(grid.text(column, start)):
            return mark
    for column, mark in product(columns, ".," if grid.separator == ";" else ","):
        refuse_doubtful(grid, column, start, mark)
    return "."


def refuse_doubtful(grid: Grid, column: int, start: int, mark: str) -> None:
    cells = grid.text(column, start)
    if len(rows := np.flatnonzero(_may_be_thousands(cells, mark))):
        raise grid.error(
            f"The mark in {brief(cells[int(rows[0])].as_py())} could separate decimals or "
            "thousands. Name the decimal mark: `decimal=','` or `decimal='.'`.",
            start + rows[0],
        )


def matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)
