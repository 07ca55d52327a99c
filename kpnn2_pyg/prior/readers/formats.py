"""The reader for a file, by its extension."""

from collections.abc import Callable

import pandas as pd

from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.prior.readers.edgelist import read_edgelist
from kpnn2_pyg.prior.readers.gmt import read_gmt
from kpnn2_pyg.prior.readers.graphml import read_graphml
from kpnn2_pyg.prior.readers.ontology import read_gaf, read_obo
from kpnn2_pyg.prior.readers.sif import read_sif

_READERS: dict[str, Callable[..., pd.DataFrame]] = {
    ".gaf": read_gaf,
    ".gmt": read_gmt,
    ".graphml": read_graphml,
    ".obo": read_obo,
    ".sif": read_sif,
    ".xml": read_graphml,
}


def reader_for(path: FilePath) -> Callable[..., pd.DataFrame]:
    """Any other extension is taken for an edge list."""
    return _READERS.get(Source(path).format, read_edgelist)
