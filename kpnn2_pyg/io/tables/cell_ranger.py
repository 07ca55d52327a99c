"""Counts from 10x Genomics' Cell Ranger: a folder with a matrix and its names, or an HDF5 file."""

import io
import os
import warnings
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kpnn2_pyg.errors import ReadError, preview
from kpnn2_pyg.io.notes import left_out, with_notes
from kpnn2_pyg.io.source import FilePath, Source, as_path
from kpnn2_pyg.io.tables.h5ad import arranged, import_anndata, refuse_text_options
from kpnn2_pyg.io.tables.options import TableOptions
from kpnn2_pyg.io.text.grid import header_key
from kpnn2_pyg.io.text.ragged import Fields

if TYPE_CHECKING:
    from anndata import AnnData
    from scipy.sparse import spmatrix

_GENES = "gene_expression"


def data_source(path: FilePath) -> Source:
    """The file itself, or the one matrix in a folder."""
    if not os.path.isdir(folder := as_path(path)):
        return Source(path)
    matrices = sorted(folder.glob("*matrix.mtx*"))
    if len(matrices) != 1:
        found = preview([matrix.name for matrix in matrices]) or "no matrix.mtx from Cell Ranger"
        raise ReadError(f"'{path}' is a folder with {found}. Name one file of measurements.")
    return Source(matrices[0])


def read_cell_ranger(file: Source, options: TableOptions) -> "AnnData":
    """An AnnData of barcodes x genes, named by symbol unless the prior has more of their IDs."""
    refuse_text_options(file, options)
    anndata = import_anndata(file)
    counts, barcodes, var = (_read_h5 if file.format == ".h5" else _read_mtx)(file)
    if counts.shape != (len(var), len(barcodes)):
        raise file.error(
            f"It has {counts.shape[0]:,} rows and {counts.shape[1]:,} columns, for {len(var):,} "
            f"features and {len(barcodes):,} barcodes. Keep the files of one run together."
        )
    kinds = var.get("feature_type", pd.Series(_GENES, var.index))
    are_genes = (kinds.map(header_key) == _GENES).to_numpy()
    kept = are_genes | ~are_genes.any()
    choices = [var[name][kept].tolist() for name in ("symbol", "id") if name in var]
    var = var[kept].set_axis(options.known.best(choices))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* names are not unique")
        matrix = counts.T.tocsr()[:, kept].astype(np.float32)
        adata = anndata.AnnData(matrix, pd.DataFrame(index=barcodes), var)
    notes = left_out(kinds[~kept].unique().tolist(), "features that are no genes")
    return arranged(file, with_notes(adata, notes), options)


def _read_mtx(file: Source) -> tuple["spmatrix", list[str], pd.DataFrame]:
    from scipy import sparse
    from scipy.io import mmread

    contents = file.read_bytes()
    try:
        counts = sparse.coo_matrix(mmread(io.BytesIO(contents)))
    except (ValueError, OverflowError) as cause:
        raise file.damaged(cause, "a Matrix Market file") from None
    barcodes, features = _beside(file, "barcodes"), _beside(file, "features", "genes")
    titles = ["id", "symbol", "feature_type"][: min(features.counts, default=0)]
    var = pd.DataFrame({title: features.column(i).to_pylist() for i, title in enumerate(titles)})
    return counts, barcodes.column(0).to_pylist(), var


def _beside(file: Source, *names: str) -> Fields:
    """The rows of the matrix's companion, which has the same prefix."""
    prefix = file.path.name.rpartition("matrix")[0]
    for name in (f"{prefix}{name}.tsv{ending}" for name in names for ending in ("", ".gz")):
        if (path := file.path.with_name(name)).is_file():
            return Fields.split(Source(path).read_text())
    raise file.error(f"Its names are in '{prefix}{names[0]}.tsv'. Put that file beside it.")


def _read_h5(file: Source) -> tuple["spmatrix", list[str], pd.DataFrame]:
    import h5py
    from scipy import sparse

    try:
        with h5py.File(file.path, "r") as root:
            # Before version 3, the one group was named after the genome.
            (group,) = [root["matrix"]] if "matrix" in root else root.values()
            fields = {"id": "genes", "symbol": "gene_names"}
            if "features" in group:
                fields = {"id": "id", "symbol": "name", "feature_type": "feature_type"}
            about = group.get("features", group)
            var = pd.DataFrame({key: about[name].asstr("utf-8")[:] for key, name in fields.items()})
            parts = tuple(group[name][:] for name in ("data", "indices", "indptr"))
            counts = sparse.csc_matrix(parts, tuple(group["shape"][:]))
            counts.check_format()
            return counts, group["barcodes"].asstr("utf-8")[:].tolist(), var
    except (OSError, KeyError, TypeError, ValueError, AttributeError) as cause:
        raise file.damaged(cause, "Cell Ranger's counts") from None
