"""The commands fit and predict."""

import base64
import io
import os
import re
import shlex
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.preparation.counts import log_normalised, looks_like_counts
from kpnn2_pyg.analysis.workflow import fitting
from kpnn2_pyg.analysis.workflow.prediction import StoredPredictor
from kpnn2_pyg.analysis.workflow.report import _class_sizes
from kpnn2_pyg.analysis.workflow.study import prepare
from kpnn2_pyg.analysis.workflow.verdict import judge
from kpnn2_pyg.cli import main
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.io.writing import replacing, write_csv

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

ODD = "=1+1<script>$^$"
UNDECIDED = (
    "fit --prior prior.csv --data data.csv --labels labels.csv --column state --out out "
    "--folds 3 --repeats 1 --steps 30 "
)
FIT = UNDECIDED + "--no-groups "
GENES = [f"g{i}" for i in range(24)]
SAMPLES = [f"s{i}" for i in range(90)]
TABLE = pd.DataFrame(np.random.default_rng(0).normal(5, 1, (90, 24)), SAMPLES, GENES).round(3)
STATE = pd.Series(np.where(TABLE.g0 > TABLE.g1, "ill", "@well"), SAMPLES, name="state")
DONOR = pd.Series([f"d{i % 15}" for i in range(90)], SAMPLES, name="donor")
COUNTS = (np.exp(TABLE) / 4).round()
EDGES = pd.DataFrame(
    [(gene, [ODD, "Q", "R-1", "S"][i // 6]) for i, gene in enumerate(GENES)]
    + [("absent", "U"), ("Q", "TOP"), ("R-1", "TOP")],
    columns=["source", "target"],
)


def run(command):
    """A flag that recurs replaces its first use, so that tests can vary `FIT`."""
    name, *parts = re.split(r" (?=--)", command)
    flags = {part.split()[0]: part for part in parts}
    return main(shlex.split(" ".join([name, *flags.values()])))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("fit"))
        EDGES.to_csv("prior.csv", index=False)
        TABLE.to_csv("data.csv")
        COUNTS.to_csv("counts.csv")
        labels = pd.concat([STATE.mask(STATE.index == "s0"), DONOR], axis=1)
        labels.drop("s1")[::-1].to_csv("labels.csv", index_label="sample")
        assert run(UNDECIDED + "--groups donor") == 0
    return folder


@pytest.fixture
def here(fitted, tmp_path, monkeypatch, capsys):
    """The working folder: the inputs, and the results of one run."""
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()


@pytest.fixture
def study_of(here, monkeypatch):
    """What a command would train on."""

    def prepared(command):
        studies = []
        monkeypatch.setattr("kpnn2_pyg.cli.fit.run_study", lambda s, *_: studies.append(s) or 0)
        assert run(command) == 0
        return studies[0]

    return prepared


def predicted(capsys, arguments):
    assert run("predict --checkpoint out " + arguments) == 0
    printed = capsys.readouterr()
    return pd.read_csv(io.StringIO(printed.out), index_col="sample"), printed.err


def test_the_tables_hold_what_python_gives(here):
    assert sorted(os.listdir("out")) == sorted(fitting.FILES)
    spec = kp.parse_layered(kp.prune(EDGES, GENES)[0])
    settings = {"groups": DONOR, "folds": 3, "repeats": 1, "steps": 30, "progress": False}
    expected = kp.rank_nodes(spec, TABLE[2:], STATE, **settings, controls=[])
    nodes = pd.read_csv("out/nodes.csv")
    assert list(nodes)[:6] == ["target", "node", "label", "score", "p", "q"]
    assert nodes.node[0] == "'" + ODD and set(nodes.node[1:]) == {"Q", "R-1", "S", "TOP"}
    assert nodes.leads_theme.is_monotonic_decreasing
    assert nodes.leads_theme.sum() == nodes.theme.nunique() < len(nodes)
    assert (nodes.direction[0], set(nodes.drivers[0].split("; ")[:2])) == (
        "mixed",
        {"g0 (+)", "g1 (-)"},
    )
    part = expected.sel(target="ill", node=nodes.node.str.lstrip("'").tolist())
    for name in ("score", "p", "q", "reliance"):
        np.testing.assert_allclose(nodes[name], part[name], rtol=1e-4)
    xr.testing.assert_allclose(xr.load_dataset("out/ranking.nc").score, expected.score)
    weights = kp.weight_table(kp.Predictor.load("out/model.safetensors"))
    edges = pd.read_csv("out/edges.csv").replace("'" + ODD, ODD)
    both = edges.merge(weights, on=["source", "target"])
    assert len(both) == len(edges) == 26
    np.testing.assert_allclose(both.weight_x, both.weight_y, rtol=1e-6)


def test_the_report_stands_alone_and_keeps_names_as_text(here):
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "=1+1&lt;script&gt;$^$" in page
    assert all(link.startswith(("#", "data:")) for link in re.findall('(?:src|href)="(.*?)"', page))
    for fact in ("2 of 90 samples have no label", "24 of 25 (96.0%)", "15 groups", "seed 0"):
        assert fact in page
    images = [base64.b64decode(image) for image in re.findall('base64,(.*?)"', page)]
    assert [ODD in "".join(ElementTree.fromstring(i).itertext()) for i in images] == [True] * 3


@pytest.mark.parametrize(
    "new", [TABLE.iloc[:, ::-1], TABLE.T, TABLE[7:8], TABLE[7:8].T, TABLE.assign(extra=1, note="x")]
)
def test_predict_matches_by_name_and_scales_as_in_training(here, capsys, new):
    new.to_csv("new.csv")
    found, warned = predicted(capsys, "--data new.csv")
    expected = kp.Predictor.load("out/model.safetensors").predict(TABLE).loc[found.index]
    assert len(found) in (1, 90) and "warning" not in warned
    assert ("Left out" in warned) == ("note" in new)
    np.testing.assert_allclose(found.probability_ill, expected.probability_ill, atol=1e-5)
    assert (found.prediction.str.lstrip("'") == STATE[found.index]).mean() > 0.85


def test_predict_says_when_the_data_differ(here, capsys):
    TABLE.drop(columns="g9").to_csv("fewer.csv")
    assert run("predict --checkpoint out --data fewer.csv") == 1
    assert re.search("'g9'.*--fill-missing", capsys.readouterr().err)
    found, warned = predicted(capsys, "--data fewer.csv --fill-missing")
    expected = kp.Predictor.load("out/model.safetensors").predict(TABLE.assign(g9=np.nan))
    np.testing.assert_allclose(found.probability_ill, expected.probability_ill, atol=1e-5)
    assert "lack 1 of" in warned
    (TABLE - 5).to_csv("centred.csv")
    assert "scaled as in training" in predicted(capsys, "--data centred.csv")[1]


def test_counts_and_the_layer_are_treated_as_in_training(here, capsys):
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    adata = anndata.AnnData(TABLE, obs=(TABLE.g0 - TABLE.g1).to_frame("age").assign(donor=DONOR))
    adata.layers["counts"] = sparse.csc_matrix(COUNTS.to_numpy())
    adata.write_h5ad("data.h5ad")
    Path("out/mine.txt").write_text("kept")
    command = (
        UNDECIDED.replace("--column state", "") + "--data data.h5ad --labels age --groups donor"
    )
    assert run(command + " --layer counts --counts log") == 0
    assert Path("out/mine.txt").read_text() == "kept"
    assert xr.load_dataset("out/ranking.nc").n_groups == 15
    capsys.readouterr()
    model = StoredPredictor.find(Path("out"))
    stored = {"counts": "log", "layer": "counts", "features": 24, "negative_share": 0.0}
    assert model.get_extra_state()["origin"] == stored | {"merging": "sum", "ids": None}
    logs = np.log1p(COUNTS.div(COUNTS.sum(axis=1), axis=0) * 1e4)
    expected = model.predict(logs, counts="keep")
    for data in ("data.h5ad", "counts.csv"):
        np.testing.assert_allclose(predicted(capsys, f"--data {data}")[0], expected, atol=1e-4)
    assert run("predict --checkpoint out --data data.h5ad --layer X") == 1
    assert "do not look like counts" in capsys.readouterr().err


def test_what_passes_for_counts():
    holed = COUNTS.mask(TABLE > 7)
    table, zeros, *others = map(
        Table.in_memory, [holed, COUNTS * 0, TABLE, COUNTS % 3, COUNTS - 50]
    )
    assert looks_like_counts(table) and log_normalised(table).frame().isna().equals(holed.isna())
    assert not any(map(looks_like_counts, others))
    assert not log_normalised(zeros).matrix.any()


def test_labels_in_the_data_are_no_input(study_of):
    TABLE.assign(donor=DONOR).to_csv("both.csv")
    study = study_of("fit --prior prior.csv --data both.csv --labels g3 --groups donor --out new")
    assert "g3" not in study.spec.input_nodes
    assert study.labels.equals(TABLE.g3) and study.groups.tolist() == DONOR.tolist()


@pytest.mark.parametrize("labels", ["cluster", "both.csv --column cluster"])
@pytest.mark.parametrize("sep", [",", " "])
def test_clusters_named_like_numbers_stay_apart(study_of, capsys, labels, sep):
    clusters = [f"1.{i % 10 + 1}" for i in range(90)]
    TABLE.assign(cluster=clusters, donor=["1", "2b"] * 45).to_csv(
        "both.csv", sep=sep, index_label="id"
    )
    command = f"fit --prior prior.csv --data both.csv --groups donor --out new --labels {labels}"
    assert run(command) == 1
    assert "--labels-as-text yes" in capsys.readouterr().err
    study = study_of(command + " --labels-as-text yes")
    assert study.labels.tolist() == clusters and study.table.features == GENES


def test_repeated_samples_are_refused():
    with pytest.raises(kp.AlignmentError, match=r"repeat sample 's1'.*obs_names_make_unique"):
        prepare(EDGES, TABLE.rename({"s0": "s1"}), STATE)


def test_a_word_for_no_label(study_of):
    STATE.mask(TABLE.g5 > 6, "NA").to_csv("labels.csv")
    assert study_of(FIT + "--labels-missing NA").labels.to_dict() == STATE[TABLE.g5 <= 6].to_dict()


@pytest.mark.parametrize("given", ["age --covariates site", "age site", "age,site"])
def test_covariates_and_reference(here, given):
    about = pd.DataFrame({"state": STATE, "age": TABLE.g0 * 9, "site": [*"ABC"] * 30})
    about.assign(age=about.age.drop("s4")).to_csv("labels.csv")
    assert (
        main([*shlex.split(UNDECIDED), "--reference", "ill", "--covariates", *given.split()]) == 0
    )
    spec, table = kp.parse_layered(kp.prune(EDGES, GENES)[0]), TABLE.drop("s4")
    settings = {"covariates": about[["age", "site"]], "reference": "ill", "progress": False}
    expected = kp.rank_nodes(spec, table, STATE, **settings, repeats=1, controls=[])
    xr.testing.assert_allclose(xr.load_dataset("out/ranking.nc").score, expected.score)
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "allowed for: age, site" in page and "have no value of &#39;age&#39;" in page
    assert kp.Predictor.load("out/model.safetensors").targets == ("@well",)


@pytest.mark.parametrize(
    ("title", "is_asked"),
    [("Patient ID", 1), ("mouseID", 1), ("animal_no", 1), ("donor_age", 0), ("batch", 0)],
)
@pytest.mark.parametrize("place", ["labels", "data", "obs"])
def test_a_repeating_donor_needs_a_decision(here, capsys, monkeypatch, title, is_asked, place):
    monkeypatch.setattr("kpnn2_pyg.cli.fit.run_study", lambda *_: 0)
    about = pd.concat([STATE, DONOR.rename(title)], axis=1).assign(subject=SAMPLES[::-1])
    flags = {"labels": "", "data": "--data both.csv", "obs": "--data both.h5ad"}[place]
    about[["state", title]].to_csv("labels.csv")
    TABLE.join(about.assign(subject="x" + about.subject)).to_csv("both.csv")
    pytest.importorskip("anndata").AnnData(TABLE, obs=about).write_h5ad("both.h5ad")
    command = UNDECIDED.replace("labels.csv --column ", "") + flags if flags else UNDECIDED
    assert run(command) == is_asked
    assert (f"--groups {shlex.quote(title)}" in capsys.readouterr().err) == is_asked
    assert run(command.strip() + " --no-groups") == 0


def test_the_donor_is_preferred_to_the_biopsy(study_of, capsys):
    biopsies = pd.Series([f"b{i % 30}" for i in range(90)], SAMPLES, name="sample_id")
    pd.concat([STATE, biopsies, DONOR], axis=1).to_csv("labels.csv", index_label="cell")
    assert run(UNDECIDED) == 1
    assert re.search("'sample_id' repeats too.*--groups donor", capsys.readouterr().err)
    assert "pass --groups donor" in study_of(UNDECIDED + "--groups sample_id").notes[-1]
    assert study_of(UNDECIDED + "--groups donor").notes == []


def test_groups_from_their_own_file(study_of):
    DONOR.drop("s5")[::-1].to_csv("donors.csv")
    study = study_of(UNDECIDED + "--groups donors.csv")
    assert study.groups.to_dict() == DONOR.drop(["s0", "s1", "s5"]).to_dict()
    assert "1 of 90 samples have no group" in study.notes[1]


def test_shaping_and_signs(study_of):
    assert study_of(FIT + "--min-size 7").spec.output_nodes == ("TOP",)
    assert "TOP" not in study_of(FIT + "--max-size 6").spec.labels
    assert len(study_of(FIT + "--depth 1").spec.hops) == 1
    EDGES.assign(sign=-1).to_csv("prior.csv", index=False)
    assert (study_of(FIT).spec.registry.signs == -1).all()
    assert not study_of(FIT + "--sign no").spec.registry.signs.any()


def test_a_signed_prior_with_feedback(here, capsys):
    looped = pd.concat([EDGES, pd.DataFrame({"source": ["TOP"], "target": ["Q"]})])
    looped.assign(sign=-1).to_csv("prior.csv", index=False)
    assert run(FIT) == 1
    assert re.search("--separate-nodes.*--cyclic", capsys.readouterr().err)
    assert run(FIT + "--cyclic") == 0
    edges = pd.read_csv("out/edges.csv")
    assert len(edges) == 27 and (edges.weight <= 0).all() and (edges.sign == -1).all()


def test_measured_nodes_that_the_model_computes_are_not_read():
    study = prepare(EDGES, TABLE.assign(Q=0.5), STATE)
    assert "Q" not in study.table.features and "'Q'" in study.notes[0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FIT + "--prior none.csv", "no file 'none.csv'"),
        (FIT + "--map-ids map_ids.csv", "no file 'map_ids.csv'"),
        (FIT + "--labels none.csv", "'none.csv' is no file"),
        (UNDECIDED + "--groups batch", "--groups 'batch' is no file"),
        (FIT + "--labels twice.csv", "'s3' is repeated"),
        (FIT + "--labels strangers.csv", "90 of 90 samples are absent"),
        (FIT + "--data counts.csv", "--counts log"),
        (UNDECIDED, "--groups donor to count each source once, or --no-groups"),
        (FIT + "--covariates sex", "--covariates 'sex' is no file"),
        (FIT + "--covariates state", "cannot be told from that of the covariates"),
        (FIT + "--reference sham", "--reference is 'sham'"),
        (FIT + "--seed -1", "--seed must"),
        (FIT + "--jobs 0", "--jobs must"),
        (FIT + "--device moon", "'moon'"),
        (FIT + "--min-size 99", "--min-size and --max-size"),
        (FIT + "--task regression", "--labels holds categories"),
        (FIT + "--out data.csv/results", "not a folder"),
        (FIT + "--out .", "would replace 'edges.csv'"),
        (FIT + "--prior out/edges.csv", "would replace 'edges.csv'"),
        (FIT + "--out new --folds 1", "--folds must"),
        ("predict --checkpoint data.csv --data data.csv", "Cannot read 'data.csv'"),
        ("predict --checkpoint . --data data.csv", "no checkpoint file"),
        ("predict --checkpoint out --data counts.csv", "trained on other values"),
        ("predict --checkpoint out --data data.csv --out data.csv", "would replace"),
        ("predict --checkpoint out --data data.csv --out out", "is a folder"),
        ("predict --checkpoint out --data data.csv --out no/x.csv", "Cannot write"),
    ],
)
def test_bad_input_gets_one_message_before_training(here, capsys, command, message):
    Path("edges.csv").write_text("mine")
    pd.concat([STATE, STATE[3:4]]).to_csv("twice.csv")
    STATE.add_prefix("other").to_csv("strangers.csv")
    before = contents(".")
    assert run(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and len(line) < 1000 and contents(".") == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, None])
