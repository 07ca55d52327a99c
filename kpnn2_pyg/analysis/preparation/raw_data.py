"""Preparing a table for training, and new tables in the same way."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.preparation.genes import matched
from kpnn2_pyg.analysis.preparation.normalisation import Normalisation
from kpnn2_pyg.analysis.samples import checked_tables
from kpnn2_pyg.data.backed import Backed
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import Kpnn2Error, advice
from kpnn2_pyg.io.genes.translation import IdTable
from kpnn2_pyg.prior.spec import Spec

Options = dict[str, Any]


def for_training(
    spec: Spec, data: Any, options: Options, counts: str | None
) -> tuple[Any, Options, Normalisation]:
    """The data and table options to go on with, and how to treat new samples alike."""
    if counts is None or counts == "keep":
        return data, options, Normalisation()
    table = _whole_table(spec, data, options)
    normalisation = Normalisation.fitted(table, counts)
    table = normalisation.apply(table)
    if (unexpressed := normalisation.unexpressed(table)).any():
        # An input that never varies is neither tested nor given a weight.
        table.matrix[:, unexpressed] = 0
    return table, {}, normalisation


def as_in_training(
    spec: Spec, data: Any, options: Options, counts: str | None, normalisation: Normalisation
) -> tuple[Any, Options]:
    if (counts or normalisation.method) == "keep":
        return data, options
    return normalisation.repeat(_whole_table(spec, data, options), counts), {}


def with_genes_matched(
    spec: Spec, data: Any, options: Options, ids: IdTable | None, merging: str | None
) -> tuple[Any, Options]:
    """Named as the command line named the training data, if it matched genes by ``merging``."""
    if merging is None:
        return data, options
    table, *others = checked_tables(spec, data, options).values()
    if others or isinstance(table.matrix, Backed) or set(table.features) <= set(spec.input_nodes):
        return data, options
    return matched(_whole_table(spec, data, options), spec.input_nodes, ids, merging)[0], {}


def _whole_table(spec: Spec, data: Any, options: Options) -> Table:
    """All features, since those outside the prior show a sample's depth too."""
    table, *others = checked_tables(spec, data, options).values()
    matrix = table.matrix
    if isinstance(matrix, pd.DataFrame):
        numeric = np.array([kind.kind in "iufb" for kind in matrix.dtypes])
        values = matrix.loc[:, numeric].to_numpy(np.float32, na_value=np.nan)
        names = np.array(table.features, object)[numeric].tolist()
        table = replace(table, matrix=values, features=names)
    elif hasattr(matrix, "tocsr"):
        table = replace(table, matrix=matrix.tocsr())
    elif not isinstance(matrix, np.ndarray):
        raise Kpnn2Error(advice("`counts` needs the data in memory. Call .to_memory() first."))
    if others:
        raise Kpnn2Error(advice("`counts` applies to a single table. Normalise each one first."))
    return table
