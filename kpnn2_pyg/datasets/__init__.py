"""The built-in example: human Reactome and 700 blood cells. Nothing is downloaded.

Origins and licences are in ``example/CREDITS.md`` beside this file.
"""

from importlib.resources import as_file, files

import pandas as pd

from kpnn2_pyg.prior.edgelist.display_labels import with_labels

__all__ = ["pbmc", "reactome"]


def reactome() -> pd.DataFrame:
    """49,384 edges, gene symbol -> pathway -> parent pathway (Reactome, January 2025, CC0).

    Pathways are IDs; their names reach ``spec.labels``.

    Returns
    -------
    DataFrame
        Columns ``source`` and ``target``.

    Examples
    --------
    >>> kp.datasets.reactome().shape
    (49384, 2)
    """
    labels = _read("reactome_labels.csv.gz").to_numpy().tolist()
    return with_labels(_read("reactome_edges.csv.gz"), dict(labels))


def pbmc() -> tuple[pd.DataFrame, pd.Series]:
    """Log-normalised expression of 700 cells x 765 genes, and each cell's type.

    Data and labels are from Zheng et al. 2017 and 10x Genomics (CC BY 4.0), by way of scanpy.

    Returns
    -------
    table : DataFrame
        A row per cell, and a column per gene symbol.
    cell_types : Series
        The type of each cell, in the same order.

    Examples
    --------
    >>> table, cell_types = kp.datasets.pbmc()
    >>> table.shape, len(cell_types)
    ((700, 765), 700)
    """
    table = _read("pbmc_expression.csv.gz", "cell").astype("float32")
    cell_types = _read("pbmc_cell_types.csv", "cell")["cell_type"]
    # A copy joins the columns into one block, so that selecting them is fast.
    return table.copy(), cell_types.loc[table.index]


def _read(name: str, index: str | None = None) -> pd.DataFrame:
    with as_file(files(__name__) / "example" / name) as path:
        return pd.read_csv(path, keep_default_na=False, index_col=index)
