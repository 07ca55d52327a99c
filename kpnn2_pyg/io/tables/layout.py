"""Where the names and the numbers are in a table of measurements."""

from dataclasses import dataclass, field, replace

from kpnn2_pyg.errors import ReadError, advice, brief, preview
from kpnn2_pyg.io.notes import left_out
from kpnn2_pyg.io.tables.annotations import sample_columns
from kpnn2_pyg.io.tables.header import announces_names, below_header
from kpnn2_pyg.io.tables.long import sample_column, value_column
from kpnn2_pyg.io.tables.options import PriorNames, TableOptions
from kpnn2_pyg.io.tables.redundancy import is_total
from kpnn2_pyg.io.text.grid import Grid, header_key
from kpnn2_pyg.io.text.numbers import holds_text, is_word, merging_names

_KEEP = advice(" If one holds a sample's numbers, name it with `keep=`.")


@dataclass(frozen=True)
class Layout:
    """The numbers are in these ``columns`` of ``grid``, whose titles name them."""

    grid: Grid
    columns: list[int]
    row_names: list[str]
    features_in_rows: bool
    notes: list[str] = field(default_factory=list)
    # In a long table, the sample of each row.
    row_samples: list[str] | None = None


def named_layout(grid: Grid, options: TableOptions) -> Layout:
    """A header names the columns, and mostly one column names the rows."""
    grid, known = below_header(grid, options.known), options.known
    titles = grid.titles
    dropped = {grid.position(column, "drop") for column in options.drop}
    about = (name for name in options.annotations if header_key(name) in map(header_key, titles))
    aside = {grid.position(name, "annotations") for name in about}
    # One that tells all rows apart may also name them.
    dropped.update(column for column in aside if grid.count_distinct(column) < len(grid))
    columns = [column for column in range(grid.width) if column not in dropped]
    texts = {column for column in columns if holds_text(grid, column)}
    ids = {c for c in columns if titles[c] and announces_names(titles[c], known)}
    if options.index is None:
        index = _name_column(grid, columns, texts, ids, known)
    else:
        index = grid.position(options.index, "index")
    names = numbered(len(grid)) if index is None else grid.texts(index)
    in_rows = options.features_in == "rows"
    if options.features_in is None:
        others = [title for column, title in enumerate(titles) if column != index]
        in_rows = known.features_in_rows(grid.source, [] if index is None else names, others)

    columns = [column for column in columns if column != index and column not in aside]
    if in_rows:
        numeric = [column for column in columns if column not in texts]
        if (owner := sample_column(grid, columns, texts, names)) is not None:
            return _long_layout(grid, [c for c in numeric if c != owner], owner, names)
        kept = {column for column in numeric if titles[column] in options.keep}
        unused = set(columns).difference(sample_columns(grid, numeric, index or 0, kept))
    else:
        if index is not None:
            grid.names(index, "sample's name")
        # A feature of the prior is never taken for a note: reading it names the faulty cell.
        unused = ids.union(column for column in texts if titles[column] not in known.names)
        unused.update([0] if announces_names(titles[0], known) else [])
    shown = [titles[column] for column in columns if column in unused and titles[column]]
    what = f"columns that describe the {'features' if in_rows else 'samples'}"
    columns = [c for c in columns if c not in unused and (titles[c] or any(grid.texts(c)))]
    _check(grid, columns, names[-1], in_rows)
    return Layout(grid, columns, names, in_rows, left_out(shown, what, _KEEP if in_rows else ""))


def _long_layout(grid: Grid, numeric: list[int], owner: int, features: list[str]) -> Layout:
    value = value_column(grid, numeric, owner, features)
    samples = grid.names(owner, "sample's name").to_pylist()
    if is_total(samples[-1]) and not features[-1]:
        raise _not_a_measurement(grid, samples[-1])
    note = (
        f"Each row was read as one value, {brief(grid.titles[value])}, of the sample in "
        f"{brief(grid.titles[owner])}."
    )
    return Layout(grid, [value], features, True, [note], samples)