def test_a_stopped_run_leaves_earlier_results(here, monkeypatch, capsys, stop, request):
    # A process that was started in the background ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def fail(*_):
        if stop is not None:
            signal.raise_signal(stop)
        raise OSError("No space left on device")

    monkeypatch.setattr(fitting, "report_html", lambda *_: "new")
    monkeypatch.setattr(fitting, "save_checkpoint", fail)
    before = contents(".")
    assert run(FIT + "--seed 1 --steps 2") == (1 if stop is None else 130)
    assert stop or "model.safetensors': No space left on device." in capsys.readouterr().err
    assert contents(".") == before


@pytest.mark.parametrize("moves", range(5))
def test_files_are_replaced_together_or_not_at_all(tmp_path, monkeypatch, moves):
    for name in "ac":
        (tmp_path / name).write_text("old")
    before, calls, replace = contents(tmp_path), iter(range(99)), os.replace

    def interrupted(*paths):
        replace(*paths)
        if next(calls) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path) as draft:
        for name in "abc":
            (draft / name).write_text("new")
    assert contents(tmp_path) == before


def test_the_report_counts_long_class_codes_apart():
    study = prepare(EDGES, TABLE, STATE.map({"ill": 1000001.0, "@well": 1000002.0}))
    assert sorted(_class_sizes(study)) == ["1000001", "1000002"]


