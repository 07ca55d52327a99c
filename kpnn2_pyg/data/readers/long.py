"""Tables with a row per feature and sample, which must not pass for a matrix."""

import re
from collections.abc import Collection, Iterable

from kpnn2_pyg.data.readers.header import heads_names
from kpnn2_pyg.errors import brief
from kpnn2_pyg.files.grid import Grid, header_key

_SAMPLE = r"(tumou?r_?)?(sample|patient|subject|participant|donor|specimen|case|run|cell_?line)"
_NAMES_SAMPLES = re.compile(rf"{_SAMPLE}(?P<announced>_?(id|name|barcode))?")
# The share of all pairs of a feature and a sample that a long table is taken to list at least.
_FILLED = 0.75


def refuse_long_table(
    grid: Grid,
    row: int,
    header: list[str],
    columns: Iterable[int],
    texts: Collection[int],
    features: list[str],
) -> None:
    """Refuse a table in which one of these columns says which sample a row belongs to."""
    start, distinct = row + 1, len(set(features))
    for column in columns:
        title = _NAMES_SAMPLES.fullmatch(header_key(header[column]))
        may_name = column in texts or title or heads_names(header[column])
        if (title and (title["announced"] or column in texts)) or (
            may_name and _crosses(grid, start, column, features, distinct)
        ):
            raise grid.error(
                f"Its column {brief(header[column])} names a sample in each row, as in a long "
                "table or a list of mutations. Reshape it to a row per feature and a column per "
                "sample (R: pivot_wider; pandas: pivot). If that column does not name samples, "
                f"leave it out with `drop={column}`.",
                row,
            )


def _crosses(grid: Grid, start: int, column: int, features: list[str], distinct: int) -> bool:
    """Whether the features recur, each once with nearly every value of this column."""
    if distinct < 2 or len(features) < 2 * _FILLED * distinct:
        return False
    cells = grid.text(column, start)
    if len(features) < _FILLED * distinct * len(cells.unique()):
        return False
    # Replicates, or several assays of one protein, repeat a few pairs.
    return len(set(zip(features, cells.to_pylist(), strict=True))) > _FILLED * len(features)
