"""Every node's score, tests, direction and theme in one comparison."""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.sparse import csr_array

from kpnn2_pyg.analysis.inputs import Floats, Inputs
from kpnn2_pyg.analysis.prediction.training import one_thread
from kpnn2_pyg.analysis.ranking.statistics.chance import chance_p
from kpnn2_pyg.analysis.ranking.statistics.combinations import combinations
from kpnn2_pyg.analysis.ranking.statistics.effects import input_effects
from kpnn2_pyg.analysis.ranking.statistics.enrichment import enrichment
from kpnn2_pyg.analysis.ranking.statistics.themes import theme_leaders
from kpnn2_pyg.analysis.ranking.statistics.units import Units
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.registry import Indices

# The share of the error rate that goes to combinations, and the p at which one sets the score.
_COMBINATION_SHARE, _COMBINATION_P = 0.1, 1e-3


class Findings(NamedTuple):
    """Per node, but for ``z`` and ``effect``, which are per input and NaN where it does not vary.

    ``pair_shares`` ``[nodes, inputs]`` says how much of a ``combination`` is due to each input.
    """

    score: Floats
    p: Floats
    p_chance: Floats
    p_competitive: Floats
    balance: Floats
    combination: np.ndarray
    leaders: Indices
    z: Floats
    effect: Floats
    pair_shares: csr_array
    perfect_p: float


@one_thread()
def find(
    units: Units,
    plain: Units | float | None,
    inputs: Inputs,
    members: csr_array,
    seed: np.random.SeedSequence,
) -> Findings:
    """``members`` ``[nodes, inputs]`` is 1 where an input is upstream of a node.

    Where the ``units`` have normal scores, ``plain`` gives the effects on the quantity itself. For
    survival it is the share of the samples that had the event.
    """
    random = np.random.default_rng(seed)
    effects = input_effects(units, inputs, random)
    measured = effects.measured
    if len(measured) == 0:
        raise Kpnn2Error(
            "None of the prior's inputs varies between the samples that are compared, apart from "
            "their groups and covariates. Check the data."
        )
    members = members[:, measured]
    sizes = np.diff(members.indptr)
    score, competitive, balance, shares = enrichment(effects.z, members)
    chance = np.where(sizes > 0, chance_p(effects, members), 1)
    is_combined = np.zeros(len(score), dtype=bool)

    if pairs := combinations(units, inputs, effects, members, random):
        tests = np.stack([chance, competitive]) / (1 - _COMBINATION_SHARE)
        pair_tests = np.stack([pairs.chance_p, pairs.competitive_p])
        is_combined = (pair_tests.max(axis=0) < _COMBINATION_P) & (pairs.score > score)
        pair_tests /= _COMBINATION_SHARE
        is_better = pair_tests.max(axis=0) < tests.max(axis=0)
        chance, competitive = np.where(is_better, pair_tests, tests)
        score = np.where(is_combined, pairs.score, score)
        shares.data = np.where(is_combined.repeat(sizes), pairs.shares.data, shares.data)

    chance, competitive = np.clip([chance, competitive], np.finfo(float).tiny, 1)
    z, effect = np.full((2, inputs.width), np.nan)
    z[measured], effect[measured] = effects.z, effects.effect
    if isinstance(plain, Units):
        effect[measured] = np.concatenate([b.effect for b in plain.blocks(inputs)])[measured]
    elif plain is not None:
        # Peto's estimate of the log hazard ratio: the log-rank sum over its variance.
        effect[measured] *= np.square(units.effect).sum() / (plain * effects.squares)
    carried = shares.data.clip(min=0) * is_combined.repeat(sizes)
    entries = carried, measured[shares.indices], shares.indptr
    pair_shares = csr_array(entries, (len(sizes), len(z)), copy=True)
    pair_shares.eliminate_zeros()
    return Findings(
        score,
        np.maximum(chance, competitive),
        chance,
        competitive,
        np.where(is_combined, 0, balance),
        is_combined,
        theme_leaders(score, shares),
        z,
        effect,
        pair_shares,
        _perfect_p(units),
    )


def _perfect_p(units: Units) -> float:
    """About the least p against chance that so many units allow."""
    return max(2 * special.ndtr(-np.sqrt(units.dimensions)), np.finfo(float).tiny)
