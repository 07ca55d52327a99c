"""Rows that repeat an edge, merged into one."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.prior.edgelist.edges import Edges
from kpnn2_pyg.prior.edgelist.signs import SIGN, edge_signs
from kpnn2_pyg.registry import Indices


def merge_repeats(edges: Edges) -> Edges:
    """One row per edge, in order of first appearance.

    Where a column differs among an edge's rows it holds all their values, joined by ``"; "``.
    In the column ``sign``, a known sign wins over an unknown one, and opposite signs raise.
    """
    if not edges.has_repeats():
        return edges
    groups, distinct = pd.factorize(edges.keys().to_numpy())
    first = np.zeros(len(distinct), dtype=np.int64)
    first[groups[::-1]] = np.arange(len(groups))[::-1]
    merged = edges.take(first)
    shared = np.flatnonzero(np.bincount(groups)[groups] > 1)
    shared = shared[np.argsort(groups[shared], kind="stable")]
    columns = {
        name: _merged_signs(edges, groups, merged)
        if name == SIGN
        else _merged_values(column.array, first, shared, groups)
        for name, column in edges.attributes.items()
    }
    attributes = pd.DataFrame(columns, index=merged.attributes.index, copy=False)
    return replace(merged, attributes=attributes)


def _merged_signs(edges: Edges, groups: Indices, merged: Edges) -> pd.Series:
    signs = edge_signs(edges, SIGN)
    up, down = (np.bincount(groups, signs == sign) > 0 for sign in (1, -1))
    if pairs := merged.pairs(up & down):
        raise PriorError(
            f"Repeated edges have opposite signs: {preview(pairs)}. Keep one row for each, give "
            "them the sign 0 for unknown, or leave out the signs.",
            pairs,
        )
    rows = np.zeros(len(up), dtype=np.int64)
    order = np.argsort(signs != 0, kind="stable")
    rows[groups[order]] = order
    return edges.attributes[SIGN].iloc[rows].reset_index(drop=True)


def _merged_values(
    values: ExtensionArray, first: Indices, shared: Indices, groups: Indices
) -> pd.Series:
    """``first`` has each group's first row, and ``shared`` the rows of larger groups, by group."""
    filled = shared[~np.asarray(values[shared].isna())]
    codes, texts = pd.factorize(_texts(values[filled]))
    new = np.sort(np.unique(groups[filled] * len(texts) + codes, return_index=True)[1])
    starts = np.flatnonzero(np.diff(groups[filled[new]], prepend=-1))
    rows, known = first.copy(), filled[new[starts]]
    rows[groups[known]] = known
    column = values.take(rows)
    if len(starts) < len(new):
        several = np.diff(starts, append=len(new)) > 1
        joined = np.add.reduceat((texts + "; ")[codes[new]], starts)
        column = np.asarray(column.astype(object))
        column[groups[known[several]]] = [text[:-2] for text in joined[several]]
    return pd.Series(column, dtype=column.dtype, copy=False)


def _texts(values: ExtensionArray) -> np.ndarray:
    if values.dtype.kind in "fM":  # Dates without a time, and float32 without false digits.
        return pd.Series(values, copy=False).astype(str).to_numpy(object)
    return np.array(list(map(str, np.asarray(values, dtype=object))), dtype=object)
