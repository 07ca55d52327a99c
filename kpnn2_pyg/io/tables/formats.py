"""Reading measurements, by the file's format."""

from collections.abc import Callable, Iterable

from kpnn2_pyg.arguments import check_choice, name_collection, name_list
from kpnn2_pyg.io.notes import Measurements
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.tables.cell_ranger import data_source, read_cell_ranger
from kpnn2_pyg.io.tables.h5ad import read_h5ad
from kpnn2_pyg.io.tables.matrix import read_matrix
from kpnn2_pyg.io.tables.options import Prior, PriorNames, TableOptions

# By extension. Any other file is a table of cells, whose layout `read_matrix` recognises.
_READERS: dict[str, Callable[[Source, TableOptions], Measurements]] = {
    ".h5": read_cell_ranger,
    ".h5ad": read_h5ad,
    ".mtx": read_cell_ranger,
}


def read_table(
    path: FilePath,
    prior: "Prior | None" = None,
    *,
    features_in: str | None = None,
    index: str | int | None = None,
    drop: Iterable[str | int] = (),
    keep: Iterable[str] = (),
    annotations: Iterable[str] = (),
    repeats: str | None = None,
    features: Iterable[object] | None = None,
    samples: Iterable[object] | None = None,
    layer: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    sheet: str | int | None = None,
) -> Measurements:
    r"""Read samples x features from CSV, TSV, Excel, Parquet, GCT, MAF, h5ad or 10x files.

    Parameters
    ----------
    path
        The file, which may be compressed, or Cell Ranger's folder.
    prior
        An edge table, graph or spec. Its names tell whether features are in rows or columns.
    features_in
        ``"rows"`` or ``"columns"``. Without it and ``prior``: columns, except in GCT.
    index
        The column that names the rows, if not the obvious one. In h5ad, a column of ``var``.
    drop
        Columns that are not measurements. Those of text are left out in any case.
    keep
        Names of samples. A column of such a name is one, even if it looks like an annotation.
    annotations
        Columns about the samples, such as labels, to leave out if the table has them.
    repeats
        ``"mean"`` or ``"sum"``, to merge features of the same name.
    features, samples
        The names for a file of bare numbers.
    layer
        For h5ad: the layer to use as ``X``, or ``"raw"``.
    decimal, sep, sheet
        The decimal mark, the separator and the sheet, where the file leaves a doubt.

    Returns
    -------
    DataFrame or AnnData
        float32 with NaN for missing cells. h5ad and 10x give an AnnData, and so stay sparse.
        ``attrs["reading_notes"]`` (of an AnnData: ``uns``) says what was left out, if anything.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("counts.csv").write_text("gene,Length,S1,S2\nTP53,2512,3,0\n")
    >>> kp.read_table("counts.csv", features_in="rows").to_dict()
    {'TP53': {'S1': 3.0, 'S2': 0.0}}
    """
    file, known = data_source(path), PriorNames(prior)
    if features_in is not None:
        check_choice(features_in, "features_in", "rows", "columns")
    if repeats is not None:
        check_choice(repeats, "repeats", "mean", "sum")
    options = TableOptions(
        known,
        features_in,
        index,
        [drop] if isinstance(drop, str | int) else list(drop),
        {keep} if isinstance(keep, str) else set(name_collection(keep, "keep")),
        [annotations] if isinstance(annotations, str) else list(annotations),
        repeats,
        None if features is None else name_list(features, "features"),
        None if samples is None else name_list(samples, "samples"),
        layer,
        decimal,
        sep,
        sheet,
    )
    return _READERS.get(file.format, read_matrix)(file, options)
