"""Identifiers are matched to a prior's symbols, and no number lands under a wrong name."""

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.io.notes import notes_of

REACTOME = kp.datasets.reactome()


def prior(*genes):
    return pd.DataFrame({"source": genes, "target": "P"})


def matched(values, edges=REACTOME, **options):
    return kp.match_genes(pd.DataFrame([values]), edges, **options).iloc[0].to_dict()


@pytest.mark.parametrize(
    "names",
    [
        ("TP53", "BAX", "SEPTIN7"),
        ("TP53", "BAX", "SEPT7"),
        ("ENSG00000141510.18", "ENSG00000087088", "ENSG00000122545.2"),
        ("7157", "581", "989"),
        ("X7157", "X581", "X989"),
        ("P04637-2", "Q07812;Q07812-3", "Q16181"),
        ("Trp53", "Bax", "Septin7"),
        ("ENSMUSG00000059552.14", "ENSMUSG00000003873", "ENSMUSG00000001833"),
    ],
)
@pytest.mark.parametrize("septin", ["SEPTIN7", "SEPT7"])
def test_every_kind_from_a_file(write, names, septin):
    edges = prior("TP53", "BAX", septin)
    rows = "".join(f"{name},{i},{i + 10}\n" for i, name in enumerate(names))
    table = kp.match_genes(kp.read_table(write("a.csv", "gene,S1,S2\n" + rows), edges), edges)
    assert table.loc["S2"].to_dict() == {"TP53": 10, "BAX": 11, septin: 12}
    assert bool(notes_of(table)) == (names != ("TP53", "BAX", septin))


def test_a_present_symbol_is_never_taken_for_a_former_one():
    ids = pd.read_csv(kp.__path__[0] + "/io/genes/gene_ids.csv.gz", keep_default_na=False)
    former = ids[ids.kind == "previous_symbol"]
    present = former[former.id.isin(ids.symbol) & ~former.symbol.isin(former.id)]
    doubtful = former[former.id.duplicated(keep=False) & ~former.id.isin(ids.symbol)]
    for rows in (present, doubtful):
        values = dict.fromkeys(rows.id, 1)
        assert values and matched(values, prior(*rows.symbol.unique())) == values


def test_a_former_symbol_beside_the_present_one_stays_apart():
    values = {"SEPT7": 1, "SEPTIN7": 2}
    assert matched(values, prior("SEPTIN7", "TP53")) == values


def test_a_symbol_that_passed_to_another_gene():
    # When ARFGAP1 was called ARF1GAP, its present symbol was that of ARFGAP3.
    edges = prior("ARFGAP1", "ARFGAP3", "TP53")
    assert matched({"ARF1GAP": 1, "ARFGAP1": 2, "TP53": 3}, edges) == {
        "ARFGAP1": 1,
        "ARFGAP3": 2,
        "TP53": 3,
    }


def test_a_table_of_ids_may_be_partial():
    values = {"TP53": 1, "BAX": 2, "mine": 3}
    assert matched(values, ids={"mine": "MYC"}) == {"TP53": 1, "BAX": 2, "MYC": 3}


def test_an_id_of_several_genes_is_not_used():
    found = matched({"P62805": 1, "P04637": 2, "P04637;Q07812": 3})  # every histone H4
    assert found == {"P62805 (unmatched)": 1, "TP53": 2, "P04637;Q07812 (unmatched)": 3}


@pytest.mark.parametrize("first", [1, 1001])
def test_running_numbers_are_no_entrez_ids(first):
    values = {str(number): 1 for number in range(first, first + 60)}
    assert matched(values) == values


def test_counts_are_summed_and_other_values_averaged():
    ids = {"p1": "TP53", "p2": "TP53", "p3": "BAX"}
    assert matched({"p1": 20, "p2": 30, "p3": 1}, ids=ids) == {"TP53": 50, "BAX": 1}
    assert matched({"p1": 2.5, "p2": 3.5, "p3": 1}, ids=ids) == {"TP53": 3, "BAX": 1}
    assert matched({"p1": 20, "p2": np.nan, "p3": 1}, ids=ids, repeats="mean")["TP53"] == 20


def test_each_matrix_of_an_anndata_has_its_own_rule():
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    adata = anndata.AnnData(pd.DataFrame({"Oas1a": [0.5], "Oas1g": 1.5, "Bax": 2.5}, ["cell"]))
    adata.layers["counts"] = sparse.csr_matrix([[20.0, 30, 40]])
    adata.raw = adata
    found = kp.match_genes(adata, REACTOME)
    assert found.to_df().loc["cell"].to_dict() == {"OAS1": 1, "BAX": 2.5}
    assert found.layers["counts"].toarray().tolist() == [[50, 40]]
    assert list(found.raw.var_names) == ["OAS1", "BAX"] and adata.n_vars == 3


def test_other_priors_are_left_alone():
    values = {"Trp53": 1, "Bax": 2, "7157": 3}
    assert matched(values, prior("Trp53", "Bax", "Myc")) == values
