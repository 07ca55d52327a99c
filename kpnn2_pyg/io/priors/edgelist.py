"""Tables with one edge per row."""

import re
import warnings
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from kpnn2_pyg.arguments import optional, repeated, require
from kpnn2_pyg.errors import Kpnn2Error, ReadError, advice, brief, preview
from kpnn2_pyg.io.notes import left_out, with_notes
from kpnn2_pyg.io.priors.membership import membership_header, read_membership
from kpnn2_pyg.io.priors.recognition import DIRECTED_HEADERS, recognised_format
from kpnn2_pyg.io.priors.result import edge_table
from kpnn2_pyg.io.priors.sif import is_interaction
from kpnn2_pyg.io.priors.sign_columns import find_signs
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.text.attributes import typed_columns
from kpnn2_pyg.io.text.cells import Cells, are_empty, as_mask, coded, raw_bytes, start_with
from kpnn2_pyg.io.text.formats import is_text, read_grid
from kpnn2_pyg.io.text.grid import Column, Grid, header_key
from kpnn2_pyg.prior.edgelist.edges import ENDS
from kpnn2_pyg.prior.edgelist.mismatch import alike_names
from kpnn2_pyg.prior.edgelist.signs import SIGN

_LABEL_SUFFIXES = ("_label", "_genesymbol")
_SKIP = advice(" `skip_incomplete=True` leaves out all such rows.")
_REACTOME_ID = re.compile(r"R-(?!ALL|NUL)[A-Z]{3}-\d")
_DRUGCELL_KINDS = {"default", "gene"}


def read_edgelist(
    path: FilePath,
    source: Column | None = None,
    target: Column | None = None,
    *,
    sign: Column | Sequence[Column] | bool | None = None,
    skip_incomplete: bool = False,
    header: bool | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    sheet: str | int | None = None,
) -> pd.DataFrame:
    r"""Read a table of edges: CSV, TSV, Excel or Parquet, compressed or not.

    A matrix of 0 and 1, with ``gene`` or ``pathway`` in its first cell, gives an edge for each 1.

    Parameters
    ----------
    path
        The file, which may be compressed.
    source, target
        The columns that data flows from and to, by name or by number from 0. Not needed if the
        header says so, nor for DrugCell's format. For another parent-first file: ``1, 0``.
    sign
        A column of signs or of signed numbers, or a pair of 0/1 columns (activating,
        inhibiting), which becomes the column ``sign``. Usual ones are found; False turns that off.
    skip_incomplete
        Leave out rows that lack a source or a target, as BioMart writes them.
    header
        Whether the first row names the columns, if they are given by number.
    decimal, sep, sheet
        The decimal mark, the separator and the sheet, where the file leaves a doubt.

    Returns
    -------
    DataFrame
        ``source``, ``target`` and the other columns, with repeated edges merged.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("edges.csv").write_text("pathway,gene\nApoptosis,TP53\n")
    >>> kp.read_edgelist("edges.csv").to_numpy().tolist()
    [['TP53', 'Apoptosis']]
    """
    if (source is None) != (target is None):
        raise Kpnn2Error(advice("Give both `source=` and `target=`, or neither."))
    file = Source(path)
    given = () if source is None or target is None else (source, target)
    try:
        grid = read_grid(file, sep, sheet)
        if source is None and header is not False and (top := membership_header(grid)) is not None:
            return read_membership(grid.below(top))
        row, ends = _layout(grid, given, optional(header, bool, "header"))
    except ReadError:
        if not is_text(file) or (found := recognised_format(file.read_text())) is None:
            raise
        reader = "read_" + found[1:].replace("gmx", "gmt")
        raise file.error(f"It is {found[1:].upper()}, not an edge list. Use {reader}.") from None
    grid = _edge_rows(grid, row)
    first, second = (grid.position(end, what) for end, what in zip(ends, ENDS, strict=True))
    if first == second:
        fault = advice("`source=` and `target=` are the same column. Name two different ones.")
        raise Kpnn2Error(fault)
    notes = grid.notes
    if require(skip_incomplete, bool, "skip_incomplete"):
        incomplete = are_empty(grid.cells(first)) | are_empty(grid.cells(second))
        notes += left_out(grid.lines[incomplete].tolist(), "the prior's incomplete lines")
        grid = grid.select(~incomplete)
    sources, targets = grid.names(first, "source", _SKIP), grid.names(second, "target", _SKIP)
    if row is None and header is None and given:
        _refuse_possible_header(grid, sources, targets)
    targets = coded(targets)
    if grid.titles and pc.index(targets.dictionary, grid.titles[second]).as_py() >= 0:
        same = pc.equal(sources, grid.titles[first]), pc.equal(targets, grid.titles[second])
        if (again := as_mask(pc.and_(*same))).any():
            raise grid.error("The header is repeated here. Delete this row.", again.argmax())

    others = {i: coded(grid.cells(i)) for i in range(grid.width) if i not in (first, second)}
    labels: dict[str, str] = {}
    for end in (first, second) if grid.titles else ():
        wanted = [header_key(grid.titles[end]) + suffix for suffix in _LABEL_SUFFIXES]
        for column in [i for i in others if header_key(grid.titles[i]) in wanted][:1]:
            pairs = zip(grid.texts(end), grid.texts(column), strict=True)
            labels.update(pair for pair in pairs if pair[1])
            del others[column]
    signs = find_signs(grid, others, sign)
    attributes = _attributes(grid, typed_columns(grid, others, decimal))
    if signs is not None:
        attributes[SIGN] = signs
    _check_targets(file, targets.dictionary)
    return with_notes(edge_table(file, sources, targets, attributes, labels, grid.lines), notes)


