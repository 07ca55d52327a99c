"""Where the names and the numbers are in a table of measurements."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from kpnn2_pyg.errors import ReadError, brief, preview
from kpnn2_pyg.io.notes import left_out
from kpnn2_pyg.io.tables.annotations import sample_columns
from kpnn2_pyg.io.tables.header import announces_names, find_header
from kpnn2_pyg.io.tables.long import sample_column, value_column
from kpnn2_pyg.io.tables.orientation import Known
from kpnn2_pyg.io.tables.summaries import is_total
from kpnn2_pyg.io.text.codes import merging_names
from kpnn2_pyg.io.text.grid import Grid, header_key
from kpnn2_pyg.io.text.numbers import holds_text, is_word

_KEEP = " If one holds a sample's numbers, name it with `keep=`."


@dataclass(frozen=True)
class Layout:
    """The numbers are in ``columns``, from row ``start`` on."""

    start: int
    columns: list[int]
    row_names: list[str]
    column_names: list[str]
    features_in_rows: bool
    notes: list[str] = field(default_factory=list)
    # In a long table, the sample of each row.
    row_samples: list[str] | None = None


def named_layout(
    grid: Grid,
    known: Known,
    features_in: str | None,
    index: Any,
    drop: list[Any],
    about: list[str],
    keep: Collection[str],
) -> Layout:
    """A header names the columns, and mostly one column names the rows."""
    row, header = find_header(grid, known)
    start = row + 1
    dropped = {grid.position(column, header, "drop") for column in drop}
    about = [name for name in about if header_key(name) in map(header_key, header)]
    aside = {grid.position(name, header, "annotations") for name in about}
    # One that tells all rows apart may also name them.
    dropped.update(c for c in aside if len(grid.text(c, start).unique()) < len(grid) - start)
    columns = [column for column in range(grid.width) if column not in dropped]
    texts = [column for column in columns if holds_text(grid, column, start)]
    ids = {c for c in columns if header[c] and announces_names(header[c], known)}
    if index is None:
        namer = _name_column(grid, start, header, columns, texts, ids, known)
    else:
        namer = grid.position(index, header, "index")
    row_names = numbered(len(grid) - start)
    if namer is not None:
        row_names = grid.text(namer, start).to_pylist()
    if features_in is None:
        rows = [] if namer is None else row_names
        others = [header[column] for column in range(grid.width) if column != namer]
        in_rows = known.features_in_rows(grid.source, rows, others)
    else:
        in_rows = features_in == "rows"

    if in_rows:
        columns = [c for c in columns if c != namer and c not in aside]
        numeric = sorted(set(columns).difference(texts))
        if (long := sample_column(grid, row, header, columns, set(texts), row_names)) is not None:
            numeric = [c for c in numeric if c != long]
            value = value_column(grid, row, header, numeric, long, row_names)
            note = (
                f"Each row was read as one value, {brief(header[value])}, of the sample in "
                f"{brief(header[long])}."
            )
            owners = grid.names(long, start, "sample's name").to_pylist()
            if is_total(owners[-1]) and not row_names[-1]:
                raise _not_a_measurement(grid, owners[-1])
            return Layout(start, [value], row_names, [header[value]], True, [note], owners)
        kept = {c for c in numeric if header[c] in keep}
        samples = sample_columns(grid, row, header, numeric, namer or 0, kept)
        unused = [header[c] for c in sorted(set(columns).difference(samples)) if header[c]]
        notes = left_out(unused, "columns that describe the features", _KEEP)
        columns = samples
    else:
        # A feature of the prior is never taken for a note: reading it names the faulty cell.
        words = {c for c in texts if header[c] not in known.names}
        skipped = {namer, *words, *ids, *aside, 0 if announces_names(header[0], known) else None}
        if namer is not None:
            grid.names(namer, start, "sample's name")
        unused = [header[c] for c in columns if c in skipped and c != namer and c not in aside]
        notes = left_out(list(filter(None, unused)), "columns that describe the samples")
        columns = [c for c in columns if c not in skipped]
    columns = [c for c in columns if header[c] or any(grid.text(c, start).unique().to_pylist())]
    _check(grid, row, header, columns, row_names, in_rows)
    names = [header[column] for column in columns]
    return Layout(start, columns, row_names, names, in_rows, notes)


def _name_column(
    grid: Grid,
    start: int,
    header: list[str],
    columns: list[int],
    texts: list[int],
    ids: set[int],
    known: Known,
) -> int | None:
    """The column with most of the prior's names; or else the first that tells rows apart."""
    worded = {
        column
        for cells in grid.top[start:]
        for column, cell in enumerate(cells)
        if cell >= "A" and is_word(cell)
    }
    # A column with numbers among its names must be the first, or be announced, or match the prior.
    mixed = {c for c in {0, *worded, *ids}.intersection(columns) if header[c] not in known.names}
    sure, names = {*texts, *ids}, {}
    for column in sorted({*texts, *mixed}):
        cells = grid.text(column, start).to_pylist()
        if (
            column in sure
            or (column == 0 and (0 in worded or _are_numeric_ids(header[0], cells, known)))
            or (column in worded and len(known.names.intersection(cells)) > 1)
        ):
            names[column] = cells
    matches = dict(zip(names, known.count(list(names.values())), strict=True))

    def merit(column: int) -> tuple[int, bool, bool]:
        return matches[column], len(set(names[column])) == len(names[column]), column in sure

    return max(names, key=merit, default=None)