def test_only_formulas_are_marked_as_text():
    plain, formulas = ["HLA-A", "-1", "é,\"'", "CD4+"], ["=A1", " +x", "-2+3", "@a", "\tb"]
    write_csv(pd.DataFrame({"name": plain + formulas, "x": -0.5}), file := io.StringIO())
    found = pd.read_csv(io.StringIO(file.getvalue()))
    assert found.name.tolist() == plain + ["'" + name for name in formulas]
    assert (found.x == -0.5).all()


@pytest.mark.parametrize(
    ("prior", "rewired", "linear", "start"),
    [
        (0.9, 0.7, 0.9, "Yes"),
        (0.8, 0.6, 0.95, "In part"),
        (0.9, 0.88, 0.7, "Not measurably"),
        (0.7, 0.9, 0.9, "No:"),
        (0.58, 0.4, 0.4, "The network does not predict"),
    ],
)
def test_the_verdict(prior, rewired, linear, start):
    axes = {"model": ["prior", "rewired", "linear"], "repeat": [0], "metric": ["auc"]}
    performance = xr.DataArray(np.reshape([prior, rewired, linear], (3, 1, 1)), axes)
    about = {"task": "binary", "n_samples": 90, "n_groups": 90}
    assert judge(xr.Dataset({"performance": performance}, attrs=about), STATE).headline.startswith(
        start
    )


