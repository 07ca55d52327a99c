from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import kpnn2_pyg as kp

FIXTURES = Path(__file__).parent.parent / "fixtures"
EDGES = pd.DataFrame({"source": [*"abcdPQ"], "target": [*"PPQQTT"], "sign": [1, -1, 0, 0, -1, 1]})
SPEC = kp.parse_layered(EDGES, widths={"P": 2})
CYCLIC = kp.parse_adjacency(
    pd.concat([EDGES, pd.DataFrame({"source": ["T"], "target": ["P"], "sign": [1]})]),
    outputs=["T"],
    sign="sign",
)
NORMAL, SIGNAL, _ = kp.simulate(SPEC, "P", samples=200, noise=0.1)
TABLE = NORMAL * [1e-3, 1e3, 1, 1] + [5, -7e3, 0, 0]
OUTCOMES = {
    "numbers": 30 * SIGNAL + 1000,
    "two": (SIGNAL > 1).map({True: "ill", False: "well"}),
    "three": pd.qcut(SIGNAL, 3, labels=["low", "middle", "high"]),
}


@pytest.mark.parametrize(
    ("spec", "kind"), [(SPEC, "numbers"), (SPEC, "two"), (SPEC, "three"), (CYCLIC, "two")]
)
def test_predicts_new_samples_from_the_file_alone(spec, kind, tmp_path):
    y, new = OUTCOMES[kind], TABLE[150:]
    trained = kp.fit_predictor(spec, TABLE[:150], y)
    kp.save_checkpoint(tmp_path / "model", trained)
    found = kp.Predictor.load(tmp_path / "model").predict(new.iloc[:, ::-1].assign(other="text"))
    pd.testing.assert_frame_equal(found, trained.predict(new), check_exact=True)
    assert list(found.index) == list(new.index)
    if kind == "numbers":
        assert np.sqrt(((found.prediction - y[150:]) ** 2).mean()) < 0.25 * y.std()
    else:
        assert (found.prediction == y[150:].astype(str)).mean() > 0.85
        probabilities = found.drop(columns="prediction")
        assert (probabilities.idxmax(axis=1) == "probability_" + found.prediction).all()
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_missing_values_are_the_training_mean():
    predictor = kp.fit_predictor(SPEC, TABLE.mask(NORMAL > 1), SIGNAL, steps=10)
    filled = predictor.predict(TABLE.assign(b=TABLE.b[NORMAL.b <= 1].mean()))
    for missing in (np.nan, -np.inf):
        pd.testing.assert_frame_equal(predictor.predict(TABLE.assign(b=missing)), filled, atol=1e-4)
    with pytest.raises(kp.AlignmentError, match="lack 1 of the prior's inputs: 'b'"):
        predictor.predict(TABLE.drop(columns="b"))


def test_load_refuses_other_models(tmp_path):
    model = partial(kp.HopStack, dropout=0.5)
    trained = kp.fit_predictor(SPEC, TABLE, SIGNAL, model=model, steps=3)
    kp.save_checkpoint(tmp_path / "custom", trained)
    loaded = kp.Predictor.load(tmp_path / "custom", model=model)
    assert loaded.train().predict(TABLE).equals(trained.predict(TABLE))
    with pytest.raises(kp.CheckpointError, match="trained with a `model` factory"):
        kp.Predictor.load(tmp_path / "custom")
    kp.save_checkpoint(tmp_path / "stack", kp.HopStack(SPEC))
    with pytest.raises(kp.CheckpointError, match="does not hold a Predictor"):
        kp.Predictor.load(tmp_path / "stack")


def test_stored_format():
    predictor = kp.Predictor.load(FIXTURES / "predictor_v1.safetensors")
    table = pd.DataFrame({"a": [0.0, 9], "b": [1.0, 1]})
    assert predictor.predict(table).prediction.tolist() == ["well", "ill"]


def test_explained_like_any_model():
    predictor = kp.fit_predictor(SPEC, TABLE, SIGNAL)
    scores = abs(kp.node_attributions(predictor, TABLE, baseline=predictor.mean)).mean(
        "observation"
    )
    assert scores.sel(node="P") > 10 * scores.sel(node="Q")
    assert predictor(torch.tensor(TABLE.to_numpy())).shape == (200, 1)


def test_simulated_signal_and_noise():
    table, y, weights = kp.simulate(SPEC, "T", samples=5000, noise=0.5, seed=4)
    assert sorted(weights) == [-1, -1, 1, 1]
    signal = table[weights.index] @ weights
    assert (y - signal / signal.std()).std() == pytest.approx(0.5, abs=0.02)
    assert kp.simulate(SPEC, "T", samples=5000, seed=4).y.equals(y)
    assert kp.simulate(SPEC, "T", prevalence=0.05).y.sum() == 50


def test_simulation_follows_signs_and_uses_given_data():
    spec = kp.parse_layered(EDGES, sign="sign")
    for seed in range(4):
        assert kp.simulate(spec, "T", seed=seed).weights[["a", "b"]].tolist() == [-1, 1]
    data, y, weights = kp.simulate(spec, "P", data=TABLE, noise=0)
    assert data is TABLE
    assert weights.to_dict() == {"a": 1, "b": -1}
    assert y.corr(NORMAL.a / NORMAL.a.std() - NORMAL.b / NORMAL.b.std()) > 0.9999


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"node": "nowhere"}, "nowhere"),
        ({"node": "a"}, "No input"),
        ({"noise": -1}, "`noise`"),
        ({"prevalence": 2}, "`prevalence`"),
        ({"samples": 10**12}, "limit"),
        ({"samples": 10, "data": TABLE}, "Leave out `samples`"),
    ],
)
def test_bad_simulation(options, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.simulate(SPEC, **{"node": "P", **options})


def test_edge_weights_are_not_ignored():
    graph = kp.PriorDataset(SPEC, TABLE)[0]
    graph.edge_weight = torch.zeros(graph.num_edges)
    with pytest.raises(kp.Kpnn2Error, match="`edge_weight`"):
        kp.fit_predictor(SPEC, TABLE, SIGNAL)(graph)


def test_a_table_is_sent_to_predict():
    with pytest.raises(kp.Kpnn2Error, match=r"predict\(table\)"):
        kp.fit_predictor(SPEC, TABLE, SIGNAL)(TABLE)
