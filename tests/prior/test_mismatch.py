import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.cli import main

GENES = ["C3", "HLA-A", "STAT1", "TP53", "MARCH1"]
PRIOR = pd.DataFrame({"source": GENES, "target": "P"})
ENSEMBL = ["ENSG00000141510", "ENSG00000115415"]


@pytest.mark.parametrize(
    ("prior", "names", "hint"),
    [
        (PRIOR, ["C3", "Stat1", "Tp53"], "letter case.*'Stat1' for 'STAT1'"),
        (PRIOR, ["HLA.A"], "as R rewrites it.*restore_names"),
        (PRIOR, ENSEMBL, "Ensembl IDs.*symbols.*map_ids"),
        (PRIOR, ["1-Mar"], "'1-Mar'.*Excel"),
        (PRIOR.set_axis(["target", "source"], axis=1), GENES, "wrong way"),
        (pd.DataFrame({"source": ENSEMBL, "target": "P"}), [ENSEMBL[0] + ".18"], "version number"),
    ],
)
def test_the_cause_is_named(prior, names, hint):
    with pytest.raises(kp.PriorError, match=hint):
        kp.prune(prior, names)
    with pytest.raises(kp.AlignmentError, match=hint):
        kp.align_inputs(names, kp.parse_layered(prior))
    assert kp.check_prior(prior, names).problems


def test_pruning_reports_the_measured_share_and_what_was_missed():
    with pytest.warns(UserWarning, match="'HLA.A' for 'HLA-A'"):
        report = kp.prune(PRIOR, ["C3", "TP53", "HLA.A"])[1]
    assert report.measured_share == 0.4
    assert "40.0%" in str(report)
    assert "letter case" in str(kp.prune(PRIOR, ["C3", "TP53", "Stat1"])[1])


def test_a_few_chance_matches_are_refused():
    prior = pd.DataFrame({"source": range(1000), "target": "P"})
    with pytest.raises(kp.PriorError, match="two kinds of ID"):
        kp.prune(prior, range(998, 1300))
    assert len(kp.prune(prior, [998, 999])[0]) == 2


def test_only_unambiguous_names_are_restored():
    table = pd.DataFrame([[1, 2, 3]], columns=["HLA.A", "Stat1", "other"])
    assert kp.restore_names(table, PRIOR).iloc[0].to_dict() == {"HLA-A": 1, "Stat1": 2, "other": 3}
    assert kp.restore_names(table, PRIOR, ignore_case=True).columns[1] == "STAT1"
    assert table.columns[0] == "HLA.A"
    assert kp.restore_names(["A.B", "X7SK"], ["A-B", "A/B", "7SK"]) == ["A.B", "7SK"]
    assert kp.restore_names(["A.B", "A-B"], ["A-B"]) == ["A.B", "A-B"]


def test_messages_stay_short():
    names = [f"{'x' * 500}{i}" for i in range(300)]
    prior = pd.DataFrame({"source": names, "target": "P"})
    data = [name.upper() for name in names] * 2 + ["P", "1-Mar"]
    for call in (
        lambda: kp.prune(prior, data),
        lambda: kp.align_inputs(data, kp.parse_layered(prior)),
    ):
        with pytest.raises(kp.Kpnn2Error) as caught:
            call()
        assert len(str(caught.value)) < 1100


def test_check_lists_every_problem(tmp_path, capsys):
    prior, data = tmp_path / "prior.csv", tmp_path / "data.csv"
    prior.write_text("source,target\na,P\nb,P\nP,Q\nHLA-A,Q\n")
    data.write_text("gene,s\na,1\nb,2\n")
    assert main(["check", str(prior), "--data", str(data)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for fact in (
        "nodes: 5",
        "edges: 4",
        "layers: 3",
        "skip edges: 1",
        "cycles: 0",
        "2 of 3 inputs",
    ):
        assert fact in shown

    prior.write_text("source,target,sign\na,P,1\na,P,-1\nb,P,\nP,Q,\nQ,P,\nHLA-A,Q,\n1-Mar,Q,\n")
    data.write_text("gene,s\na,1\nb,2\nHLA.A,3\n")
    assert main(["check", str(prior), "--data", str(data)]) == 1
    shown = capsys.readouterr().out
    assert shown.count("problem:") == 4
    for problem in ("opposite signs", "--cyclic", "--restore-names", "Excel"):
        assert problem in shown


def test_check_gives_advice_as_flags(tmp_path, capsys):
    prior = tmp_path / "prior.txt"
    prior.write_text("P\ta\nP\tb\n")
    assert main(["check", str(prior)]) == 1
    assert "--source 1 with --target 0" in capsys.readouterr().err
    assert main(["check", str(prior), "--source", "1", "--target", "0"]) == 0
    prior.write_text("source;target;score\na;P;1.234\nb;P;2.345\n")
    assert main(["check", str(prior)]) == 1
    assert "--prior-decimal" in capsys.readouterr().err
    assert main(["check", str(prior), "--prior-decimal", "."]) == 0


@pytest.mark.parametrize(
    ("sources", "signs", "counted", "problems"),
    [
        ("abc", [1, -1, 0], "1 positive, 1 negative, 1 unknown", []),
        ("aab", [0, 1, 1], "2 positive, 0 negative, 0 unknown", ["repeats"]),
        ("aab", [1, -1, 1], None, ["repeats", "opposite signs"]),
        ("abc", [1, 5, 1], None, ["not one sign"]),
    ],
)
def test_check_prior_counts_each_edge_and_sign_once(sources, signs, counted, problems):
    found = kp.check_prior(pd.DataFrame({"source": list(sources), "target": "P", "sign": signs}))
    assert (found.facts["edges"], found.facts.get("signs")) == (len(set(sources)), counted)
    assert all(part in text for part, text in zip(problems, found.problems, strict=True))
