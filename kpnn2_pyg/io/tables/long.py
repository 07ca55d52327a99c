"""Tables with a row per feature and sample."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.errors import brief, preview
from kpnn2_pyg.io.tables.annotations import is_annotation
from kpnn2_pyg.io.tables.header import heads_names
from kpnn2_pyg.io.text.grid import Grid, header_key

_SAMPLE = r"(tumou?r_?)?(sample|patient|subject|participant|donor|specimen|case|run|cell_?line)"
_NAMES_SAMPLES = re.compile(rf"{_SAMPLE}(?P<announced>_?(id|name|barcode))?")
_VALUE = re.compile(r"value|npx|expression|abundance|intensity|quantity|counts?")
# The share of all pairs of a feature and a sample that a long table is taken to list at least.
_FILLED = 0.75


def sample_column(
    grid: Grid,
    row: int,
    header: list[str],
    columns: list[int],
    texts: Collection[int],
    features: list[str],
) -> int | None:
    """The column that says which sample a row belongs to, if there is one."""
    start, distinct = row + 1, len(set(features))
    titled, crossing = [], []
    for column in columns:
        title = _NAMES_SAMPLES.fullmatch(header_key(header[column]))
        may_name = column in texts or title or heads_names(header[column])
        crosses = may_name and _crosses(grid, start, column, features, distinct)
        if title and (title["announced"] or column in texts or crosses):
            titled.append(column)
        elif crosses:
            crossing.append(column)
    # A patient may have several samples.
    found = titled or crossing
    values = [header[c] for c in columns if _VALUE.fullmatch(header_key(header[c]))]
    if values and not found and len(columns) > 1 and len(features) >= 2 * _FILLED * distinct:
        raise grid.error(
            f"Its features recur, with a column {brief(values[0])}, as in a table with a row per "
            "feature and sample. Name the column of the samples 'sample_id'; if there is only one "
            "sample, leave out the other columns with `drop=`.",
            row,
        )
    return max(found, key=lambda column: len(grid.text(column, start).unique()), default=None)


def _crosses(grid: Grid, start: int, column: int, features: list[str], distinct: int) -> bool:
    """Whether the features recur, each once with nearly every value of this column."""
    if distinct < 2 or len(features) < 2 * _FILLED * distinct:
        return False
    cells = grid.text(column, start)
    if len(features) < _FILLED * distinct * len(cells.unique()):
        return False
    # Replicates, or several assays of one protein, repeat a few pairs.
    return len(set(zip(features, cells.to_pylist(), strict=True))) > _FILLED * len(features)


def value_column(
    grid: Grid, row: int, header: list[str], columns: list[int], namer: int, features: list[str]
) -> int:
    """The one of these columns of numbers that describes neither the feature nor the sample."""
    samples = grid.text(namer, row + 1).to_pylist()

    def describes(column: int, names: list[str]) -> bool:
        pairs = set(zip(names, grid.text(column, row + 1).to_pylist(), strict=True))
        return len(pairs) == len(set(names)) < len(names)

    found = [c for c in columns if not is_annotation(header[c])]
    found = [c for c in found if not (describes(c, features) or describes(c, samples))]
    if len(found) > 1:
        found = [c for c in found if _VALUE.fullmatch(header_key(header[c]))] or found
    if len(found) != 1:
        choice = (
            f"{preview([header[c] for c in found])} could each hold its value. Leave out all but "
            "one with `drop=`"
            if found
            else "no column of numbers holds its value. Add one"
        )
        raise grid.error(
            f"Its column {brief(header[namer])} seems to name a sample in each row, but {choice}. "
            f"If the samples are in columns instead, pass `drop={namer}`.",
            row,
        )
    return found[0]


def widened(values: Any, samples: list[str], features: list[str]) -> tuple[pd.DataFrame, Any]:
    """Samples x features, and each feature's first row. A repeated pair repeats the feature."""
    pairs = pd.DataFrame({"sample": samples, "feature": features})
    pairs["use"] = pairs.groupby(["sample", "feature"], sort=False).cumcount()
    columns = pairs.groupby(["feature", "use"], sort=False).ngroup().to_numpy()
    rows, names = pd.factorize(np.array(samples, dtype=object))
    firsts = np.unique(columns, return_index=True)[1]
    matrix = np.full((len(names), len(firsts)), np.nan, np.float32)
    matrix[rows, columns] = values
    return pd.DataFrame(matrix, list(names), [features[i] for i in firsts], copy=False), firsts
