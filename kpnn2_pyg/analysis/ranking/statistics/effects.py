"""How far each input follows the outcome, and how far it would by chance."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from kpnn2_pyg.analysis.inputs import Floats, Inputs
from kpnn2_pyg.analysis.ranking.statistics.tails import normal_score
from kpnn2_pyg.analysis.ranking.statistics.units import Units

# Fewer units have too few permutations to show a small p, so they are rotated.
MOST_ROTATED = 24

_DRAWS = 1000
_MOST_PRIOR_FREEDOM = 1e3
_LEAST_PLAUSIBLE = 1e-3


class Effects(NamedTuple):
    """For the inputs that are ``measured``: the effect in the table's units, its ``z``, and the sum
    of ``squares`` that the nuisance leaves.

    ``observed`` is the effect on a scale that no relabelling changes. ``others``
    ``[inputs, draws]`` is the same for permuted outcomes or, if ``is_rotated``, along each axis
    of the space in which the outcome could lie. ``noisier`` is the effect's variance by the units
    that decide it, such as those of a small class (HC2), over its variance by all units.
    """

    measured: np.ndarray
    effect: Floats
    z: Floats
    squares: Floats
    observed: Floats
    others: np.ndarray
    noisier: Floats
    is_rotated: bool


def input_effects(units: Units, inputs: Inputs, random: np.random.Generator) -> Effects:
    """A moderated t per input (Smyth 2004), as a standard normal score."""
    is_rotated = units.dimensions <= MOST_ROTATED
    probes = _axes(units) if is_rotated else _permutations(units, random)
    effect, along, residual, local = np.zeros((4, inputs.width))
    others, axis = np.zeros((inputs.width, probes.shape[1]), probes.dtype), units.axis
    pull = axis**2 / units.freedoms.clip(min=_LEAST_PLAUSIBLE)
    for block in units.blocks(inputs):
        columns, squares = block.columns, np.square(block.residuals)
        effect[columns], along[columns] = block.effect, block.along
        residual[columns], local[columns] = squares.sum(axis=0), pull @ squares
        others[columns] = (block.residuals.T + np.outer(block.along, axis)).astype(
            probes.dtype
        ) @ probes
    total, freedom = residual + along**2, units.dimensions - 1
    measured = np.flatnonzero(total)
    along, total = along[measured], total[measured]
    residual = np.maximum(residual[measured], 1e-6 * total)
    prior_freedom, prior = _variance_prior(residual / freedom, freedom)
    count = prior_freedom + freedom

    def deviation(own: Floats, least: Floats, count: float) -> Floats:
        """An input in units of its own is not shrunk past what its values make plausible."""
        ceiling = least / special.chdtri(freedom, 1 - _LEAST_PLAUSIBLE)
        return np.sqrt(np.minimum((prior_freedom * prior + own) / count, ceiling))

    t = along / deviation(residual, residual + along**2 / freedom, count)
    scale = deviation(total, total, count + 1)
    others = others[measured] / scale[:, None].astype(others.dtype)
    z, noisier = normal_score(t, count), local[measured] * freedom / residual
    return Effects(measured, effect[measured], z, total, along / scale, others, noisier, is_rotated)


def _variance_prior(variances: Floats, freedom: int) -> tuple[float, float]:
    """The degrees of freedom and the variance of the inputs' prior, by the moments of the logs."""
    if len(variances) < 3:
        return 0.0, 0.0
    logs = np.log(variances) - special.digamma(freedom / 2) + np.log(freedom / 2)
    excess = logs.var(ddof=1) - special.polygamma(1, freedom / 2)
    # A prior is worth no more than the inputs that it was estimated from.
    half = min(_MOST_PRIOR_FREEDOM, (len(variances) - 1) * freedom) / 2
    if excess > special.polygamma(1, half):
        half = optimize.brentq(lambda half: special.polygamma(1, half) - excess, 1e-6, half)
    return 2 * half, np.exp(logs.mean() + special.digamma(half) - np.log(half))


def _axes(units: Units) -> Floats:
    return linalg.null_space(units.basis.T) if units.basis.size else np.eye(len(units.outcome))


def _permutations(units: Units, random: np.random.Generator) -> np.ndarray:
    """``[units, draws]``. Within groups, relabelling flips the sign of a group's effect."""
    draws = np.tile(units.axis.astype(np.float32), (_DRAWS, 1))
    if units.is_paired:
        draws[random.random(draws.shape, np.float32) < 0.5] *= -1
    else:
        random.permuted(draws, axis=1, out=draws)
    basis = units.basis.astype(np.float32)
    draws -= draws @ basis @ basis.T
    return (draws / np.linalg.norm(draws, axis=1, keepdims=True).clip(min=1e-6)).T
