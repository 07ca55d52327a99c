"""Mutation calls in MAF, as 1 for each mutated gene of a sample."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kpnn2_pyg.errors import brief, preview
from kpnn2_pyg.io.notes import with_notes
from kpnn2_pyg.io.text.grid import Grid, header_key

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


def read_maf(grid: Grid, row: int, index: str | int | None, inputs: Sequence[str]) -> pd.DataFrame:
    """Samples x genes. Only calls that change the protein count.

    A MAF lists only mutated genes, so those of a model's ``inputs`` that it lacks are 0.
    """
    grid.check_rows(row + 1)
    wanted = (_COLUMNS[0] if index is None else index, *_COLUMNS[1:])
    genes, samples, kinds = (
        pd.Series(
            grid.names(grid.position(title, grid.top[row], "index"), row + 1, what).to_numpy()
        )
        for title, what in zip(wanted, ("gene", "sample", "classification"), strict=True)
    )
    counts = kinds.str.fullmatch(_CHANGES_PROTEIN, case=False).to_numpy(bool)
    spared = kinds.str.fullmatch(_SPARES_PROTEIN, case=False).to_numpy(bool)
    if len(unknown := np.flatnonzero(~(counts | spared))):
        raise grid.error(
            f"{brief(kinds[unknown[0]])} does not say whether the protein changes. Use a class of "
            "the MAF standard, such as Missense_Mutation or Silent, or delete the row.",
            row + 1 + unknown[0],
        )
    (rows, sample_names), (columns, gene_names) = samples.factorize(), genes.factorize()
    matrix = np.zeros((len(sample_names), len(gene_names)), np.float32)
    matrix[rows[counts], columns[counts]] = 1
    note = (
        f"Left out as calls that do not change the protein: {spared.sum():,} of {len(kinds):,} "
        f"({preview(kinds[spared].unique().tolist())})."
    )
    table = pd.DataFrame(matrix, list(sample_names), list(gene_names), copy=False)
    notes = [note] if spared.any() else []
    if uncalled := [name for name in inputs if name not in gene_names]:
        table = table.reindex(columns=[*gene_names, *uncalled], fill_value=np.float32(0))
        notes.append(f"Read as not mutated, since they have no call: {preview(uncalled)}.")
    return with_notes(table, notes)
