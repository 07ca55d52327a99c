"""The test: does a node's activity follow the outcome in samples that the model has not seen?"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kpnn2_pyg.registry import Indices

Floats = NDArray[np.float64]

# Activities are float32, so a smaller relative spread is rounding.
_FLAT = 1e-6
_LEAST_SKEW = 1e-6


class Evidence(NamedTuple):
    """Sums per node that add up over independent folds. Every group has weight 1.

    ``covariance`` is the statistic. The rest is its distribution if groups' labels were shuffled
    within the fold (``between``, ``third``, ``fourth``: cumulants), and two estimates of the
    variance that comes from labels which differ within groups.
    """

    covariance: Floats
    largest: Floats
    between: Floats
    third: Floats
    fourth: Floats
    within_observed: Floats
    within_shuffled: Floats

    def correlation(self) -> Floats:
        return _ratio(self.covariance, self.largest)

    def z(self) -> Floats:
        """A standard normal score under the null, with the tail of a gamma where it is heavier."""
        variance = self.between + np.maximum(self.within_observed, self.within_shuffled)
        plain = _ratio(self.covariance, np.sqrt(variance))
        skew = np.maximum(
            _ratio(self.third, variance**1.5), np.sqrt(_ratio(self.fourth, 1.5 * variance**2))
        ).clip(min=_LEAST_SKEW)
        # Wilson and Hilferty's cube root, continued as a straight line below the mean.
        rise = np.cbrt(1 + skew * plain.clip(min=0) / 2) - 1
        return 6 / skew * rise + plain.clip(max=0)


def fold_evidence(activity: Floats, y: Floats, groups: Indices) -> Evidence:
    """For ``activity`` ``[samples, nodes]`` and ``y`` ``[samples]``, sorted by ``groups``."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    sizes, count = np.diff(starts, append=len(groups)), len(starts)

    def means(values: Floats) -> Floats:
        return values if count == len(groups) else np.add.reduceat(values, starts) / sizes[:, None]

    a, b = means(activity), means(y[:, None])
    level = np.abs(a).mean(axis=0)
    inner = a_inner = b_inner = np.zeros((count, 1))
    if count < len(groups):
        a_rest, b_rest = activity - a.repeat(sizes, axis=0), y[:, None] - b.repeat(sizes, axis=0)
        inner, a_inner, b_inner = means(a_rest * b_rest), means(a_rest**2), means(b_rest**2)
    a, b = a - a.mean(axis=0), b - b.mean()
    squares = a * a
    a2, b2 = squares.sum(axis=0), (b**2).sum()
    spread = np.sqrt((a2 + a_inner.sum(axis=0)) / count)
    b_total = b2 + b_inner.sum()
    # Each fold's activity counts in units of its own spread, which no shuffle changes.
    unit = _ratio((spread > _FLAT * level) * float(np.ptp(y) > 0), spread)
    between = a2 * b2 / max(count - 1, 1)
    third = (squares * a).sum(axis=0) * (b**3).sum() * count / max((count - 1) * (count - 2), 1)
    a_excess = _ratio(count * (squares * squares).sum(axis=0), a2**2) - 3
    b_excess = _ratio(count * (b**4).sum(), b2**2) - 3
    shuffled = (a_inner * b_inner / np.maximum(sizes - 1, 1)[:, None]).sum(axis=0)
    return Evidence(
        covariance=((a * b).sum(axis=0) + inner.sum(axis=0)) * unit,
        largest=np.full(len(unit), np.sqrt(count * b_total)),
        between=between * unit**2,
        third=third.clip(min=0) * unit**3,
        fourth=(a_excess * b_excess - 6).clip(min=0) / count * between**2 * unit**4,
        within_observed=(inner**2).sum(axis=0) * unit**2,
        within_shuffled=shuffled * unit**2,
    )


def _ratio(above: Floats, below: Floats) -> Floats:
    """0 where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.inf)
