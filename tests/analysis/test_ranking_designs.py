"""What a ranking finds in the designs that studies have."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kpnn2_pyg as kp

GENES = [f"g{number:03}" for number in range(600)]
# Forty pathways of 15 genes. Wide holds P00 and P01, and Part holds a third of P00.
EDGES = pd.DataFrame(
    [(gene, f"P{number // 15:02}") for number, gene in enumerate(GENES)]
    + [("P00", "Wide"), ("P01", "Wide")]
    + [(gene, "Part") for gene in GENES[:5]],
    columns=["source", "target"],
)
SPEC = kp.parse_layered(EDGES)

rank = partial(kp.rank_nodes, SPEC, repeats=1, controls=[], steps=5, progress=False)


def noise(samples, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(samples, 600)), columns=GENES)


def shifted(table, pathway, by):
    table = table.copy()
    table.iloc[:, 15 * pathway : 15 * pathway + 15] += np.asarray(by, float)[:, None]
    return table


def nodes(ranking, target=None):
    part = ranking.isel(target=0) if target is None else ranking.sel(target=target)
    table = part[["score", "p", "p_chance", "q", "direction", "theme"]].to_dataframe()
    return table.sort_values("score", ascending=False)


def test_a_shift_of_every_input_makes_no_node_special():
    y = np.arange(60) % 2
    table = shifted(noise(60) + np.outer(y, np.random.default_rng(1).normal(size=600)), 7, -3 * y)
    found = nodes(rank(table, y))
    assert (found.p_chance < 1e-3).all()
    assert found.index[found.q < 0.05].tolist() == ["P07"]
    assert found.direction["P07"] == "down"


def test_themes_and_drivers():
    y = pd.Series(["well", "ill"] * 30)
    table = shifted(shifted(noise(60), 0, 2 * (y == "ill")), 9, -1.0 * (y == "ill"))
    table["g003"] += 3 * (y == "ill")
    ranking = rank(table, y, reference="well")
    found = nodes(ranking, "ill")
    assert found.theme.unique()[:2].tolist() == ["P00", "P09"]
    assert set(found.index[found.theme == "P00"]) == {"P00", "Part", "Wide"}
    assert found.direction[["P00", "P09"]].tolist() == ["up", "down"]
    drivers = kp.drivers(ranking, "Wide")
    assert (len(drivers), drivers.index[0]) == (30, "g003")
    assert drivers.z.abs().is_monotonic_decreasing
    assert drivers.share[GENES[:15]].sum() > 0.98
    difference = table[y == "ill"].mean() - table[y == "well"].mean()
    np.testing.assert_allclose(drivers.effect, difference[drivers.index], atol=1e-5)
    pd.testing.assert_frame_equal(kp.drivers(ranking.sel(node=["P03", "Wide"]), "Wide"), drivers)
    for node, message in {"g003": "no node 'g003'", "nowhere": "no node"}.items():
        with pytest.raises(kp.Kpnn2Error, match=message):
            kp.drivers(ranking, node)


def test_a_broad_node_joins_the_theme_of_the_part_that_responds():
    broad = pd.DataFrame({"source": [f"P{number:02}" for number in range(20)], "target": "Broad"})
    spec, y = kp.parse_layered(pd.concat([EDGES, broad])), np.arange(20) % 2
    found = nodes(kp.rank_nodes(spec, shifted(noise(20), 3, 1.2 * y), y, repeats=1, progress=False))
    assert (found.index[0], found.theme["Broad"], found.score["Broad"] > 1) == ("P03", "P03", True)


def test_reference_turns_two_classes_round():
    y = pd.Series(["a", "b"] * 10)
    table = shifted(noise(20), 4, 2 * (y == "b"))
    usual, turned = rank(table, y), rank(table, y, reference="b")
    assert (turned.target.item(), turned.attrs["reference"]) == ("a", "b")
    np.testing.assert_allclose(usual.score, turned.score)
    assert (nodes(usual).direction["P04"], nodes(turned).direction["P04"]) == ("up", "down")
    assert kp.fit_predictor(SPEC, table, y, reference="b").targets == ("a",)


def test_each_class_is_compared_with_the_reference_alone():
    y = pd.Series(["early", "late", "sham"] * 8)
    table = shifted(shifted(noise(24), 2, 2 * (y == "early")), 3, 6 * (y == "late"))
    ranking = rank(table, y, reference="sham")
    assert ranking.target.values.tolist() == ["early", "late"]
    alone = rank(table[y != "late"], y[y != "late"], reference="sham")
    np.testing.assert_allclose(ranking.score.sel(target=["early"]), alone.score)
    assert ranking.reliance.idxmax("node").values.tolist() == ["P02", "P03"]
    assert kp.drivers(ranking, "P03", "late").effect.mean() == pytest.approx(6, abs=0.4)
    assert nodes(rank(table, y), "early").direction["P03"] == "down"


@pytest.mark.parametrize("form", ["text", "numbered", "dates", "frame", "array", "obs"])
def test_covariates_remove_a_batch_effect(form):
    batch = pd.Series(np.repeat([1, 2, 3], 20), name="batch")
    y = (np.arange(60) % 20 < batch.map({1: 4, 2: 16, 3: 4})).to_numpy()
    table = shifted(shifted(noise(60), 5, 6 * (batch == 2)), 6, 1.2 * y)
    assert nodes(rank(table, y)).index[0] == "P05"
    given = {
        "text": batch.map("run {}".format),
        "numbered": batch.iloc[::-1],
        "dates": pd.to_datetime(batch.map("2024-05-0{}".format)),
        "frame": pd.DataFrame({"batch": batch, "same": 1, "again": batch * 2}),
        "array": np.eye(4)[batch],
        "obs": ["batch"],
    }[form]
    if form == "obs":
        table = xr.DataArray(table, dims=["sample", "gene"]).assign_coords(batch=("sample", batch))
    found = nodes(rank(table, y, covariates=given))
    assert found.index[found.q < 0.05].tolist() == ["P06"]


def test_three_against_three_and_pairs():
    y = np.arange(6) % 2
    table = shifted(noise(6), 8, 4 * y)
    found = nodes(rank(table, y))
    assert (found.index[0], found.q.iloc[0] < 0.05) == ("P08", True)
    pairs = np.arange(6) // 2
    paired = rank(table + 30 * noise(3, 1).to_numpy()[pairs], y, groups=pairs)
    assert (nodes(paired).index[0], paired.attrs["paired"]) == ("P08", 1)


def test_pairs_are_used_among_many_single_samples():
    donors = np.append(np.arange(12) // 2, np.arange(6, 26))
    y = np.arange(32) % 2
    table = shifted(noise(32), 8, 3 * y) + 20 * noise(26, 1).to_numpy()[donors]
    ranking = rank(table, y, groups=donors)
    assert (nodes(ranking).index[0], ranking.attrs["paired"]) == ("P08", 1)


def test_effects_are_in_the_tables_units():
    is_rare = np.arange(55) < 5
    ranking = rank(shifted(0.2 * noise(55), 0, 6 * is_rare), is_rare)
    np.testing.assert_allclose(kp.drivers(ranking, "P00").effect, 6, atol=0.3)
    doses = np.repeat([0, 0.1, 1, 10, 100], 6)
    ranking = rank(shifted(0.02 * noise(30), 0, 0.02 * doses**0.9), doses**0.9)
    np.testing.assert_allclose(kp.drivers(ranking, "P00").effect, 0.02, rtol=0.05)


def test_joined_and_masked_rankings():
    y = pd.Series([*"abc"] * 8)
    first, second = (rank(shifted(noise(24, seed), 0, 4 * (y == "b")), y) for seed in (0, 1))
    both = xr.concat([first, second], pd.Index(["first", "second"], name="study"))
    expected = kp.drivers(first[["inputs", "score"]], "P00", "b")
    pd.testing.assert_frame_equal(kp.drivers(both.sel(study="first"), "P00", "b"), expected)
    with pytest.raises(kp.Kpnn2Error, match="joined with another"):
        kp.drivers(both.sel(study="second"), "P00", "b")
    with pytest.raises(kp.Kpnn2Error, match="further axis 'study'"):
        kp.plot_ranking(both, "b")
    passed = first.where(first.q < 0.05, drop=True)
    pd.testing.assert_frame_equal(kp.drivers(passed, "P00", "b"), expected)
    assert kp.plot_size(passed, "b").axes and kp.plot_heatmap(passed).axes


def test_cells_of_two_donors_give_an_order_but_no_proof():
    donors, y, kinds = np.arange(400) % 2, np.arange(400) // 200, np.arange(400) // 2 % 5
    kinds[y == 1] = np.minimum(kinds[y == 1], 2)
    table = shifted(shifted(noise(400), 11, y), 12, 9 * (kinds == 2))
    ranking = rank(table, y, groups=donors, covariates=pd.Categorical(kinds))
    found = nodes(ranking)
    assert (found.index[0], ranking.attrs["folds"]) == ("P11", 2)
    assert found.score["P12"] < 2
    assert ranking.perfect_p > 0.05


def test_small_groups_make_no_discoveries():
    groups = np.repeat(np.arange(100), [1] * 10 + [12] * 90)
    found = [nodes(rank(noise(len(groups), s), groups < 10, groups=groups)) for s in range(3)]
    assert (pd.concat(found).p_chance < 0.05).mean() < 0.1


def test_inputs_that_matter_only_in_combination():
    table = noise(1500)
    y = table[GENES[:8]].sum(axis=1) * table[GENES[8:15]].sum(axis=1) + 4 * noise(1500, 1)["g000"]
    ranking = rank(table, y)
    found = nodes(ranking)
    assert (found.index[0], found.theme["Wide"]) == ("P00", "P00")
    assert set(found.index[found.q < 0.05]) == {"P00", "Wide"}
    assert ranking.combination.sel(node="P00").item()
    assert kp.drivers(ranking, "Wide").share[GENES[:15]].sum() > 0.9


def test_numbers_that_differ_only_beyond_float32_stay_apart():
    dates = 20240101.0 + np.arange(48) % 4
    ranking = rank(noise(48), dates, task="classification", groups=20240101.0 + np.arange(48) // 4)
    assert ranking.target.astype(float).values.tolist() == sorted(set(dates))
    assert ranking.attrs["n_groups"] == 12
    y = shifted(noise(48), 0, np.zeros(48))["g000"]
    xr.testing.assert_allclose(rank(noise(48), y + 1e9).score, rank(noise(48), y).score)


def test_a_condition_within_each_cell_type():
    cells = np.arange(480)
    donors, y, kinds = cells % 8, cells % 8 < 4, pd.Series(np.array([*"TB"])[cells // 8 % 2])
    kinds[0] = "rare"
    table = shifted(shifted(noise(480), 1, y * (kinds == "T")), 2, -1.0 * y * (kinds == "B"))
    with pytest.warns(UserWarning, match="Left out 'rare: True'"):
        ranking = rank(table, y, groups=donors, within=kinds)
    assert ranking.within.values.tolist() == ["B", "T"]
    assert ranking.score.idxmax("node").to_series().to_dict() == {
        "B: True": "P02",
        "T: True": "P01",
    }
    is_b = (kinds == "B").to_numpy()
    alone = rank(table[is_b], y[is_b], groups=donors[is_b])
    np.testing.assert_allclose(ranking.p.sel(target=["B: True"]), alone.p)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_several_assays(is_sparse, tmp_path):
    y = pd.Series(np.arange(80) % 2 == 1)
    assays = {
        "rna": shifted(noise(80), 4, y),
        "protein": shifted(noise(80, 1), 5, y)[GENES[:300]][::-1],
    }
    if is_sparse:
        rna = assays["rna"].rename(index=str)
        assays["rna"] = pytest.importorskip("anndata").AnnData(rna)
        assays["rna"].X = pytest.importorskip("scipy.sparse").csr_matrix(rna.to_numpy())
    ranking = rank(assays, y).isel(target=0)
    assert set(ranking.node[ranking.q < 0.05].values) == {"P04", "P05"}
    assert ranking.n_inputs.sel(node=["P05", "P30"]).values.tolist() == [30, 15]
    shares = ranking.assay_share.sel(node=["P04", "P05"], assay=["rna", "protein"])
    np.testing.assert_allclose(shares, np.eye(2), atol=0.08)
    drivers = kp.drivers(ranking, "P05")
    assert drivers.share.filter(like="(protein)").sum() == pytest.approx(shares[1, 1].item(), 1e-5)
    kp.save_checkpoint(tmp_path / "model", kp.fit_predictor(SPEC, assays, y))
    new = {"protein": shifted(noise(80, 2), 5, y), "rna": shifted(noise(80, 3), 4, y)}
    predicted = kp.Predictor.load(tmp_path / "model").predict(new).prediction
    assert (predicted.to_numpy() == y.astype(str)).mean() > 0.9
