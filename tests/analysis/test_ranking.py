from functools import partial
from pathlib import Path

import joblib
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import sparse, stats

import kpnn2_pyg as kp
from kpnn2_pyg.analysis import inputs as storage
from kpnn2_pyg.analysis.outcome import Outcome
from kpnn2_pyg.analysis.prediction import lesson
from kpnn2_pyg.analysis.prediction.training import Recipe, seeds
from kpnn2_pyg.analysis.ranking import crossfit
from kpnn2_pyg.analysis.ranking.folds import draw_folds
from kpnn2_pyg.analysis.ranking.performance import metrics
from kpnn2_pyg.analysis.samples import as_inputs, as_samples
from kpnn2_pyg.analysis.upstream import node_members

FIXTURES = Path(__file__).parent.parent / "fixtures"

# Six pathways of four genes, under two tops. Twin sees exactly what P5 sees.
EDGES = pd.DataFrame(
    [(f"g{gene:02}", f"P{gene // 4}", (1, -1, 0, 1)[gene % 4]) for gene in range(24)]
    + [(f"P{number}", f"T{number // 3}", 1) for number in range(6)]
    + [("P5", "Twin", -1)],
    columns=["source", "target", "sign"],
)
LOOPS = pd.DataFrame([("T0", "U", 1), ("U", "T0", -1), ("U", "T1", 1)], columns=EDGES.columns)
SPEC = kp.parse_layered(EDGES)
TABLE, Y, WEIGHTS = kp.simulate(SPEC, "P1", samples=120)
ILL = (Y.median() < Y).map({True: "ill", False: "fit"})
DONORS = pd.Series(np.arange(120) % 12, TABLE.index).map("donor {}".format)

rank = partial(kp.rank_nodes, repeats=1, folds=3, steps=30, controls=[], progress=False)
quick = partial(rank, steps=4)


def best(result, **where):
    return result.score.sel(**where).idxmax("node").item()


@pytest.fixture(scope="module")
def full():
    return rank(SPEC, TABLE, ILL, repeats=2, controls=["rewired", "linear"], seed=3)


def test_result(full):
    result = full.sel(target="ill")
    assert set(result.node.values) == set(SPEC.hidden_nodes + SPEC.output_nodes)
    assert best(result) == "P1" == result.reliance.idxmax().item()
    assert set(result.node[result.q < 0.05].values) == {"P1"}
    assert result.theme.sel(node="T0") == "P1" == result.theme.sel(node="P1")
    assert result.direction.sel(node="P1") == "mixed"
    np.testing.assert_array_equal(result.p, np.maximum(result.p_chance, result.p_competitive))
    assert result.stability.sel(node="P1") == 1 == result.stability.sum()
    np.testing.assert_allclose(result.q, stats.false_discovery_control(result.p))
    held_out = result.correlation * result.n_inputs**-0.02
    np.testing.assert_allclose(result.repeat_score.mean("repeat"), held_out)
    assert held_out.idxmax().item() == "P1"
    assert result.perfect_p < result.p.min()
    assert list(full.model.values) == ["prior", "linear", "rewired"]
    assert (
        full.performance.sel(metric="auc", model=["prior", "linear"]).mean("repeat") > 0.8
    ).all()
    expected = {"task": "binary", "reference": "fit", "seed": 3, "folds": 3, "steps": 30}
    assert expected.items() <= full.attrs.items()


def test_metrics_equal_scikit_learn():
    from sklearn import metrics as reference

    random = np.random.default_rng(0)
    y, rows = random.integers(3, size=90), random.permutation(90)
    estimates = (np.eye(3)[y[rows]] + random.normal(size=(90, 3))).round(1)
    assert metrics(Outcome(y, tuple("abc"), "y"), [rows], [estimates]) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(y[rows], estimates.argmax(axis=1)),
            "balanced_accuracy": reference.balanced_accuracy_score(y[rows], estimates.argmax(1)),
            "auc": reference.roc_auc_score(np.eye(3)[y[rows]], estimates),
        }
    )
    found = metrics(Outcome(y, None, "y"), [rows], [estimates[:, 2:]])
    assert found["r2"] == pytest.approx(reference.r2_score(y[rows], estimates[:, 2]))