def test_published_proteomics(real, study_of):
    reactome, study = real / "reactome", real / "binn_aki"
    found = study_of(
        f"fit --prior {reactome}/reactome_pathways_relation_2025_01_14.txt.gz "
        f"--mapping {reactome}/uniprot_2_reactome_2025_01_14.txt.gz --out new "
        f"--data {study}/sample_datamatrix.csv.gz --labels {study}/sample_design_matrix.tsv"
    )
    assert len(found.spec.input_nodes) == 460
    assert found.labels.value_counts().to_dict() == {2: 123, 1: 74}


def test_a_label_left_among_counts_does_not_enter_their_totals():
    days = pd.Series(np.arange(90) * 30, SAMPLES, name="days")
    clean = prepare(EDGES, COUNTS, days, counts="log")
    for name in ("days", "Survival"):
        study = prepare(EDGES, COUNTS.assign(**{name: days}), days, counts="log")
        assert study.table.frame().equals(clean.table.frame()) and name in study.notes[0]


def test_labels_that_mix_numbers_and_text_and_reversed_features(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    EDGES.to_csv("prior.csv", index=False)
    TABLE.assign(stage=np.where(TABLE.g0 > 5, "0", "1-2")).to_csv("data.csv")
    assert run(FIT.replace("labels.csv --column state", "stage")) == 0
    reversed_table = TABLE[list(kp.load_spec("out/model.safetensors").input_nodes)[::-1]]
    reversed_table.to_csv("new.csv")
    assert run("predict --checkpoint out --data new.csv --out found.csv") == 0
    assert set(pd.read_csv("found.csv").prediction) == {"0", "1-2"}
    reversed_table.reindex([*SAMPLES, "blank"]).to_csv("new.csv")
    assert run("predict --checkpoint out --data new.csv") == 1
    assert "'blank' has no value" in capsys.readouterr().err


def test_copies_of_a_sample_are_tested_as_one():
    spec = kp.parse_layered(kp.prune(EDGES, GENES)[0])
    table, y = (pd.concat([part, part.rename("copy {}".format)]) for part in (TABLE, STATE))
    settings = {"repeats": 1, "steps": 4, "controls": [], "progress": False}
    assert kp.rank_nodes(spec, table, y, **settings).n_groups == len(TABLE)
    assert kp.rank_nodes(spec, (table > 7).astype(float), y, **settings).n_groups == len(table)
    with pytest.raises(kp.Kpnn2Error, match="several ways"):
        kp.rank_nodes(spec, TABLE, STATE.mask(TABLE.g2 > 6, "ill "), **settings)


def test_a_stored_model_of_format_1_opens_whole():
    model = StoredPredictor.find(Path(__file__).parents[1] / "fixtures" / "fit_v1.safetensors")
    assert (model.origin[:4], model.spec.labels["P"]) == (("log", "raw", 2, 0.0), "Growth")
    found = model.predict(pd.DataFrame({"a": [0.0, 3], "b": [1.0, 0]}))
    assert found.prediction.tolist() == ["low", "high"]
