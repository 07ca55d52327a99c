"""Columns of any kind: numbers where that loses nothing, and otherwise text."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kpnn2_pyg.files.codes import CODE, merging_names
from kpnn2_pyg.files.grid import Grid, are_empty, decoded, flags, letters
from kpnn2_pyg.files.numbers import (
    MISSING,
    check_decimal,
    decimal_mark,
    is_missing,
    matches,
    respelled,
    shown_mark,
)

_NUMERAL = re.compile(
    r"[+\-\N{MINUS SIGN}]?([\d.,\s]+(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE
)
_LIST = r"^[1-9]\d*(,[1-9]\d*)*$"
_LIST_OF_IDS = r"^\d+$|^\d{5,}(,\d{5,})+$"
_SAMPLE = 20


def typed(grid: Grid, start: int, columns: dict[int, Any], decimal: str | None) -> dict[int, Any]:
    """The values of `coded` columns from row ``start`` on. Blank cells are missing."""
    check_decimal(decimal)
    numerals = {
        column: known
        for column, cells in columns.items()
        if (known := _numerals(cells.dictionary)) is not None
    }
    marks = dict.fromkeys(numerals, decimal) if decimal else _marks(grid, start, numerals)
    found = {}
    for column, cells in columns.items():
        values = _numbers(numerals[column], marks[column]) if column in marks else None
        if values is None:
            texts = pc.if_else(are_empty(cells.dictionary), None, cells.dictionary)
            found[column] = decoded(
                pa.DictionaryArray.from_arrays(cells.indices, texts, safe=False)
            )
        else:
            found[column] = values.take(cells.indices.to_numpy())
    return found


def _numerals(cells: Any) -> Any:
    """With null for missing cells, if the others may be numbers."""
    sample = [cell for cell in cells[:_SAMPLE].to_pylist() if cell not in MISSING]
    if not (sample and all(map(_NUMERAL.fullmatch, sample))) or flags(matches(cells, CODE)).any():
        return None
    return pc.if_else(is_missing(cells), None, cells)


def _marks(grid: Grid, start: int, numerals: dict[int, Any]) -> dict[int, str]:
    """A column's own decimal mark, or else the file's. What may be a list, as 1,2, has none."""
    commas = [column for column, cells in numerals.items() if ord(",") in letters(cells)]
    if not commas and grid.separator != ";":
        return dict.fromkeys(numerals, ".")

    def among(pattern: str) -> set[int]:
        return {c for c in commas if pc.all(matches(numerals[c], pattern)).as_py()}

    lists, marks = among(_LIST), {}
    own = {column: shown_mark(cells) for column, cells in numerals.items() if column not in lists}
    usual = next(filter(None, own.values()), None)
    for column in sorted(numerals.keys() - among(_LIST_OF_IDS)):
        if mark := own.get(column) or usual:
            marks[column] = mark
        elif grid.separator == ";" or column not in lists:
            marks[column] = decimal_mark(grid, [column], start)
    return marks


def _numbers(cells: Any, decimal: str) -> NDArray[Any] | None:
    values = _cast(cells) if decimal == "." else None
    if values is None:
        values = _cast(respelled(cells, decimal))
    if values is not None and values.dtype.kind == "f":
        has_twins = (np.diff(np.sort(values[np.isfinite(values)])) == 0).any()
        if has_twins and merging_names(cells.drop_null().to_pylist()):
            return None
    return values


def _cast(cells: Any) -> NDArray[Any] | None:
    # A cast that fails on many cells is slow.
    for kind in (pa.float64(),) if ord(".") in letters(cells) else (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind).to_numpy(zero_copy_only=False)
    return None
