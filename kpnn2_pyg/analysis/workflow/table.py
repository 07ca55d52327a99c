"""What the workflow does to a table as `read_table` gives it: a DataFrame or an AnnData."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, preview

_TOTAL = 10_000
# Whole numbers below this are codes, such as genotypes and mutation calls.
_HIGH_COUNT = 10
_VALUES_AT_ONCE = 2**22


def feature_names(table: Any) -> pd.Index:
    return table.columns if isinstance(table, pd.DataFrame) else table.var_names


def sample_names(table: Any) -> pd.Index:
    return table.index if isinstance(table, pd.DataFrame) else table.obs_names


def take_samples(table: Any, rows: np.ndarray) -> Any:
    return table.iloc[rows] if isinstance(table, pd.DataFrame) else table[rows].copy()


def drop_features(table: Any, names: Sequence[str]) -> Any:
    kept = ~feature_names(table).isin(names)
    return table.loc[:, kept] if isinstance(table, pd.DataFrame) else table[:, kept].copy()


def copies_of(table: Any, values: pd.Series) -> list[str]:
    """The features that have the name of ``values``, or are the same numbers."""
    names = feature_names(table)
    same = np.asarray(names == values.name)
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(np.float32, na_value=np.nan)
    # A gene may well equal a label of 0 and 1, so only richer numbers show a copy.
    if isinstance(table, pd.DataFrame) and len(np.unique(numbers)) > 2:
        matrix = table.to_numpy()
        for column in np.flatnonzero(matrix[0] == numbers[0]):
            same[column] |= np.array_equal(matrix[:, column], numbers)
    return names[same].tolist()


def blocks(table: Any, names: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Dense runs of samples with these columns, NaN in those that the table lacks."""
    present = feature_names(table).isin(names)
    columns, matrix = feature_names(table)[present], _matrix(table)
    if twice := repeated(columns):
        raise AlignmentError(f"The data repeat {preview(twice)}. Keep one column for each.", twice)
    step = max(1, _VALUES_AT_ONCE // len(names))
    for first in range(0, len(table), step):
        block = matrix[first : first + step][:, present]
        values = block if isinstance(block, np.ndarray) else block.toarray()
        samples = sample_names(table)[first : first + step]
        yield pd.DataFrame(values, samples, columns).reindex(columns=names)


def looks_like_counts(table: Any) -> bool:
    """Whole numbers from 0 up, and not just a few small ones."""
    highest = 0.0
    for values in _known_values(_matrix(table)):
        if (values < 0).any() or (values != values.round()).any():
            return False
        highest = max(highest, values.max(initial=0))
    return highest > _HIGH_COUNT


def negative_share(block: pd.DataFrame) -> float:
    return float((block < 0).sum().sum() / max(block.count().sum(), 1))


def log_normalised(table: Any) -> Any:
    """A copy holding log(1 + counts per 10,000), totalled over all of a sample's features."""
    matrix = _matrix(table)
    if any((values < 0).any() for values in _known_values(matrix)):
        raise Kpnn2Error("The data have negative values, so are no counts. Pass `counts=keep`.")
    matrix = matrix.astype(np.float32)
    dense = isinstance(matrix, np.ndarray)
    values = matrix if dense else matrix.data
    unknown = ~np.isfinite(values)
    values[unknown] = 0
    totals = np.asarray(matrix.sum(axis=1, dtype=np.float64)).ravel()
    factors = (_TOTAL / np.where(totals > 0, totals, 1)).astype(np.float32)
    values *= factors[:, None] if dense else np.repeat(factors, np.diff(matrix.indptr))
    np.log1p(values, out=values)
    values[unknown] = np.nan
    if isinstance(table, pd.DataFrame):
        return pd.DataFrame(matrix, table.index, table.columns, copy=False)
    return type(table)(matrix, obs=table.obs[[]], var=table.var[[]])


def _matrix(table: Any) -> Any:
    matrix = table.to_numpy() if isinstance(table, pd.DataFrame) else table.X
    if matrix is None:
        raise Kpnn2Error("The h5ad file has no X. Choose its matrix with `layer=NAME`.")
    return matrix.tocsr() if hasattr(matrix, "tocsr") else np.asarray(matrix)


def _known_values(matrix: Any) -> Iterator[np.ndarray]:
    values = matrix.ravel(order="K") if isinstance(matrix, np.ndarray) else matrix.data
    for first in range(0, len(values), _VALUES_AT_ONCE):
        part = values[first : first + _VALUES_AT_ONCE].astype(np.float64)
        yield part[np.isfinite(part)]
