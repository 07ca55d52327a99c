"""Tables with a value per name: classes, outcomes, groups, display labels, other IDs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import name_list, optional, require
from kpnn2_pyg.data.readers.h5ad import open_h5ad
from kpnn2_pyg.data.tables import is_anndata, join_samples
from kpnn2_pyg.errors import AlignmentError, brief, preview
from kpnn2_pyg.files.grid import Grid, header_key
from kpnn2_pyg.files.numbers import as_text_array, is_missing, like_numbers, read_numbers
from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.files.tables import read_grid

_BY_POSITION = "If its rows are in the order of the samples, pass `by_position=True`."
# With more distinct values than this, words among numbers are mistakes and not classes.
_FEW_CLASSES = 10


def read_labels(
    path: FilePath,
    samples: Any = None,
    *,
    column: str | int | None = None,
    index: str | int | None = None,
    by_position: bool = False,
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
        rows = _rows(file, name_list(labels.index, "obs_names"), names, by_position)
        return labels if names is None else labels.iloc[rows].set_axis(names)

    grid = read_grid(file, sep, sheet, spaces=not by_position)
    joined = set() if by_position else set(names or ())
    row = _header_row(grid, joined, column, optional(header, bool, "header"))
    start = grid.first_row(min(2, grid.width)) if row is None else row + 1
    grid.check_rows(start)
    titles = None if row is None else grid.header(row)
    namer = _name_column(grid, start, titles, index, joined)
    others = [i for i in range(grid.width) if i != namer or grid.width == 1]
    if (
        column is None
        and len(others := [i for i in others if not titles or titles[i]] or others) > 1
    ):
        choices = [titles[i] for i in others] if titles else others
        raise file.error(
            f"Several columns could hold the labels: {preview(choices)}. Choose one with `column=`."
        )
    chosen = others[0] if column is None else grid.position(column, titles, "column")

    own = list(map(str, range(len(grid) - start)))
    if grid.width > 1:
        own = (
            grid.text(namer, start) if by_position else grid.names(namer, start, "name")
        ).to_pylist()
    elif joined:
        raise file.error(f"It has one column, so it names no samples. {_BY_POSITION}")
    rows = _rows(file, own, names, by_position)
    values = _values(grid, chosen, start, rows, decimal)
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


def _header_row(grid: Grid, samples: set[str], column: Any, header: bool | None) -> int | None:
    first = grid.first_row(min(2, grid.width))
    if header is False:
        return None
    for row, cells in enumerate(grid.top):
        if isinstance(column, str) and header_key(column) in map(header_key, cells):
            return row
        if not samples.isdisjoint(cells):
            if row == first and not header:
                return None
            # Titles end at a blank line.
            gaps = np.flatnonzero(np.diff(grid.lines[first:row]) > 1)
            first += int(gaps[-1]) + 1 if len(gaps) else 0
            break
    cells = grid.top[first]
    if header or isinstance(column, str) or len(cells) != grid.width or not cells[0]:
        return first
    below = [row for row in grid.top[first + 1 :] if len(row) == grid.width]
    like_data = like_numbers(as_text_array(cells)).any() or any(
        cell == row[i] for row in below for i, cell in enumerate(cells) if cell
    )
    return None if like_data else first


def _name_column(grid: Grid, start: int, titles: Any, index: Any, samples: set[str]) -> int:
    if index is not None:
        return grid.position(index, titles, "index")
    if not samples:
        return 0
    counts = [len(samples.intersection(grid.text(i, start).to_pylist())) for i in range(grid.width)]
    return counts.index(max(counts))


def _rows(file: Source, own: list[str], samples: list[str] | None, by_position: bool) -> Any:
    """The file's row for each sample."""
    if samples is not None and not by_position:
        positional = len(own) == len(samples) and set(own).isdisjoint(samples)
        fix = _BY_POSITION if positional else "Add them, or drop them from the data."
        return join_samples(samples, own, file.name, fix)
    if samples is not None and len(own) != len(samples):
        raise AlignmentError(
            f"{file.name} has {len(own):,} rows for {len(samples):,} samples, so they cannot be "
            "matched by position. Name the samples in it, or say with `header=` whether its "
            "first row is a header."
        )
    if samples is not None and own != samples and sorted(own) == sorted(samples):
        raise AlignmentError(
            f"{file.name} names the samples, in another order. Leave out `by_position=True`."
        )
    return np.arange(len(own))


def _values(grid: Grid, column: int, start: int, rows: Any, decimal: str | None) -> Any:
    cells = grid.text(column, start)
    texts = cells.to_numpy()[rows]
    distinct = as_text_array(list(dict.fromkeys(texts)))
    known = distinct.filter(~is_missing(distinct).to_numpy(zero_copy_only=False))
    coded = any(text[:1] == "0" and text[1:2].isdigit() for text in known.to_pylist())
    share = like_numbers(known).mean() if len(known) and not coded else 0
    if share == 1 or (share > 0.5 and len(known) > _FEW_CLASSES):
        numbers = read_numbers(grid, [column], start, decimal, np.float64)[0][rows]
        whole = all(text.lstrip("+-").isalnum() for text in known.to_pylist())
        return numbers.astype(np.int64) if whole and np.isfinite(numbers).all() else numbers
    if 2 * len(distinct) <= len(texts):
        _refuse_two_spellings(grid, start + rows, texts, distinct.to_pylist())
    return np.where(texts == "", None, texts)


def _refuse_two_spellings(grid: Grid, rows: Any, texts: Any, distinct: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for text in distinct:
        if (first := seen.setdefault(text.casefold(), text)) != text:
            raise grid.error(
                f"{brief(text)} differs from {brief(first)} only in letter case, which would make "
                "two classes. Spell them alike, or tell them apart in another way.",
                rows[(texts == text).argmax()],
            )
