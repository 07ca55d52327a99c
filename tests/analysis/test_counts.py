"""Raw counts go in, and the predictor repeats their normalisation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.preparation.normalisation import Normalisation, chosen_method
from kpnn2_pyg.data.tables import Table

DRAW = np.random.default_rng(0)
GENES = [f"g{i}" for i in range(1500)]
SPEC = kp.parse_layered(pd.DataFrame({"source": GENES[:60], "target": [*"PQRSTU"] * 10}))
Y = pd.Series(["a", "b"] * 4, [f"S{i}" for i in range(8)])
DEPTH = DRAW.uniform(0.5, 2, 8)
LEVELS = np.outer(DEPTH, DRAW.lognormal(6, 0.7, 1500))
LEVELS[1::2, 0:60:6] *= 3  # the genes of P
LEVELS[1::2, -10:] *= 200  # these take over the library
LEVELS[:, 1] = 0.5
COUNTS = pd.DataFrame(DRAW.poisson(LEVELS), Y.index, GENES)


def size_factors(counts):
    table = Table.in_memory(counts)
    return Normalisation.fitted(table, "bulk").size_factors(table)


def test_a_few_abundant_genes_do_not_shift_the_others():
    ratios = size_factors(COUNTS) / DEPTH
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.02)


def test_size_factors_are_those_of_pydeseq2(real):
    counts = pd.read_csv(real / "airway/airway_rawcounts.csv.gz", index_col=0).T
    # From PyDESeq2 0.5.4's deseq2_norm: of the genes with 10 counts throughout, and of all genes.
    expressed = [1.018648, 0.89741, 1.166567, 0.67066, 1.171679, 1.398539, 0.911301, 0.945088]
    everything = [1.023648, 0.896167, 1.179486, 0.670054, 1.177671, 1.399036, 0.920779, 0.944514]
    found = size_factors(counts.loc[:, (counts >= 10).all()])
    np.testing.assert_allclose(found, expressed, rtol=1e-5)
    np.testing.assert_allclose(size_factors(counts), everything, rtol=0.01)


def test_the_method_follows_the_values():
    cells = pd.DataFrame(DRAW.poisson(DRAW.lognormal(-2, 2, 1500), (100, 1500)), columns=GENES)
    tables = COUNTS, cells, np.log1p(COUNTS), COUNTS.iloc[:, :50]
    assert [chosen_method(Table.in_memory(t)) for t in tables] == ["bulk", "log", "keep", None]


def test_ranking_from_counts():
    ranking = kp.rank_nodes(SPEC, COUNTS, Y, counts="auto", repeats=1, controls=[], progress=False)
    assert ranking.score.idxmax("node").item() == "P" and ranking.n_inputs.sel(node="Q") == 9


@pytest.mark.parametrize("method", ["bulk", "log"])
def test_a_stored_predictor_takes_raw_counts_of_one_sample(tmp_path, method):
    kp.save_checkpoint(tmp_path / "m", kp.fit_predictor(SPEC, COUNTS, Y, counts=method))
    predictor = kp.Predictor.load(tmp_path / "m")
    expected = predictor.predict(COUNTS)
    assert expected.prediction.tolist() == Y.tolist()
    pd.testing.assert_frame_equal(
        predictor.predict(COUNTS.iloc[[3], ::-1]), expected[3:4], atol=1e-5
    )
    normalised = predictor.normalise(COUNTS)
    pd.testing.assert_frame_equal(predictor.predict(normalised, counts="keep"), expected)
    with pytest.raises(kp.Kpnn2Error, match="do not look like counts"):
        predictor.predict(normalised)


def test_format_2_opens():
    predictor = kp.Predictor.load(Path(__file__).parents[1] / "fixtures/predictor_v2.safetensors")
    table = pd.DataFrame({"a": [100, 9000], "b": [100, 1000], "c": [200, 2000], "d": [50, 500]})
    assert predictor.predict(table).prediction.tolist() == ["well", "ill"]


@pytest.mark.parametrize(
    ("table", "counts", "message"),
    [
        (COUNTS, "tmm", "'bulk', 'log'"),
        (COUNTS - 5, "bulk", "negative"),
        (COUNTS % 3, "bulk", "no bulk counts"),
        (COUNTS.mul(Y.index != "S2", axis=0), "bulk", "'S2' has no count"),
        ({"x": COUNTS, "y": COUNTS}, "bulk", "single table"),
    ],
)
def test_refusals(table, counts, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.fit_predictor(SPEC, table, Y, counts=counts)
