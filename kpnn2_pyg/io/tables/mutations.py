"""Mutation calls in MAF, as 1 for each mutated gene of a sample."""

import numpy as np
import pandas as pd

from kpnn2_pyg.errors import preview
from kpnn2_pyg.io.notes import with_notes
from kpnn2_pyg.io.tables.options import TableOptions
from kpnn2_pyg.io.text.cells import matches
from kpnn2_pyg.io.text.grid import Grid, header_key
from kpnn2_pyg.prior.spec import Spec

_COLUMNS = ("hugo_symbol", "tumor_sample_barcode", "variant_classification")
_CHANGES_PROTEIN = (
    r"missense.*|nonsense.*|nonstop.*|frame_?shift.*|in_?frame.*|splice_site.*|"
    r"translation_start_site|(start|stop)_codon.*|de_novo_start.*|fusion"
)
_SPARES_PROTEIN = (
    r"silent|synonymous.*|intron.*|[35]'?_?(utr|flank)|igr|(linc)?rna|targeted_region|splice_region"
)


def maf_header(grid: Grid) -> int | None:
    """The header's row, if it has MAF's columns."""
    row = grid.first_row(grid.width // 2)
    return row if set(map(header_key, grid.top[row])).issuperset(_COLUMNS) else None


def read_maf(grid: Grid, options: TableOptions) -> pd.DataFrame:
    """Samples x genes. Only calls that change the protein count.

    A MAF lists only mutated genes, so those of a spec's inputs that it lacks are 0.
    """
    gene, prior = _COLUMNS[0] if options.index is None else options.index, options.known.prior
    titles = {"gene": gene, "sample": _COLUMNS[1], "classification": _COLUMNS[2]}
    genes, samples, kinds = (grid.names(grid.position(c, "index"), n) for n, c in titles.items())
    counts, spared = (matches(kinds, f"(?i)^({p})$") for p in (_CHANGES_PROTEIN, _SPARES_PROTEIN))
    fault = (
        "{} does not say whether the protein changes. Use a class of the MAF standard, such as "
        "Missense_Mutation or Silent, or delete the row."
    )
    grid.refuse(kinds, ~(counts | spared), fault)
    rows, sample_names = samples.to_pandas().factorize()
    columns, gene_names = genes.to_pandas().factorize()
    matrix = np.zeros((len(sample_names), len(gene_names)), np.float32)
    matrix[rows[counts], columns[counts]] = 1
    note = (
        f"Left out as calls that do not change the protein: {spared.sum():,} of {len(kinds):,} "
        f"({preview(kinds.filter(spared).unique().to_pylist())})."
    )
    table = pd.DataFrame(matrix, list(sample_names), list(gene_names), copy=False)
    notes = [note] if spared.any() else []
    inputs = prior.input_nodes if isinstance(prior, Spec) else ()
    if uncalled := [name for name in inputs if name not in gene_names]:
        table = table.reindex(columns=[*gene_names, *uncalled], fill_value=np.float32(0))
        notes.append(f"Read as not mutated, since they have no call: {preview(uncalled)}.")
    return with_notes(table, notes)
