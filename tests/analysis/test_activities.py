"""Samples x nodes, with labels and without."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kpnn2_pyg as kp

EDGES = pd.DataFrame(
    {"source": [*"abcdefPQ", "a"], "target": [*"PPQQRRTTQ"], "sign": [1, -1, 0, 1, 1, 1, -1, 1, 1]}
)


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_activities_are_the_t_of_a_regression_on_signed_membership(gaps):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(100, 1, size=(20, 6)), columns=[*"fedcba"])
    table["f"] = table["f"].mask(random.random(20) < 3 * gaps)
    found = kp.node_activities(kp.parse_layered(EDGES, sign="sign"), table)
    # The paths from a to T differ in sign.
    weights = {"P": [1, -1, 0, 0, 0, 0], "Q": [1, 0, 1, 1, 0, 0], "T": [0, 1, 1, 1, 0, 0]}
    for node, row in zip([*weights] * 6, range(18), strict=True):
        values = table.loc[row, [*"abcdef"]].dropna()
        line = stats.linregress(weights[node][: len(values)], values)
        assert found.loc[str(row), node] == pytest.approx(line.slope / line.stderr, 1e-3, 1e-3)


@pytest.mark.parametrize("is_binary", [True, False])
def test_signs_mean_something_with_every_seed(is_binary):
    table, cell_types = kp.datasets.pbmc()
    edges, _ = kp.prune(kp.datasets.reactome(), table.columns, outputs=["R-HSA-168256"])
    spec, is_b = kp.parse_layered(edges), cell_types == "CD19+ B"
    tables = [kp.node_activities(spec, table)] + [
        kp.fit_predictor(spec, table, is_b if is_binary else cell_types, seed=seed).transform(table)
        for seed in range(3)
    ]
    for found in tables:
        receptor = found["R-HSA-983695"]
        wins = stats.mannwhitneyu(receptor[is_b], receptor[~is_b]).statistic
        assert wins / is_b.sum() / (~is_b).sum() > 0.95
        assert found.index.tolist() == table.index.tolist()


def test_a_turned_node_keeps_its_activity_and_fits_obsm():
    spec = kp.parse_layered(EDGES, widths={"P": 2})
    table, y, _ = kp.simulate(spec, "P", samples=50)
    predictor = kp.fit_predictor(spec, table, y)
    before = predictor.transform(table)
    assert before["P"].corr(y) > 0.8
    # Under tanh, negating the last layer's weights and its part of the head changes nothing.
    for tensor in (*predictor.network.hops[1].parameters(), predictor.head.weight[:, -1]):
        tensor.detach().neg_()
    pd.testing.assert_frame_equal(predictor.transform(table), before, atol=1e-4)
    adata = pytest.importorskip("anndata").AnnData(table)
    adata.obsm["nodes"], adata.obsm["free"] = before, kp.node_activities(spec, adata)
    assert adata.obsm["nodes"].columns.equals(adata.obsm["free"].columns)
