"""Reactome's download files: the hierarchy, a mapping to its lowest level, and pathway names."""

import re

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error, advice, brief, preview
from kpnn2_pyg.io.priors.gmt import read_gmt
from kpnn2_pyg.io.priors.result import edge_table
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.text.cells import Cells, Mask, are_in, matches, start_with
from kpnn2_pyg.io.text.formats import read_grid
from kpnn2_pyg.io.text.grid import Grid
from kpnn2_pyg.prior.edgelist.display_labels import labels_of

_STABLE_ID = r"^R-[A-Z]{3}-\d+$"
_LIKE_AN_ID = re.compile(r"R\W[A-Z]{3}\W\d", re.IGNORECASE)
_MAPPING_WIDTHS = (6, 8)
_COMMON_NAMES = {"human": "HSA", "mouse": "MMU", "rat": "RNO", "yeast": "SCE", "zebrafish": "DRE"}


def read_reactome(
    relations: FilePath,
    mapping: FilePath | None = None,
    names: FilePath | None = None,
    *,
    species: str = "Homo sapiens",
) -> pd.DataFrame:
    r"""Read one species of Reactome as edges: member -> pathway -> parent pathway.

    A pathway without members has no parent in the table; `prune` removes it with the other
    inputs that were not measured.

    Parameters
    ----------
    relations
        ``ReactomePathwaysRelation.txt``. Or a mapping alone, such as one to all levels.
    mapping
        A file such as ``UniProt2Reactome.txt`` or ``Ensembl2Reactome.txt``, or
        ``ReactomePathways.gmt``. Without it, the result is the hierarchy alone.
    names
        ``ReactomePathways.txt``, for labels. The mapping labels only the pathways that it holds.
    species
        The Latin name, or the code in the stable IDs, such as ``"MMU"``.

    Returns
    -------
    DataFrame
        ``source`` and ``target``. Pathways are named by their stable IDs.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("relations.txt").write_text("R-HSA-1\tR-HSA-2\nR-MMU-1\tR-MMU-2\n")
    >>> kp.read_reactome("relations.txt").to_numpy().tolist()
    [['R-HSA-2', 'R-HSA-1']]
    """
    prefix = f"R-{_species_code(require(species, str, 'species'))}-"
    file = Source(relations)
    grid = read_grid(file)
    if mapping is None and names is None and grid.width in _MAPPING_WIDTHS:
        members, pathways, shown = _mapping_columns(grid, prefix)
        return edge_table(file, members, pathways, labels=shown)
    parents, children = _columns(grid, "the hierarchy", prefix, ids=(0, 1), widths=(2,))
    sources, targets = children.chunks, parents.chunks
    labels: dict[str, str] = {}
    if mapping is not None:
        members, pathways, labels = _read_mapping(Source(mapping), prefix)
        hierarchy = pa.chunked_array(sources + targets).unique()
        if are_in(pathways.unique(), hierarchy).mean() < 0.5:
            raise Source(mapping).error(
                f"Most of its pathways are not in {file.name}. Use a mapping to pathways, not to "
                "reactions, from the same release."
            )
        sources, targets = members.chunks + sources, pathways.chunks + targets
    if names is not None:
        ids, shown = _columns(
            read_grid(Source(names)), "the names", prefix, (0,), (2, 3), others=(1,)
        )
        labels.update(zip(ids.to_pylist(), shown.to_pylist(), strict=True))
    return edge_table(file, pa.chunked_array(sources), pa.chunked_array(targets), labels=labels)


def _species_code(species: str) -> str:
    words = species.upper().replace("_", " ").split()
    if species.lower() in _COMMON_NAMES:
        return _COMMON_NAMES[species.lower()]
    if len(words) == 1 and len(words[0]) == 3:
        return words[0]
    if len(words) < 2:
        fault = advice("`species=` must be a Latin name such as 'Mus musculus'")
        raise Kpnn2Error(fault + f", not {brief(species)}.")
    return words[0][0] + words[-1][:2]


def _read_mapping(file: Source, prefix: str) -> tuple[Cells, Cells, dict[str, str]]:
    if file.format == ".gmt":
        sets = read_gmt(file.path)
        members, pathways = (pa.chunked_array([sets[end].tolist()]) for end in sets.columns)
        own = _of_species(file, pathways, prefix)
        return members.filter(own), pathways.filter(own), dict(labels_of(sets))
    return _mapping_columns(read_grid(file), prefix)


def _mapping_columns(grid: Grid, prefix: str) -> tuple[Cells, Cells, dict[str, str]]:
    # Files with physical entities have two more columns after the first.
    pathways, members, shown = _columns(
        grid, "a mapping", prefix, (-5,), _MAPPING_WIDTHS, others=(0, -3)
    )
    first = pc.index_in(pathways.unique(), pathways)
    labels = zip(pathways.take(first).to_pylist(), shown.take(first).to_pylist(), strict=True)
    return members, pathways, dict(labels)


def _columns(
    grid: Grid,
    what: str,
    prefix: str,
    ids: tuple[int, ...],
    widths: tuple[int, ...],
    others: tuple[int, ...] = (),
) -> list[pa.ChunkedArray]:
    """The rows of one species: the columns ``ids``, which hold pathway IDs, and ``others``."""
    expected = (
        f"This is not a row of {what} as Reactome writes it. The files go in the order relations, "
        "mapping, names; read other tables with read_edgelist."
    )
    if grid.width not in widths:
        raise grid.error(expected, 0)
    with_id = (row for row, cells in enumerate(grid.top) if any(map(_LIKE_AN_ID.match, cells)))
    grid = grid.from_row(next(with_id, 0))
    columns = [grid.names(i, "name") for i in (*ids, *others)]
    for column in columns[: len(ids)]:
        distinct = column.unique()
        if len(odd := distinct.filter(~matches(distinct, _STABLE_ID))):
            raise grid.error(expected, pc.index(column, odd[0]).as_py())
    own = _of_species(grid.source, columns[0], prefix)
    return [column.filter(own) for column in columns]


def _of_species(file: Source, pathways: Cells, prefix: str) -> Mask:
    own = start_with(pathways, prefix)
    if not own.any():
        found = pathways.unique().to_pylist()
        codes = sorted({name[2:5] for name in found if name.startswith("R-")})
        raise file.error(
            f"No pathway ID starts with {prefix!r}; it has {preview(codes or found)}. "
            + advice("Choose another `species=`, or another file.")
        )
    return own
