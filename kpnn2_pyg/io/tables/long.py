"""Tables with a row per feature and sample."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from kpnn2_pyg.errors import advice, brief, preview
from kpnn2_pyg.io.tables.annotations import is_annotation
from kpnn2_pyg.io.tables.header import heads_names
from kpnn2_pyg.io.text.grid import Grid, header_key

_SAMPLE = r"(tumou?r_?)?(sample|patient|subject|participant|donor|specimen|case|run|cell_?line)"
_NAMES_SAMPLES = re.compile(rf"{_SAMPLE}(?P<announced>_?(id|name|barcode))?")
_VALUE = re.compile(r"value|npx|expression|abundance|intensity|quantity|counts?")
# The share of all pairs of a feature and a sample that a long table is taken to list at least.
_FILLED = 0.75


def sample_column(
    grid: Grid, columns: list[int], texts: Collection[int], features: list[str]
) -> int | None:
    """The column that says which sample a row belongs to, if there is one."""
    header, distinct = grid.titles, len(set(features))
    titled, crossing = [], []
    for column in columns:
        title = _NAMES_SAMPLES.fullmatch(header_key(header[column]))
        may_name = column in texts or title or heads_names(header[column])
        crosses = may_name and _crosses(grid, column, features, distinct)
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
            + advice("sample, leave out the other columns with `drop=`.")
        )
    return max(found, key=grid.count_distinct, default=None)


def _crosses(grid: Grid, column: int, features: list[str], distinct: int) -> bool:
    """Whether the features recur, each once with nearly every value of this column."""
    if distinct < 2 or len(features) < 2 * _FILLED * distinct:
        return False
    if len(features) < _FILLED * distinct * grid.count_distinct(column):
        return False
    # Replicates, or several assays of one protein, repeat a few pairs.
    return len(set(zip(features, grid.texts(column), strict=True))) > _FILLED * len(features)


def value_column(grid: Grid, columns: list[int], owner: int, features: list[str]) -> int:
    """The one of these columns of numbers that describes neither the feature nor the sample."""
    header, samples = grid.titles, grid.texts(owner)

    def describes(column: int, names: list[str]) -> bool:
        pairs = set(zip(names, grid.texts(column), strict=True))
        return len(pairs) == len(set(names)) < len(names)

    found = [c for c in columns if not is_annotation(header[c])]
    found = [c for c in found if not (describes(c, features) or describes(c, samples))]
    if len(found) > 1:
        found = [c for c in found if _VALUE.fullmatch(header_key(header[c]))] or found
    if len(found) == 1:
        return found[0]
    choices = preview([header[column] for column in found])
    several = advice("{} could each hold its value. Leave out all but one with `drop=`", choices)
    raise grid.error(
        f"Its column {brief(header[owner])} seems to name a sample in each row, but "
        + (several if found else "no column of numbers holds its value. Add one")
        + advice(". If the samples are in columns instead, pass `drop={}`.", owner)
    )


def widened(
    values: np.ndarray, samples: list[str], features: list[str]
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Samples x features, the samples, and each feature's first row.

    A repeated pair repeats the feature.
    """
    pairs = pd.DataFrame({"sample": samples, "feature": features})
    pairs["use"] = pairs.groupby(["sample", "feature"], sort=False).cumcount()
    columns = pairs.groupby(["feature", "use"], sort=False).ngroup().to_numpy()
    rows, names = pd.factorize(np.array(samples, dtype=object))
    firsts = np.unique(columns, return_index=True)[1]
    matrix = np.full((len(names), len(firsts)), np.nan, np.float32)
    matrix[rows, columns] = values
    return matrix, list(names), firsts
