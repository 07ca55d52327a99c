"""Rows that repeat an edge, merged into one."""

from dataclasses import replace
from typing import Any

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
    shared = shared[np.argsort(groups[shared], kind="stable")]
    columns = {
        name: _merged_signs(edges, groups, merged)
        if name == SIGN
        else _merged_values(column.array[first], column.array[shared], groups[shared])
        for name, column in edges.attributes.items()
    }
    return replace(
        merged, attributes=pd.DataFrame(columns, index=merged.attributes.index, copy=False)
    )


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


def _merged_values(column: Any, repeats: Any, places: Indices) -> pd.Series:
    """``repeats`` holds the values of repeated rows, sorted by their ``places`` in ``column``."""
    filled = ~repeats.isna()
    repeats, places = repeats[filled], places[filled]
    if len(places):
        codes, texts = pd.factorize(pd.Series(repeats, copy=False).astype(str).to_numpy(object))
        new = np.sort(np.unique(places * len(texts) + codes, return_index=True)[1])
        starts = np.flatnonzero(np.diff(places[new], prepend=-1))
        known = repeats[new[starts]]
        if len(starts) < len(new):
            several = np.diff(starts, append=len(new)) > 1
            joined = np.add.reduceat((texts + "; ")[codes[new]], starts)
            column, known = column.astype(object), known.astype(object)
            known[several] = [text[:-2] for text in joined[several]]
        column[places[new[starts]]] = known
    return pd.Series(column, dtype=column.dtype, copy=False)