def _are_numeric_ids(title: str, cells: list[str], known: Known) -> bool:
    """Whether numbers in the first column name the rows: its title is not like a feature's."""
    if title and (title.isupper() or known.count([[title]])[0] or len(set(cells)) < len(cells)):
        return False
    return not title or all(map(str.isdigit, cells)) or merging_names(cells) is not None


def _check(
    grid: Grid, row: int, header: list[str], columns: list[int], names: list[str], in_rows: bool
) -> None:
    if not columns:
        raise grid.error(
            f"No column holds numbers below the header {preview(header)}. If the cells are not "
            "split, name the separator with `sep=`.",
            row,
        )
    if unnamed := [column + 1 for column in columns if not header[column]]:
        raise grid.error(
            f"Column {preview(unnamed)} has no name. Give the table one header row that names "
            "every column.",
            row,
        )
    last = len(grid) - 1
    is_footnote = " " in names[-1] and not any(grid.text(c, last)[0].as_py() for c in columns)
    if is_footnote or (is_total(names[-1]) and not in_rows):
        raise _not_a_measurement(grid, names[-1])


def _not_a_measurement(grid: Grid, name: str) -> ReadError:
    return grid.error(f"{brief(name)} is not a measurement. Delete this row.", len(grid) - 1)


def gct_layout(grid: Grid, known: Known, index: Any, drop: list[Any]) -> Layout:
    """GCT 1.2 and 1.3: a version, the sizes, a header, and then notes on columns and rows."""
    version, sizes = grid.top[0][0], " ".join(grid.top[1] if len(grid.top) > 2 else []).split()
    if version == "#1.2":
        sizes = [*sizes, "1", "0"]
    if version not in ("#1.2", "#1.3") or len(sizes) != 4 or not all(map(str.isdecimal, sizes)):
        raise grid.error(
            "A GCT file starts with #1.2 or #1.3, and a line with its sizes. Correct these, or "
            "give a plain table the extension .tsv.",
            0,
        )
    rows, samples, row_notes, column_notes = map(int, sizes)
    start, first = 3 + column_notes, 1 + row_notes
    grid.check_rows(2)
    if (len(grid) - start, grid.width - first) != (rows, samples) or 0 in (rows, samples):
        raise grid.error(
            f"It announces {rows:,} rows of {samples:,} samples, but has {len(grid) - start:,} of "
            f"{grid.width - first:,}. Fetch the file again, or correct this line.",
            1,
        )
    header = grid.top[2]
    candidates = range(first) if index is None else [grid.position(index, header, "index")]
    names = [grid.text(column, start).to_pylist() for column in candidates]
    counts = known.count(names)
    row_names = names[counts.index(max(counts))]
    if not any(counts):
        known.features_in_rows(grid.source, row_names, [])
    dropped = {grid.position(column, header, "drop") for column in drop}
    columns = [column for column in range(first, grid.width) if column not in dropped]
    return Layout(start, columns, row_names, [header[column] for column in columns], True)


def headerless_layout(
    grid: Grid, in_rows: bool, features: list[str] | None, samples: list[str] | None
) -> Layout:
    grid.check_rows(0)
    if features is None:
        raise grid.source.error("A file of bare numbers needs `features=` as well as `samples=`.")
    sizes = (len(grid), grid.width) if in_rows else (grid.width, len(grid))
    samples = numbered(sizes[1]) if samples is None else samples
    if (len(features), len(samples)) != sizes:
        raise grid.source.error(
            f"It has {len(grid):,} rows of {grid.width:,} cells, for {len(samples):,} samples and "
            f"{len(features):,} features. `features=` is for a file without names, with one sample "
            "per row unless `features_in='rows'`."
        )
    names = (features, samples) if in_rows else (samples, features)
    return Layout(0, list(range(grid.width)), *names, in_rows)


def numbered(count: int) -> list[str]:
    return list(map(str, range(count)))
