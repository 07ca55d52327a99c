"""Rows and columns that summarise the others, or count the reads that belong to no gene."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kpnn2_pyg.io.text.grid import flags, header_key
from kpnn2_pyg.io.text.numbers import as_text_array, matches

SUMMARIES = "totals or a counter's summary, not measurements"
_TOTAL = re.compile(
    r"((grand|row|col(umn)?)_?)?(totals?|sums?|means?|average)(_?(counts|reads))?:?"
)
# HTSeq's and STAR's rows, also as R rewrites them, and their like from other counters.
_GAP = "[[:punct:] ]"
_UNCOUNTED = (
    rf"(?i)^(x?__.*|\*|_empty|n_chimeric|{_GAP}*(x?{_GAP}|n{_GAP}?|(num|reads){_GAP})?("
    r"no.?features?|ambiguous|(too.)?low.?a?qual(ity)?|too.short|not.?aligned|alignment.not.unique|"
    rf"un(mapped|aligned|assigned|annotated|integrated|grouped)({_GAP}.*)?|assigned|mapped|"
    r"multi.?mapp(ed|ing|ers)|lib(rary)?.?size|total.?(counts?|reads|umis?)|(grand.)?totals?|"
    rf"count_rna|feature_rna)({_GAP}reads)?{_GAP}*)$"
)
# Summaries are often written with fewer digits.
_TOLERANCE = 0.01


def is_total(name: str) -> bool:
    return len(name) < 20 and bool(_TOTAL.fullmatch(header_key(name)))


def are_uncounted(features: Sequence[str], known: Collection[str]) -> NDArray[np.bool_]:
    """Per feature, whether it is a counter's own row. No node of the prior is."""
    found = flags(matches(as_text_array(features), _UNCOUNTED)).copy()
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
