"""Where the names and the numbers are in a table of measurements."""

import re
from dataclasses import dataclass
from typing import Any

from kpnn2_pyg.data.readers.orientation import Known
from kpnn2_pyg.errors import brief, preview
from kpnn2_pyg.files.grid import Grid, header_key
from kpnn2_pyg.files.numbers import holds_text

_CORNER = re.compile(r"((sample|gene|cell|protein|feature|patient)s?_?)?(id|name|symbol)?")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?")
_TOTALS = ("total", "totals", "sum", "grand_total")
# What featureCounts and cBioPortal put between a gene's name and its numbers.
_ABOUT_GENES = {"chr", "start", "end", "strand", "length", "entrez_gene_id"}


@dataclass(frozen=True)
class Layout:
    """The numbers are in ``columns``, from row ``start`` on."""

    start: int
    columns: list[int]
    row_names: list[str]
    column_names: list[str]
    features_in_rows: bool


def named_layout(
    grid: Grid, known: Known, features_in: str | None, index: Any, drop: list[Any]
) -> Layout:
    """A header names the columns, and mostly one column names the rows."""
    row, header = _header(grid, known)
    start = row + 1
    dropped = {grid.position(column, header, "drop") for column in drop}
    columns = [column for column in range(grid.width) if column not in dropped]
    texts = [column for column in columns if holds_text(grid, column, start)]
    if index is None:
        numbered = 0 in columns and 0 not in texts and _may_name_rows(grid, start, header, known)
        candidates = [0] * numbered + texts
    else:
        candidates = [grid.position(index, header, "index")]
    names = {column: grid.text(column, start).to_pylist() for column in candidates}
    matches = dict(zip(names, known.count(list(names.values())), strict=True))
    # Unnamed row numbers give way to names.
    namer = max(
        names,
        key=lambda c: (
            matches[c],
            len(set(names[c])) == len(names[c]),
            c in texts or header[c] != "",
        ),
        default=None,
    )
    columns = [column for column in columns if column not in names]
    row_names = _numbered(len(grid) - start) if namer is None else names[namer]
    if features_in is None:
        rows = [] if namer is None else row_names
        others = [header[column] for column in range(grid.width) if column != namer]
        in_rows = known.features_in_rows(grid.source, rows, others)
    else:
        in_rows = features_in == "rows"

    if in_rows:
        columns = [c for c in columns if header_key(header[c]) not in _ABOUT_GENES]
    else:
        # A feature of the prior is never taken for a note: reading it names the faulty cell.
        columns += [c for c in texts if c != namer and header[c] in known.names]
        if namer is not None:
            grid.names(namer, start, "sample's name")
    columns = [c for c in columns if c not in texts or header[c] in known.names]
    columns = [c for c in columns if header[c] or any(grid.text(c, start).unique().to_pylist())]
    _check(grid, row, header, columns, row_names)
    return Layout(start, columns, row_names, [header[column] for column in columns], in_rows)


def _header(grid: Grid, known: Known) -> tuple[int, list[str]]:
    """The first row that names the columns; one below it that names more features wins."""
    filled = max(sum(map(bool, cells)) for cells in grid.top if len(cells) <= grid.width)
    row = grid.first_row(max(min(2, grid.width), filled - 1))
    below = grid.top[row + 1 : row + 8]
    for later, cells in enumerate(below, row + 1):
        words = sum(cell[:1].isalpha() and cell.upper() not in ("NA", "NAN") for cell in cells[1:])
        named = len(known.names.intersection(cells[1:]))
        titled = len(grid.top[row]) < len(cells) and grid.lines[later] > grid.lines[later - 1] + 1
        if 2 * words >= len(cells) and (
            titled or (named and known.names.isdisjoint(grid.top[row]))
        ):
            row = later
            break
    grid.check_rows(row + 1)
    cells, header = grid.top[row], grid.header(row)
    if len(header) != grid.width or (cells != header and _CORNER.fullmatch(header_key(cells[0]))):
        raise grid.error(
            f"The header has {len(cells):,} names, but the rows have {grid.width:,} cells. Name "
            "every column.",
            row,
        )
    numbers = [cell for cell in header[1:] if cell.isdigit() or _FRACTION.fullmatch(cell)]
    if (
        2 * len(numbers) >= len(header)
        and (len(set(numbers)) < len(numbers) or any(map(_FRACTION.fullmatch, numbers)))
        and known.names.isdisjoint(numbers)
        and header[0]
        and not _CORNER.fullmatch(header_key(header[0]))
    ):
        raise grid.error(
            f"The first row holds numbers ({preview(cells)}), not names. Add a header, or name "
            "the axes of a bare matrix with `features=` and `samples=`.",
            row,
        )
    return row, header


def _may_name_rows(grid: Grid, start: int, header: list[str], known: Known) -> bool:
    """Whether a first column of numbers is one of IDs, not a feature."""
    if _CORNER.fullmatch(header_key(header[0])) and header[0] not in known.names:
        return True
    cells = grid.text(0, start).to_pylist()
    distinct = len(set(cells)) == len(cells) and all(map(str.isdigit, cells))
    return header[0] not in known.names and (distinct or any(c[:1].isalpha() for c in cells))


def _check(grid: Grid, row: int, header: list[str], columns: list[int], names: list[str]) -> None:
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
    if header_key(names[-1]) in _TOTALS:
        raise grid.error(f"{brief(names[-1])} is not a measurement. Delete this row.", -1)


def gct_layout(grid: Grid, known: Known, index: Any) -> Layout:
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
    return Layout(start, list(range(first, grid.width)), row_names, header[first:], True)


def headerless_layout(
    grid: Grid, in_rows: bool, features: list[str] | None, samples: list[str] | None
) -> Layout:
    grid.check_rows(0)
    if features is None:
        raise grid.source.error("A file of bare numbers needs `features=` as well as `samples=`.")
    sizes = (len(grid), grid.width) if in_rows else (grid.width, len(grid))
    samples = _numbered(sizes[1]) if samples is None else samples
    if (len(features), len(samples)) != sizes:
        raise grid.source.error(
            f"It has {len(grid):,} rows of {grid.width:,} cells, for {len(samples):,} samples and "
            f"{len(features):,} features. `features=` is for a file without names, with one sample "
            "per row unless `features_in='rows'`."
        )
    names = (features, samples) if in_rows else (samples, features)
    return Layout(0, list(range(grid.width)), *names, in_rows)


def _numbered(count: int) -> list[str]:
    return list(map(str, range(count)))
