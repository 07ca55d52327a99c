"""Rows and columns that are no measurement of their own: summaries, and repeated features."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import advice, preview
from kpnn2_pyg.io.text.cells import Mask, as_cells, matches
from kpnn2_pyg.io.text.grid import header_key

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
if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

Matrix: TypeAlias = "np.ndarray | sparray | spmatrix"

MERGE_ADVICE = advice("Keep one, or merge them with `repeats='mean'` or `repeats='sum'`.")


def is_total(name: str) -> bool:
    return len(name) < 20 and bool(_TOTAL.fullmatch(header_key(name)))


def are_uncounted(features: Sequence[str], known: Collection[str]) -> Mask:
    """Per feature, whether it is a counter's own row. No node of the prior is."""
    found = matches(as_cells(features), _UNCOUNTED).copy()
    found[found] = [features[i] not in known for i in np.flatnonzero(found).tolist()]
    return found


def are_derived(names: Sequence[str], values: np.ndarray, known: Collection[str]) -> Mask:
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


def numbered_apart(names: Sequence[str]) -> list[str]:
    """The second ``x`` becomes ``x (2)``."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return result


def merge_columns(matrix: Matrix, names: Sequence[str], how: str) -> Matrix:
    """The sum or mean of the known values per name, in order of appearance. Sparse stays sparse."""
    if not hasattr(matrix, "tocsr"):
        groups = pd.DataFrame(np.asarray(matrix).T, list(names)).groupby(level=0, sort=False)
        return (groups.mean() if how == "mean" else groups.sum(min_count=1)).to_numpy().T
    from scipy import sparse

    codes = pd.factorize(np.array(names, dtype=object))[0]
    members = sparse.csr_matrix((np.ones(len(codes), np.float32), (np.arange(len(codes)), codes)))
    values, gaps = sparse.csr_matrix(matrix, copy=True), sparse.csr_matrix(matrix != matrix)
    values.data = np.where(np.isnan(values.data), 0, values.data)
    sizes, lacking = np.bincount(codes), (gaps @ members).tocoo()
    merged = values @ members
    if how == "mean":
        merged.data /= sizes[merged.indices]
    if lacking.nnz:
        known = sizes[lacking.col] - lacking.data
        scale = sizes[lacking.col] / np.maximum(known, 1) if how == "mean" else 1
        cells = np.asarray(merged[lacking.row, lacking.col]).ravel()
        lacking.data = np.where(known > 0, cells * (scale - 1), np.nan).astype(merged.dtype)
        merged = merged + lacking
    return merged


def merge_note(names: Sequence[str], how: str) -> str:
    return f"Features of the same name were merged into their {how}: {preview(repeated(names))}."
