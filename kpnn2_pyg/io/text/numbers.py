"""Cells as numbers. What could be read in two ways is refused."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import groupby, product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kpnn2_pyg.arguments import check_choice
from kpnn2_pyg.io.text.cells import Cells, Mask, are_in, as_cells, matches
from kpnn2_pyg.io.text.grid import Grid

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
# Leading zeros, or more digits than a float holds.
CODE = r"^[+-]?(0[\dxX]|\d{16,}$)"
_MEASURED = re.compile(r"[.,]0\d|[eE][+-]|^[-\N{MINUS SIGN}].*[.,]")
_PART = re.compile(r"\+?\d?[.,](\d+)")
_SPARE_COUNT = 20


def is_word(cell: str) -> bool:
    return cell[:1].isalpha() and cell not in MISSING


def are_missing(cells: Cells) -> Mask:
    return are_in(cells, _MISSING_CELLS)


def like_numbers(cells: Cells) -> Mask:
    """Per cell, whether it was meant as a number, in whatever notation."""
    return matches(cells, _LIKE_A_NUMBER) | are_in(cells, _TRUTH)


def holds_text(grid: Grid, column: int) -> bool:
    """Whether a column has filled cells, none of which was meant as a number."""
    kind = grid.body[column].type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return False
    if any(cells[column].replace(".", "", 1).isdigit() for cells in grid.top):
        return False
    cells = grid.cells(column)
    are_wordless = (are_missing(part) | matches(part, _NUMBER) for part in (cells[:1], cells))
    return not all(map(np.all, are_wordless)) and not like_numbers(cells).any()


def read_numbers(
    grid: Grid, columns: Sequence[int], decimal: str | None, dtype: type = np.float32
) -> np.ndarray:
    """``[columns, rows]``. Missing cells are NaN."""
    if decimal is not None:
        check_choice(decimal, "decimal", ".", ",")
    out: np.ndarray = np.empty((len(columns), len(grid)), dtype)
    if decimal is None and grid.separator == ";":
        decimal = _decimal_mark(grid, columns)
    if decimal != "," and _fill_plain(out, grid, columns):
        if decimal is None and grid.separator and _may_be_grouped(out, grid, columns):
            for column in columns:
                refuse_doubtful_mark(grid, column, ".")
        return out
    decimal = decimal or _decimal_mark(grid, columns)
    for values, column in zip(out, columns, strict=True):
        values[:] = _plain_cells(grid, column, decimal).cast(pa.from_numpy_dtype(dtype)).to_numpy()
    return out


def _may_be_grouped(values: np.ndarray, grid: Grid, columns: Sequence[int]) -> bool:
    """Whether whole numbers run up to 999, and then seem to go on with 1.000."""
    top = values[:, : len(grid.top)]
    if (top >= 1000).any() or ((top >= 100) & (top == top.round())).sum() < _MANY_HUNDREDS:
        return False
    if (values >= 1000).any() or not (values % 1 > 0).any():
        return False
    return not any(shown_mark(grid.cells(column)) for column in columns)


def _fill_plain(out: np.ndarray, grid: Grid, columns: Sequence[int]) -> bool:
    """Fill ``out`` if every cell is missing or a number as programs write it."""
    kind, above = pa.from_numpy_dtype(out.dtype), len(grid.top)

    def convert(cells: pa.ChunkedArray) -> np.ndarray:
        try:
            return cells.cast(kind, safe=False).to_numpy()
        except pa.ArrowInvalid:
            cells = pc.utf8_trim_whitespace(cells)
            return pc.if_else(pc.is_in(cells, _MISSING_CELLS), None, cells).cast(kind).to_numpy()

    top = as_cells([cells[column] for column in columns for cells in grid.top])
    body = [grid.body[column] for column in columns]
    # Several columns per call, since a call costs as much as a thousand cells.
    step = 2**18 // len(grid) + 1
    try:
        out[:, :above] = convert(pa.chunked_array([top])).reshape(len(columns), above)
        for (_, own), run in groupby(range(len(body)), lambda i: (i // step, body[i].type)):
            places = list(run)
            parts = [part for i in places for part in body[i].chunks]
            values = convert(pa.chunked_array(parts, own)).reshape(len(places), -1)
            out[places[0] : places[-1] + 1, above:] = values
    except pa.ArrowException:
        return False
    return True


def respelled(cells: Cells, decimal: str) -> Cells:
    """Numbers as programs write them. A cell with a misplaced mark stays unreadable."""
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    other = "," if decimal == "." else "."
    grouped = matches(cells, rf"^[+-]?[1-9]\d{{0,2}}([\{other}\p{{Zs}}]\d{{3}})+(\{decimal}\d*)?$")
    if grouped.any():
        joined = pc.replace_substring_regex(cells, rf"[\{other}\p{{Zs}}]", "")
        cells = pc.if_else(grouped, joined, cells)
    return pc.replace_substring(pc.replace_substring(cells, other, "?"), decimal, ".")


def _plain_cells(grid: Grid, column: int, decimal: str) -> Cells:
    """A column as text that Arrow reads as numbers."""
    written = grid.cells(column)
    truth = pc.bit_wise_and(pc.index_in(written, _TRUTH), 1).cast(pa.string())
    cells = pc.if_else(are_missing(written), "nan", pc.coalesce(truth, respelled(written, decimal)))
    fault = (
        "{} in column {} is not a number with the decimal mark '{}'. Correct it, or leave a "
        "missing value blank. Delete rows that are not data, such as units or a second header; "
        "among measurements, leave out this column with `drop={}`."
    )
    grid.refuse(written, ~matches(cells, _NUMBER), fault, column + 1, decimal, column)
    return cells


def shown_mark(cells: Cells) -> str | None:
    """The mark that some number shows to be decimal; 1,234 shows nothing."""
    for part, mark in product((cells[:100], cells[100:]), ".,"):
        marked = matches(part, rf"^[^\pL]*\{mark}\d+([eE][+-]?\d+)?$")
        if marked.any() and (marked & ~matches(part, _THOUSANDS.format(mark=mark))).any():
            return mark
    return None


def _decimal_mark(grid: Grid, columns: Sequence[int]) -> str:
    """The first that a column shows. Without one, a number that could have either is refused."""
    for column in columns:
        if mark := shown_mark(grid.cells(column)):
            return mark
    for column, mark in product(columns, ".," if grid.separator == ";" else ","):
        refuse_doubtful_mark(grid, column, mark)
    return "."


def refuse_doubtful_mark(grid: Grid, column: int, mark: str) -> None:
    grid.refuse(
        cells := grid.cells(column),
        matches(cells, _THOUSANDS.format(mark=mark)),
        "The mark in {} could separate decimals or thousands. Name the decimal mark: "
        "`decimal=','` or `decimal='.'`.",
    )


def merging_names(texts: Collection[str]) -> tuple[str, str] | None:
    """Two of these distinct texts that are one number but may be two names, as 1.1 and 1.10.

    1.0 beside 1 and .5 beside 0.5 are one number, and so is everything among measurements.
    """
    if any(_is_measured(text, len(texts)) for text in texts):
        return None
    seen: dict[float, tuple[str, str]] = {}
    for text in texts:
        if digits := re.sub(r"[.,]0$|\D", "", text).lstrip("0"):
            with suppress(ValueError):
                first, its_digits = seen.setdefault(float(text.replace(",", ".")), (text, digits))
                if digits != its_digits:
                    return first, text
    return None


def _is_measured(text: str, count: int) -> bool:
    """Names count up from 1.0 or 1.1. So none is 1.05, -1.5 or 1e-3, nor 0.50 among a few."""
    part = _PART.fullmatch(text)
    return bool(_MEASURED.search(text) or (part and float(part[1]) > 2 * count + _SPARE_COUNT))
