"""Columns of any kind: numbers where that loses nothing, and otherwise text."""

import re
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from kpnn2_pyg.arguments import check_choice
from kpnn2_pyg.io.text.cells import are_empty, decoded, matches, raw_bytes
from kpnn2_pyg.io.text.grid import Grid
from kpnn2_pyg.io.text.numbers import (
    CODE,
    MISSING,
    are_missing,
    merging_names,
    refuse_doubtful_mark,
    respelled,
    shown_mark,
)

_NUMERAL = re.compile(
    r"[+\-\N{MINUS SIGN}]?([\d.,\s]+(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE
)
# Cells that may be lists of whole numbers: any, those that count from 1, and those of IDs.
_LIST = r"^-?\d+(,-?(0|[1-9]\d*))*$"
_COUNTED_LIST = r"^[1-9]\d*(,[1-9]\d*)*$"
_LIST_OF_IDS = r"^\d+$|^\d{5,}(,\d{5,})+$"
_GROUPED = r"\d[.,\p{Zs}]\d{3}[.,]\d"
_SAMPLE = 20

# By column: the distinct cells, and their values if they are numbers.
Numerals = dict[int, pa.Array]
Numbers = dict[int, np.ndarray | None]


def typed_columns(
    grid: Grid, columns: dict[int, pa.DictionaryArray], decimal: str | None
) -> dict[int, ArrayLike]:
    """The values of `coded` columns. Blank cells are missing."""
    if decimal is not None:
        check_choice(decimal, "decimal", ".", ",")
    distinct = {column: _numerals(cells.dictionary) for column, cells in columns.items()}
    numerals = {column: cells for column, cells in distinct.items() if cells is not None}
    numbers = _numbers(grid, numerals, decimal)
    found = {}
    for column, cells in columns.items():
        values = numbers.get(column)
        if values is None or _merges_names(numerals[column], values):
            texts = pc.if_else(are_empty(cells.dictionary), None, cells.dictionary)
            found[column] = decoded(
                pa.DictionaryArray.from_arrays(cells.indices, texts, safe=False)
            )
        else:
            found[column] = values.take(cells.indices.to_numpy())
    return found


def _numerals(cells: pa.Array) -> pa.Array | None:
    """With null for missing cells, if the others may be numbers."""
    sample = [cell for cell in cells[:_SAMPLE].to_pylist() if cell not in MISSING]
    if not (sample and all(map(_NUMERAL.fullmatch, sample))) or matches(cells, CODE).any():
        return None
    return pc.if_else(are_missing(cells), None, cells)


def _numbers(grid: Grid, numerals: Numerals, decimal: str | None) -> Numbers:
    """Spreadsheets and Parquet have their numbers typed, in no notation."""
    if grid.separator and (grid.separator == ";" or decimal == ","):
        return _in_notation(grid, numerals, decimal)
    plain = {column: _cast(cells) for column, cells in numerals.items()}
    if grid.separator and any(values is None for values in plain.values()):
        return _in_notation(grid, numerals, decimal)
    return plain


def _in_notation(grid: Grid, numerals: Numerals, decimal: str | None) -> Numbers:
    """Each column by the decimal mark that it shows, or else by the file's, unless it is text."""

    @cache
    def reading(column: int, mark: str) -> np.ndarray | None:
        return _cast(respelled(numerals[column], mark))

    columns = [
        column
        for column, cells in numerals.items()
        if ord(",") not in raw_bytes(cells) or not _are_all(cells, _LIST_OF_IDS)
    ]
    own = {
        column: mark
        for column in columns
        if (mark := shown_mark(numerals[column])) and reading(column, mark) is not None
    }
    shown = {mark for column, mark in own.items() if not _are_all(numerals[column], _COUNTED_LIST)}
    usual = decimal or (shown.pop() if len(shown) == 1 else None)
    has_semicolons = grid.separator == ";"
    has_thousands = (
        decimal is not None
        or (has_semicolons and usual == ",")
        or any(matches(numerals[column], _GROUPED).any() for column in own)
    )

    def mark_of(column: int) -> str | None:
        cells, mark = numerals[column], own.get(column)
        if mark == "," and usual != "," and (usual or not has_semicolons):
            return None if _are_all(cells, _LIST) else mark
        if mark or not matches(cells, r"[.,\p{Zs}]").any():
            return mark or "."
        # Every mark in this column may separate thousands.
        has_points = ord(".") in raw_bytes(cells)
        if usual and (has_thousands or ord(usual) in raw_bytes(cells)):
            return usual
        is_either = all(reading(column, either) is not None for either in ".,")
        if is_either and (usual == "," or (has_semicolons and not usual)):
            refuse_doubtful_mark(grid, column, "." if has_points else ",")
        return "." if has_points else None

    return {column: reading(column, mark) for column in columns if (mark := mark_of(column))}


def _are_all(cells: pa.Array, pattern: str) -> bool:
    return bool(matches(cells.drop_null(), pattern).all())


def _merges_names(cells: pa.Array, values: np.ndarray) -> bool:
    if values.dtype.kind != "f" or np.diff(np.sort(values[np.isfinite(values)])).all():
        return False
    return merging_names(cells.drop_null().to_pylist()) is not None


def _cast(cells: pa.Array) -> np.ndarray | None:
    # A cast that fails on many cells is slow.
    for kind in (pa.float64(),) if ord(".") in raw_bytes(cells) else (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind).to_numpy(zero_copy_only=False)
    return None