def _check_targets(file: Source, names: pa.Array) -> None:
    ids = filter(_REACTOME_ID.match, names.filter(start_with(names, "R-")).to_pylist())
    if len(species := sorted({name[2:5] for name in ids})) > 1:
        raise file.error(
            f"It has Reactome's pathways of several species ({preview(species)}). "
            + advice("Read one with read_reactome and `species=`.")
        )
    is_ascii = raw_bytes(names).min(initial=0) >= 0
    if is_ascii and len(pc.ascii_upper(names).unique()) == len(names):
        return
    if alike := alike_names(names.to_pylist()):
        warnings.warn(
            f"{file.name}: {preview(alike)} differ only in letter case, and are separate nodes. "
            "If they are one, spell them alike.",
            stacklevel=3,
        )


def _layout(
    grid: Grid, ends: Sequence[Column], header: bool | None
) -> tuple[int | None, Sequence[Column]]:
    """The header's row, if there is one, and the columns of source and target."""
    first = grid.first_row(2)
    rows, shown = grid.top[first:], preview(grid.top[first])
    if grid.width < 2:
        fault = (
            "An edge needs two columns, but this row has one: {}. Separate them with commas or "
            "tabs, or name the separator with `sep=`."
        )
        raise grid.error(advice(fault, shown), first)
    named = [end for end in ends if isinstance(end, str)]
    wanted: Sequence[Sequence[str]] = [named] if named else DIRECTED_HEADERS
    for row, cells in enumerate([] if header is False else grid.top):
        keys = set(map(header_key, cells))
        fitting = [pair for pair in wanted if keys.issuperset(map(header_key, pair))]
        if len(fitting) > 1 and not ends:
            both = f"The header allows both {brief(fitting[0])} and {brief(fitting[1])}. "
            raise grid.error(both + advice("Choose the columns with `source=` and `target=`."), row)
        if fitting:
            return row, ends or fitting[0]
    if ends:
        return first if header or (named and header is None) else None, ends
    if grid.width == 3 and {cells[-1].lower() for cells in rows} <= _DRUGCELL_KINDS:
        return None, (1, 0)
    if all(len(cells) > 2 and is_interaction(cells[1]) for cells in rows):
        fault = (
            "No header says which way data flows, and the first row is {}. If the middle column "
            "holds kinds of interaction, give the file the extension .sif, or pass `source=0` "
            "with `target=2`."
        )
    else:
        fault = (
            "No header says which way data flows; the first row is {}. Name the columns 'source' "
            "and 'target', or choose them by name or number: `source=0` with `target=1` if genes "
            "come first, `source=1` with `target=0` if parents do. If a row is not one edge, give "
            "the file its own extension, such as .gmt, .gmx or .sif."
        )
    raise grid.error(advice(fault, shown), first)


def _edge_rows(grid: Grid, row: int | None) -> Grid:
    """What is below the header, which may lack a name only above R's row numbers."""
    rows = grid.below(row)
    if row is None or len(grid.top[row]) == grid.width:
        return rows
    if len(rows.titles) != grid.width or not as_mask(pc.ascii_is_decimal(rows.cells(0))).all():
        raise rows.error(
            f"The header has {len(grid.top[row])} names, but the rows have {grid.width} cells. "
            "Name every column."
        )
    return rows


def _refuse_possible_header(grid: Grid, *ends: Cells) -> None:
    """A first row whose names occur nowhere else may be a header."""
    pair = tuple(cells[0].as_py() for cells in ends)
    if len(grid) > 1 and all(pc.index(cells[1:], n).as_py() < 0 for cells in ends for n in pair):
        fix = advice("Say which with `header=True` or `header=False`.")
        raise grid.error(f"{brief(pair)} could be a header or an edge. " + fix, 0)


def _attributes(grid: Grid, others: dict[int, ArrayLike]) -> dict[str, ArrayLike]:
    """The other columns by name. A first column without one holds row numbers."""
    found = []
    for column, values in others.items():
        name = grid.titles[column] if grid.titles else ""
        if name or not (grid.titles and column == 0):
            key = header_key(name)
            name = SIGN if key == SIGN else f"edge_{key}" if key in ENDS else name
            found.append((name or f"column_{column}", values))
    if twice := repeated(name for name, _ in found):
        raise grid.source.error(f"Several columns are named {preview(twice)}. Keep one.")
    return dict(found)
