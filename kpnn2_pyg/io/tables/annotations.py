"""With features in rows: which columns describe the features, and which are samples.

A title settles it only if nobody would give it to a sample. One that could be either, such as
``start``, ``Ref`` or ``GC``, needs the numbers or the neighbouring columns to agree.
"""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kpnn2_pyg.errors import advice, preview
from kpnn2_pyg.io.tables.header import heads_names
from kpnn2_pyg.io.text.grid import Grid
from kpnn2_pyg.io.text.numbers import are_missing


def _title(nouns: str) -> re.Pattern[str]:
    """For titles as `_squeezed` gives them: these nouns, among words that only qualify them."""
    qualifiers = (
        "n|no|nr|num|number|of|in|per|all|total|mean|avg|average|median|max|min|gene|genes|"
        "transcript|tx|cds|exon|exonic|feature|probe|protein|region|peak|genomic|sequence|seq|"
        "eff|effective|merged|union|unique|razor|shared|proteotypic|stripped|combined|identified|"
        "first|calc|adj|adjusted|global|pg|sum|percent|percentage|pct|content|count|name|bp|kb|"
        "aa|da|kda|hg19|hg38|exp|molecular|sequest|ht|mascot|confidence|anova|reference"
    )
    return re.compile(rf"({qualifiers})*({nouns})({qualifiers}|{nouns})*")


_CHROMOSOME = "chr|chrom|chromosome|seqnames?|contig|strand"
_PLACED = _title(_CHROMOSOME)
_SURE = _title(
    f"{_CHROMOSOME}|length|(gene|tx|eff)len|width|description|desc|title|annotation|comments?|notes?|biotype|"
    "sequences|peptides|psms|spectra|aas|exons|transcripts|isoforms|proteins|proteingroups|"
    "precursors|peptidecount|numberpsm|ncells|empai|dispersions?|variance|anovap|geneversion|"
    "coverage|probability|molweight|molecularweight|mwkda|calcpi|gccontent|genegc|percentgc|"
    "gcpercent|basemean|aveexpr|logcpm|log2?fc|log2?foldchange|lfcse|[pq]val(ue)?|padj|fdr|"
    "taxid|taxonomyid|(start|end|stop)(pos|position)"
)
_DOUBTFUL = _title("gc|mw|mass|pi|score|size|stat|pep|len|psm|sd|stdev|bases|intensity|ibaq")
# Illumina's arrays have such a column beside each sample.
_DETECTION = re.compile(r".*detection(p|pval|pvalue)?\d*")
_POSITION = _title("pos|position|tss")
_START, _END = _title("start|begin|from"), _title("end|stop|to")
_IDENTIFIER = re.compile(r".*(ids?|accession|entrez|ensembl|locus|probe|symbols?|names?|genes?)")
_UNIT = re.compile(
    r"(tpm|fpkm|rpkm|cpm|numreads|(est|expected|raw|read)?counts?|scaledestimate|"
    r"unstranded|stranded(first|second)|uq)+"
)
# MaxQuant and its like write several kinds of number per sample. These are meant for comparing.
_LFQ = re.compile(r"lfqintensity.+|.+maxlfqintensity")
_INTENSITY = re.compile(r"intensity|ibaq|spectralcount")
_ABOUT_PROTEINS = _title("peptides|proteins|molweight|coverage")


def _squeezed(title: str) -> str:
    return re.sub(r"[\W_]+", "", title).lower()


def is_annotation(title: str) -> bool:
    """Whether this names a length, a position or the like, given that it names no sample."""
    return any(kind.fullmatch(_squeezed(title)) for kind in (_SURE, _START, _END, _POSITION))


