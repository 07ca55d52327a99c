"""The commands of docs/examples.md find what each study is known for."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.cli import main

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

PAGE = (Path(__file__).parents[2] / "docs/examples.md").read_text(encoding="utf-8")
COMMANDS = re.findall(r"^kpnn2-pyg (fit .*) --out (\w+)$", PAGE.replace("\\\n", ""), re.MULTILINE)
FITS = {name: command for command, name in COMMANDS}
QUICK = "--repeats 1 --folds 2 --steps 1"


@pytest.fixture
def run(real, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kpnn2_pyg.analysis.workflow.fitting.report_html", lambda *_, **__: "")
    for folder in ("airway", "mouse_influenza", "p53", "hallmark", "leukemia_all", "kang", "laml"):
        for file in (real / folder).iterdir():
            Path(file.name).symlink_to(file)

    def command(text):
        return main(shlex.split(text)), "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(
    ("name", "target", "known"),
    [
        ("airway", "treated", "Metallothioneins bind metals"),
        ("influenza", "Day4", "Interferon alpha/beta signaling"),
        ("p53", "WT", "HALLMARK_P53_PATHWAY"),
        ("leukaemia", "T", "ZAP-70|CD3 and TCR zeta|second messenger|TCR signaling"),
        ("kang", "B cells: stim", "Interferon alpha/beta signaling"),
        ("laml", "risk", "NOTCH|TP53"),
    ],
)
def test_known_answer_and_a_new_sample(run, name, target, known):
    if name == "kang":
        pytest.importorskip("anndata")
    status, printed = run(f"{FITS[name]} {QUICK} --out out")
    assert status == 0 and "--map-ids" not in printed and "--restore-names" not in printed
    nodes = pd.read_csv("out/nodes.csv").query("target == @target").nlargest(10, "score")
    assert nodes.label.str.contains(known).any()
    if name in ("p53", "kang", "laml"):
        return
    data = re.search(r"--data (\S+)", FITS[name])[1]
    pd.read_csv(data, dtype=str, keep_default_na=False).iloc[::-1, [0, 2]].to_csv(
        "one.csv", index=False
    )
    for file, out in ((data, "all.out"), ("one.csv", "one.out")):
        assert run(f"predict --checkpoint out --data {file} --out {out}")[0] == 0
    every, one = (pd.read_csv(out, dtype={"sample": str}) for out in ("all.out", "one.out"))
    pd.testing.assert_frame_equal(one, every[1:2].reset_index(drop=True), atol=1e-4)
    table = pd.read_csv(data, index_col=0, keep_default_na=False).T
    in_python = kp.Predictor.load("out/model.safetensors").predict(table)
    np.testing.assert_allclose(in_python.iloc[:, -1], every.iloc[:, -1], atol=1e-4)


def test_a_class_of_one_sample_can_be_left_out(run, monkeypatch):
    command = (
        FITS["leukaemia"].replace("lineage --reference B", "mol.biol --reference NEG")
        + " --out out"
    )
    status, printed = run(command)
    assert status == 1 and "'NUP-98'" in printed and "with --drop-class" in printed
    assert "the classes are" in run(command + " --drop-class nup")[1]
    monkeypatch.setattr("kpnn2_pyg.cli.fit.run_study", lambda study, *_: len(study.labels))
    assert run(command + " --drop-class NUP-98 --drop-class p15/p16")[0] == 126
