"""Tables with a value per name: classes, outcomes, groups, display labels, other IDs."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_from, name_list, optional, require
from kpnn2_pyg.errors import preview
from kpnn2_pyg.io.labels.cls import read_cls
from kpnn2_pyg.io.labels.geo import sample_descriptions
from kpnn2_pyg.io.labels.matching import BY_POSITION, Matching
from kpnn2_pyg.io.labels.values import label_values, stored_labels
from kpnn2_pyg.io.notes import left_out, notes_of, with_notes
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.tables.h5ad import open_h5ad
from kpnn2_pyg.io.tables.header import heads_names
from kpnn2_pyg.io.tables.layout import numbered
from kpnn2_pyg.io.tables.summaries import is_total
from kpnn2_pyg.io.text.formats import read_grid
from kpnn2_pyg.io.text.grid import Grid, header_key
from kpnn2_pyg.io.text.numbers import as_text_array, like_numbers

_CLASSES = {"label", "class", "group", "type", "cell_type", "condition", "value", "y"}
_REMARK = re.compile(r"#\D")
_TITLES = {*_CLASSES, "from", "to"}


def read_labels(
    path: FilePath,
    samples: Any = None,
    *,
    column: str | int | None = None,
    index: str | int | None = None,
    by_position: bool = False,
    skip_absent: bool = False,
    restore_names: bool = False,
    missing: Iterable[str] | None = None,
    as_text: bool | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    sheet: str | int | None = None,
) -> pd.Series:
    r"""Read one value per name from a table, CLS, a GEO series matrix or an h5ad's ``obs``.

    Parameters
    ----------
    path
        The file, which may be compressed.
    samples
        A table of measurements, or its sample names. The result then has these, in this order.
    column, index
        The columns of the values and of the names, by name or by number from 0, where the file
        leaves a doubt.
    by_position
        Take the rows in the order of ``samples``, for a file that does not name them.
    skip_absent
        Leave out the samples that the file lacks, if it has any and the others are no respellings.
    restore_names
        Also match samples whose names gained a path or an ending, or went through R.
    missing
        The words that stand for no value, such as ``"NA"`` or ``"-999"``. Add ``""`` if other
        words of this kind, such as ``unknown``, are classes.
    as_text
        True keeps values as written, for classes such as ``1.1`` and ``1.10``. False lets those
        be one number.
    header
        Whether the first row names the columns, where the file leaves a doubt.
    decimal, sep, sheet
        As for `read_table`.

    Returns
    -------
    Series
        Numbers if all values are; otherwise text. Blank cells are missing, and so are words
        such as ``[Not Available]`` among numbers.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("labels.csv").write_text("sample,group\nS2,ill\nS1,well\n")
    >>> kp.read_labels("labels.csv", ["S1", "S2"]).tolist()
    ['well', 'ill']
    """
    file, names = Source(path), _sample_names(samples)
    if require(by_position, bool, "by_position") and names is None:
        raise file.error("`by_position=True` needs `samples`.")
    matching = Matching(
        file, by_position, skip_absent, require(restore_names, bool, "restore_names")
    )
    if file.format in (".h5ad", ".cls") and (header, decimal, sep, sheet) != (None,) * 4:
        raise file.error(
            "`header=`, `decimal=`, `sep=` and `sheet=` are for tables. Leave them out."
        )
    if file.format == ".cls":
        if (column, index) != (None, None):
            raise file.error("A CLS file has no columns. Leave out `column=` and `index=`.")
        return stored_labels(read_cls(file, names), missing, as_text)
    if file.format == ".h5ad":
        labels = _obs_column(file, column, index)
        names, rows, notes = matching.match(name_list(labels.index, "obs_names"), names)
        labels = labels if names is None else labels.iloc[rows].set_axis(names)
        labels = stored_labels(labels, missing, as_text)
        return with_notes(labels, notes + notes_of(labels))

    grid = read_grid(file, sep, sheet, spaces=not by_position)
    if grid.width == 1 and isinstance(column, str) and not _rows_with(grid, column):
        grid = read_grid(file, sep, sheet)  # not one column, so spaces may separate several
    if described := sample_descriptions(grid):
        grid, header = described, True
    joined = set() if by_position else set(names or ())
    row = _header_row(grid, set(names or ()), column, optional(header, bool, "header"))
    start = grid.first_data_row(min(2, grid.width)) if row is None else row + 1
    grid.check_rows(start)
    titles = None if row is None else grid.header(row)
    namer = _name_column(grid, start, titles, index, joined)
    grid, notes = _without_remarks(grid, start, namer, set(names or ()))
    grid.check_rows(start)
    if column is None:
        column = _only_other_column(grid, titles, namer)
    chosen = grid.position(_described(grid, row, column), titles, "column")
    if grid.width > 1 and not by_position:
        own = grid.names(namer, start, "name").to_pylist()
    elif joined:
        raise file.error(f"It has one column, so it names no samples. {BY_POSITION}")
    else:
        own = grid.text(namer, start).to_pylist() if grid.width > 1 else numbered(len(grid) - start)
    names, rows, unmatched = matching.match(own, names)
    values, gaps = label_values(
        grid,
        chosen,
        start,
        rows,
        are_classes=names is not None,
        missing=missing,
        as_text=as_text,
        decimal=decimal,
    )
    labels = pd.Series(values, own if names is None else names, name=titles and titles[chosen])
    return with_notes(labels, grid.notes + notes + unmatched + gaps)


def _without_remarks(
    grid: Grid, start: int, namer: int, samples: set[str]
) -> tuple[Grid, list[str]]:
    """Without further header rows that start with #, and without totals at either end."""
    if grid.width == 1:
        return grid, []
    names, firsts = (grid.text(column, start).to_pylist() for column in (namer, 0))
    keep, totals = np.ones(len(names), dtype=bool), []
    for rows in (range(len(names)), range(len(names))[::-1]):
        for row in rows:
            total = next(filter(is_total, (names[row], "" if names[row] else firsts[row])), None)
            is_remark = rows.step == 1 and bool(_REMARK.match(firsts[row]))
            if names[row] in samples or not (total or is_remark):
                break
            keep[row] = False
            totals += [total] if total else []
    return grid if keep.all() else grid.select(start, keep), left_out(totals, "totals, not labels")


