"""Tables with one edge per row."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kpnn2_pyg.arguments import optional, repeated, require
from kpnn2_pyg.errors import Kpnn2Error, ReadError, brief, preview
from kpnn2_pyg.files.attributes import typed
from kpnn2_pyg.files.grid import Grid, coded, flags, header_key, letters
from kpnn2_pyg.files.notes import left_out, with_notes
from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.files.tables import is_text, read_grid
from kpnn2_pyg.prior.edgelist.edges import ENDS
from kpnn2_pyg.prior.edgelist.mismatch import alike_names
from kpnn2_pyg.prior.edgelist.signs import SIGN
from kpnn2_pyg.prior.readers.membership import membership_header, read_membership
from kpnn2_pyg.prior.readers.recognition import DIRECTED_HEADERS, recognised_format
from kpnn2_pyg.prior.readers.result import edge_table
from kpnn2_pyg.prior.readers.sif import is_interaction
from kpnn2_pyg.prior.readers.sign_columns import find_signs

Column = str | int

_LABEL_SUFFIXES = ("_label", "_genesymbol")
_SKIP = " `skip_incomplete=True` leaves out all such rows."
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
        raise Kpnn2Error("Give both `source=` and `target=`, or neither.")
    file = Source(path)
    try:
        grid = read_grid(file, sep, sheet)
        if source is None and header is not False and (top := membership_header(grid)) is not None:
            return read_membership(grid, top)
        row, ends = _layout(grid, (source, target), optional(header, bool, "header"))
    except ReadError:
        if not is_text(file) or (found := recognised_format(file.read_text())) is None:
            raise
        reader = "read_" + found[1:].replace("gmx", "gmt")
        raise file.error(f"It is {found[1:].upper()}, not an edge list. Use {reader}.") from None
    start = grid.first_data_row(2) if row is None else row + 1
    grid.check_rows(start)
    names = None if row is None else _header(grid, row)
    first, second = (grid.position(end, names, what) for end, what in zip(ends, ENDS, strict=True))
    if first == second:
        raise Kpnn2Error("`source=` and `target=` are the same column. Name two different ones.")
    notes = []
    if require(skip_incomplete, bool, "skip_incomplete"):
        filled = (flags(pc.not_equal(grid.text(end, start), "")) for end in (first, second))
        complete = np.logical_and(*filled)
        notes = left_out(grid.lines[start:][~complete].tolist(), "the prior's incomplete lines")
        grid = grid.select(start, complete)
        grid.check_rows(start)
    sources, targets = (
        grid.names(first, start, "source", _SKIP),
        grid.names(second, start, "target", _SKIP),
    )
    if names is None and header is None and source is not None:
        _refuse_possible_header(grid, start, sources, targets)
    targets = coded(targets)
    if names is not None:
        _refuse_second_header(grid, start, sources, targets, names[first], names[second])

    others = {i: coded(grid.text(i, start)) for i in range(grid.width) if i not in (first, second)}
    labels: dict[str, str] = {}
    for end, nodes in ((first, sources), (second, targets)):
        wanted = [header_key(names[end]) + suffix for suffix in _LABEL_SUFFIXES] if names else []
        for i in [i for i in others if names and header_key(names[i]) in wanted][:1]:
            shown = others.pop(i).dictionary_decode().to_pylist()
            labels.update(
                pair
                for pair in zip(nodes.cast("string").to_pylist(), shown, strict=True)
                if pair[1]
            )
    signs = find_signs(grid, start, names, others, sign)
    attributes = _attributes(grid, names, typed(grid, start, others, decimal))
    if signs is not None:
        attributes[SIGN] = signs
    _check_targets(grid.source, targets.dictionary)
    edges = edge_table(grid.source, sources, targets, attributes, labels, grid.lines[start:])
    return with_notes(edges, grid.notes + notes)


def _check_targets(file: Source, names: Any) -> None:
    ids = filter(_REACTOME_ID.match, names.filter(pc.starts_with(names, "R-")).to_pylist())
    if len(species := sorted({name[2:5] for name in ids})) > 1:
        raise file.error(
            f"It has Reactome's pathways of several species ({preview(species)}). Read one with "
            "read_reactome and `species=`."
        )
    is_ascii = letters(names).min(initial=0) >= 0
    if is_ascii and len(pc.ascii_upper(names).unique()) == len(names):
        return
    if alike := alike_names(names.to_pylist()):
        warnings.warn(
            f"{file.name}: {preview(alike)} differ only in letter case, and are separate nodes. "
            "If they are one, spell them alike.",
            stacklevel=3,
        )


def _layout(grid: Grid, ends: tuple[Any, Any], header: bool | None) -> tuple[int | None, Any]:
    """The header's row, if there is one, and the columns of source and target."""
    first = grid.first_row(2)
    if grid.width < 2:
        raise grid.error(
            f"An edge needs two columns, but this row has one: {preview(grid.top[first])}. "
            "Separate them with commas or tabs, or name the separator with `sep=`.",
            first,
        )
    named = [end for end in ends if isinstance(end, str)]
    if header is not False:
        wanted: list[Any] = [named] if named else DIRECTED_HEADERS
        for row, cells in enumerate(grid.top):
            keys = set(map(header_key, cells))
            fitting = [pair for pair in wanted if keys.issuperset(map(header_key, pair))]
            if len(fitting) > 1 and ends[0] is None:
                raise grid.error(
                    f"The header allows both {brief(fitting[0])} and {brief(fitting[1])}. Choose "
                    "the columns with `source=` and `target=`.",
                    row,
                )
            if fitting:
                return row, fitting[0] if ends[0] is None else ends
    if ends[0] is not None:
        return first if header or (named and header is None) else None, ends
    if grid.width == 3 and {cells[-1].lower() for cells in grid.top[first:]} <= _DRUGCELL_KINDS:
        return None, (1, 0)
    if _has_interactions(grid, first):
        raise grid.error(
            f"No header says which way data flows, and the first row is {preview(grid.top[first])}"
            ". If the middle column holds kinds of interaction, give the file the extension .sif, "
            "or pass `source=0` with `target=2`.",
            first,
        )
    raise grid.error(
        f"No header says which way data flows; the first row is {preview(grid.top[first])}. Name "
        "the columns 'source' and 'target', or choose them by name or number: `source=0` with "
        "`target=1` if genes come first, `source=1` with `target=0` if parents do. If a row is not "
        "one edge, give the file its own extension, such as .gmt, .gmx or .sif.",
        first,
    )


