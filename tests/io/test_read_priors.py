"""Priors as other programs write them, and their format where the extension does not tell."""

import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.io.labels.id_table import read_id_table
from kpnn2_pyg.io.notes import notes_of
from kpnn2_pyg.io.priors.formats import reader_for

SETS = {"TP53>A", "ATM>A", "BAX>A", "KRAS>B"}
EXTENDED = (
    "PARTICIPANT_A\tINTERACTION_TYPE\tPARTICIPANT_B\tPUBMED\nATM\tcontrols-state-change-of\tTP53\t1\n"
    "\nPARTICIPANT\tPARTICIPANT_TYPE\tNAME\nATM\tProteinReference\tATM_HUMAN\n"
)


def arrows(edges):
    return set(edges.source + ">" + edges.target)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "A\t\tTP53\tATM\tBAX\t\nB\t\tKRAS\t\n", SETS),
        ("a.tsv", "A\tDeath\tTP53\tATM\tBAX\nB\tGrowth\tKRAS\t\t\n", SETS),
        ("a.gmt", "! by hand\tin May\nA\tna\tTP53\tATM\tBAX\nB\tna\tKRAS\n", SETS),
        ("a.gmx", "A\tB\r\n\t\r\nTP53\tKRAS\r\nATM\r\nBAX\t\r\n", SETS),
        ("a.gmt", "A\tB\nna\tna\nTP53\tKRAS\nATM\t\nBAX\t\n", SETS),
        ("a.txt", "A\tB\nna\tna\nTP53\tKRAS\nATM\t\nBAX\t\n", SETS),
        ("a.gmx", "```\nA\nna\nTP53\n```\n", {"TP53>A"}),
        ("a.gmx", "A\nna\nTP53\n", {"TP53>A"}),
        ("a.csv", "Gene,A,B\nTP53,1,0\nATM,1,\nBAX,1,0\nKRAS,0,1\nACTB,0,0\n", SETS),
        ("a.csv", "pathway,TP53,ATM,BAX,KRAS\nA,TRUE,TRUE,TRUE,FALSE\nB,0,0,0,1\n", SETS),
        ("a.csv", "source,target,on\n5,1,0\n", {"5>1"}),
        ("a.txt", "gene\tpathway\tnote\nTP53\tA\tx\n", {"TP53>A"}),
        ("a.txt", "format-version: 1.2\n[Term]\nid: X:1\nis_a: X:2\n", {"X:1>X:2"}),
        ("a.txt", EXTENDED, {"ATM>TP53"}),
        ("a.sif", EXTENDED, {"ATM>TP53"}),
        ("a.sif", "source\ttarget\tinteraction\nATM\tTP53\tpp\n", {"ATM>TP53"}),
        ("a.sif", "ATM pp TP53\t\nTP53 pp BAX\n", {"ATM>TP53", "TP53>BAX"}),
        ("a.sif", "TP53\tpp\tDNA damage\nregulation of cell cycle\n", {"TP53>DNA damage"}),
        ("a.sif", "complex 1\t1\tTP53 pathway\nTP53\t1\tB\n", {"complex 1>TP53 pathway", "TP53>B"}),
    ],
)
def test_a_prior_is_read_by_its_contents(write, name, text, expected):
    path = write(name, text)
    assert arrows(reader_for(path)(path)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A\t\tTP53\tATM\nB\t\tKRAS\n", "Use read_gmt"),
        ("ATM\tpp\tTP53\nTP53\tpd\tBAX\n", "extension .sif"),
        ("gene,A,B,C\nTP53,1,0,0\nATM,0,2,1\nBAX,0,1,1\n", "line 3: '2' under 'B'"),
        (",A,B\nTP53,1,0\nATM,0,1\n", "'gene' in its first cell"),
    ],
)
def test_advice_on_what_is_no_edge_list_does_not_name_the_wrong_columns(write, text, message):
    with pytest.raises(kp.ReadError, match=message) as caught:
        kp.read_edgelist(write("a.txt", text))
    assert "`target=1`" not in str(caught.value)


def test_faults_in_gmx_name_their_column(write):
    with pytest.raises(kp.ReadError, match="column 2: Column 1 has another set"):
        kp.read_gmt(write("a.gmx", "A\tA\nna\tna\nTP53\tATM\n"))


@pytest.mark.parametrize(
    "line",
    [
        "CHEK2 drives\tTP53\tBRCA1",
        "CHEK2\tdrives TP53\tBRCA1",
        "CHEK2\tdrives\tTP53 BRCA1",
        "CHEK2 drives TP53",
        "CHEK2 phosphorylates TP53",
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_sif_with_mixed_separators(write, line, place):
    lines = ["ATM\tdrives\tCHEK2", "TP53\tdrives\tBAX"]
    lines.insert(place, line)
    with pytest.raises(kp.ReadError, match=f"line {place + 1}: This line mixes its separators"):
        kp.read_sif(write("a.sif", "\n".join(lines)))


@pytest.mark.parametrize(
    ("part_of", "has_part", "definitions"),
    [
        ("BFO:0000050", "BFO:0000051", ""),
        ("OBO_REL:part_of", "http://purl.obolibrary.org/obo/BFO_0000051", ""),
        (
            "R:1",
            "holds",
            "[Typedef]\nid: R:1\nname: part of\n[Typedef]\nid: holds\nxref: BFO:0000051",
        ),
    ],
)
def test_obo_relations_by_any_of_their_names(write, part_of, has_part, definitions):
    path = write(
        "a.obo",
        f"[Term]\nid: X:1!one\nname: a {{b}}\nis_a: X:2! two\nrelationship: {part_of} X:3!three\n"
        f'relationship: {has_part} X:4{{source="x"}} ! four\n\n{definitions}\n',
    )
    found = kp.read_obo(path)
    assert found.to_numpy().tolist() == [["X:1", "X:2", "is_a"], ["X:1", "X:3", "part_of"]]
    assert notes_of(found) == ["Left out as relations that are not followed: 'has_part'."]
    for name in ("has_part", has_part):
        assert arrows(kp.read_obo(path, relations=[name])) == {"X:4>X:1"}


@pytest.mark.parametrize(
    "text",
    [
        "Probe Set ID\tGene Symbol\tTitle\n1_at\tTP53\tx\n2_at\tTP53 /// ATM\tx\n3_at\t---\t---\n",
        "Title,Symbol,Probe\ntumour protein,TP53,1_at\na kinase,TP53 /// ATM,2_at\n",
        "TP53,1_at\nTP53,2_at\nATM,2_at\nATM,NA\nATM,\n",
    ],
)
def test_a_table_of_ids_leads_from_the_column_with_the_priors_names(write, text):
    prior = pd.DataFrame({"source": ["TP53", "ATM"], "target": ["A", "B"]})
    pairs = read_id_table(write("a.chip", text), prior)
    assert arrows(kp.map_ids(prior, pairs)) == {"1_at>A", "2_at>A", "2_at>B"}
    with pytest.raises(kp.ReadError, match="None of its columns.*letter case"):
        read_id_table(write("a.chip", text.lower()), prior)


def test_extended_sif_with_its_columns_in_another_order_is_a_table(write):
    path = write("a.sif", "PARTICIPANT_B\tINTERACTION_TYPE\tPARTICIPANT_A\nTP53\tpp\tATM\n")
    with pytest.raises(kp.ReadError, match="table with a header"):
        kp.read_sif(path)
    assert reader_for(path) is kp.read_edgelist