def _name_column(
    grid: Grid, columns: list[int], texts: set[int], ids: set[int], known: PriorNames
) -> int | None:
    """The column with most of the prior's names; or else the first that tells rows apart."""
    worded = {c for row in grid.top for c, cell in enumerate(row) if cell >= "A" and is_word(cell)}
    # A column with numbers among its names must be the first, or be announced, or match the prior.
    mixed = {c for c in {0, *worded}.intersection(columns) if grid.titles[c] not in known.names}
    sure, names = texts | ids, {}
    for column in sorted(sure | mixed):
        cells = grid.texts(column)
        if (
            column in sure
            or (column == 0 and (0 in worded or _are_numeric_ids(grid.titles[0], cells, known)))
            or (column in worded and len(known.names.intersection(cells)) > 1)
        ):
            names[column] = cells
    matches = dict(zip(names, known.count(list(names.values())), strict=True))

    def merit(column: int) -> tuple[int, bool, bool]:
        return matches[column], len(set(names[column])) == len(grid), column in sure

    return max(names, key=merit, default=None)


def _are_numeric_ids(title: str, cells: list[str], known: PriorNames) -> bool:
    """Whether numbers in the first column name the rows: its title is not like a feature's."""
    if title and (title.isupper() or known.count([[title]])[0] or len(set(cells)) < len(cells)):
        return False
    return not title or all(map(str.isdigit, cells)) or merging_names(cells) is not None


def _check(grid: Grid, columns: list[int], last_name: str, in_rows: bool) -> None:
    if not columns:
        raise grid.error(
            f"No column holds numbers below the header {preview(grid.titles)}. "
            + advice("If the cells are not split, name the separator with `sep=`.")
        )
    if unnamed := [column + 1 for column in columns if not grid.titles[column]]:
        raise grid.error(
            f"Column {preview(unnamed)} has no name. Give the table one header row that names "
            "every column."
        )
    is_footnote = " " in last_name and not any(grid.cells(c)[-1].as_py() for c in columns)
    if is_footnote or (is_total(last_name) and not in_rows):
        raise _not_a_measurement(grid, last_name)


def _not_a_measurement(grid: Grid, name: str) -> ReadError:
    return grid.error(f"{brief(name)} is not a measurement. Delete this row.", -1)


def gct_layout(grid: Grid, options: TableOptions) -> Layout:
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
    titles = grid.from_row(2).top[0]
    if (len(grid) - start, grid.width - first) != (rows, samples) or 0 in (rows, samples):
        raise grid.error(
            f"It announces {rows:,} rows of {samples:,} samples, but has {len(grid) - start:,} of "
            f"{grid.width - first:,}. Fetch the file again, or correct this line.",
            1,
        )
    grid, known = replace(grid.from_row(start), titles=titles), options.known
    choices = range(first) if options.index is None else [grid.position(options.index, "index")]
    names = known.best(list(map(grid.texts, choices)))
    known.features_in_rows(grid.source, names, [])  # refuses names that the prior lacks
    dropped = {grid.position(column, "drop") for column in options.drop}
    return Layout(grid, [c for c in range(first, grid.width) if c not in dropped], names, True)


def headerless_layout(grid: Grid, options: TableOptions) -> Layout:
    grid, features, in_rows = grid.from_row(0), options.features, options.features_in == "rows"
    if features is None:
        fault = advice("A file of bare numbers needs `features=` as well as `samples=`.")
        raise grid.source.error(fault)
    sizes = (len(grid), grid.width) if in_rows else (grid.width, len(grid))
    samples = numbered(sizes[1]) if options.samples is None else options.samples
    if (len(features), len(samples)) != sizes:
        raise grid.source.error(
            f"It has {len(grid):,} rows of {grid.width:,} cells, for {len(samples):,} samples and "
            + advice("{:,} features. `features=` is for a file without names, ", len(features))
            + advice("with one sample per row unless `features_in='rows'`.")
        )
    names, titles = (features, samples) if in_rows else (samples, features)
    return Layout(replace(grid, titles=titles), list(range(grid.width)), names, in_rows)


def numbered(count: int) -> list[str]:
    return list(map(str, range(count)))
