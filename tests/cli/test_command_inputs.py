"""What the commands refuse, leave out and fill in, and that they say so."""

import os
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kpnn2_pyg.analysis.preparation.counts import looks_like_counts
from kpnn2_pyg.analysis.workflow.study import prepare
from kpnn2_pyg.cli import main
from kpnn2_pyg.data.tables import Table

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

GENES, SAMPLES = [f"g{i}" for i in range(24)], [f"S{i}" for i in range(24)]
EDGES = pd.DataFrame({"source": GENES, "target": [f"P{i // 4}" for i in range(24)]})
GROUP = pd.Series(["control"] * 12 + ["treated"] * 12, SAMPLES, name="group")
DRAW = np.random.default_rng(0)
LOGS = pd.DataFrame(DRAW.normal(6, 1, (24, 24)), SAMPLES, GENES).round(2)
EVEN = np.exp(LOGS / 10 + DRAW.normal(6, 1, 24))
DEEP = EVEN.mul(np.where(GROUP == "treated", 3, 1), axis=0)
FIT = "fit --prior prior.csv --out out --repeats 1 --steps 2 "


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    EDGES.to_csv("prior.csv", index=False)
    GROUP.to_csv("labels.csv", index_label="sample")

    def command(text):
        return main(shlex.split(text)), "".join(capsys.readouterr())

    return command


@pytest.fixture
def study_of(run, monkeypatch):
    def prepared(flags):
        studies = []
        monkeypatch.setattr("kpnn2_pyg.cli.fit.run_study", lambda s, *_: studies.append(s) or 0)
        assert run(FIT + flags) == (0, "")
        return studies[0]

    return prepared


def with_row(table, values):
    return pd.concat([table, pd.DataFrame([values], ["odd"], table.columns)])


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        pytest.param(DEEP.round(3), True, id="no whole number, but uneven depth"),
        pytest.param(EVEN.round().where(LOGS > 6, EVEN), True, id="many whole numbers"),
        pytest.param(DEEP.mask(LOGS > 7), True, id="with gaps"),
        pytest.param(DEEP.div(DEEP.sum(axis=1), axis=0) * 1e6, False, id="per million"),
        pytest.param(EVEN.round(1), False, id="even intensities"),
        pytest.param(np.exp(LOGS), False, id="independent features"),
        pytest.param(np.log2(DEEP).round(1), False, id="logarithms"),
        pytest.param((LOGS + 9).clip(lower=15), False, id="a floor"),
        pytest.param(LOGS.assign(age=np.arange(40, 64)), False, id="a column of ages"),
        pytest.param(with_row(LOGS, DEEP.iloc[0].round()), False, id="one sample not logged"),
        pytest.param(with_row(LOGS, [1e30] * 24), False, id="one extreme sample"),
    ],
)
def test_what_passes_for_estimated_counts(table, expected):
    assert looks_like_counts(Table.in_memory(table)) is expected


def test_depth_and_summary_rows_do_not_reach_the_model(run, study_of):
    DEEP.assign(N_unmapped=np.where(GROUP == "treated", 90000, 10)).T.to_csv("data.csv")
    status, printed = run(FIT + "--data data.csv --labels labels.csv")
    assert status == 1 and "--counts log" in printed
    status, printed = run("check prior.csv --data data.csv")
    assert status == 0 and "--counts log" in printed and "'N_unmapped'" in printed
    study = study_of("--data data.csv --labels labels.csv --counts log")
    expected = np.log1p(EVEN.div(EVEN.sum(axis=1), axis=0) * 1e4)
    np.testing.assert_allclose(study.table.matrix, expected, rtol=1e-5)
    assert "'N_unmapped'" in study.notes[0]


def test_output_and_report_say_what_was_left_out_or_filled_in(run):
    table = LOGS.copy()
    table.loc["S0"], table.loc["S12":, :"g17"], table["g23"] = np.nan, np.nan, np.nan
    table.loc["S13", "g18"] = -np.inf
    table.T.assign(Length=1000).to_csv("data.csv")
    Path("prior.csv").write_text(EDGES.to_csv(index=False) + "g1,\n")
    status, printed = run(FIT + "--data data.csv --labels labels.csv --skip-incomplete")
    page = Path("out/report.html").read_text(encoding="utf-8").replace("&#39;", "'")
    assert status == 0 and "Samples used: 23 of 24" in printed
    for fact in (
        "incomplete lines: 26",
        "describe the features: 'Length'",
        "features without any value: 'g23'",
        "samples without a value for any input: 'S0'",
        "'S13' lacks 19 of 23 inputs",
        "'treated' lacks 79% of its values, 'control' lacks none",
    ):
        assert fact in printed and fact in page
    table[1:].T.assign(Length=1000).to_csv("new.csv")
    status, printed = run("predict --checkpoint out --data new.csv")
    assert status == 0 and "'Length'" in printed and "'S13' lacks 19 of 23 inputs" in printed