def test_controls_change_no_score(full):
    alone = rank(SPEC, TABLE, ILL, repeats=2, seed=3)
    xr.testing.assert_identical(alone, full.sel(model=["prior"]))


@pytest.mark.parametrize("seed", [1, 2**40])
def test_netcdf(seed, tmp_path):
    result = quick(SPEC, TABLE, ILL.replace("ill", "ïll"), seed=seed)
    result.to_netcdf(tmp_path / "ranking.nc", engine="scipy")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "ranking.nc", engine="scipy"), result)
    assert int(result.attrs["seed"]) == seed


def test_stored_format(full):
    stored = xr.load_dataset(FIXTURES / "ranking_v2.nc", engine="scipy")
    assert stored.attrs["format"] == full.attrs["format"]
    assert set(stored.attrs) == set(full.attrs)
    assert {k: v.dims for k, v in stored.variables.items()} == {
        k: v.dims for k, v in full.variables.items()
    }
    drivers = kp.drivers(stored, "P1")
    assert np.sign(drivers.z).to_dict() == WEIGHTS.to_dict()


def test_first_format_opens(tmp_path):
    stored = xr.load_dataset(FIXTURES / "ranking_v1.nc", engine="scipy")
    target = stored.target.values[0]
    first = stored.label.sel(node=best(stored, target=target)).item()
    names = kp.plot_ranking(stored, target).axes[0].get_yticklabels()
    assert names[0].get_text().startswith(first)
    assert kp.plot_heatmap(stored).axes and kp.plot_size(stored).axes
    with pytest.raises(kp.Kpnn2Error, match=r"0\.1\.0 must be made again"):
        kp.drivers(stored, first, target)
    with pytest.raises(kp.Kpnn2Error, match="format 3"):
        kp.plot_ranking(stored.assign_attrs(format=3), target)


def test_upstream_inputs_are_those_measured():
    table = TABLE.assign(g00=np.nan, **dict.fromkeys([f"g{i}" for i in range(12, 20)], 0.1))
    nodes = quick(SPEC, table, Y).isel(target=0).score.to_dataframe()
    graph = nx.from_pandas_edgelist(EDGES, create_using=nx.DiGraph)
    measured = set(table.columns[table.nunique() > 1])
    seen = {node: nx.ancestors(graph, node) & measured for node in nodes.index}
    for node, row in nodes.iterrows():
        alike = {other for other in seen if seen[other] == seen[node]}
        assert (row.n_inputs, row.n_indistinguishable) == (len(seen[node]), len(alike) - 1)
        assert set(nodes.index[nodes.indistinguishable == row.indistinguishable]) == alike
    assert nodes.n_indistinguishable["Twin"] == 2
    assert (nodes.score[["P3", "P4"]] == 0).all()


def test_each_class_finds_its_own_node():
    kinds = pd.Series(np.resize(["b", "c", "a"], 120), TABLE.index)
    table = TABLE.astype(float)
    for kind, genes in {"a": ["g00", "g01"], "b": ["g08", "g09"], "c": ["g12", "g13"]}.items():
        table.loc[kinds == kind, genes] += [2, -2]
    result = rank(SPEC, table, kinds.astype(pd.CategoricalDtype(["c", "unused", "a", "b"])))
    assert list(result.target.values) == ["c", "a", "b"]
    assert [best(result, target=kind, node=["P0", "P1", "P2", "P3"]) for kind in "abc"] == [
        "P0",
        "P2",
        "P3",
    ]
    assert (result.q >= stats.false_discovery_control(result.p, axis=1)).all()
    assert result.performance.sel(metric="accuracy") > 0.85


