"""Survival as the outcome, against the textbook's sums."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.survival import FollowUp

GENES = [f"g{number:03}" for number in range(300)]
SPEC = kp.parse_layered(pd.DataFrame({"source": GENES, "target": np.arange(300) // 10}))

rank = partial(kp.rank_nodes, SPEC, repeats=1, progress=False)


def cohort(effect, samples=250, seed=0):
    """The genes of node 3 each have the log hazard ratio ``effect``. About 40% are censored."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(samples, 300)), columns=GENES)
    death = random.exponential(np.exp(-effect * table[GENES[30:40]].sum(axis=1)))
    leaving = random.exponential(1.5, samples)
    return table, pd.Series(np.minimum(death, leaving)), pd.Series(death < leaving)


def test_log_rank_sum_and_concordance_equal_their_definitions():
    random = np.random.default_rng(0)
    times, events = random.integers(8, size=40).astype(float), random.random(40) < 0.6
    x, rows, follow = random.integers(5, size=40), np.arange(40), FollowUp(times, events)
    log_rank = sum(x[i] - x[times >= times[i]].mean() for i in np.flatnonzero(events))
    assert follow.excess_events(rows) @ x == pytest.approx(log_rank)
    pairs = [
        (1 + np.sign(x[i] - x[j])) / 2
        for i, j in itertools.permutations(rows, 2)
        if events[i] and (times[i], 0) < (times[j], 1 - events[j])
    ]
    assert follow.concordant(rows, x) == (sum(pairs), len(pairs))


def test_the_risky_node_is_found_and_predicts():
    table, time, event = cohort(0.3, seed=2)
    ranking = rank(table, kp.Survival(time[::-1], event.map({True: "1:DECEASED", False: "Alive"})))
    found = ranking.sel(target="risk")
    assert found.node[found.q < 0.05].values.tolist() == ["3"]
    assert (found.direction.sel(node="3"), ranking.attrs["task"]) == ("up", "survival")
    concordance = ranking.performance.sel(metric="concordance").squeeze().to_series()
    assert concordance["prior"] > max(0.66, concordance["rewired"] + 0.03)
    new = cohort(0.3, seed=1)[0]
    risk = kp.fit_predictor(SPEC, table, kp.Survival(time, event)).predict(new).prediction
    assert risk.corr(new[GENES[30:40]].sum(axis=1).set_axis(risk.index)) > 0.85


def test_effects_are_log_hazard_ratios():
    table, time, event = cohort(0.1, 3000)
    ranking = rank(table, kp.Survival(time, event), controls=[], folds=2, steps=1)
    assert kp.drivers(ranking, "3").effect.mean() == pytest.approx(0.1, abs=0.02)


def test_censoring_that_follows_a_node_is_no_discovery():
    found = []
    for seed in range(5):
        table, time, event = cohort(0, seed=seed)
        leaving = np.exp(0.3 * table[GENES[:10]].sum(axis=1))
        outcome = kp.Survival(np.minimum(time, leaving), event & (time < leaving))
        found.append(rank(table, outcome, controls=[], folds=2).p_chance.sel(node="0").item())
    assert min(found) > 0.01


def test_curves_are_kaplan_meier():
    values = pd.Series([1, 1, 1, 1, 0, 0, 0, 0, 0], name="$x$")
    outcome = kp.Survival([1, 2, 3, 4, 5, 5, 6, 7, 8], [1, 0, 1, 0, 1, 1, 0, 0, 1])
    high, ticks, low, _ = kp.plot_survival(values, outcome).axes[0].lines
    np.testing.assert_allclose(high.get_xydata(), [[0, 1], [1, 0.75], [3, 0.375], [4, 0.375]])
    np.testing.assert_allclose(ticks.get_xydata(), [[2, 0.75], [4, 0.375]])
    np.testing.assert_allclose(low.get_ydata(), [1, 0.6, 0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda time, event: (time, event + 1), "`event` holds 2"),
        (lambda time, event: (-time, event), "from 0 up"),
        (lambda time, event: (time.mask(time > 2), event), "The time is blank"),
        (lambda time, event: (time, event & False), "under 2 events"),
    ],
)
def test_bad_survival(change, message):
    table, time, event = cohort(0)
    with pytest.raises(kp.Kpnn2Error, match=message):
        rank(table, kp.Survival(*change(time, event)))
