"""A matrix of 0 and 1 that says which gene is in which set."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import brief, preview
from kpnn2_pyg.io.priors.recognition import names_direction
from kpnn2_pyg.io.priors.result import edge_table
from kpnn2_pyg.io.text.cells import are_in
from kpnn2_pyg.io.text.grid import Grid, header_key

_YES = ["1", "1.0", "1,0", "TRUE", "True", "true"]
_MARKS = {*_YES, "", "0", "0.0", "0,0", "FALSE", "False", "false"}
_MARK_CELLS = pa.array(sorted(_MARKS))
_MOSTLY = 0.55
_SUFFIX = r"s?(_?(id|name|symbol)s?)?"
_MEMBERS = re.compile(rf"(gene|protein|feature|symbol|hugo|source|child|member){_SUFFIX}")
_SETS = re.compile(rf"(pathway|(gene_?)?set|term|module|signature|target|parent){_SUFFIX}")


def membership_header(grid: Grid) -> int | None:
    """The header's row, if names stand above several columns that mostly hold 0 and 1."""
    row = grid.first_row(max(2, grid.width - 1))
    header, rows = grid.header(row), grid.top[row + 1 :]
    if len(header) != grid.width or grid.width < 3 or not _MARKS.isdisjoint(header[1:]):
        return None
    if any(map(names_direction, grid.top[: row + 1])):
        return None
    # Names fill one column. An edge list has two of them.
    marks = sum(cell in _MARKS for cells in rows for cell in cells)
    return row if marks > len(rows) * max(1, _MOSTLY * grid.width) else None


def read_membership(grid: Grid) -> pd.DataFrame:
    """An edge for each 1. The first cell says whether the rows are the members or the sets."""
    header, cells = grid.titles, list(map(grid.cells, range(1, grid.width)))
    fault = (
        "{} under {} does not fit a matrix of 0 and 1, which has names only in its first row and "
        "column. Correct it. If each row is one edge, name its columns with `source=` and "
        "`target=`."
    )
    for title, column in zip(header[1:], cells, strict=True):
        grid.refuse(column, ~are_in(column, _MARK_CELLS), fault, brief(title))
    corner = header_key(header[0])
    if not (_MEMBERS.fullmatch(corner) or _SETS.fullmatch(corner)):
        raise grid.error(
            "This matrix of 0 and 1 does not say which way data flows. Write 'gene' in its first "
            "cell if the rows are the members, or 'pathway' if they are the sets."
        )
    if twice := repeated(header[1:]):
        raise grid.error(f"Several columns are named {preview(twice)}. Keep one.")
    names, yes = grid.names(0, "name"), pa.array(_YES)
    columns, rows = np.nonzero([are_in(column, yes) for column in cells])
    ends = names.take(rows), pa.array(header[1:]).take(columns)
    return edge_table(grid.source, *(ends if _MEMBERS.fullmatch(corner) else ends[::-1]))
