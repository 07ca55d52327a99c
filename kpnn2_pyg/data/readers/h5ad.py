"""AnnData files."""

import warnings
from typing import Any

from kpnn2_pyg.arguments import name_list
from kpnn2_pyg.data.readers.orientation import Known
from kpnn2_pyg.errors import brief, preview
from kpnn2_pyg.files.source import Source


def open_h5ad(file: Source, backed: bool = False) -> Any:
    try:
        import anndata
    except ImportError:
        raise file.error("Reading h5ad needs anndata: pip install anndata") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of old layouts, which it converts
            return anndata.read_h5ad(file.path, backed="r" if backed else None)
    except (OSError, KeyError, TypeError, ValueError) as cause:
        raise file.damaged(cause, "h5ad") from None


def read_h5ad(
    file: Source, known: Known, features_in: str | None, index: Any, layer: str | None
) -> Any:
    """An AnnData with cells in rows and the chosen matrix as ``X``."""
    adata = open_h5ad(file)
    layers = [name for name in adata.layers if name is not None]
    if layer in layers:
        adata.X = adata.layers[layer]
    elif layer == "raw" and adata.raw is not None:
        adata = adata.raw.to_adata()
    elif layer is not None:
        choices = layers + ["raw"] * (adata.raw is not None)
        raise file.error(
            f"It has no matrix {brief(layer)}; besides X it has {preview(choices) or 'none'}. "
            "Correct or leave out `layer=`."
        )
    if index is not None:
        if index not in adata.var:
            raise file.error(
                f"Its var has no column {brief(index)}; it has "
                f"{preview(list(adata.var)) or 'none'}. Correct or leave out `index=`."
            )
        adata.var_names = name_list(adata.var[index], "index")
    if features_in is None:
        axes = name_list(adata.obs_names, "obs_names"), name_list(adata.var_names, "var_names")
        others = {name: name_list(column, "var") for name, column in adata.var.items()}
        counts = known.count([*axes, *others.values()])
        if not any(counts[:2]) and any(counts):
            best = list(others)[counts.index(max(counts)) - 2]
            raise file.error(
                f"Its var_names ({preview(axes[1][:3])}) are not the prior's names, but those in a "
                f"column of var are. Pass `index={brief(best)}`."
            )
        features_in = "rows" if known.features_in_rows(file, *axes) else "columns"
    return adata.T if features_in == "rows" else adata