@pytest.mark.parametrize(
    "spec",
    [
        kp.parse_layered(EDGES, sign="sign", widths={"P0": 2, "P1": 3, "T1": 2}),
        kp.parse_layered(EDGES, outputs=["P1"]),
        kp.parse_adjacency(pd.concat([EDGES, LOOPS]), outputs=["P1", "T1"], sign="sign"),
    ],
    ids=["wide and signed", "inner output", "cyclic"],
)
def test_other_priors(spec):
    table, y, _ = kp.simulate(spec, "P1", samples=150, seed=1)
    result = rank(spec, table, 100 * y + 5000, controls=["linear", "rewired"])
    assert best(result) == "P1" == result.reliance.idxmax("node").item()
    assert (result.performance.sel(metric="r2", model=["prior", "linear"]) > 0.5).all()


def test_reliance_is_the_effect_of_silencing():
    """In a linear network the first order is exact."""
    spec = kp.parse_layered(EDGES, outputs=["P1", "T1"], widths={"P2": 2, "T1": 2})
    kinds = pd.qcut(Y, 3, labels=["low", "middle", "high"])
    predictor = kp.fit_predictor(spec, TABLE, kinds, model=partial(kp.HopStack, act=None), steps=9)
    x = torch.tensor(TABLE.to_numpy())
    with torch.no_grad():
        changes = [predictor(x) - predictor(x, knockout=[node]) for node in predictor.nodes]
    expected = torch.stack(changes, dim=2).std(dim=0, correction=0)
    np.testing.assert_allclose(crossfit._reliance(predictor, x), expected, atol=1e-5)


def test_order_and_container_change_nothing():
    anndata = pytest.importorskip("anndata")
    table = TABLE.mask(np.random.default_rng(0).random(TABLE.shape) < 0.37)
    expected = quick(SPEC, table, ILL, groups=DONORS, controls=["linear"])
    mixed = table.iloc[::-1, ::-1].assign(other=1.0)
    about = pd.DataFrame({"y": ILL, "donor": DONORS}).loc[mixed.index]
    adata = anndata.AnnData(obs=about, var=pd.DataFrame(index=mixed.columns))
    adata.layers["log"] = sparse.csr_matrix(mixed.to_numpy())
    array = xr.DataArray(mixed, dims=["sample", "gene"]).assign_coords(y=("sample", about.y)).T
    for data, y, groups, options in [
        (mixed, ILL.sample(frac=1, random_state=0), DONORS.sort_values(), {}),
        (adata, "y", "donor", {"layer": "log"}),
        (array, "y", DONORS, {}),
    ]:
        found = quick(SPEC, data, y, groups=groups, controls=["linear"], **options)
        xr.testing.assert_identical(found, expected)


def test_large_sparse_tables_stay_sparse(monkeypatch):
    table = TABLE.where(TABLE > 1, 0).mask(TABLE < -2)
    expected = quick(SPEC, table, Y)
    monkeypatch.setattr(storage, "_DENSE_VALUES", 0)
    monkeypatch.setattr(storage, "_VALUES_PER_READ", 500)
    inputs = as_inputs(SPEC, table, {})
    assert sparse.issparse(inputs._matrix)
    mean, gain = inputs.scaling(np.arange(120))
    np.testing.assert_allclose([mean, 1 / gain], [table.mean(), table.std(ddof=0)], rtol=1e-5)
    xr.testing.assert_allclose(quick(SPEC, table, Y), expected, atol=1e-5)


def test_many_small_classes_draw_no_warning_from_the_linear_control():
    y = pd.Series(np.arange(60) % 30, TABLE.index[:60]).map("class {}".format)
    result = quick(SPEC, TABLE[:60], y, controls=["linear"])
    assert np.isfinite(result.performance.sel(model="linear", metric="accuracy")).all()


def test_missing_values():
    table = TABLE.mask(np.random.default_rng(0).random(TABLE.shape) < 0.37)
    result = rank(SPEC, table, Y)
    assert best(result) == "P1"
    assert not any(values.isnull().any() for values in result.values())


def test_held_out_samples_reach_neither_scaling_nor_training():
    def estimates(table, y):
        samples, recipe = as_samples(SPEC, table, y, {}), Recipe.checked(None, 6, "cpu", 120)
        models = {"prior": crossfit.Wiring(SPEC, node_members(SPEC)), "linear": None}
        found = crossfit.fit_fold(
            models, samples, samples.outcome.contrasts(), np.arange(80, 120), recipe, 0
        ).estimates
        return np.hstack(list(found.values()))[:20]

    table, y = TABLE.copy(), Y.copy()
    table.iloc[100:], y.iloc[80:] = TABLE.iloc[100:] + 2, 7.5
    np.testing.assert_array_equal(estimates(table, y), estimates(TABLE, Y))


