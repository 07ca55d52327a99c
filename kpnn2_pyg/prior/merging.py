"""Rows that repeat an edge, merged into one."""

from dataclasses import replace

import numpy as np
import pandas as pd

from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.prior.edges import Edges
from kpnn2_pyg.prior.signs import SIGN, edge_signs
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
    columns = {
        name: _merged_signs(edges, groups, merged)
        if name == SIGN
        else _merged_values(merged.attributes[name], column.iloc[shared].set_axis(groups[shared]))
        for name, column in edges.attributes.items()
    }
    return replace(merged, attributes=pd.DataFrame(columns, index=merged.attributes.index))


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


def _merged_values(column: pd.Series, repeats: pd.Series) -> pd.Series:
    """``repeats`` holds the values of repeated rows, indexed by their place in ``column``."""
    values = repeats.dropna().sort_index(kind="stable")
    codes, texts = pd.factorize(values.astype(str).to_numpy(object))
    new = ~pd.Index(values.index.to_numpy() * len(texts) + codes).duplicated()
    values, codes = values[new], codes[new]
    if not len(values):
        return column
    starts = np.flatnonzero(~values.index.duplicated())
    known = values.iloc[starts]
    if len(starts) < len(values):
        joined = np.add.reduceat((texts + "; ")[codes], starts)
        several = np.diff(starts, append=len(values)) > 1
        column, known = column.astype(object), known.astype(object)
        known[several] = [text[:-2] for text in joined[several]]
    column = column.copy()
    column.iloc[known.index] = known.to_numpy()
    return column
