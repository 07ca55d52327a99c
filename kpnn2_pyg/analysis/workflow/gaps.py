"""Missing values: where they are, and notes on those that are filled in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.workflow.table import (
    feature_names,
    sample_names,
    take_features,
    unknown_counts,
)
from kpnn2_pyg.errors import brief

_NAMED = 5
# More distinct numbers than this are an outcome, not classes.
_MOST_CLASSES = 10


def empty_features(table: Any) -> list[str]:
    return feature_names(table)[unknown_counts(table)[1] == len(table)].tolist()


def lacking_inputs(table: Any, inputs: Sequence[str]) -> pd.Series:
    """Per sample, how many of these features have no value."""
    counts = unknown_counts(table)[0]
    if counts.any():
        counts = unknown_counts(take_features(table, inputs))[0]
    return pd.Series(counts, sample_names(table))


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
