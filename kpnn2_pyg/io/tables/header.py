"""Finding the header of a table of measurements."""

import re

import numpy as np

from kpnn2_pyg.errors import advice, preview
from kpnn2_pyg.io.tables.options import PriorNames
from kpnn2_pyg.io.text.grid import Grid, header_key
from kpnn2_pyg.io.text.numbers import is_word

_WORDS = (
    "samples?|genes?|cells?|proteins?|features?|patients?|subject|donor|model|probe|locus|barcode|"
    "accession|hugo|entrez|ensembl|ids?|names?|symbols?|ref|row|index"
)
_ABOVE_NAMES = re.compile(rf"(({_WORDS})_?)*|x|unnamed:_\d+")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")
_TITLE_ROWS = 8


def heads_names(name: str) -> bool:
    """Whether this is what headers have above IDs: a blank, ``Gene ID``, ``sample``."""
    return len(name) < 40 and bool(_ABOVE_NAMES.fullmatch(header_key(name)))


def announces_names(name: str, known: PriorNames) -> bool:
    """As `heads_names`, unless the prior has a node of this name."""
    return heads_names(name) and name not in known.names


def below_header(grid: Grid, known: PriorNames) -> Grid:
    """The rows of measurements, with one title per column."""
    row = _header_row(grid, known)
    cells, rows = grid.top[row], grid.below(row)
    names_first = announces_names(cells[0], known)
    if len(rows.titles) != grid.width or (
        (cells != rows.titles and names_first and not is_word(rows.cells(1)[0].as_py()))
        or (row in grid.cut_short and not names_first)
    ):
        raise rows.error(
            f"The header has {len(cells):,} names, fewer or more than the rows have cells. Name "
            "every column."
        )
    if _is_data(rows.titles, known):
        raise rows.error(
            f"The first row holds numbers ({preview(cells)}), not names. Add a header that starts "
            "with 'id', or name the axes of a bare matrix with "
            + advice("`features=` and `samples=`.")
        )
    return rows


def _header_row(grid: Grid, known: PriorNames) -> int:
    """The first full row, unless a neighbour is plainly the header."""
    top, after_gap = grid.top, np.diff(grid.lines[: len(grid.top)], prepend=0) > 1
    filled = max(sum(map(bool, cells)) for cells in top if len(cells) <= grid.width)
    row = grid.first_row(max(min(2, grid.width), filled - 1))
    if grid.width == 2 and row and top[row - 1][0] == "":
        return row - 1
    if _is_data(top[row], known):
        is_below_header = row and not after_gap[row] and sum(map(bool, top[row - 1])) > 1
        return row - 1 if is_below_header else row
    for later, cells in enumerate(top[row + 1 : row + _TITLE_ROWS], row + 1):
        if _numbers(cells, known):
            break
        below_title = after_gap[later] and sum(map(bool, top[row])) < sum(map(bool, cells))
        features = len(known.names.intersection(cells[1:]))
        names_features = known.names.isdisjoint(top[row]) and (features > 1 or len(cells) == 2)
        if (below_title or (features and names_features)) and 2 * len(set(cells)) > len(cells) + 1:
            return later
    return row


def _numbers(cells: list[str], known: PriorNames) -> int:
    return sum(1 for cell in cells[1:] if _NUMBER.fullmatch(cell) and cell not in known.names)


def _is_data(cells: list[str], known: PriorNames) -> bool:
    """Whether a row is half numbers, and does not start as a header does."""
    return not announces_names(cells[0], known) and 2 * _numbers(cells, known) >= len(cells) - 1 > 0
