"""Rows and columns that summarise the others, or count the reads that belong to no gene."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kpnn2_pyg.files.grid import header_key

SUMMARIES = "totals or a counter's summary, not measurements"
_TOTAL = re.compile(
    r"((grand|row|col(umn)?)_?)?(totals?|sums?|means?|average)(_?(counts|reads))?:?"
)
# HTSeq's and STAR's rows, also as R rewrites them, and their like from other counters.
_UNCOUNTED = re.compile(
    r"x?__.*|\*|[\W_]*(x?[\W_]|n[\W_]?|num[\W_]|reads[\W_])?("
    r"no.?features?|ambiguous|too.low.aqual|not.aligned|alignment.not.unique|multi.?mapp(ed|ing|ers)|"
    r"un(mapped|aligned|assigned|annotated|integrated|grouped)([\W_].*)?|assigned|mapped|"
    r"lib(rary)?.?size|total.?(counts?|reads|umis?)|(grand.)?totals?|count_rna|feature_rna"
    r")([\W_]reads)?[\W_]*",
    re.IGNORECASE,
)
# Summaries are often written with fewer digits.
_TOLERANCE = 0.01


def is_total(name: str) -> bool:
    return len(name) < 20 and bool(_TOTAL.fullmatch(header_key(name)))


def are_uncounted(features: Sequence[str], known: Collection[str]) -> NDArray[np.bool_]:
    """Per feature, whether it is a counter's own row. No node of the prior is."""
    found = np.fromiter(map(bool, map(_UNCOUNTED.fullmatch, features)), bool, len(features))
    found[found] = [features[i] not in known for i in np.flatnonzero(found).tolist()]
    return found


def are_derived(names: Sequence[str], values: Any, known: Collection[str]) -> NDArray[np.bool_]:
    """Per row of ``values``, whether it is named like a total and is the others' sum or mean."""
    found = np.zeros(len(names), dtype=bool)
    ends = {*range(len(names))[:3], *range(len(names))[-3:]}
    found[[i for i in ends if is_total(names[i]) and names[i] not in known]] = True
    if not found.any() or (~found).sum() < 2:
        return np.zeros_like(found)
    others = values[~found]
    total = np.nansum(others, axis=0, dtype=np.float64)
    mean = total / np.maximum((~np.isnan(others)).sum(axis=0), 1)
    for i in np.flatnonzero(found):
        row = np.nan_to_num(values[i])
        found[i] = any(np.allclose(row, s, _TOLERANCE, _TOLERANCE) for s in (total, mean))
    return found
