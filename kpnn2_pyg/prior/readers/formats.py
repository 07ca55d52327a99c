"""The reader for a file, by its extension."""

import re
from collections.abc import Callable

import pandas as pd

from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.prior.readers.edgelist import read_edgelist
from kpnn2_pyg.prior.readers.gmt import read_gmt
from kpnn2_pyg.prior.readers.graphml import read_graphml
from kpnn2_pyg.prior.readers.ontology import read_gaf, read_obo
from kpnn2_pyg.prior.readers.reactome import read_reactome
from kpnn2_pyg.prior.readers.sif import read_sif

_REACTOME = re.compile(r"2_?reactome|reactome_?pathways_?relation", re.IGNORECASE)
_READERS: dict[str, Callable[..., pd.DataFrame]] = {
    ".gaf": read_gaf,
    ".gmt": read_gmt,
    ".graphml": read_graphml,
    ".obo": read_obo,
    ".sif": read_sif,
    ".xml": read_graphml,
}


def reader_for(path: FilePath) -> Callable[..., pd.DataFrame]:
    """Reactome's files go by their names. Any other file is taken for an edge list."""
    file = Source(path)
    is_reactome = _REACTOME.search(file.path.name)
    return _READERS.get(file.format, read_reactome if is_reactome else read_edgelist)
