"""How the predictor chooses nodes, against dense Gaussian formulas and planted answers."""

import numpy as np
import pandas as pd
import pytest
import torch

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.prediction import lesson
from kpnn2_pyg.analysis.prediction.flows import follow
from kpnn2_pyg.analysis.prediction.regression import Posterior, Spectrum
from kpnn2_pyg.analysis.prediction.teacher import Teacher
from kpnn2_pyg.analysis.workflow.verdict import judge

GENES = [f"g{number:04}" for number in range(1200)]
EDGES = pd.DataFrame(
    [(gene, f"P{number // 12:02}") for number, gene in enumerate(GENES)]
    + [(f"P{number:02}", f"T{number // 10}") for number in range(100)],
    columns=["source", "target"],
)
SPEC = kp.parse_layered(EDGES)


def r2(predictor, table, y):
    return 1 - ((predictor.predict(table).prediction.to_numpy() - y) ** 2).mean() / y.var()


def planted(samples, shape=lambda total: total, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(samples + 500, 1200)), columns=GENES)
    parts = [
        shape(table.iloc[:, first : first + 12] @ np.resize([1, -1], 12)) for first in (0, 600)
    ]
    signal = sum(part / part.std() for part in parts)
    y = signal + random.normal(0, signal.std() / 2, len(signal))
    return (table[:samples], y[:samples]), (table[samples:], y[samples:])


@pytest.mark.parametrize("shape", [(12, 30), (30, 6)])
def test_posterior_equals_the_dense_formulas(shape):
    random = np.random.default_rng(0)
    x, y = random.normal(size=shape), random.normal(size=(shape[0], 2))
    spectrum = Spectrum(x.astype(np.float32), y)
    fit = Posterior(spectrum, 0.7, 0.1, np.array([1, 4]), np.array([2.0, 0.5]))
    variances = np.full(shape[1], 0.1) + np.bincount([1, 4], [2, 0.5], shape[1])

    def ridge(rows):
        centred = x[rows] - x[rows].mean(axis=0)
        return np.linalg.solve(centred.T @ centred + np.diag(0.7 / variances), centred.T @ y[rows])

    np.testing.assert_allclose(fit.weights(), ridge(np.arange(len(x))), atol=1e-4)
    for row in range(len(x)):
        rows = np.arange(len(x)) != row
        estimate = y[rows].mean(axis=0) + (x[row] - x[rows].mean(axis=0)) @ ridge(rows)
        np.testing.assert_allclose(fit.left_out()[row] + y.mean(axis=0), estimate, atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_flows_give_the_teachers_function_on_any_prior(seed):
    random = np.random.default_rng(seed)
    pairs = {(min(p), max(p)) for p in random.integers(30, size=(70, 2)).tolist() if p[0] != p[1]}
    edges = pd.DataFrame(sorted(pairs), columns=["source", "target"]).map("n{}".format)
    if seed % 2:
        back = edges[edges.source.isin(edges.target)][:4].set_axis(["target", "source"], axis=1)
        spec = kp.parse_adjacency(pd.concat([edges, back]), outputs=[edges.target.iloc[-1]])
    else:
        spec = kp.parse_layered(edges, widths=dict.fromkeys(edges.target[::5], 3))
    predictor = kp.Predictor(spec, 1)
    teacher = Teacher(random.normal(size=(len(spec.input_nodes), 1)), np.array([0.3]), {2: 50.0})
    follow(predictor, teacher, 0, random)
    x = torch.randn(50, len(spec.input_nodes))
    assert (predictor(x) - teacher(x)).std() < 0.02 * teacher(x).std()


def test_a_true_prior_pays_and_its_weights_say_where():
    train, new = planted(120)
    predictor = kp.fit_predictor(SPEC, *train)
    assert r2(predictor, *new) > 0.65
    assert r2(kp.fit_predictor(kp.rewire(SPEC), *train), *new) < 0.3
    weights = kp.weight_table(predictor).query("source in @GENES")
    assert set(weights.weight.abs().groupby(weights.target).mean().nlargest(2).index) == {
        "P00",
        "P50",
    }
    ranking = kp.rank_nodes(SPEC, *train, repeats=1, progress=False)
    assert judge(ranking, train[1]).headline.startswith("Yes")


def test_thresholds_are_fitted_better_than_any_line_could():
    train, new = planted(500, lambda total: (total > 0).astype(float))
    assert r2(kp.fit_predictor(SPEC, *train), *new) > 0.8 * 2 / np.pi


@pytest.mark.parametrize("matter", [20, 1200])
def test_samples_beyond_the_first_fit_are_used(matter, monkeypatch):
    from sklearn.linear_model import LassoCV, RidgeCV

    monkeypatch.setattr(lesson, "_LARGEST_SPECTRUM", 300)
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(3000, 1200)), columns=GENES)
    y = table.sample(matter, axis=1, random_state=0) @ random.normal(size=matter)
    y += random.normal(0, y.std(), len(y))
    peer = RidgeCV(np.logspace(1, 5, 9)) if matter > 100 else LassoCV(cv=2, eps=0.03)
    best = peer.fit(table[:2000], y[:2000]).score(table[2000:], y[2000:])
    assert r2(kp.fit_predictor(SPEC, table[:2000], y[:2000]), table[2000:], y[2000:]) > best - 0.04


def test_a_useless_prior_costs_nothing():
    from sklearn.linear_model import RidgeCV

    random = np.random.default_rng(0)
    factors = random.normal(size=(700, 20))
    table = pd.DataFrame(factors @ random.normal(size=(20, 1200)) / 6, columns=GENES)
    table, y = (
        table + random.normal(size=table.shape),
        factors.sum(axis=1) + random.normal(size=700),
    )
    ridge = RidgeCV(np.logspace(0, 5, 21)).fit(table[:200], y[:200]).score(table[200:], y[200:])
    assert r2(kp.fit_predictor(SPEC, table[:200], y[:200]), table[200:], y[200:]) > ridge - 0.02


def test_many_samples_teach_what_no_sum_can():
    spec = kp.parse_layered(EDGES[:4].assign(target="H"), widths={"H": 8})
    table = kp.simulate(spec, "H", samples=2000).data
    y = table.g0000 * table.g0001 > 0
    found = kp.fit_predictor(spec, table[:1500], y[:1500]).predict(table[1500:])
    assert (found.prediction == y[1500:].astype(str)).mean() > 0.8
