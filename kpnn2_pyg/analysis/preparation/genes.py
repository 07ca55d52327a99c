"""Naming the features of a table as the prior names its genes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import pandas as pd

from kpnn2_pyg.analysis.preparation.counts import looks_like_counts
from kpnn2_pyg.arguments import check_choice, name_list, repeated
from kpnn2_pyg.data.tables import Table, is_anndata
from kpnn2_pyg.errors import Kpnn2Error, advice, preview
from kpnn2_pyg.io.genes.catalogue import grouped
from kpnn2_pyg.io.genes.translation import IdTable, translate
from kpnn2_pyg.io.labels.id_table import read_id_table
from kpnn2_pyg.io.notes import Measurements, notes_of, with_notes
from kpnn2_pyg.io.source import FilePath
from kpnn2_pyg.io.tables.options import Prior, PriorNames
from kpnn2_pyg.io.tables.redundancy import merge_columns
from kpnn2_pyg.prior.spec import input_names


def match_genes(
    data: Measurements,
    prior: Prior,
    *,
    ids: FilePath | Mapping[str, str] | None = None,
    repeats: str | None = None,
) -> Measurements:
    """Name the data's features by the gene symbols of the prior, without the internet.

    For a prior of human symbols, the data may have present or former symbols, Ensembl, Entrez or
    UniProt IDs, or mouse symbols or Ensembl IDs. An ID that stands for no gene, or for several,
    stays in the table as ``"NAME (unmatched)"``.

    Parameters
    ----------
    data
        A DataFrame or an AnnData, with samples in rows.
    prior
        An edge table, a graph or a spec.
    ids
        For other names, such as probes: a ``.chip`` file, another table of IDs, or a dict from
        the data's names to symbols.
    repeats
        How features of one gene are merged: ``"sum"`` or ``"mean"``. By default, values that look
        like counts are summed, and all others are averaged.

    Returns
    -------
    DataFrame or AnnData
        A renamed copy. ``attrs["reading_notes"]`` (of an AnnData: ``uns``) says what was matched.

    Examples
    --------
    >>> table = pd.DataFrame({"ENSG00000141510.18": [512], "ENSG00000087088.21": [88]})
    >>> kp.match_genes(table, kp.datasets.reactome()).columns.tolist()
    ['TP53', 'BAX']
    """
    if not isinstance(data, pd.DataFrame) and not is_anndata(data):
        raise Kpnn2Error(f"`data` must be a DataFrame or an AnnData, not {type(data).__name__}.")
    if not PriorNames(prior).names:
        raise Kpnn2Error("`prior` has no names. Give an edge table, a graph or a spec.")
    if repeats is not None:
        check_choice(repeats, "repeats", "mean", "sum")
    inputs, known = input_names(prior), None if ids is None else id_table(ids, prior)
    if isinstance(data, pd.DataFrame):
        if texts := list(data.select_dtypes(exclude=["number", "bool"])):
            raise Kpnn2Error(f"The column {preview(texts)} holds no numbers. Drop it first.", texts)
        table, notes = matched(Table.in_memory(data), inputs, known, repeats)
        result = pd.DataFrame(table.matrix, data.index, table.features, copy=True)
    else:
        result, notes = _matched_anndata(data, inputs, known, repeats)
    return with_notes(result, notes_of(data) + notes)


def id_table(ids: FilePath | Mapping[str, str], prior: Prior) -> IdTable:
    """The genes that each of the data's names stands for."""
    if isinstance(ids, Mapping):
        return {str(name): [str(gene)] for name, gene in ids.items() if pd.notna(gene)}
    if not isinstance(ids, str | PathLike):
        raise Kpnn2Error(advice("`ids` must be a file or a dict, not {}.", type(ids).__name__))
    pairs = read_id_table(ids, prior)
    found = grouped(zip(pairs["new"], pairs["old"], strict=True))
    return {name: list(genes) for name, genes in found.items()}


def merging_rule(table: Table) -> str:
    return "sum" if looks_like_counts(table) else "mean"


def matched(
    table: Table, inputs: Collection[str], ids: IdTable | None, repeats: str | None
) -> tuple[Table, list[str]]:
    """The table with one feature for each gene, and notes on that."""
    names, notes = translate(table.features, inputs, ids)
    if names == table.features or not (twice := repeated(names)):
        return replace(table, features=names), notes
    how = repeats or merging_rule(table)
    notes.append(f"Several features of one gene were merged into their {how}: {preview(twice)}.")
    merged = merge_columns(table.matrix, names, how)
    return replace(table, matrix=merged, features=list(dict.fromkeys(names))), notes


def _matched_anndata(
    adata: Any, inputs: Collection[str], ids: IdTable | None, repeats: str | None
) -> tuple[Any, list[str]]:
    """Each matrix is merged by its own rule, since one may hold counts and another logarithms."""
    adata = adata.to_memory() if adata.isbacked else adata
    names, notes = translate(name_list(adata.var_names, "var_names"), inputs, ids)
    result = adata[:, ~pd.Index(names).duplicated()].copy()
    result.var_names = list(dict.fromkeys(names))
    layers = [*filter(None, adata.layers), *[None] * (adata.X is not None)]
    for layer in layers if result.n_vars < adata.n_vars else ():
        part = type(adata)(adata.X if layer is None else adata.layers[layer], var=adata.var[[]])
        table, notes = matched(Table.in_memory(part), inputs, ids, repeats)
        if layer is None:
            result.X = table.matrix
        else:
            result.layers[layer] = table.matrix
    if adata.raw is not None:
        result.raw = _matched_anndata(adata.raw.to_adata(), inputs, ids, repeats)[0]
    return result, notes
