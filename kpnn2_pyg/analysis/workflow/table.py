"""What the workflow does to a table as `read_table` gives it: a DataFrame or an AnnData."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, preview

LIKE_COUNTS = (
    "The data look like raw or estimated counts, in which a sample's depth raises every pathway at "
    "once. Pass `counts=log` to use log(1 + counts per 10,000), or `counts=keep` if these numbers "
    "are meant as they are."
)
_TOTAL = 10_000
# Whole numbers below this are codes, such as genotypes and mutation calls.
_HIGH_COUNT = 10
# Of numbers written with one decimal, a tenth are whole by chance.
_OFTEN_WHOLE = 0.25
_ENOUGH_WHOLE = 20
# Neither logarithms nor percentages go beyond this.
_HIGHEST_LOG = 100
# The standard deviation of the samples' log depth up to which data count as normalised.
_EVEN_DEPTH = 0.1
_SAMPLES_JUDGED = 200
_VALUES_AT_ONCE = 2**22


def feature_names(table: Any) -> pd.Index:
    return table.columns if isinstance(table, pd.DataFrame) else table.var_names


def sample_names(table: Any) -> pd.Index:
    return table.index if isinstance(table, pd.DataFrame) else table.obs_names


def take_samples(table: Any, rows: np.ndarray) -> Any:
    return table.iloc[rows] if isinstance(table, pd.DataFrame) else table[rows].copy()


def drop_features(table: Any, names: Sequence[str]) -> Any:
    return _features(table, ~feature_names(table).isin(names))


def take_features(table: Any, names: Sequence[str]) -> Any:
    return _features(table, feature_names(table).isin(names))


def _features(table: Any, kept: np.ndarray) -> Any:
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
    columns, matrix = feature_names(table)[present], matrix_of(table)
    if twice := repeated(columns):
        raise AlignmentError(f"The data repeat {preview(twice)}. Keep one column for each.", twice)
    step = max(1, _VALUES_AT_ONCE // len(names))
    for first in range(0, len(table), step):
        block = matrix[first : first + step][:, present]
        values = block if isinstance(block, np.ndarray) else block.toarray()
        samples = sample_names(table)[first : first + step]
        yield pd.DataFrame(values, samples, columns).reindex(columns=names)


def looks_like_counts(table: Any) -> bool:
    """Numbers from 0 up that are whole, or estimates of whole ones, or that follow a depth."""
    matrix, highest, are_whole = matrix_of(table), 0.0, True
    for values in _known_values(matrix):
        if (values < 0).any():
            return False
        are_whole = are_whole and (values == values.round()).all()
        highest = max(highest, values.max(initial=0))
    if are_whole or highest <= _HIGH_COUNT:
        return bool(highest > _HIGH_COUNT)
    rows = matrix[:: len(table) // _SAMPLES_JUDGED + 1]
    values = np.array(rows if isinstance(rows, np.ndarray) else rows.toarray(), np.float32)
    known = np.ma.masked_invalid(values, copy=False)
    return _are_often_whole(known) or _follow_a_depth(known)


def _are_often_whole(values: np.ma.MaskedArray) -> bool:
    """Salmon, RSEM and their like split only those reads that fit several genes."""
    is_whole = values == values.round()
    # The lowest value may be a floor that replaced missing ones.
    low, high = (values > max(limit, values.min()) for limit in (0, _HIGH_COUNT))
    shares = [
        (is_whole & chosen).sum(axis=1) / chosen.sum(axis=1).clip(1) for chosen in (low, high)
    ]
    is_often = all(np.ma.median(share) > _OFTEN_WHOLE for share in shares)
    return bool(is_often and (is_whole & high).sum() >= _ENOUGH_WHOLE)


def _follow_a_depth(values: np.ma.MaskedArray) -> bool:
    """Whether most samples are not on a log scale, and all their features rise together."""
    if min(values.shape) < 2 or np.ma.median(values.max(axis=1)) <= _HIGHEST_LOG:
        return False
    logs = np.ma.log(values + 1)
    logs -= logs.mean(axis=0)
    # What two halves of the features share is the samples' level, without the features' noise.
    first, second = (logs[:, half::2].mean(axis=1) for half in range(2))
    shared = (first * second).mean()
    return bool(shared > _EVEN_DEPTH**2 and 2 * shared > ((first - second) ** 2).mean())


def unknown_counts(table: Any) -> tuple[np.ndarray, np.ndarray]:
    """How many values are missing or infinite, per sample and per feature."""
    matrix = matrix_of(table)
    if isinstance(matrix, np.ndarray):
        unknown = ~np.isfinite(matrix)
        return unknown.sum(axis=1), unknown.sum(axis=0)
    places = np.flatnonzero(~np.isfinite(matrix.data))
    rows, columns = np.searchsorted(matrix.indptr, places, "right") - 1, matrix.indices[places]
    return np.bincount(rows, minlength=len(table)), np.bincount(columns, minlength=table.shape[1])


def negative_share(block: pd.DataFrame) -> float:
    return float((block < 0).sum().sum() / max(block.count().sum(), 1))


def log_normalised(table: Any) -> Any:
    """A copy holding log(1 + counts per 10,000), totalled over all of a sample's features."""
    matrix = matrix_of(table)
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


def matrix_of(table: Any) -> Any:
    matrix = table.to_numpy() if isinstance(table, pd.DataFrame) else table.X
    if matrix is None:
        choices = [*filter(None, table.layers), *["raw"] * (table.raw is not None)]
        if not choices:
            raise Kpnn2Error("The h5ad file has no X, and no layer. Export it with its values.")
        raise Kpnn2Error(
            f"The h5ad file has no X. Choose its matrix with `layer={choices[0]}`; it has "
            f"{preview(choices)}."
        )
    return matrix.tocsr() if hasattr(matrix, "tocsr") else np.asarray(matrix)


def _known_values(matrix: Any) -> Iterator[np.ndarray]:
    values = matrix.ravel(order="K") if isinstance(matrix, np.ndarray) else matrix.data
    for first in range(0, len(values), _VALUES_AT_ONCE):
        part = values[first : first + _VALUES_AT_ONCE].astype(np.float64)
        yield part[np.isfinite(part)]
