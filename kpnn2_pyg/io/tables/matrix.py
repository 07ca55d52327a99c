"""Measurements in a table of cells: text, a spreadsheet or Parquet."""

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import advice, preview
from kpnn2_pyg.io.notes import left_out, with_notes
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.tables.layout import Layout, gct_layout, headerless_layout, named_layout
from kpnn2_pyg.io.tables.long import widened
from kpnn2_pyg.io.tables.mutations import maf_header, read_maf
from kpnn2_pyg.io.tables.options import TableOptions
from kpnn2_pyg.io.tables.redundancy import (
    MERGE_ADVICE,
    SUMMARIES,
    are_derived,
    are_uncounted,
    merge_columns,
    merge_note,
    numbered_apart,
)
from kpnn2_pyg.io.text.formats import read_grid
from kpnn2_pyg.io.text.numbers import read_numbers


def read_matrix(file: Source, options: TableOptions) -> pd.DataFrame:
    if options.layer is not None:
        raise file.error(advice("Only an h5ad file has layers. Leave out `layer=`."))
    grid = read_grid(file, options.sep, options.sheet, matrix=options.index is None)
    if options.features is not None or options.samples is not None:
        layout = headerless_layout(grid, options)
    elif file.format == ".gct" or grid.top[0][0] in ("#1.2", "#1.3"):
        layout = gct_layout(grid, options)
    elif (row := maf_header(grid)) is not None:
        return read_maf(grid.below(row), options)
    else:
        layout = named_layout(grid, options)
    return _table(layout, options)


def _table(layout: Layout, options: TableOptions) -> pd.DataFrame:
    """Samples x features, without summaries, and with one feature per name."""
    grid, known, notes = layout.grid, options.known.names, layout.grid.notes + layout.notes
    values = read_numbers(grid, layout.columns, options.decimal)
    # The names along each axis, indexed by where they stand in the file.
    rows = pd.Series(layout.row_names, pd.Index(grid.lines, name="lines"), object)
    titles = [grid.titles[column] for column in layout.columns]
    columns = pd.Series(titles, pd.Index(np.add(layout.columns, 1), name="columns"), object)
    if layout.row_samples is not None:
        values, samples, firsts = widened(values[0], layout.row_samples, layout.row_names)
        placed = rows.iloc[firsts]
    else:
        placed, others = (rows, columns) if layout.features_in_rows else (columns, rows)
        values, samples = values if layout.features_in_rows else values.T, others.tolist()
        _refuse_repeats(grid.source, others, repeated(samples), "sample", "Give each its own name.")
    features = placed.tolist()
    table = pd.DataFrame(values, samples, features, copy=False)

    totals = are_derived(samples, values, options.keep)
    unused = are_uncounted(features, known) | are_derived(features, values.T, known)
    notes += left_out([*table.columns[unused], *table.index[totals]], SUMMARIES)
    if layout.features_in_rows and "" in features:
        nameless = table.columns == ""
        notes.append(f"Left out for want of a name: {nameless.sum():,} of {len(features):,} rows.")
        unused |= nameless
    if totals.any() or unused.any():
        table = table.loc[~totals, ~unused]
    if table.columns.is_unique:
        return with_notes(table, notes)

    features = list(table.columns)
    if options.repeats is not None:
        values = merge_columns(table.to_numpy(), features, options.repeats)
        merged = pd.DataFrame(values, table.index, table.columns.unique())
        return with_notes(merged, [*notes, merge_note(features, options.repeats)])
    # Repeated names that the prior lacks are numbered, as they do no harm.
    twice = [name for name in repeated(features) if name in known or not known]
    _refuse_repeats(grid.source, placed, twice, "feature", MERGE_ADVICE)
    return with_notes(table.set_axis(numbered_apart(features), axis=1), notes)


def _refuse_repeats(file: Source, names: pd.Series, twice: list[str], what: str, fix: str) -> None:
    if twice:
        places = f"{names.index.name} {preview(names.index[names == twice[0]].tolist())}"
        fault = f"The {what} {preview(twice)} is repeated, first in {places}. "
        raise file.error(fault + fix, None, twice)