def _sample_names(samples: Any) -> list[str] | None:
    if isinstance(samples, pd.DataFrame):
        samples = samples.index
    elif is_from(samples, "anndata", "AnnData"):
        samples = samples.obs_names
    return None if samples is None else name_list(samples, "samples")


def _obs_column(file: Source, column: Any, index: Any) -> pd.Series:
    adata = open_h5ad(file, backed=True)
    adata.file.close()
    obs = adata.obs
    for argument, name in (("column", column), ("index", column if index is None else index)):
        if name not in obs:
            raise file.error(f"Give `{argument}=` one of the columns of obs: {preview(list(obs))}.")
    return obs[column] if index is None else obs[column].set_axis(name_list(obs[index], "index"))


def _rows_with(grid: Grid, title: str) -> list[int]:
    return [i for i, row in enumerate(grid.top) if header_key(title) in map(header_key, row)]


def _header_row(grid: Grid, samples: set[str], column: Any, header: bool | None) -> int | None:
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
    if header or len(cells) != grid.width or not cells[0]:
        return first
    if _REMARK.match(cells[0]):
        return first
    rows_below = [row for row in grid.top[first + 1 :] if len(row) == grid.width]
    if like_numbers(as_text_array(cells)).any() or any(
        cell == row[i] for row in rows_below for i, cell in enumerate(cells) if cell
    ):
        return None
    above_numbers = rows_below and like_numbers(as_text_array(rows_below[0])).any()
    if samples or above_numbers or any(heads_names(c) or header_key(c) in _TITLES for c in cells):
        return first
    raise grid.error(
        f"{preview(cells)} could be a header or a row of the table. Say which with `header=True` "
        "or `header=False`.",
        first,
    )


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


def _name_column(grid: Grid, start: int, titles: Any, index: Any, samples: set[str]) -> int:
    """The column that names most samples. Untitled row numbers give way to a column of IDs."""
    if index is not None:
        return grid.position(index, titles, "index")
    columns = [grid.text(i, start).to_pylist() for i in range(grid.width if samples else 1)]
    if not samples and titles and _are_classes_first(grid, start, titles):
        return 1
    counts = [len(samples.intersection(cells)) for cells in columns]
    best = [i for i, count in enumerate(counts) if count == max(counts)]
    announced = [i for i in best if titles and titles[i] and heads_names(titles[i])]
    best = announced or best
    if max(counts) and any(columns[i] != columns[best[0]] for i in best[1:]):
        choices = preview([titles[i] or i for i in best] if titles else best)
        raise grid.source.error(
            f"Several columns could name the samples: {choices}. Choose one with `index=`."
        )
    return best[0]


def _are_classes_first(grid: Grid, start: int, titles: list[str]) -> bool:
    """Whether the columns are like ``type,sample``, by their titles and by which one repeats."""
    if len(titles) != 2 or header_key(titles[0]) not in _CLASSES or not heads_names(titles[1]):
        return False
    classes, names = (len(grid.text(column, start).unique()) for column in range(2))
    return classes < names == len(grid) - start


def _described(grid: Grid, row: int | None, column: Any) -> Any:
    """A column may also go by its name in a row above the header."""
    if not row or not isinstance(column, str) or row in (rows := _rows_with(grid, column)):
        return column
    above = [grid.top[r] for r in rows if r < row and len(grid.top[r]) == grid.width]
    return grid.position(column, above[0], "column") if above else column


def _only_other_column(grid: Grid, titles: list[str] | None, namer: int) -> int:
    others = [column for column in range(grid.width) if column != namer] or [namer]
    if titles:
        others = [column for column in others if titles[column]] or others
    if len(others) > 1:
        choices = preview([titles[column] for column in others] if titles else others)
        raise grid.source.error(
            f"Several columns could hold the labels: {choices}. Choose one with `column=`."
        )
    return others[0]
