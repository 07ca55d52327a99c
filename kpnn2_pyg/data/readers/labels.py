"""Tables with a value per name: classes, outcomes, groups, display labels, other IDs."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import name_collection, name_list, optional, require
from kpnn2_pyg.data.readers.h5ad import open_h5ad
from kpnn2_pyg.data.readers.header import heads_names
from kpnn2_pyg.data.readers.layout import numbered
from kpnn2_pyg.data.tables import is_anndata, join_samples
from kpnn2_pyg.errors import AlignmentError, brief, preview
from kpnn2_pyg.files.codes import CODE, merging_names
from kpnn2_pyg.files.grid import Grid, header_key
from kpnn2_pyg.files.numbers import as_text_array, is_missing, like_numbers, read_numbers
from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.files.tables import read_grid
from kpnn2_pyg.prior.mismatch import near_misses

_BY_POSITION = "If its rows are in the order of the samples, pass `by_position=True`."
# With more distinct values than this, words among numbers are mistakes and not classes.
_FEW_CLASSES = 10
_MAYBE_MISSING = ["NA", "N/A", "n/a", "NaN", "nan", "#N/A", "<NA>"]
_CLASSES = {"label", "class", "group", "type", "cell_type", "condition", "value", "y"}
_TITLES = {*_CLASSES, "from", "to"}


def read_labels(
    path: FilePath,
    samples: Any = None,
    *,
    column: str | int | None = None,
    index: str | int | None = None,
    by_position: bool = False,
    skip_absent: bool = False,
    missing: Iterable[str] | None = None,
    as_text: bool | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    sheet: str | int | None = None,
) -> pd.Series:
    """Read one value per name from a table, or from the ``obs`` of an h5ad file.

    Parameters
    ----------
    samples
        A table of measurements, or its sample names. The result then has these, in this order.
    column, index
        The columns of the values and of the names, by name or by number from 0, where the file
        leaves a doubt.
    by_position
        Take the rows in the order of ``samples``, for a file that does not name them.
    skip_absent
        Leave out the samples that the file lacks, if it has any and the others are no respellings.
    missing
        The words that stand for no value among text: ``"NA"``, or ``""`` if that is a class.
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
        Numbers if all values are; otherwise text. Blank cells are missing.
    """
    file, names = Source(path), _sample_names(samples)
    if require(by_position, bool, "by_position") and names is None:
        raise file.error("`by_position=True` needs `samples`.")
    if file.format == ".h5ad":
        labels = _obs_column(file, column)
        own = name_list(labels.index, "obs_names")
        names = _present(names, own) if skip_absent and not by_position else names
        rows = _rows(file, own, names, by_position)
        return labels if names is None else labels.iloc[rows].set_axis(names)

    grid = read_grid(file, sep, sheet, spaces=not by_position)
    if grid.width == 1 and isinstance(column, str) and not _rows_with(grid, column):
        grid = read_grid(file, sep, sheet)  # not one column, so spaces may separate several
    joined = set() if by_position else set(names or ())
    row = _header_row(grid, set(names or ()), column, optional(header, bool, "header"))
    start = grid.first_data_row(min(2, grid.width)) if row is None else row + 1
    grid.check_rows(start)
    titles = None if row is None else grid.header(row)
    namer = _name_column(grid, start, titles, index, joined)
    if column is None:
        column = _only_other_column(grid, titles, namer)
    chosen = grid.position(column, titles, "column")
    if grid.width > 1 and not by_position:
        own = grid.names(namer, start, "name").to_pylist()
    elif joined:
        raise file.error(f"It has one column, so it names no samples. {_BY_POSITION}")
    else:
        own = grid.text(namer, start).to_pylist() if grid.width > 1 else numbered(len(grid) - start)
    names = _present(names, own) if skip_absent and not by_position else names
    rows = _rows(file, own, names, by_position)
    values = _values(grid, chosen, start, rows, decimal, optional(as_text, bool, "as_text"))
    if values.dtype == object:
        values = _without_missing(grid, start + rows, values, missing, names is not None)
        if names is not None or 2 * len(set(values)) <= len(values):
            _refuse_two_spellings(grid, start + rows, values)
    return pd.Series(values, own if names is None else names, name=titles and titles[chosen])


def _sample_names(samples: Any) -> list[str] | None:
    if isinstance(samples, pd.DataFrame):
        samples = samples.index
    elif is_anndata(samples):
        samples = samples.obs_names
    return None if samples is None else name_list(samples, "samples")


def _obs_column(file: Source, column: Any) -> pd.Series:
    adata = open_h5ad(file, backed=True)
    adata.file.close()
    if column not in adata.obs:
        raise file.error(f"Give `column=` one of the columns of obs: {preview(list(adata.obs))}.")
    return adata.obs[column]


def _rows_with(grid: Grid, title: str) -> list[int]:
    return [i for i, row in enumerate(grid.top) if header_key(title) in map(header_key, row)]


def _header_row(grid: Grid, samples: set[str], column: Any, header: bool | None) -> int | None:
    first = grid.first_row(min(2, grid.width))
    if header is False:
        return None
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
    below = [row for row in grid.top[first + 1 :] if len(row) == grid.width]
    if like_numbers(as_text_array(cells)).any() or any(
        cell == row[i] for row in below for i, cell in enumerate(cells) if cell
    ):
        return None
    above_numbers = below and like_numbers(as_text_array(below[0])).any()
    if samples or above_numbers or any(heads_names(c) or header_key(c) in _TITLES for c in cells):
        return first
    raise grid.error(
        f"{preview(cells)} could be a header or a row of the table. Say which with `header=True` "
        "or `header=False`.",
        first,
    )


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


def _present(samples: list[str] | None, own: list[str]) -> list[str] | None:
    shared = set(own).intersection(samples or ())
    if not samples or not shared or _looks_positional(own, samples):
        return samples
    if near_misses(set(samples) - shared, set(own) - shared):
        return samples
    return [name for name in samples if name in shared]


def _rows(file: Source, own: list[str], samples: list[str] | None, by_position: bool) -> Any:
    """The file's row for each sample."""
    if samples is not None and not by_position:
        positional = _looks_positional(own, samples)
        fix = _BY_POSITION if positional else "Add them, or drop them from the data."
        return join_samples(samples, own, file.name, fix)
    if samples is not None and len(own) != len(samples):
        raise AlignmentError(
            f"{file.name} has {len(own):,} rows for {len(samples):,} samples, so they cannot be "
            "matched by position. Name the samples in it, or say with `header=` whether its "
            "first row is a header."
        )
    if samples is not None and not _are_row_numbers(own) and _misplaced(own, samples):
        raise AlignmentError(
            f"{file.name} names samples, in another order. Leave out `by_position=True`."
        )
    return np.arange(len(own))


