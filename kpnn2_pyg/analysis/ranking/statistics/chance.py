"""Whether a node's inputs follow the outcome more than chance allows, given their correlation."""

import numpy as np
from scipy import special
from scipy.sparse import csr_array

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.ranking.statistics.effects import Effects
from kpnn2_pyg.analysis.ranking.statistics.tails import gamma_tail, quadratic_tail


def chance_p(effects: Effects, members: csr_array) -> Floats:
    """Per row of ``members``: the better of the tests for moving together, and at all."""
    observed, others = effects.observed, effects.others
    members = members.astype(others.dtype)
    noisier = members @ effects.noisier / np.diff(members.indptr).clip(min=1)
    noisier = noisier.clip(min=max(1, effects.noisier.mean()))
    together, apart = np.square(members @ observed) / noisier, members @ observed**2 / noisier
    if effects.is_rotated:
        # The outcome's axis is uniform on a sphere (Langsrud 2005).
        size = others.shape[1]
        share = together / np.square(members @ others).sum(axis=1).clip(min=1e-300)
        first = special.betainc((size - 1) / 2, 0.5, (1 - share).clip(0, 1))
        products = members @ (others[:, :, None] * others[:, None]).reshape(len(others), -1)
        spectrum = np.linalg.eigvalsh(products.reshape(-1, size, size))
        second = quadratic_tail(spectrum - apart[:, None])
    else:
        first = gamma_tail(together, np.square(members @ others))
        second = gamma_tail(apart, members @ others**2)
    return np.minimum(2 * np.minimum(first, second), 1)