def test_linear_control_learns_from_the_same_samples(monkeypatch):
    """Where the first fit reads a part of the samples, both models go on with all of them."""
    monkeypatch.setattr(lesson, "_LARGEST_SPECTRUM", 20)
    table, y, _ = kp.simulate(SPEC, "T0", samples=900)
    found = rank(SPEC, table, y, steps=None, controls=["linear"]).performance.sel(metric="r2")
    assert (found > 0.7).all()


@pytest.mark.parametrize("y", [Y, ILL, DONORS < "donor 4"], ids=["numbers", "mixed", "by donor"])
def test_folds_keep_groups_whole(y):
    samples = as_samples(SPEC, TABLE, y, {}, groups=DONORS)
    folds = draw_folds(samples, 3, seeds(0))
    assert sorted(np.concatenate(folds)) == list(range(120))
    assert [DONORS.iloc[rows].nunique() for rows in folds] == [4, 4, 4]
    assert all(y.iloc[rows].nunique() > 1 for rows in folds)


def test_donor_effects_are_no_discoveries():
    random = np.random.default_rng(0)
    table = TABLE + 3 * random.normal(size=(12, 24))[np.arange(120) % 12]
    y = DONORS < "donor 4"
    assert rank(SPEC, table, y).p_chance.min() < 1e-6
    grouped = rank(SPEC, table, y, groups=DONORS, folds=None)
    assert grouped.p_chance.min() > 0.01
    assert (grouped.attrs["n_groups"], grouped.attrs["folds"]) == (12, 5)
    assert grouped.perfect_p > 1e-4