def _has_interactions(grid: Grid, first: int) -> bool:
    return all(len(cells) > 2 and is_interaction(cells[1]) for cells in grid.top[first:])


def _header(grid: Grid, row: int) -> list[str]:
    names = grid.header(row)
    if len(grid.top[row]) != grid.width:
        numbers = grid.text(0, row + 1)
        if len(names) != grid.width or not flags(pc.ascii_is_decimal(numbers)).all():
            raise grid.error(
                f"The header has {len(grid.top[row])} names, but the rows have {grid.width} cells. "
                "Name every column.",
                row,
            )
    return names


def _refuse_possible_header(grid: Grid, start: int, sources: Any, targets: Any) -> None:
    """A first row whose names occur nowhere else may be a header."""
    pair = sources[0].as_py(), targets[0].as_py()
    if len(sources) > 1 and all(
        pc.index(column[1:], name).as_py() < 0 for column in (sources, targets) for name in pair
    ):
        raise grid.error(
            f"{brief(pair)} could be a header or an edge. Say which with `header=True` or "
            "`header=False`.",
            start,
        )


def _refuse_second_header(grid: Grid, start: int, sources: Any, targets: Any, *names: str) -> None:
    if pc.index(targets.dictionary, names[1]).as_py() < 0:
        return
    again = flags(pc.and_(pc.equal(sources, names[0]), pc.equal(targets, names[1])))
    if again.any():
        raise grid.error("The header is repeated here. Delete this row.", start + again.argmax())


def _attributes(grid: Grid, names: list[str] | None, others: dict[int, Any]) -> dict[str, Any]:
    """The other columns by name. A first column without one holds row numbers."""
    found = {}
    for column, values in others.items():
        name = names[column] if names else ""
        if name or not (names and column == 0):
            key = header_key(name)
            name = SIGN if key == SIGN else f"edge_{key}" if key in ENDS else name
            found[column] = name or f"column_{column}", values
    if twice := repeated(name for name, _ in found.values()):
        raise grid.source.error(f"Several columns are named {preview(twice)}. Keep one.")
    return dict(found.values())
