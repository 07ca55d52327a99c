"""The statistics of a ranking, against dense least squares and against counting."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.ranking.statistics import effects, tails
from kpnn2_pyg.analysis.ranking.statistics.chance import chance_p
from kpnn2_pyg.analysis.ranking.statistics.design import as_units
from kpnn2_pyg.analysis.ranking.statistics.enrichment import enrichment
from kpnn2_pyg.analysis.ranking.statistics.themes import theme_leaders
from kpnn2_pyg.analysis.samples import as_samples

GENES = [f"g{number:03}" for number in range(300)]
SPEC = kp.parse_layered(pd.DataFrame({"source": GENES, "target": np.arange(300) // 10}))


def found_effects(x, y, **design):
    samples = as_samples(SPEC, pd.DataFrame(x, columns=GENES), y, {}, **design)
    units = as_units(samples, samples.outcome.contrasts()[0])
    return effects.input_effects(units, samples.inputs, np.random.default_rng(0))


def least_squares(x, y, *nuisance):
    """The coefficient of y, its t, and the degrees of freedom."""
    design = np.column_stack([y, np.ones(len(y)), *nuisance]).astype(float)
    coefficients, _, rank, _ = np.linalg.lstsq(design, x, rcond=None)
    variances = np.square(x - design @ coefficients).sum(axis=0) / (len(y) - rank)
    errors = np.sqrt(variances * np.linalg.pinv(design.T @ design)[0, 0])
    return coefficients[0], coefficients[0] / errors, len(y) - rank


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("design", ["plain", "covariates", "pairs", "pairs and covariate"])
def test_effects_are_those_of_least_squares(design, seed, monkeypatch):
    monkeypatch.setattr(effects, "_variance_prior", lambda *_: (0.0, 0.0))
    random = np.random.default_rng(seed)
    y, pairs = np.arange(20) % 2 == 1, np.arange(20) // 2
    about = pd.DataFrame({"age": random.normal(size=20), "batch": random.integers(1, 4, 20)})
    x = random.normal(size=(20, 300)) + np.outer(y + about.age, random.normal(size=300))
    options, nuisance = {
        "plain": ({}, []),
        "covariates": ({"covariates": about}, [about.age, pd.get_dummies(about.batch)]),
        "pairs": ({"groups": pairs}, [np.eye(10)[pairs]]),
        "pairs and covariate": (
            {"groups": pairs, "covariates": about.age},
            [np.eye(10)[pairs], about.age],
        ),
    }[design]
    found = found_effects(x, y, **options)
    effect, t, freedom = least_squares(x, y, *nuisance)
    np.testing.assert_allclose(found.effect, effect, atol=1e-5)
    exact = np.sign(t) * stats.norm.isf(stats.t.sf(np.abs(t), freedom))
    np.testing.assert_allclose(found.z, exact, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("groups", [None, np.arange(40) // 2])
def test_effects_with_gaps_are_those_of_the_known_values(groups, monkeypatch):
    monkeypatch.setattr(effects, "_variance_prior", lambda *_: (0.0, 0.0))
    random = np.random.default_rng(0)
    y, age = np.arange(40) % 2 == 1, random.normal(size=40)
    x = 9 + random.normal(size=(40, 300)) + np.outer(y + age, random.normal(size=300))
    x[random.random(x.shape) < 0.1 + 0.3 * y[:, None]] = np.nan
    found = found_effects(x, y, covariates=age, groups=groups)
    nuisance = np.column_stack([age] if groups is None else [age, np.eye(20)[groups]])
    for column in range(30):
        known = ~np.isnan(x[:, column])
        effect, t, freedom = least_squares(x[known, column], y[known], nuisance[known])
        exact = np.sign(t) * stats.norm.isf(stats.t.sf(abs(t), freedom))
        assert (found.effect[column], found.z[column]) == pytest.approx((effect, exact), 0.02, 1e-4)


def skewed_covariate(random, noise):
    donors, y = np.arange(80) // 4, np.arange(80) % 2
    design = {"groups": donors, "covariates": 2 * y + random.normal(size=80)}
    return noise(80) + noise(20)[donors], y, design


def gaps_in_the_larger_class(random, noise):
    y, x = np.arange(60) >= 10, noise(60)
    return np.where(random.random(x.shape) < 0.6 * y[:, None], np.nan, x), y, {}


def gaps_and_a_covariate_of_cells(random, noise):
    donors = np.arange(240) // 20
    depth = (donors < 6) + random.normal(size=240)
    x = noise(240) + np.outer(depth, 3 * noise(1)[0])
    design = {"groups": donors, "covariates": depth}
    return np.where(random.random(x.shape) < 0.3, np.nan, x), donors < 6, design


def a_small_noisy_class(random, noise):
    y = np.arange(48) >= 40
    return noise(48) * (1 + y[:, None]), y, {}


@pytest.mark.parametrize(
    "design",
    [
        skewed_covariate,
        gaps_in_the_larger_class,
        gaps_and_a_covariate_of_cells,
        a_small_noisy_class,
    ],
)
def test_awkward_designs_are_calibrated(design):
    random, found = np.random.default_rng(0), []
    members = sparse.csr_array(np.eye(30).repeat(10, axis=1))

    def noise(rows):
        return random.normal(size=(rows, 300)) + 0.6 * random.normal(size=(rows, 30)).repeat(10, 1)

    for _ in range(25):
        x, y, options = design(random, noise)
        found += chance_p(found_effects(x, y, **options), members).tolist()
    assert np.mean(np.less(found, 0.05)) < 0.07
    assert np.mean(np.less(found, 0.002)) < 0.006


def test_cells_count_as_their_donors_means():
    random = np.random.default_rng(0)
    donors, x = np.arange(80) // 10, random.normal(size=(80, 300))
    means = x.reshape(8, 10, 300).mean(axis=1)
    pooled = found_effects(means, np.arange(8) < 4)
    np.testing.assert_allclose(found_effects(x, donors < 4, groups=donors).z, pooled.z, atol=1e-4)


def test_variance_prior_is_recovered():
    random = np.random.default_rng(0)
    variances = 3 * 8 / random.chisquare(8, 50_000) * random.chisquare(4, 50_000) / 4
    assert effects._variance_prior(variances, 4) == pytest.approx((8, 3), rel=0.06)


def test_units_of_measurement_do_not_hide_an_input():
    random = np.random.default_rng(0)
    y, x = np.arange(60) % 2 == 1, random.normal(size=(60, 300))
    x[:, 0] += 2 * y
    usual = found_effects(x, y).z[0]
    x[:, 0] *= 1e-4
    assert found_effects(x, y).z[0] > 0.7 * usual


@pytest.mark.parametrize("samples", [6, 12, 60])
def test_chance_test_is_calibrated_for_correlated_inputs(samples):
    random, found = np.random.default_rng(samples), []
    members = sparse.csr_array(np.eye(30).repeat(10, axis=1))
    for _ in range(60):
        x = random.normal(size=(samples, 300)) + random.normal(size=(samples, 30)).repeat(10, 1)
        found += chance_p(found_effects(x, np.arange(samples) % 2), members).tolist()
    assert 0.015 < np.mean(np.less(found, 0.05)) < 0.06
    assert np.mean(np.less(found, 0.005)) < 0.009


def test_score_counts_standard_deviations_of_all_sets():
    z = np.random.default_rng(0).normal(0.5, 2, 10)
    sets = np.array([np.isin(range(10), chosen) for chosen in itertools.combinations(range(10), 4)])
    both, up, down = (stats.zscore(sets @ part**2) for part in (z, z * (z > 0), z * (z < 0)))
    found = enrichment(z, sparse.csr_array(sets.astype(float)))
    stronger = np.maximum(up, down) - (up - down).std() / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(found.score, (both + stronger) / 2 * (3.1 / 5) ** 0.5)
    assert abs(found.score.mean()) < 0.03
    np.testing.assert_allclose(found.balance, sets @ (z * abs(z)) / (sets @ z**2))
    assert found.p.min() >= 1 / len(sets)


@pytest.mark.parametrize(("count", "size"), [(40, 4), (40, 20), (400, 3), (400, 40)])
def test_draw_tail_equals_counting(count, size):
    random = np.random.default_rng(0)
    values = np.abs(random.standard_t(5, count))
    sums = values[random.random((40_000, count)).argpartition(size, axis=1)[:, :size]].sum(axis=1)
    levels = np.array([0.2, 0.02, 0.002])
    ratios = tails.draw_tail(values, np.quantile(sums, 1 - levels), np.full(3, size)) / levels
    assert ratios.min() > 0.65 and ratios.max() < 3


def test_quadratic_and_gamma_tails():
    # A ratio of chi-squares has an F distribution.
    ratios = np.array([0.3, 2, 20, 2000])
    weights = np.column_stack([np.ones((4, 2)) / 2, -np.outer(ratios, np.ones(5)) / 5])
    np.testing.assert_allclose(tails.quadratic_tail(weights), stats.f.sf(ratios, 2, 5), rtol=0.12)
    draws = np.random.default_rng(0).chisquare(6, 400_000)
    levels = np.array([0.1, 1e-3, 1e-6])
    np.testing.assert_allclose(tails.gamma_tail(stats.chi2.isf(levels, 6), draws), levels, 0.15)


def test_nodes_join_the_theme_that_explains_most_of_them():
    shares = np.array([[5, 5, 0, 0, 0], [0, 1, 4, 4, 0], [3, 0, 4, 0, 1], [2, 0, 0, 0, 3.0]])
    assert theme_leaders(np.array([9, 8, 7, 6]), sparse.csr_array(shares)).tolist() == [0, 1, 1, 3]
