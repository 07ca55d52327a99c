"""AnnData files."""

import warnings
from types import ModuleType
from typing import TYPE_CHECKING

from kpnn2_pyg.arguments import name_list, repeated
from kpnn2_pyg.errors import advice, brief, preview
from kpnn2_pyg.io.notes import left_out, notes_of, with_notes
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.tables.options import TableOptions
from kpnn2_pyg.io.tables.redundancy import (
    MERGE_ADVICE,
    SUMMARIES,
    are_uncounted,
    merge_columns,
    merge_note,
    numbered_apart,
)

if TYPE_CHECKING:
    from anndata import AnnData


def import_anndata(file: Source) -> ModuleType:
    try:
        import anndata
    except ImportError:
        raise file.error("Reading this format needs anndata: pip install anndata") from None
    return anndata


def open_h5ad(file: Source, backed: bool = False) -> "AnnData":
    anndata = import_anndata(file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of old layouts, which it converts
            return with_notes(anndata.read_h5ad(file.path, backed="r" if backed else None), [])
    except MemoryError:
        raise
    except Exception as cause:  # anndata's own errors have no public base class
        if type(cause).__name__ == "IORegistryError":
            raise file.error(
                f"This anndata cannot read a part of it ({' '.join(str(cause).split())[:200]}). A "
                "newer one may have written it: pip install --upgrade anndata"
            ) from None
        raise file.damaged(cause, "h5ad") from None


def read_h5ad(file: Source, options: TableOptions) -> "AnnData":
    refuse_text_options(file, options)
    return arranged(file, open_h5ad(file), options)


def refuse_text_options(file: Source, options: TableOptions) -> None:
    others = options.features, options.samples, options.decimal, options.sep, options.sheet
    if options.drop or any(value is not None for value in others):
        own = advice("Its options are `features_in=`, `index=`, `layer=` and `repeats=`.")
        raise file.error(own)


def arranged(file: Source, adata: "AnnData", options: TableOptions) -> "AnnData":
    """The AnnData with cells in rows and the chosen matrix as ``X``."""
    known, layer, index = options.known, options.layer, options.index
    notes, layers = notes_of(adata), [name for name in adata.layers if name is not None]
    if layer in layers:
        adata.X = adata.layers[layer]
    elif layer == "raw" and adata.raw is not None:
        adata = adata.raw.to_adata()
    elif layer is not None:
        choices = layers + ["raw"] * (adata.raw is not None)
        raise file.error(
            f"It has no matrix {brief(layer)}; besides X it has {preview(choices) or 'none'}. "
            + advice("Correct or leave out `layer=`.")
        )
    if index is not None:
        if index not in adata.var:
            raise file.error(
                f"Its var has no column {brief(index)}; it has "
                f"{preview(list(adata.var)) or 'none'}. " + advice("Correct or leave out `index=`.")
            )
        adata.var_names = name_list(adata.var[index], "index")
    in_rows = options.features_in == "rows"
    if options.features_in is None:
        axes = name_list(adata.obs_names, "obs_names"), name_list(adata.var_names, "var_names")
        others = {name: name_list(column, "var") for name, column in adata.var.items()}
        counts = known.count([*axes, *others.values()])
        if not any(counts[:2]) and any(counts) and not any(known.count(axes)):
            best = list(others)[counts.index(max(counts)) - 2]
            raise file.error(
                f"Its var_names ({preview(axes[1][:3])}) are not the prior's names, but those in a "
                + advice("column of var are. Pass `index={}`.", brief(best))
            )
        in_rows = known.features_in_rows(file, *axes)
    return _measured(file, adata.T if in_rows else adata, options, notes)


def _measured(file: Source, adata: "AnnData", options: TableOptions, notes: list[str]) -> "AnnData":
    """Without a counter's summaries, and with one feature per name."""
    known, how = options.known, options.repeats
    summaries = are_uncounted(name_list(adata.var_names, "var_names"), known.names)
    notes += left_out(list(adata.var_names[summaries]), SUMMARIES)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* names are not unique")
        adata = adata[:, ~summaries].copy() if summaries.any() else adata
        names = name_list(adata.var_names, "var_names")
        if how is not None and not adata.var_names.is_unique:
            notes.append(merge_note(names, how))
            adata = _merged(adata, names, how)
    if known.names and not adata.var_names.is_unique:
        if twice := [name for name in repeated(names) if name in known.names]:
            fault = f"The feature {preview(twice)} is repeated. "
            raise file.error(fault + MERGE_ADVICE, None, twice)
        adata.var_names = numbered_apart(names)
    return with_notes(adata, notes)


def _merged(adata: "AnnData", names: list[str], how: str) -> "AnnData":
    merged = adata[:, ~adata.var_names.duplicated()].copy()
    if adata.X is not None:
        merged.X = merge_columns(adata.X, names, how)
    for layer in filter(None, adata.layers):
        merged.layers[layer] = merge_columns(adata.layers[layer], names, how)
    return merged
