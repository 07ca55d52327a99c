"""How high each node's inputs are in each sample, without labels."""

from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.samples import as_inputs
from kpnn2_pyg.analysis.upstream import computed_nodes, signed_members
from kpnn2_pyg.arguments import require
from kpnn2_pyg.prior.spec import Spec


def node_activities(spec: Spec, data: Any, **table_options: Any) -> pd.DataFrame:
    """How far each node's inputs lie above the sample's other inputs, as a t value.

    In a signed prior, an input that inhibits the node counts against it. Each sample is scored by
    itself, so new samples are comparable with old ones.

    Parameters
    ----------
    spec
        A layered or a cyclic prior.
    data, table_options
        As for `rank_nodes`. A missing value is left out of its sample's scores.

    Returns
    -------
    Samples x the IDs of all nodes that are not inputs, in the order of ``data``, so that it fits
    ``adata.obsm``. A node that holds none or all of a sample's inputs gets 0.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": [*"abcd"], "target": [*"PPQQ"]}))
    >>> table = pd.DataFrame({"a": [9.0], "b": [8.0], "c": [1.0], "d": [2.0]})
    >>> kp.node_activities(spec, table).round().iloc[0].to_dict()
    {'P': 10.0, 'Q': -10.0}
    """
    inputs = as_inputs(require(spec, Spec, "spec"), data, table_options)
    weights = signed_members(spec).astype(np.float32)
    found = np.empty((len(inputs), weights.shape[0]), np.float32)
    for rows in inputs.parts(np.arange(len(inputs))):
        x = inputs[rows].numpy().T.copy()
        is_known = ~np.isnan(x)
        count = is_known.sum(axis=0, dtype=np.float32).clip(min=1)
        x[~is_known] = 0
        x -= x.sum(axis=0, dtype=float) / count * is_known
        x /= np.abs(x).max(axis=0).clip(min=1e-30)
        known = (is_known[:, :1] if is_known.all() else is_known).astype(np.float32)
        spread = abs(weights) @ known - np.square(weights @ known) / count
        spread *= np.einsum("ij,ij->j", x, x)
        correlation = weights @ x / np.sqrt(np.where(spread > 1e-6, spread, np.inf))
        freedom = (count - 2).clip(min=0)
        found[rows] = (correlation * np.sqrt(freedom / (1 - correlation**2).clip(min=1e-6))).T
    nodes = pd.Index(computed_nodes(spec), name="node")
    return pd.DataFrame(found, pd.Index(inputs.samples, name="sample"), nodes, copy=False)
