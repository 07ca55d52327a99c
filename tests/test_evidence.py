"""The held-out test, against shuffling done by brute force."""

from itertools import permutations

import numpy as np
import pytest
from scipy.special import ndtr

from kpnn2_pyg.analysis.evidence import Evidence, fold_evidence


def test_moments_are_those_of_all_shuffles():
    random = np.random.default_rng(0)
    activity, y = random.exponential(size=(7, 3)) ** 2, np.array([0, 0, 0, 0, 0, 1, 3.0])
    found = fold_evidence(activity, y, np.arange(7))
    standard = (activity - activity.mean(axis=0)) / activity.std(axis=0)
    shuffles = np.array(list(permutations(y))) @ standard
    np.testing.assert_allclose(found.covariance, y @ standard)
    np.testing.assert_allclose(found.between, shuffles.var(axis=0))
    np.testing.assert_allclose(found.third, (shuffles**3).mean(axis=0).clip(min=0))
    np.testing.assert_allclose(found.correlation(), np.corrcoef(y, activity.T)[0, 1:])


def test_copies_within_a_group_add_nothing():
    random = np.random.default_rng(1)
    activity, y = random.normal(size=(8, 4)), np.arange(8.0) % 2
    groups = np.arange(8).repeat(random.integers(1, 30, 8))
    once = fold_evidence(activity, y, np.arange(8))
    np.testing.assert_allclose(fold_evidence(activity[groups], y[groups], groups).z(), once.z())


def test_groups_bound_the_evidence_of_labels_that_vary_within_them():
    y = np.arange(600.0) % 2
    found = fold_evidence(y[:, None], y, np.arange(6).repeat(100))
    np.testing.assert_allclose([found.correlation(), found.z()], [[1], [6**0.5]], rtol=1e-5)


def test_constants_give_no_evidence():
    y, rows = np.arange(10.0), np.arange(10)
    assert fold_evidence(np.full((10, 1), 0.1), y, rows).z() == 0
    assert fold_evidence(y[:, None], np.full(10, 0.1), rows).z() == 0


DRAWS = {
    "normal": lambda random, shape: random.normal(size=shape),
    "sparse": lambda random, shape: (random.random(shape) < 0.03) * 1.0,
    "nearly always on": lambda random, shape: (random.random(shape) > 0.03) * 1.0,
    "skewed": lambda random, shape: random.lognormal(size=shape),
    "outliers": lambda random, shape: random.standard_t(2, size=shape),
}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(
    ("size", "cases", "per_group"), [(12, 6, 1), (60, 3, 1), (60, 1, 1), (40, 4, 10)]
)
def test_tails_hold_under_the_null(draw, size, cases, per_group):
    random, nodes = np.random.default_rng(2), 20_000
    y, groups = np.zeros(size), np.arange(size) // per_group
    y[:: size // cases] = 1
    folds = [fold_evidence(DRAWS[draw](random, (size, nodes)), y, groups) for _ in range(4)]
    p = ndtr(-Evidence(*np.sum(folds, axis=0)).z())
    for level in (0.05, 0.01, 1e-3, 1e-4):
        expected = level * nodes
        assert (p < level).sum() <= 1.2 * expected + 3 * expected**0.5
