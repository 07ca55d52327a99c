"""Reading a value per name, by the file's format."""

from collections.abc import Callable, Iterable

import pandas as pd

from kpnn2_pyg.arguments import name_list, optional, require
from kpnn2_pyg.errors import advice
from kpnn2_pyg.io.labels.cls import read_cls
from kpnn2_pyg.io.labels.geo import sample_descriptions
from kpnn2_pyg.io.labels.obs import open_obs, read_obs
from kpnn2_pyg.io.labels.options import LabelOptions
from kpnn2_pyg.io.labels.sample_sheet import read_sample_sheet
from kpnn2_pyg.io.notes import Measurements
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.text.formats import Sheet, read_grid

# By extension. Any other file is a table of cells.
_READERS: dict[str, Callable[[Source, LabelOptions], pd.Series]] = {
    ".cls": read_cls,
    ".h5ad": read_obs,
}


def read_labels(
    path: FilePath,
    samples: "Measurements | Iterable[object] | None" = None,
    *,
    column: str | int | None = None,
    index: str | int | None = None,
    by_position: bool = False,
    skip_absent: bool = False,
    restore_names: bool = True,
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
        Also match samples whose names gained a path or an ending, or went through R, where only
        one match is possible. With False, such names are an error.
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
    file = Source(path)
    names = samples.index if isinstance(samples, pd.DataFrame) else samples
    if require(by_position, bool, "by_position") and names is None:
        raise file.error(advice("`by_position=True` needs `samples`."))
    options = LabelOptions(
        None if names is None else name_list(getattr(names, "obs_names", names), "samples"),
        column,
        index,
        by_position,
        skip_absent,
        require(restore_names, bool, "restore_names"),
        missing,
        optional(as_text, bool, "as_text"),
        optional(header, bool, "header"),
        decimal,
        sep,
        sheet,
    )
    return _READERS.get(file.format, read_sample_sheet)(file, options)


def possible_titles(file: Source, sep: str | None, sheet: Sheet) -> list[str]:
    """What may be the title of a column, before the header is known."""
    if file.format in _READERS:
        return list(open_obs(file)) if file.format == ".h5ad" else []
    grid = read_grid(file, sep, sheet)
    return [cell for row in (sample_descriptions(grid) or grid).top for cell in row]


def possible_samples(file: Source, sep: str | None, sheet: Sheet) -> list[str]:
    """What may be the name of a sample: any cell of a table below its first row."""
    if file.format in _READERS:
        return []
    grid = read_grid(file, sep, sheet)
    top = [cell for row in grid.top[1:] if len(row) == grid.width for cell in row]
    return top + [str(cell) for column in grid.body for cell in column.unique().to_pylist()]
