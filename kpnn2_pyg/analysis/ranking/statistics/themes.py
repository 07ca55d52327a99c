"""Nodes that owe their score to the same inputs."""

import numpy as np
from scipy.sparse import csr_array

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.registry import Indices


def theme_leaders(score: Floats, shares: csr_array) -> Indices:
    """For each node, the node that stands for its theme.

    From the best node down, a node leads a new theme and claims its inputs, unless earlier themes
    have claimed over half of the sum of its ``shares``. It then joins the one that has claimed
    most.
    """
    leaders = np.arange(len(score))
    owners = np.full(shares.shape[1], -1)
    for node in np.argsort(-score, kind="stable"):
        own = slice(*shares.indptr[node : node + 2])
        inputs, weights = shares.indices[own], shares.data[own]
        if weights.sum() <= 0:
            weights = weights.clip(min=1e-9)
        is_claimed = owners[inputs] >= 0
        if weights[is_claimed].sum() > weights.sum() / 2:
            leaders[node] = np.bincount(owners[inputs[is_claimed]], weights[is_claimed]).argmax()
        else:
            owners[inputs[~is_claimed]] = node
    return leaders