def _looks_positional(own: list[str], samples: list[str]) -> bool:
    return len(own) == len(samples) and _are_row_numbers(own)


def _are_row_numbers(names: list[str]) -> bool:
    counted = numbered(len(names) + 1)
    return names in (counted[:-1], counted[1:])


def _misplaced(names: list[str], samples: list[str]) -> bool:
    known = set(samples)
    return any(name != sample for name, sample in zip(names, samples, strict=True) if name in known)


def _without_missing(grid: Grid, rows: Any, texts: Any, missing: Any, are_classes: bool) -> Any:
    """Among text, NA may be R's missing value. It is surely a name only if it is there once."""
    if missing is not None:
        words = [missing] if isinstance(missing, str) else name_collection(missing, "missing")
        return np.where(pd.Series(texts).isin(words), None, texts)
    doubtful = np.flatnonzero(pd.Series(texts).isin(_MAYBE_MISSING))
    if len(doubtful) > (0 if are_classes else 1):
        word = brief(texts[doubtful[0]])
        raise grid.error(
            f"{word} could be a value or stand for none. Pass `missing={word}` if it stands for "
            "none, and `missing=''` if it is a value.",
            rows[doubtful[0]],
        )
    return texts


def _values(
    grid: Grid, column: int, start: int, rows: Any, decimal: str | None, as_text: bool | None
) -> Any:
    cells = grid.text(column, start)
    texts = cells.to_numpy()[rows]
    distinct = as_text_array(list(dict.fromkeys(texts)))
    known = distinct.filter(~is_missing(distinct).to_numpy(zero_copy_only=False))
    words = known.to_pylist()
    numbers = [word for word, like in zip(words, like_numbers(known), strict=True) if like]
    are_codes = any(map(re.compile(CODE).match, numbers)) if as_text is None else as_text
    are_measures = len(numbers) > _FEW_CLASSES or any("." in w or "," in w for w in numbers)
    if not are_codes and 0 < len(words) <= 2 * len(numbers) and (numbers == words or are_measures):
        values = read_numbers(grid, [column], start, decimal, np.float64)[0][rows]
        if as_text is None and (pair := merging_names(numbers)):
            raise grid.error(
                f"{brief(pair[1])} and {brief(pair[0])} could be two names or one number. Pass "
                "`as_text=True` if they are names, and `as_text=False` if they are numbers.",
                start + rows[(texts == pair[1]).argmax()],
            )
        are_whole = all(word.lstrip("+-").isalnum() for word in words)
        return values.astype(np.int64) if are_whole and np.isfinite(values).all() else values
    return np.where(texts == "", None, texts)


def _refuse_two_spellings(grid: Grid, rows: Any, texts: Any) -> None:
    seen: dict[str, str] = {}
    for text in filter(None, dict.fromkeys(texts)):
        key = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if (first := seen.setdefault(key, text)) != text:
            raise grid.error(
                f"{brief(text)} is nearly {brief(first)}, and would be a class of its own. Spell "
                "them alike, or tell them apart by more than letter case.",
                rows[(texts == text).argmax()],
            )
