"""Telling raw counts from other data, and normalising them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import Kpnn2Error, advice

LIKE_COUNTS = advice(
    "The data look like raw or estimated counts, in which a sample's depth raises every pathway at "
    "once. Pass `counts=bulk` for bulk samples, `counts=log` to use log(1 + counts per 10,000), "
    "or `counts=keep` if these numbers are meant as they are."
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


def looks_like_counts(table: Table) -> bool:
    """Numbers from 0 up that are whole, or estimates of whole ones, or that follow a depth."""
    lowest, highest, are_whole = _extent(table)
    if lowest < 0:
        return False
    if are_whole or highest <= _HIGH_COUNT:
        return bool(highest > _HIGH_COUNT)
    some = table.take(slice(None, None, len(table) // _SAMPLES_JUDGED + 1))
    known = np.ma.masked_invalid(some.frame().to_numpy(np.float32))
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


def could_be_counts(table: Table) -> bool:
    """Whether no value is negative, and they are whole or too high for logarithms."""
    lowest, highest, are_whole = _extent(table)
    return lowest >= 0 and (are_whole or highest > _HIGHEST_LOG or looks_like_counts(table))


def _extent(table: Table) -> tuple[float, float, bool]:
    """The lowest and the highest of the values and 0, and whether all are whole."""
    lowest, highest, are_whole = 0.0, 0.0, True
    for values in _known_values(table):
        are_whole = are_whole and bool((values == values.round()).all())
        lowest, highest = float(values.min(initial=lowest)), float(values.max(initial=highest))
        if lowest < 0:
            break
    return lowest, highest, are_whole


def refuse_negative(table: Table) -> None:
    if any((values < 0).any() for values in _known_values(table)):
        raise Kpnn2Error(
            advice("The data have negative values, so are no counts. Pass `counts='keep'`.")
        )


def log_normalised(table: Table) -> Table:
    """A copy holding log(1 + counts per 10,000), totalled over all of a sample's features."""
    refuse_negative(table)
    matrix = table.matrix.astype(np.float32)
    dense = isinstance(matrix, np.ndarray)
    values = matrix if dense else matrix.data
    unknown = ~np.isfinite(values)
    values[unknown] = 0
    totals = np.asarray(matrix.sum(axis=1, dtype=np.float64)).ravel()
    factors = (_TOTAL / np.where(totals > 0, totals, 1)).astype(np.float32)
    values *= factors[:, None] if dense else np.repeat(factors, np.diff(matrix.indptr))
    np.log1p(values, out=values)
    values[unknown] = np.nan
    return replace(table, matrix=matrix)


def _known_values(table: Table) -> Iterator[np.ndarray]:
    matrix = table.matrix
    values = matrix.ravel(order="K") if isinstance(matrix, np.ndarray) else matrix.data
    for first in range(0, len(values), _VALUES_AT_ONCE):
        part = values[first : first + _VALUES_AT_ONCE].astype(np.float64)
        yield part[np.isfinite(part)]
