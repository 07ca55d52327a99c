"""Tail probabilities far beyond what counting random draws could reach."""

import numpy as np
from scipy import special

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.registry import Indices

_BISECTIONS = 50
_LEAST_SKEW = 0.05
_TILTS = np.geomspace(1e-3, 1e3, 160)


def normal_score(t: Floats, freedom: float | Indices) -> Floats:
    """Wallace's (1959) approximation, which holds far into the tails, where p would be 0."""
    size = np.sqrt(freedom * np.log1p(t**2 / freedom))
    return np.sign(t) * size * (8 * freedom + 1) / (8 * freedom + 3)


def gamma_tail(observed: Floats, draws: np.ndarray) -> Floats:
    """Per row, by the shifted gamma that has the mean, variance and skew of its ``draws``."""
    mean = draws.mean(axis=-1)
    centred = draws - mean[..., None]
    squares = np.square(centred)
    spread = np.sqrt(squares.mean(axis=-1, dtype=float)).clip(min=1e-30)
    skew = ((squares * centred).mean(axis=-1, dtype=float) / spread**3).clip(min=_LEAST_SKEW)
    shape = 4 / skew**2
    return special.gammaincc(shape, (shape + (observed - mean) / spread * shape**0.5).clip(min=0))


def quadratic_tail(weights: Floats) -> Floats:
    """Per row, the chance that a sum of squared normal numbers with these weights is above 0."""
    size = np.abs(weights).max(axis=1, keepdims=True).clip(min=1e-300)
    weights = weights / size
    # The saddlepoint lies between the two poles of the generating function.
    low = 0.5 / weights.min(axis=1, keepdims=True).clip(max=-1e-12)
    high = 0.5 / weights.max(axis=1, keepdims=True).clip(min=1e-12)
    for _ in range(_BISECTIONS):
        tilt = (low + high) / 2
        is_past = (weights / (1 - 2 * tilt * weights)).sum(axis=1, keepdims=True) > 0
        low, high = np.where(is_past, low, tilt), np.where(is_past, tilt, high)
    terms = 1 - 2 * tilt * weights
    curvature = 2 * np.square(weights / terms).sum(axis=1)
    return _saddlepoint_tail(tilt[:, 0], np.log(terms).sum(axis=1) / 2, curvature)


def draw_tail(values: Floats, sums: Floats, sizes: Indices) -> Floats:
    """The chance that so many of ``values``, drawn without replacement, reach these ``sums``."""
    count, spread = len(values), values.std()
    if spread == 0:
        return np.ones(len(sums))
    means = (sums / sizes.clip(min=1) - values.mean()) / spread
    values = (values - values.mean()) / spread
    odds = np.exp(_TILTS[:, None] * (values - values.max()))
    total = odds.sum(axis=1)
    tilted = odds @ values / total
    curvature = (odds @ values**2 / total - tilted**2).clip(min=1e-9)
    rate = _TILTS * (tilted - values.max()) - np.log(total / count)
    # So many draws with replacement have a mean of the same variance.
    draws = sizes * (count - 1) / (count - sizes).clip(min=1)
    tilt, root, curvature = (
        np.interp(means, tilted, curve) for curve in (_TILTS, np.sqrt(rate.clip(0)), curvature)
    )
    tail = _saddlepoint_tail(tilt, draws * root**2, draws * curvature)
    ways = (
        special.gammaln(count + 1) - special.gammaln(sizes + 1) - special.gammaln(count - sizes + 1)
    )
    return np.where(means > _TILTS[0], np.maximum(tail, np.exp(-ways)), 1)


def _saddlepoint_tail(tilt: Floats, rate: Floats, curvature: Floats) -> Floats:
    """Barndorff-Nielsen's r*, from the tilt, the fall in log density and the tilted variance."""
    root = np.sqrt(2 * rate.clip(min=1e-8))
    # A tilted variance near 0 means that the sum is at the edge of its range, where r* fails.
    correction = np.log((np.abs(tilt) * np.sqrt(curvature) / root).clip(min=0.25)) / root
    return special.ndtr(-np.sign(tilt) * (root + np.where(root > 0.05, correction, 0)))
