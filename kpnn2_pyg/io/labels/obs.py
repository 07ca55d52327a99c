"""The columns of an h5ad file's ``obs``."""

import pandas as pd

from kpnn2_pyg.arguments import name_list
from kpnn2_pyg.errors import advice, preview
from kpnn2_pyg.io.labels.matching import match_samples
from kpnn2_pyg.io.labels.options import LabelOptions
from kpnn2_pyg.io.labels.values import stored_labels
from kpnn2_pyg.io.notes import notes_of, with_notes
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.tables.h5ad import open_h5ad


def open_obs(file: Source) -> pd.DataFrame:
    adata = open_h5ad(file, backed=True)
    adata.file.close()
    return adata.obs


def read_obs(file: Source, options: LabelOptions) -> pd.Series:
    options.refuse_those_for_tables(file)
    obs, column, index = open_obs(file), options.column, options.index
    for argument, name in (("column", column), ("index", column if index is None else index)):
        if name not in obs:
            fix = advice("Give `{}=` one of the columns of obs: {}.", argument, preview(list(obs)))
            raise file.error(fix)
    labels = obs[column] if index is None else obs[column].set_axis(name_list(obs[index], "index"))
    names, rows, notes = match_samples(file, name_list(labels.index, "obs_names"), options)
    labels = labels if options.samples is None else labels.iloc[rows].set_axis(names)
    labels = stored_labels(labels, options.missing, options.as_text)
    return with_notes(labels, notes + notes_of(labels))