def sample_columns(grid: Grid, columns: list[int], index: int, kept: Collection[int]) -> list[int]:
    """Those of the ``columns`` that hold a sample. The ``kept`` ones do in any case."""
    header, titles = grid.titles, list(map(_squeezed, grid.titles))
    if lfq := [column for column in columns if _LFQ.fullmatch(titles[column])]:
        return sorted({*lfq, *kept})
    undecided = [column for column in columns if column not in kept]
    about = [header[c] for c in undecided if _ABOUT_PROTEINS.fullmatch(titles[c])]
    if about and any(_INTENSITY.search(titles[column]) for column in columns):
        raise grid.error(
            f"{preview(about)} describe proteins, and no 'LFQ intensity' columns tell which are "
            "the samples. Keep the names and one column per sample: delete the others, or name "
            + advice("them with `drop=`.")
        )
    notes = {c for c in undecided if _SURE.fullmatch(titles[c]) or _DETECTION.fullmatch(titles[c])}
    notes |= _coordinates(grid, titles, undecided)
    # Such as GC after Length.
    for column in undecided:
        if column - 1 in notes and _DOUBTFUL.fullmatch(titles[column]):
            notes.add(column)
    notes |= {c for c in undecided if _holds_ids(grid, c, header[c], c < index)}
    notes |= _unlike_the_samples(grid, titles, [c for c in undecided if c not in notes])
    for column in (column for column in undecided if column not in notes):
        if re.search(r"\d", titles[column]) or not are_missing(grid.cells(column)).all():
            break
        notes.add(column)
    samples = [column for column in columns if column not in notes]
    if len(units := [header[c] for c in samples if _UNIT.fullmatch(titles[c])]) > 1:
        raise grid.error(
            f"It holds only one sample, in several units: {preview(units)}. Join one of these "
            "columns from each sample's file into one table, "
            + advice("or leave out the others with `drop=`.")
        )
    return samples


def _unlike_the_samples(grid: Grid, titles: list[str], columns: list[int]) -> set[int]:
    """A doubtful title beside numbered samples, and true or false beside numbers."""
    doubtful = {
        c for c in columns if _DOUBTFUL.fullmatch(titles[c]) or _POSITION.fullmatch(titles[c])
    }
    first = next(iter(grid.top), [""] * grid.width)
    truths = {c for c in columns if first[c].lower() in ("true", "false")}
    others = [titles[c] for c in columns if c not in doubtful and c not in truths]
    are_numbered = len(others) > 1 and all(re.search(r"\d", title) for title in others)
    return (doubtful if are_numbered else set()) | (truths if len(others) > 1 else set())


def _whole_numbers(grid: Grid, column: int) -> np.ndarray | None:
    """The column, if each of its numbers is whole. Other cells are NaN."""
    cells = pc.replace_substring_regex(grid.cells(column), r",(\d\d?)$", r".\1")
    values = pd.to_numeric(cells.to_numpy(), errors="coerce").astype(np.float64)
    known = values[~np.isnan(values)]
    return values if len(known) and (known == known.round()).all() else None


def _coordinates(grid: Grid, titles: list[str], columns: list[int]) -> set[int]:
    """Starts and ends that stand beside a chromosome, or that always enclose a stretch."""
    found = set()
    for column in columns:
        beside = titles[max(column - 2, 0) : column + 3]
        if _START.fullmatch(titles[column]) and _END.fullmatch("".join(titles[column + 1 :][:1])):
            first, last = (_whole_numbers(grid, c) for c in (column, column + 1))
            is_stretch = first is not None and last is not None and not (last <= first).any()
            if is_stretch or any(map(_PLACED.fullmatch, beside)):
                found |= {column, column + 1}
        elif (
            column and _POSITION.fullmatch(titles[column]) and _PLACED.fullmatch(titles[column - 1])
        ):
            found.add(column)
    return found


def _holds_ids(grid: Grid, column: int, title: str, is_before_names: bool) -> bool:
    """``Entrez ID`` does. ``X`` or ``Ref`` does only if it numbers the rows."""
    if not heads_names(title):
        return False
    if not title or _IDENTIFIER.fullmatch(_squeezed(title)) or title.startswith("Unnamed"):
        return bool(title) or column == 0
    values = _whole_numbers(grid, column)
    if values is None or len(np.unique(values)) < len(values):
        return False
    return is_before_names or (values[0] in (0, 1) and bool((np.diff(values) == 1).all()))
