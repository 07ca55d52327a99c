"""Tables of measurements."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import name_collection, name_list, repeated
from kpnn2_pyg.data.readers.h5ad import read_h5ad
from kpnn2_pyg.data.readers.layout import Layout, gct_layout, headerless_layout, named_layout
from kpnn2_pyg.data.readers.notes import left_out, with_notes
from kpnn2_pyg.data.readers.orientation import Known, check_axis
from kpnn2_pyg.data.readers.repeats import MERGE_ADVICE, merge_columns, merge_note, numbered_apart
from kpnn2_pyg.data.readers.summaries import SUMMARIES, are_derived, are_uncounted
from kpnn2_pyg.errors import Kpnn2Error, brief, preview
from kpnn2_pyg.files.numbers import read_numbers
from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.files.tables import read_grid

_CELL_RANGER = (".mtx", ".h5", ".loom")


def read_table(
    path: FilePath,
    prior: Any = None,
    *,
    features_in: str | None = None,
    index: str | int | None = None,
    drop: Iterable[str | int] = (),
    keep: Iterable[str] = (),
    annotations: Iterable[str] = (),
    repeats: str | None = None,
    features: Iterable[Any] | None = None,
    samples: Iterable[Any] | None = None,
    layer: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    sheet: str | int | None = None,
) -> Any:
    """Read measurements as samples x features: CSV, TSV, Excel, Parquet, GCT or h5ad.

    Parameters
    ----------
    prior
        An edge table, graph or spec. Its names tell whether features are in rows or columns.
    features_in
        ``"rows"`` or ``"columns"``. Without it and ``prior``: columns, except in GCT.
    index
        The column that names the rows, if not the obvious one. In h5ad, a column of ``var``.
    drop
        Columns that are not measurements. Those of text are left out in any case.
    keep
        Names of samples. A column of such a name is one, even if it looks like an annotation.
    annotations
        Columns about the samples, such as labels, to leave out if the table has them.
    repeats
        ``"mean"`` or ``"sum"``, to merge features of the same name.
    features, samples
        The names for a file of bare numbers.
    layer
        For h5ad: the layer to use as ``X``, or ``"raw"``.
    decimal, sep, sheet
        The decimal mark, the separator and the sheet, where the file leaves a doubt.

    Returns
    -------
    DataFrame or AnnData
        float32 with NaN for missing cells. An h5ad file gives an AnnData, and so stays sparse.
        ``attrs["reading_notes"]`` (of an AnnData: ``uns``) says what was left out, if anything.
    """
    file, known = Source(path), Known(prior)
    check_axis(features_in)
    if repeats not in (None, "mean", "sum"):
        raise Kpnn2Error(f"`repeats=` must be 'mean' or 'sum', not {brief(repeats)}.")
    dropped = [drop] if isinstance(drop, str | int) else list(drop)
    kept = {keep} if isinstance(keep, str) else set(name_collection(keep, "keep"))
    if file.format == ".h5ad":
        if dropped or any(v is not None for v in (features, samples, decimal, sep, sheet)):
            raise file.error(
                "For h5ad, the options are `features_in=`, `index=`, `layer=` and `repeats=`."
            )
        return read_h5ad(file, known, features_in, index, layer, repeats)
    if file.format in _CELL_RANGER:
        raise file.error(
            "Cell Ranger's files and other matrices of this format are not read. Convert it to "
            "h5ad, for example with scanpy's read_10x_mtx or read_10x_h5 and then write_h5ad."
        )
    if layer is not None:
        raise file.error("Only an h5ad file has layers. Leave out `layer=`.")
    grid = read_grid(file, sep, sheet, matrix=index is None)
    if features is not None or samples is not None:
        named = {"features": features, "samples": samples}
        given = (None if v is None else name_list(v, argument) for argument, v in named.items())
        layout = headerless_layout(grid, features_in == "rows", *given)
    elif file.format == ".gct" or grid.top[0][0] in ("#1.2", "#1.3"):
        layout = gct_layout(grid, known, index, dropped)
    else:
        about = [annotations] if isinstance(annotations, str) else list(annotations)
        layout = named_layout(grid, known, features_in, index, dropped, about, kept)

    values = read_numbers(grid, layout.columns, layout.start, decimal)
    rows = _Axis(layout.row_names, "line", grid.lines[layout.start :])
    columns = _Axis(layout.column_names, "column", np.add(layout.columns, 1))
    own, other = (rows, columns) if layout.features_in_rows else (columns, rows)
    other.refuse_repeats(file, repeated(other.names), "sample", "Give each its own name.")
    table = pd.DataFrame(
        values if layout.features_in_rows else values.T, other.names, own.names, copy=False
    )
    notes = list(layout.notes)
    table = _measured(table, known, kept, layout, notes)
    return with_notes(_distinct_features(file, table, own, known, repeats, notes), notes)


@dataclass(frozen=True)
class _Axis:
    """The names along an axis, and where each stands in the file."""

    names: list[str]
    unit: str
    places: np.ndarray

    def refuse_repeats(self, file: Source, twice: Sequence[str], what: str, fix: str) -> None:
        if twice:
            places = self.places[np.array(self.names, dtype=object) == twice[0]].tolist()
            raise file.error(
                f"The {what} {preview(twice)} is repeated, first in {self.unit}s "
                f"{preview(places)}. {fix}",
                None,
                twice,
            )


def _measured(
    table: pd.DataFrame, known: Known, kept: set[str], layout: Layout, notes: list[str]
) -> pd.DataFrame:
    """Without the features that have no name, and without summaries on either axis."""
    samples, features, values = list(table.index), list(table.columns), table.to_numpy()
    rows = are_derived(samples, values, kept)
    columns = are_uncounted(features, known.names) | are_derived(features, values.T, known.names)
    notes += left_out([*table.columns[columns], *table.index[rows]], SUMMARIES)
    if layout.features_in_rows and (nameless := table.columns == "").any():
        notes.append(f"Left out for want of a name: {nameless.sum():,} of {len(features):,} rows.")
        columns |= nameless
    return table.loc[~rows, ~columns] if rows.any() or columns.any() else table


def _distinct_features(
    file: Source, table: pd.DataFrame, axis: _Axis, known: Known, how: str | None, notes: list[str]
) -> pd.DataFrame:
    """Repeated names that the prior lacks are numbered, as they do no harm."""
    if table.columns.is_unique:
        return table
    names = list(table.columns)
    if how is not None:
        notes.append(merge_note(names, how))
        return pd.DataFrame(merge_columns(table, names, how), table.index, table.columns.unique())
    twice = [name for name in repeated(names) if name in known.names or not known.names]
    axis.refuse_repeats(file, twice, "feature", MERGE_ADVICE)
    return table.set_axis(numbered_apart(names), axis=1)
