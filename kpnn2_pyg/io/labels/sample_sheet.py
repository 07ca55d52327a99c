"""A table of cells with a row per sample: its header, and its columns of names and of values."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from kpnn2_pyg.errors import advice, preview
from kpnn2_pyg.io.labels.geo import sample_descriptions
from kpnn2_pyg.io.labels.matching import BY_POSITION, match_samples
from kpnn2_pyg.io.labels.options import LabelOptions
from kpnn2_pyg.io.labels.values import label_values
from kpnn2_pyg.io.notes import left_out, with_notes
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.tables.header import heads_names
from kpnn2_pyg.io.tables.layout import numbered
from kpnn2_pyg.io.tables.redundancy import is_total
from kpnn2_pyg.io.text.cells import as_cells
from kpnn2_pyg.io.text.formats import read_grid
from kpnn2_pyg.io.text.grid import Column, Grid, header_key
from kpnn2_pyg.io.text.numbers import like_numbers

_CLASSES = {"label", "class", "group", "type", "cell_type", "condition", "value", "y"}
_REMARK = re.compile(r"#\D")
_TITLES = {*_CLASSES, "from", "to"}


def read_sample_sheet(file: Source, options: LabelOptions) -> pd.Series:
    column, header, samples = options.column, options.header, set(options.samples or ())
    whole = read_grid(file, options.sep, options.sheet, spaces=not options.by_position)
    if whole.width == 1 and isinstance(column, str) and not _rows_with(whole, column):
        whole = read_grid(file, options.sep, options.sheet)  # spaces may separate several columns
    if described := sample_descriptions(whole):
        whole, header = described, True
    joined = set() if options.by_position else samples
    row = _header_row(whole, samples, column, header)
    grid = whole.below(row)
    if options.index is None:
        index = _name_column(grid, joined)
    else:
        index = grid.position(options.index, "index")
    grid, totals = _without_remarks(grid, index, samples)
    column = _only_other_column(grid, index) if column is None else _described(whole, row, column)
    chosen = grid.position(column, "column")
    if grid.width > 1 and not options.by_position:
        own = grid.names(index, "name").to_pylist()
    elif joined:
        raise file.error("It has one column, so it names no samples. " + BY_POSITION)
    else:
        own = grid.texts(index) if grid.width > 1 else numbered(len(grid))
    names, rows, unmatched = match_samples(file, own, options)
    values, gaps = label_values(grid, chosen, rows, options)
    labels = pd.Series(values, names, name=grid.titles[chosen] if grid.titles else None)
    return with_notes(labels, grid.notes + totals + unmatched + gaps)


def _without_remarks(grid: Grid, index: int, samples: set[str]) -> tuple[Grid, list[str]]:
    """Without further header rows that start with #, and without totals at either end."""
    if grid.width == 1:
        return grid, []
    names, firsts = grid.texts(index), grid.texts(0)
    keep, totals = np.ones(len(grid), dtype=bool), []
    for rows in (range(len(grid)), range(len(grid))[::-1]):
        for row in rows:
            total = [name] if is_total(name := names[row] or firsts[row]) else []
            is_remark = rows.step > 0 and _REMARK.match(firsts[row])
            if names[row] in samples or not (total or is_remark):
                break
            keep[row] = False
            totals += total
    return grid if keep.all() else grid.select(keep), left_out(totals, "totals, not labels")


def _rows_with(grid: Grid, title: str) -> list[int]:
    return [i for i, row in enumerate(grid.top) if header_key(title) in map(header_key, row)]


def _header_row(
    grid: Grid, samples: set[str], column: Column | None, header: bool | None
) -> int | None:
    first = grid.first_row(min(2, grid.width))
    if header is False:
        return None
    if (below := _header_below_remarks(grid, first, samples)) is not None:
        return below
    if isinstance(column, str):
        rows = _rows_with(grid, column)
        return min(rows, key=lambda row: grid.top[row][0].startswith("#"), default=first)
    for row, cells in enumerate(grid.top):
        if not samples.isdisjoint(cells):
            if row == first and not header:
                return None
            # Titles end at a blank line.
            gaps = np.flatnonzero(np.diff(grid.lines[first:row]) > 1)
            first += int(gaps[-1]) + 1 if len(gaps) else 0
            break
    cells = grid.top[first]
    if header or len(cells) != grid.width or not cells[0] or _REMARK.match(cells[0]):
        return first
    rows_below = [row for row in grid.top[first + 1 :] if len(row) == grid.width]
    if like_numbers(as_cells(cells)).any() or any(
        cell == row[i] for row in rows_below for i, cell in enumerate(cells) if cell
    ):
        return None
    above_numbers = rows_below and like_numbers(as_cells(rows_below[0])).any()
    if samples or above_numbers or any(heads_names(c) or header_key(c) in _TITLES for c in cells):
        return first
    fix = advice("Say which with `header=True` or `header=False`.")
    raise grid.error(f"{preview(cells)} could be a header or a row of the table. " + fix, first)


def _header_below_remarks(grid: Grid, first: int, samples: set[str]) -> int | None:
    """cBioPortal describes the columns in rows that start with #, and then names them."""
    rows = range(first, len(grid.top) - 1)
    row = next((row for row in rows if not grid.top[row][0].startswith("#")), first)
    cells = grid.top[row]
    if row == first or not samples.isdisjoint(cells):
        return None
    are_numbered = [bool(re.search(r"\d", cells[0])) for cells in grid.top[row:]]
    is_header = heads_names(cells[0]) or (not are_numbered[0] and all(are_numbered[1:]))
    return row if is_header else None


def _name_column(grid: Grid, samples: set[str]) -> int:
    """The column that names most samples. Untitled row numbers give way to a column of IDs."""
    if not samples:
        return int(_are_classes_first(grid))
    titles, columns = grid.titles, list(map(grid.texts, range(grid.width)))
    counts = [len(samples.intersection(cells)) for cells in columns]
    best = [i for i, count in enumerate(counts) if count == max(counts)]
    best = [i for i in best if titles and titles[i] and heads_names(titles[i])] or best
    if max(counts) and any(columns[i] != columns[best[0]] for i in best[1:]):
        fault = "Several columns could name the samples: {}. Choose one with `index=`."
        raise grid.source.error(advice(fault, _listed(grid, best)))
    return best[0]


def _are_classes_first(grid: Grid) -> bool:
    """Whether the columns are like ``type,sample``, by their titles and by which one repeats."""
    titles = grid.titles
    if len(titles) != 2 or header_key(titles[0]) not in _CLASSES or not heads_names(titles[1]):
        return False
    return grid.count_distinct(0) < grid.count_distinct(1) == len(grid)


def _described(grid: Grid, row: int | None, column: Column) -> Column:
    """A column may also go by its name in a row above the header."""
    if not row or not isinstance(column, str) or row in (rows := _rows_with(grid, column)):
        return column
    above = [grid.top[r] for r in rows if r < row and len(grid.top[r]) == grid.width]
    return replace(grid, titles=above[0]).position(column, "column") if above else column


def _only_other_column(grid: Grid, index: int) -> int:
    others = [column for column in range(grid.width) if column != index] or [index]
    others = [column for column in others if grid.titles and grid.titles[column]] or others
    if len(others) > 1:
        fault = "Several columns could hold the labels: {}. Choose one with `column=`."
        raise grid.source.error(advice(fault, _listed(grid, others)))
    return others[0]


def _listed(grid: Grid, columns: list[int]) -> str:
    return preview([grid.titles[c] or c for c in columns] if grid.titles else columns)
