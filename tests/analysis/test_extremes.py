"""One wild value, sample or outcome must neither ruin a fit nor pass unnamed."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp

TABLE, CELL_TYPES = kp.datasets.pbmc()
SPEC = kp.parse_layered(kp.prune(kp.datasets.reactome(), inputs=TABLE.columns)[0])
SMALL = kp.parse_layered(pd.DataFrame({"source": [*"abcdefgh"], "target": [*"PPPPQQQQ"]}))

rank = partial(kp.rank_nodes, repeats=1, controls=["linear"], progress=False)


@pytest.mark.parametrize("wild", [lambda row: 1e30, lambda row: -1e30, np.expm1])
def test_one_wild_cell(wild):
    table = TABLE.astype(float)
    table.iloc[5] = wild(3 * table.iloc[5])
    with pytest.warns(UserWarning, match=f"Sample '{table.index[5]}' lies far outside"):
        ranking = rank(SPEC, table, CELL_TYPES == "CD19+ B")
    assert (ranking.performance.sel(metric="auc") > 0.98).all()
    assert "BCR" in ranking.label[ranking.score.argmax("node")].item()
    assert ranking.attrs["extreme_samples"] == table.index[5]


@pytest.mark.parametrize("rows", [1, 4])
def test_samples_that_were_not_logged_in_a_small_table(rows):
    clean, y, _ = kp.simulate(SMALL, "P", samples=240)
    clean = clean + 8
    table = clean[:40].copy()
    table.iloc[:rows] = 2 ** table.iloc[:rows]
    with pytest.warns(UserWarning, match="'sample_0'.* log-transformed"):
        predictor = kp.fit_predictor(SMALL, table, y)
    assert np.corrcoef(predictor.predict(clean[40:]).prediction, y[40:])[0, 1] > 0.75
    with pytest.warns(UserWarning, match="'sample_0'.* outside the training samples"):
        predictor.predict(table)


def test_one_wild_value_does_not_silence_its_input():
    table, y, _ = kp.simulate(SMALL, "P", samples=400)
    table.loc["sample_3", "a"] = 1e30
    with pytest.warns(UserWarning, match="'sample_3'"):
        assert kp.drivers(rank(SMALL, table, y), "P").z.abs().min() > 6


@pytest.mark.parametrize("code", [1e30, -999])
def test_one_wild_outcome(code):
    table, y, _ = kp.simulate(SMALL, "P", samples=100)
    y["sample_7"] = code
    with pytest.warns(UserWarning, match="outcome of sample 'sample_7'"):
        assert (rank(SMALL, table, y).performance.sel(metric="r2") > 0.55).all()


def test_rare_classes_skew_and_rare_mutations_are_not_wild():
    random = np.random.default_rng(0)
    table = kp.simulate(SMALL, "P", samples=200).data
    is_rare = np.arange(200) < 10
    assert rank(SMALL, table + 9 * is_rare[:, None], is_rare).attrs["extreme_samples"] == ""
    assert rank(SMALL, table, random.lognormal(0, 1.5, 200)).attrs["extreme_samples"] == ""
    calls = (table > 1.5).astype(float)
    calls.iloc[0] = 1
    assert rank(SMALL, calls, is_rare).attrs["extreme_samples"] == ""