def test_gaps_in_a_sparse_matrix():
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    table = LOGS.mask(LOGS < 5, 0).mask(LOGS > 7).assign(unread=1.5)
    table.loc["S3", GENES] = np.nan
    adata = anndata.AnnData(sparse.csr_matrix(table), table[[]], table.T[[]])
    dense, found = (prepare(EDGES, data, GROUP, GROUP.rename("donor")) for data in (table, adata))
    assert found.notes == dense.notes and len(found.notes) == 3
    assert found.table.samples == list(found.groups.index) == SAMPLES[:3] + SAMPLES[4:]


def test_a_column_that_the_labels_name_is_a_sample(study_of):
    LOGS.rename({"S0": "Length"}).T.to_csv("data.csv")
    GROUP.rename({"S0": "Length"}).to_csv("labels.csv", index_label="sample")
    assert len(study_of("--data data.csv --labels labels.csv").table) == 24


def test_restored_names_are_noted(study_of):
    LOGS.rename(index="bam/{}.bam".format, columns={"g1": "g1 (7)"}).to_csv("data.csv")
    study = study_of("--data data.csv --labels labels.csv --restore-names")
    assert study.labels.tolist() == GROUP.tolist() and len(study.spec.input_nodes) == 24
    assert "'g1' for 'g1 (7)'" in study.notes[0] and "'bam/S0.bam' for 'S0'" in study.notes[1]


def test_flags_apply_to_h5ad(run, study_of):
    anndata = pytest.importorskip("anndata")
    obs = GROUP.replace("control", "NA").mask(LOGS.g0 > 6, "ill").to_frame()
    anndata.AnnData(obs=obs, var=LOGS.T[[]], layers={"logs": LOGS.to_numpy()}).write_h5ad("d.h5ad")
    status, printed = run("check prior.csv --data d.h5ad")
    assert status == 1 and "no X" in printed and "--layer logs" in printed
    assert run("check prior.csv --data d.h5ad --layer logs")[0] == 0
    flags = "--data d.h5ad --layer logs --labels group "
    for more, message in (("", "--labels-missing 'NA'"), ("--column x", "has no --column")):
        status, printed = run(FIT + flags + more)
        assert status == 1 and message in printed
    study = study_of(flags + "--labels-missing NA")
    assert study.labels.to_dict() == obs.group[obs.group != "NA"].to_dict()


@pytest.mark.parametrize("flag", ["--data b.csv", "--column sex", "--steps=3", "--pri other.csv"])
def test_a_flag_given_twice(run, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        run(FIT + f"--data a.csv --labels labels.csv --column group {flag}")
    assert flag[:5] in capsys.readouterr().err.splitlines()[-1] and not os.path.exists("out")


def test_some_flags_are_repeatable(study_of):
    LOGS.to_csv("data.csv")
    GROUP.where(LOGS.index > "S1", ["?", "NA"] * 12).to_csv("labels.csv", index_label="sample")
    more = "--drop g0 --drop g1 --labels-missing ? --labels-missing NA"
    assert study_of(f"--data data.csv --labels labels.csv {more}").table.matrix.shape == (22, 22)


@pytest.mark.parametrize("name", ["use map_ids first", "a `drop=1` b", "the `y` axis"])
def test_a_name_that_reads_like_an_option_is_not_rewritten(tmp_path, capsys, name):
    (prior := tmp_path / "prior.csv").write_text(f"source,target\n{name},P\nb,P\n")
    (data := tmp_path / "data.csv").write_text(f"gene,S1,S2\n{name},1,2\n{name},3,4\nb,5,6\n")
    assert main(["check", str(prior), "--data", str(data)]) == 1
    output = capsys.readouterr().out
    assert f"The feature '{name}' is repeated" in output and "--repeats-as 'mean'" in output
