"""Tables of measurements."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import name_collection, name_list, repeated
from kpnn2_pyg.errors import Kpnn2Error, brief, preview
from kpnn2_pyg.io.notes import left_out, with_notes
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.tables.cell_ranger import FORMATS, data_source, read_cell_ranger
from kpnn2_pyg.io.tables.h5ad import arranged, open_h5ad
from kpnn2_pyg.io.tables.layout import Layout, gct_layout, headerless_layout, named_layout
from kpnn2_pyg.io.tables.long import widened
from kpnn2_pyg.io.tables.mutations import maf_header, read_maf
from kpnn2_pyg.io.tables.orientation import Known, check_axis
from kpnn2_pyg.io.tables.repeats import MERGE_ADVICE, merge_columns, merge_note, numbered_apart
from kpnn2_pyg.io.tables.summaries import SUMMARIES, are_derived, are_uncounted
from kpnn2_pyg.io.text.formats import read_grid
from kpnn2_pyg.io.text.grid import Grid
from kpnn2_pyg.io.text.numbers import read_numbers
from kpnn2_pyg.prior.spec import Spec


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
    r"""Read samples x features from CSV, TSV, Excel, Parquet, GCT, MAF, h5ad or 10x files.

    Parameters
    ----------
    path
        The file, which may be compressed, or Cell Ranger's folder.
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
        float32 with NaN for missing cells. h5ad and 10x give an AnnData, and so stay sparse.
        ``attrs["reading_notes"]`` (of an AnnData: ``uns``) says what was left out, if anything.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("counts.csv").write_text("gene,Length,S1,S2\nTP53,2512,3,0\n")
    >>> kp.read_table("counts.csv", features_in="rows").to_dict()
    {'TP53': {'S1': 3.0, 'S2': 0.0}}
    """
    file, known = data_source(path), Known(prior)
    check_axis(features_in)
    if repeats not in (None, "mean", "sum"):
        raise Kpnn2Error(f"`repeats=` must be 'mean' or 'sum', not {brief(repeats)}.")
    dropped = [drop] if isinstance(drop, str | int) else list(drop)
    kept = {keep} if isinstance(keep, str) else set(name_collection(keep, "keep"))
    if file.format in (".h5ad", *FORMATS):
        if dropped or any(v is not None for v in (features, samples, decimal, sep, sheet)):
            raise file.error("Its options are `features_in=`, `index=`, `layer=` and `repeats=`.")
        adata = open_h5ad(file) if file.format == ".h5ad" else read_cell_ranger(file, known)
        return arranged(file, adata, known, features_in, index, layer, repeats)
    if layer is not None:
        raise file.error("Only an h5ad file has layers. Leave out `layer=`.")
    grid = read_grid(file, sep, sheet, matrix=index is None)
    if features is not None or samples is not None:
        named = {"features": features, "samples": samples}
        given = (None if v is None else name_list(v, argument) for argument, v in named.items())
        layout = headerless_layout(grid, features_in == "rows", *given)
    elif file.format == ".gct" or grid.top[0][0] in ("#1.2", "#1.3"):
        layout = gct_layout(grid, known, index, dropped)
    elif (top := maf_header(grid)) is not None:
        return read_maf(grid, top, index, prior.input_nodes if isinstance(prior, Spec) else ())
    else:
        about = [annotations] if isinstance(annotations, str) else list(annotations)
        layout = named_layout(grid, known, features_in, index, dropped, about, kept)

    table, own = _table(grid, layout, decimal)
    notes = grid.notes + layout.notes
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


def _table(grid: Grid, layout: Layout, decimal: str | None) -> tuple[pd.DataFrame, _Axis]:
    """Samples x features, and where the features stand in the file."""
    values = read_numbers(grid, layout.columns, layout.start, decimal)
    rows = _Axis(layout.row_names, "line", grid.lines[layout.start :])
    if layout.row_samples is not None:
        table, firsts = widened(values[0], layout.row_samples, layout.row_names)
        return table, _Axis(list(table.columns), "line", rows.places[firsts])
    columns = _Axis(layout.column_names, "column", np.add(layout.columns, 1))
    own, other = (rows, columns) if layout.features_in_rows else (columns, rows)
    other.refuse_repeats(grid.source, repeated(other.names), "sample", "Give each its own name.")
    values = values if layout.features_in_rows else values.T
    return pd.DataFrame(values, other.names, own.names, copy=False), own


def _measured(
    table: pd.DataFrame, known: Known, kept: set[str], layout: Layout, notes: list[str]
) -> pd.DataFrame:
    """Without the features that have no name, and without summaries on either axis."""
    samples, features, values = table.index.tolist(), table.columns.tolist(), table.to_numpy()
    rows = are_derived(samples, values, kept)
    columns = are_uncounted(features, known.names) | are_derived(features, values.T, known.names)
    notes += left_out([*table.columns[columns], *table.index[rows]], SUMMARIES)
    if layout.features_in_rows and "" in features:
        nameless = table.columns == ""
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
