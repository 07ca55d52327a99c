"""Missing values: where they are, and notes on those that are filled in."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import brief

_NAMED = 5
# More distinct numbers than this are an outcome, not classes.
_MOST_CLASSES = 10


def count_gaps(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """How many values are missing or infinite, per sample and per feature."""
    matrix, width = table.matrix, len(table.features)
    if isinstance(matrix, np.ndarray):
        unknown = ~np.isfinite(matrix)
        return unknown.sum(axis=1), unknown.sum(axis=0)
    places = np.flatnonzero(~np.isfinite(matrix.data))
    rows, columns = np.searchsorted(matrix.indptr, places, "right") - 1, matrix.indices[places]
    return np.bincount(rows, minlength=len(table)), np.bincount(columns, minlength=width)


def lacking_inputs(table: Table, inputs: Sequence[str]) -> pd.Series:
    """Per sample, how many of these features have no value."""
    counts = count_gaps(table)[0]
    if counts.any():
        counts = count_gaps(table.take(names=inputs))[0]
    return pd.Series(counts, table.samples)


def gap_notes(lacking: pd.Series, inputs: int, labels: pd.Series | None = None) -> list[str]:
    """How much is filled in, in which samples most, and how that differs between classes."""
    if not lacking.any():
        return []
    worst = lacking[lacking > 0].sort_values(ascending=False, kind="stable")
    named = ", ".join(
        f"{brief(sample)} lacks {count:,} of {inputs:,} inputs"
        for sample, count in worst.iloc[:_NAMED].items()
    )
    notes = [
        f"{lacking.sum():,} values ({_percent(lacking.mean() / inputs)}), in {len(worst):,} of "
        f"{len(lacking):,} samples, are missing or infinite, and were filled in with the input's "
        f"training mean. {'At worst, ' if len(worst) > _NAMED else ''}{named}."
    ]
    if labels is not None and (labels.dtype.kind not in "iuf" or labels.nunique() <= _MOST_CLASSES):
        shares = (lacking / inputs).groupby(np.asarray(labels, dtype=object), sort=False).mean()
        ranked = list(shares.sort_values(ascending=False, kind="stable").items())
        shown = ranked if len(ranked) <= _NAMED else [*ranked[: _NAMED - 1], ranked[-1]]
        by_class = ", ".join(
            f"{brief(name)} lacks {_percent(share)} of its values" for name, share in shown
        )
        notes.append(f"By class, {by_class}. Uneven gaps can pass for a difference.")
    return notes


def _percent(share: float) -> str:
    return "none" if share == 0 else "under 1%" if share < 0.01 else f"{share:.0%}"
