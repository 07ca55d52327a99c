"""The reader for a file, by its extension or else by its contents."""

import re
from collections.abc import Callable, Collection

import pandas as pd

from kpnn2_pyg.io.priors.edgelist import read_edgelist
from kpnn2_pyg.io.priors.gmt import read_gmt
from kpnn2_pyg.io.priors.graphml import read_graphml
from kpnn2_pyg.io.priors.ontology import read_gaf, read_obo
from kpnn2_pyg.io.priors.reactome import read_reactome
from kpnn2_pyg.io.priors.recognition import recognised_format
from kpnn2_pyg.io.priors.sif import is_table, read_sif
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.text.formats import is_text

_REACTOME = re.compile(r"2_?reactome|reactome_?pathways_?relation", re.IGNORECASE)
# By extension. Any other file is recognised by its contents, or else is an edge list.
_READERS: dict[str, Callable[..., pd.DataFrame]] = {
    ".gaf": read_gaf,
    ".gmt": read_gmt,
    ".gmx": read_gmt,
    ".graphml": read_graphml,
    ".obo": read_obo,
    ".sif": read_sif,
    ".xml": read_graphml,
}


def reader_for(path: FilePath, options: Collection[str] = ()) -> Callable[..., pd.DataFrame]:
    """``options`` are the reader's arguments. Reactome's files go by their names."""
    file = Source(path)
    if file.format == ".sif" and ("source" in options or is_table(file.read_text())):
        return read_edgelist
    if file.format in _READERS:
        return _READERS[file.format]
    if _REACTOME.search(file.path.name):
        return read_reactome
    if "first_member" in options:
        return read_gmt
    if is_text(file) and "source" not in options:
        return _READERS.get(recognised_format(file.read_text()) or "", read_edgelist)
    return read_edgelist
