"""Cells as numbers. What could be read in two ways is refused."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.files.grid import Grid, flags

_NO_VALUE = ["", "NA", "N/A", "NaN", "None", "null", "#N/A", "<NA>", "Filtered"]
MISSING = sorted({spell(word) for word in _NO_VALUE for spell in (str, str.lower, str.upper)})
_MISSING_CELLS = pa.array(MISSING)
_TRUTH = pa.array(["False", "True", "FALSE", "TRUE", "false", "true"])
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)$"
_LIKE_A_NUMBER = (
    r"^[(<>+\-\x{2212}\p{Sc} ]*[.,]?\p{Nd}[\p{Nd}.,'\p{Zs}]*([eE][+-]?\d+)?[)%\-]?$|^#[A-Z/0]+[!?]$"
)
_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+$"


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
    cells = grid.text(column, start).unique()
    words = cells.filter(pc.invert(pc.or_(is_missing(cells), _matches(cells, _NUMBER))))
    return len(words) > 0 and not like_numbers(cells).any()


def typed(cells: Any) -> NDArray[Any]:
    """A `coded` column as integers or floats, if that loses nothing; blank cells are missing."""
    distinct = cells.dictionary
    known = pc.if_else(is_missing(distinct), None, distinct)
    values = pc.if_else(pc.equal(distinct, ""), None, distinct)
    if known.null_count < len(known) and not flags(_matches(known, r"^0\d|^0[xX]|^\d{19}")).any():
        for kind in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowInvalid):
                values = known.cast(kind)
                break
    return values.to_numpy(zero_copy_only=False)[cells.indices.to_numpy()]


def read_numbers(
    grid: Grid, columns: Sequence[int], start: int, decimal: str | None, dtype: Any = np.float32
) -> NDArray[Any]:
    """``[columns, rows]`` from row ``start`` on. Missing cells are NaN."""
    if decimal not in (None, ".", ","):
        raise Kpnn2Error(f"`decimal=` must be '.' or ',', not {brief(decimal)}.")
    kind = pa.from_numpy_dtype(dtype)
    out = np.empty((len(columns), len(grid) - start), dtype)
    if decimal is None and grid.separator == ";":
        decimal = _decimal_mark(grid, columns, start)
    if decimal != "," and _fill_plain(out, grid, columns, start, kind):
        return out
    decimal = decimal or _decimal_mark(grid, columns, start)
    for values, column in zip(out, columns, strict=True):
        values[:] = _spelled_numbers(grid, column, start, decimal).cast(kind).to_numpy()
    return out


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
    # Several columns per call, since a call costs as much as a thousand cells.
    step = 2**18 // out.shape[1] + 1
    try:
        flat = pa.chunked_array([[cell for cells in top for cell in cells]], pa.string())
        out[:, :above] = convert(flat).reshape(len(columns), above)
        for first in range(0, len(columns), step):
            chosen = range(first, min(first + step, len(columns)))
            for own, run in groupby(chosen, lambda i: grid.body[columns[i]].type):
                places = list(run)
                parts = [part for i in places for part in grid.body[columns[i]][skipped:].chunks]
                values = convert(pa.chunked_array(parts, own)).reshape(len(places), -1)
                out[places[0] : places[-1] + 1, above:] = values
    except pa.ArrowException:
        return False
    return True


def _spelled_numbers(grid: Grid, column: int, start: int, decimal: str) -> Any:
    """A column as text that Arrow reads as numbers."""
    written = grid.text(column, start)
    cells = pc.replace_substring(written, "\N{MINUS SIGN}", "-")
    other = "," if decimal == "." else "."
    grouped = _matches(cells, rf"^[+-]?[1-9]\d{{0,2}}([\{other}\p{{Zs}}]\d{{3}})+(\{decimal}\d*)?$")
    cells = pc.if_else(
        grouped, pc.replace_substring_regex(cells, rf"[\{other}\p{{Zs}}]", ""), cells
    )
    stray = flags(pc.match_substring(cells, other))
    cells = pc.replace_substring(cells, decimal, ".")
    truth = pc.bit_wise_and(pc.index_in(cells, _TRUTH), 1).cast(pa.string())
    cells = pc.if_else(is_missing(cells), "nan", pc.coalesce(truth, cells))
    if len(bad := np.flatnonzero(stray | ~flags(_matches(cells, _NUMBER)))):
        raise grid.error(
            f"{brief(written[int(bad[0])].as_py())} in column {column + 1} is not a number with "
            f"the decimal mark {decimal!r}. Correct it, or leave a missing value blank. Delete "
            "rows that are not data, such as units or a second header; among measurements, leave "
            f"out this column with `drop={column}`.",
            start + bad[0],
        )
    return cells


def _decimal_mark(grid: Grid, columns: Sequence[int], start: int) -> str:
    """The mark that some number shows to be decimal; 1,234 shows nothing."""
    doubtful = None
    for column in columns:
        cells = grid.text(column, start)
        for mark in ".,":
            marked = flags(_matches(cells, rf"^[^\pL]*\{mark}\d+([eE][+-]?\d+)?$"))
            unclear = flags(_matches(cells, _THOUSANDS.format(mark=mark)))
            if (marked & ~unclear).any():
                return mark
            if doubtful is None and unclear.any() and (mark == "," or grid.separator == ";"):
                doubtful = int(unclear.argmax()), cells
    if doubtful is not None:
        row, cells = doubtful
        raise grid.error(
            f"The mark in {brief(cells[row].as_py())} could separate decimals or thousands. Name "
            "the decimal mark: `decimal=','` or `decimal='.'`.",
            start + row,
        )
    return "."


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)
