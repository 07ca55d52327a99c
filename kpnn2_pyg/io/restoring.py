"""Undoing what other programs did to names."""

from collections.abc import Iterable

import pandas as pd

from kpnn2_pyg.arguments import is_from, name_collection, name_list, require
from kpnn2_pyg.io.notes import Measurements
from kpnn2_pyg.io.tables.options import Prior
from kpnn2_pyg.prior.edgelist.mismatch import CASE, near_misses
from kpnn2_pyg.prior.spec import node_names


def restore_names(
    data: "Measurements | Iterable[str]",
    prior: "Prior | Iterable[str]",
    *,
    ignore_case: bool = False,
) -> "Measurements | list[str]":
    """Spell the data's feature names as the prior does, where only one name can be meant.

    This undoes R's punctuation (``HLA.A``), version numbers (``ENSG00000141510.18``), appended
    IDs (``TP53 (7157)``) and surrounding spaces. Names that the prior has are never changed.

    Parameters
    ----------
    data
        A DataFrame (its columns), an AnnData (its ``var_names``) or a list of names.
    prior
        An edge table, a graph, a spec, or a list of names.
    ignore_case
        Also match ``Stat1`` to ``STAT1``. Equal spelling does not prove orthology.

    Returns
    -------
    DataFrame, AnnData or list
        A renamed copy of ``data``.

    Examples
    --------
    >>> kp.restore_names(["HLA.A", "Stat1"], ["HLA-A", "STAT1"])
    ['HLA-A', 'Stat1']
    """
    known = node_names(prior)
    wanted = name_collection(prior, "prior") if known is None else known
    require(ignore_case, bool, "ignore_case")

    def restored(names: Iterable[str]) -> list[str]:
        listed = name_list(names, "data")
        shared, renamed = set(listed).intersection(wanted), {}
        missing = (name for name in dict.fromkeys(wanted) if name not in shared)
        for found in near_misses(missing, (name for name in listed if name not in shared)):
            if ignore_case or found.respelling is not CASE:
                renamed.update(found.pairs)
        return [renamed.get(name, name) for name in listed]

    if isinstance(data, pd.DataFrame):
        return data.set_axis(pd.Index(restored(data.columns), name=data.columns.name), axis=1)
    if not is_from(data, "anndata", "AnnData"):
        return restored(data)
    given: Measurements = data
    adata = given.to_memory() if given.isbacked else given.copy()
    adata.var_names = restored(adata.var_names)
    if adata.raw is not None:
        raw = adata.raw.to_adata()
        raw.var_names = restored(raw.var_names)
        adata.raw = raw
    return adata
