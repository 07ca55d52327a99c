"""Features that share a name."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import preview

MERGE_ADVICE = "Keep one, or merge them with `repeats='mean'` or `repeats='sum'`."


def numbered_apart(names: Sequence[str]) -> list[str]:
    """The second ``x`` becomes ``x (2)``."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return result


def merge_columns(matrix: Any, names: Sequence[str], how: str) -> Any:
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