def test_null_p_values_are_not_small():
    genes = [f"g{number}" for number in range(600)]
    spec = kp.parse_layered(pd.DataFrame({"source": genes, "target": np.arange(600) // 2}))
    table = kp.simulate(spec, "0", samples=60).data
    result = rank(spec, table, np.arange(60) < 30, folds=5, repeats=2)
    assert 0 < (result.p_chance < 0.05).mean() < 0.08
    assert result.q.min() > 0.05
    assert abs(result.correlation.mean()) < 3 * result.correlation.std() / 300**0.5


def test_whole_numbers_need_a_task():
    codes = pd.qcut(Y, 3, labels=False) * 5
    for y in (codes, codes.astype(float)):
        with pytest.raises(kp.Kpnn2Error, match="classes or quantities"):
            quick(SPEC, TABLE, y)
    assert list(quick(SPEC, TABLE, codes, task="classification").target) == ["0", "5", "10"]
    assert list(quick(SPEC, TABLE, codes.rename("dose"), task="regression").target) == ["dose"]
    assert list(quick(SPEC, TABLE, codes.clip(upper=5)).target) == ["5"]
    assert list(quick(SPEC, TABLE, (codes > 0).astype("boolean")).target) == ["True"]


def test_factory():
    shared = kp.HopStack(SPEC, act="relu", dropout=0.1, norm="batch")
    before = kp.weight_table(shared)
    assert best(rank(SPEC, TABLE, Y, model=lambda spec: shared)) == "P1"
    pd.testing.assert_frame_equal(kp.weight_table(shared), before)
    with pytest.raises(kp.Kpnn2Error, match="spec that it is called with"):
        quick(SPEC, TABLE, Y, model=lambda spec: shared, controls=["rewired"])


def test_callers_state_is_kept_and_unused(threads, capsys):
    expected = quick(SPEC, TABLE, Y)
    threads(2)
    state = torch.manual_seed(5).get_state()
    with torch.no_grad():
        xr.testing.assert_identical(quick(SPEC, TABLE, Y, progress=True), expected)
    assert torch.get_num_threads() == 2
    assert torch.equal(torch.get_rng_state(), state)
    assert "4/4" in capsys.readouterr().err
    assert not quick(SPEC, TABLE, Y, seed=1).p_chance.equals(expected.p_chance)


def dropping(spec):
    return kp.HopStack(spec, dropout=0.2)


def test_threads_change_nothing():
    run = partial(quick, SPEC, TABLE, ILL, model=dropping, controls=["linear", "rewired"])
    expected = run()
    with joblib.parallel_config("threading"):
        xr.testing.assert_identical(run(n_jobs=3), expected)


def test_dask_cluster_equals_one_process(full, tmp_path):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path,
    )
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config("dask"):
        found = rank(SPEC, TABLE, ILL, repeats=2, controls=["rewired", "linear"], seed=3)
        assert any(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    xr.testing.assert_identical(found, full)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu():
    assert best(rank(SPEC, TABLE, ILL, device="cuda")) == "P1"
    predictor = kp.fit_predictor(SPEC, TABLE, ILL, device="cuda")
    assert (predictor.predict(TABLE).prediction == ILL).mean() > 0.8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spec": EDGES}, "`spec` must be"),
        ({"data": TABLE.drop(columns="g03")}, "lack 1 of the prior's inputs: 'g03'"),
        ({"data": TABLE * 0}, "varies"),
        ({"data": {"a": TABLE, "b": TABLE[1:]}}, "absent from table 'b'"),
        ({"data": TABLE[:3]}, "at least 4 samples"),
        ({"y": None}, "`y` is None"),
        ({"y": ILL[1:]}, "absent from `y`"),
        ({"y": Y.mask(Y > 1)}, "blank"),
        ({"y": ["ill"] * 120}, "'ill' for every sample"),
        ({"y": TABLE[["g00", "g01"]]}, "2 columns"),
        ({"y": ILL.mask(ILL.index == "sample_3", "odd")}, "'odd' has just one of the samples"),
        ({"y": DONORS == "donor 1", "groups": DONORS}, "'True' has just one of the groups"),
        ({"groups": DONORS[1:]}, "absent from `groups`"),
        ({"groups": DONORS.mask(Y > 1)}, "group is blank"),
        ({"groups": DONORS, "folds": 13}, "from 2 to 12"),
        ({"reference": "well"}, "classes are 'fit', 'ill'"),
        ({"y": Y, "reference": 0}, "`y` is a quantity"),
        ({"covariates": ILL.rename("batch")}, "cannot be told from .*'batch'"),
        ({"covariates": Y.mask(Y > 1)}, "covariate is blank"),
        ({"covariates": ["sex"]}, "`covariates` names 'sex'"),
        ({"covariates": DONORS[1:]}, "absent from `covariates`"),
        ({"task": "regression"}, "holds categories"),
        ({"task": "binary"}, "`task` must be"),
        ({"folds": 1}, "from 2 to 60"),
        ({"repeats": 10**6}, "limit"),
        ({"controls": ["forest"]}, "'forest'"),
        ({"model": kp.HopStack(SPEC)}, "function that builds"),
        ({"model": lambda spec: torch.nn.Linear(24, 1)}, "return_activations"),
        ({"seed": -1}, "`seed`"),
        ({"steps": 0}, "`steps`"),
        ({"n_jobs": 0}, "`n_jobs`"),
        ({"device": "abacus"}, "`device`"),
        ({"device": "cuda:99"}, "unusable"),
        ({"epochs": 3}, "no argument 'epochs'"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        quick(**{"spec": SPEC, "data": TABLE, "y": ILL, **change})


def test_b_cells_and_their_receptor():
    table, cell_types = kp.datasets.pbmc()
    spec = kp.parse_layered(kp.prune(kp.datasets.reactome(), inputs=table.columns)[0])
    result = rank(spec, table, cell_types == "CD19+ B", steps=None).isel(target=0)
    first = result.sel(node=best(result))
    assert ("BCR" in first.label.item(), first.direction, first.q < 0.05) == (True, "up", True)
    assert set(kp.drivers(result, first.label.item()).index[:2]) == {"CD79A", "CD79B"}
    assert (result.q < 0.05).mean() < 0.05
