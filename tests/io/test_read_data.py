import sys

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp

PRIOR = pd.DataFrame({"source": ["NA", "B", "007"], "target": "P"})
SAMPLES = ["001", "NaN", "s3"]


def example(rows=3):
    values = np.random.default_rng(0).normal(0, 500, (rows, 3)).round(2).astype("float32")
    values[-1, 1] = np.nan
    return pd.DataFrame(values, SAMPLES + [f"t{i}" for i in range(rows - 3)], ["NA", "B", "007"])


@pytest.fixture
def write(tmp_path):
    def run(text, name="data.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return run


def same(found, expected):
    assert (list(found.index), list(found.columns)) == (
        list(expected.index),
        list(expected.columns),
    )
    np.testing.assert_array_equal(found.to_numpy(), expected.to_numpy())


RESPELLINGS = {
    "clean": lambda t: t.to_csv(),
    "named corner": lambda t: t.to_csv(index_label="ID", na_rep="NA"),
    "R's write.table": lambda t: t.to_csv(sep=" ", index_label=False, quoting=2, na_rep="NA"),
    "German": lambda t: "\ufeff" + t.to_csv(sep=";", decimal=",", lineterminator="\r\n"),
    "thousands": lambda t: t.to_csv(sep="\t", float_format="{:,.2f}".format),
    "comma and space": lambda t: t.to_csv().replace(",", ", "),
    "title": lambda t: "Counts\nExported,today\n\n" + t.to_csv() + "\n,,,\n",
    "notes": lambda t: t.assign(note="some text").to_csv(),
    "row numbers": lambda t: t.rename_axis("name").reset_index().to_csv(),
    "names last": lambda t: t.assign(name=t.index).to_csv(index=False),
}


@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("how", RESPELLINGS)
def test_a_respelled_table_gives_the_clean_result(write, how, transposed, rows):
    table = example(rows)
    same(kp.read_table(write(RESPELLINGS[how](table.T if transposed else table)), PRIOR), table)


@pytest.mark.parametrize("transposed", [False, True])
def test_binary_formats(tmp_path, transposed):
    table = example(120)
    stored = table.T if transposed else table
    stored.to_parquet(tmp_path / "d.parquet")
    stored.to_excel(tmp_path / "d.xlsx")
    for name in ("d.parquet", "d.xlsx"):
        same(kp.read_table(tmp_path / name, kp.parse_layered(PRIOR)), table)


@pytest.mark.parametrize("cell", ["NA", "n/a", "oops"])
def test_a_wide_matrix(write, cell):
    table = pd.DataFrame(np.arange(6000.0).reshape(200, 30)).add_prefix("g").add_prefix("s", axis=0)
    table.iloc[150, 15] = np.nan
    path = write(table.to_csv(na_rep=cell) + "\n")
    if cell == "oops":
        with pytest.raises(kp.ReadError, match="line 152: 'oops' in column 17"):
            kp.read_table(path)
    else:
        same(kp.read_table(path), table)


def test_the_inner_columns_of_a_wide_matrix_count_as_written(write):
    table = pd.DataFrame(1000, range(200), [f"s{i}" for i in range(30)])
    grouped = write(table.to_csv(sep="\t").replace("1000", "1.000"))
    assert (kp.read_table(grouped, decimal=",") == 1000).all(axis=None)
    names = [f"{i:04}" for i in range(198)] + ["1.1", "1.10"]
    table.insert(12, "gene", names)
    assert list(kp.read_table(write(table.to_csv(index=False)), features_in="rows")) == names


def test_rows_named_like_one_number_keep_their_names(write):
    assert kp.read_table(write("cluster,B\n1.1,2\n1.10,3\n")).B.to_dict() == {"1.1": 2, "1.10": 3}
    assert kp.read_table(write("dose,B\n0.5,2\n0.50,3\n")).dose.tolist() == [0.5, 0.5]


def test_classes_may_come_before_the_names(write):
    labels = kp.read_labels(write("type,sample\nB,s\nT,t\nB,u\n"))
    assert labels.to_dict() == {"s": "B", "t": "T", "u": "B"}


def test_gct(write):
    expected = pd.DataFrame([[1, 3], [2, np.nan]], ["s", "t"], ["NA", "B"])
    old = "#1.2\n2\t2\nName\tDescription\ts\tt\nE1\tNA\t1\t2\nE2\tB\t3\t\n"
    same(kp.read_table(write(old, "d.gct"), PRIOR), expected)
    assert list(kp.read_table(write(old, "d.gct")).columns) == ["E1", "E2"]
    new = "#1.3\n2\t2\t1\t1\nid\tsize\ts\tt\ndose\tna\t5\t6\nNA\t9\t1\t2\nB\t8\t3\tNaN\n"
    same(kp.read_table(write(new, "d.gct"), PRIOR), expected)
    with pytest.raises(kp.ReadError, match="line 2: It announces 3 rows"):
        kp.read_table(write(old.replace("2\t2", "3\t2"), "d.gct"))


def test_h5ad(tmp_path):
    anndata = pytest.importorskip("anndata")
    path, table = tmp_path / "d.h5ad", example()
    adata = anndata.AnnData(table, layers={"double": 2 * table.to_numpy()})
    adata.obs["kind"] = ["x", "y", "x"]
    adata.T.write_h5ad(path)
    same(kp.read_table(path, PRIOR, layer="double").to_df(), 2 * table)
    adata.var["symbol"], adata.var_names = adata.var_names, ["E1", "E2", "E3"]
    adata.write_h5ad(path)
    with pytest.raises(kp.ReadError, match="`index='symbol'`"):
        kp.read_table(path, PRIOR)
    same(kp.read_table(path, PRIOR, index="symbol").to_df(), table)
    assert kp.read_labels(path, ["NaN", "001"], column="kind").tolist() == ["y", "x"]


def test_a_matrix_without_names(write):
    path = write("0,1,1\n1,0,0\n")
    table = kp.read_table(path, features=["a", "b", "c"], samples=["s", "t"])
    assert table.loc["t"].to_dict() == {"a": 1, "b": 0, "c": 0}
    assert kp.read_table(path, features=["a", "b"], features_in="rows").shape == (3, 2)
    with pytest.raises(kp.ReadError, match="2 rows of 3 cells"):
        kp.read_table(path, features=["a", "b"])


def test_a_first_column_of_numbers_is_data_unless_it_names_rows(write):
    assert kp.read_table(write(",s\nB,1.5\nNA,2\n"), PRIOR).loc["s"].tolist() == [1.5, 2]
    assert kp.read_table(write("B,NA\n1,2\n3,4\n"), PRIOR).shape == (2, 2)
    assert list(kp.read_table(write("patient,B\n17,2\n3,4\n"), PRIOR).index) == ["17", "3"]
    assert list(kp.read_table(write("t,s,gene\n1,2,B\n3,4,NA\n"), PRIOR).index) == ["t", "s"]


@pytest.mark.parametrize(
    "text",
    [
        "Entrez_Gene_Id,Hugo_Symbol,s,t\n,B,1,2\n7,NA,3,4\n",
        "Gene Symbol\tLocus ID\tCytoband\ts\tt\nB\t7\t1p\t1\t2\nNA\t8\t2q\t3\t4\n",
        '!Series\t"x"\n!begin\n"ID_REF"\t"s"\t"t"\n"B"\t1\t2\n"NA"\t3\t4\n!end\n',
        '"gene"\t"s"\t"t"\n"1"\t"B"\t1\t2\n"2"\t"NA"\t3\t4\n',
        "gene,s,t\nB,1,2\n# 007,5,6\n# a note\nNA,3,4\n",
        "gene,s,t\nB (7157),1,2\nNA|4609,3,4\n",
    ],
    ids=["cBioPortal", "GISTIC", "GEO", "write.table", "comments", "DepMap and TCGA"],
)
def test_what_common_tools_write(write, text):
    table = kp.restore_names(kp.read_table(write(text), PRIOR), PRIOR)
    same(table, pd.DataFrame([[1, 3], [2, 4]], ["s", "t"], ["B", "NA"]))


def test_numbered_samples_keep_their_numbers(tmp_path, write):
    path = tmp_path / "d.parquet"
    pd.DataFrame({"B": [1.0, 2.0]}, pd.RangeIndex(1, 3, name="patient")).to_parquet(path)
    assert list(kp.read_table(path, PRIOR).index) == ["1", "2"]
    from_r = write('"","id","y"\n"1",2,"A"\n"2",1,"B"\n')
    assert kp.read_labels(from_r, ["1", "2"], column="y").tolist() == ["B", "A"]


def test_row_numbers_are_not_taken_for_some_of_the_samples(write):
    """Rows 0 to 2 for samples 1 to 3 would give each sample its neighbour's label."""
    with pytest.raises(kp.AlignmentError, match="by_position=True"):
        kp.read_labels(write(",y\n0,A\n1,B\n2,C\n"), ["1", "2", "3"], skip_absent=True)


def test_bad_sample_names_are_blamed_on_their_own_argument(write):
    with pytest.raises(kp.Kpnn2Error, match="`samples` must be"):
        kp.read_table(write("1,2\n"), features=["a", "b"], samples="s")


def test_h5ad_without_anndata_names_the_install_command(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    for read in (kp.read_table, kp.read_labels):
        with pytest.raises(kp.ReadError, match="pip install anndata"):
            read(write("", "cells.h5ad"))


def test_doubts_about_labels_are_raised(write):
    with pytest.raises(kp.ReadError, match="could be a header"):
        kp.read_labels(write("P04637\tTP53\nP01106\tMYC\n"))
    with pytest.raises(kp.AlignmentError, match="another order"):
        kp.read_labels(write("id,y\nt,A\nz,B\n"), ["s", "t"], by_position=True)
    assert kp.read_labels(write("id,y\nt,A\n"), ["s", "t"], skip_absent=True).to_dict() == {
        "t": "A"
    }
    path = write("id,y\ns,A\nt,NA\n")
    with pytest.raises(kp.ReadError, match="line 3: 'NA' could be"):
        kp.read_labels(path, ["s", "t"])
    assert kp.read_labels(path, ["s", "t"], missing="NA").isna().tolist() == [False, True]
    assert kp.read_labels(path, ["s", "t"], missing="").tolist() == ["A", "NA"]


def test_repeated_features(write):
    path = write("gene,s\nB,1\nx,1\nB,3\nx,5\n")
    with pytest.raises(kp.ReadError, match="'B' is repeated, first in lines 2, 4"):
        kp.read_table(path, PRIOR)
    assert kp.read_table(path, PRIOR, repeats="mean").loc["s"].to_dict() == {"B": 2, "x": 3}
    unused = kp.read_table(write("gene,s\nB,1\nx,1\nx,5\n"), PRIOR)
    assert list(unused.columns) == ["B", "x", "x (2)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,B\ns,1\nt,#DIV/0!\n", "line 3: '#DIV/0!' in column 2"),
        ("id,B\ns,low\nt,high\n", "line 2: 'low' in column 2"),
        ("id;B\ns;1,234\n", "line 2: The mark in '1,234'"),
        ("id;B\ns;1.234\n", "line 2: The mark in '1.234'"),
        ("id;B\ns;1,5\nt;2.5\n", "is not a number with the decimal mark"),
        ("id,B\ns,1\ns,2\n", "sample 's' is repeated, first in lines 2, 3"),
        ("id,B,NA\ns,1,2\nt,1\nu,1,2\n", "line 3: This row has 2 cells"),
        ("id,B\ns,1,2\nt,1,2\n", "The header has 2 names"),
        ("id,B\ns,1\nTotal,1\n", "line 3: 'Total'"),
        ("B,0.5,1.5\nNA,1,2\n", "first row holds numbers"),
        ("id,B,NA\nB,1,2\nNA,3,4\n", "`features_in='rows'`"),
        ("B\t10\nNA\t20\n", "first row holds numbers"),
        ("s,t,u\nB,1,2,\nNA,3,4,\n", "The header has 3 names"),
        ("id,s,t\nB,1,#DIV/0!\n", "'#DIV/0!' in column 3"),
        ("id,s,t\nB,1,2\nValues are TPM,,\n", "line 3: 'Values are TPM'"),
        ("id,ENSG00000141510\ns,1\n", "Neither its rows"),
    ],
)
def test_what_is_ambiguous_or_faulty_is_refused(write, text, message):
    with pytest.raises(kp.ReadError, match=message):
        kp.read_table(write(text), PRIOR)


def test_a_named_decimal_mark(write):
    path = write("id;B\ns;1,234\n")
    assert kp.read_table(path, decimal=",").B["s"] == pytest.approx(1.234)
    assert kp.read_table(path, decimal=".").B["s"] == 1234


@pytest.mark.parametrize(
    "text",
    [
        "sample,kind\n001,None\nNaN,B cell\ns3,None\n",
        "s3\tNone\nother\tx\n001\tNone\nNaN\tB cell\n",
        "\ufeffMy labels\r\n\r\nKind; Sample\r\nNone; s3\r\n;\r\nB cell; NaN\r\nNone; 001",
        '"x"\n"001" "None"\n"NaN" "B cell"\n"s3" "None"\n',
    ],
)
def test_labels_are_joined_by_name(write, text):
    labels = kp.read_labels(write(text), example())
    assert list(labels.items()) == [("001", "None"), ("NaN", "B cell"), ("s3", "None")]


@pytest.mark.parametrize(
    "text", ['"","x"\n"1","T cell"\n"2","B"\n"3","T cell"\n', "T cell\nB\nT cell"]
)
def test_labels_match_by_position_only_on_request(write, text):
    with pytest.raises(kp.Kpnn2Error, match="`by_position=True`"):
        kp.read_labels(write(text), SAMPLES)
    labels = kp.read_labels(write(text), SAMPLES, by_position=True)
    assert labels.to_dict() == {"001": "T cell", "NaN": "B", "s3": "T cell"}
    with pytest.raises(kp.AlignmentError, match="3 rows for 2 samples"):
        kp.read_labels(write(text), SAMPLES[:2], by_position=True)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "2"], [1, 2]),
        (["0,5", "2"], [0.5, 2.0]),
        (["01", "02"], ["01", "02"]),
        (["1", "2b"], ["1", "2b"]),
    ],
)
def test_the_type_of_labels(write, values, expected):
    found = kp.read_labels(write("id;y\ns;{}\nt;{}\n".format(*values))).tolist()
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,a,b\ns.1,1,2\nt,1,2\n", "'a', 'b'. Choose one with `column=`"),
        ("id,y\ns-1,Ill\nt,ill\n", "line 3: 'ill' is nearly 'Ill'"),
        ("id,y\ns-1,1.5\nt,high\nu,2.5\nv,3\n", "line 3: 'high'"),
        ("id,y\ns-1,a\nt,b\nt,c\n", "'t' is repeated"),
    ],
)
def test_faulty_labels(write, text, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.read_labels(write(text), ["s-1", "t"])


def labels_file(write, values):
    return write("id;y\n" + "".join(f"s{i};{value}\n" for i, value in enumerate(values.split())))


@pytest.mark.parametrize("values", ["1.1 2.1 1.10", "1.2 -1 1.20", "1,1 2 1,10", "10 2E1 1E1"])
def test_names_that_are_one_number_do_not_merge(write, values):
    path, (first, _, last) = labels_file(write, values), values.split()
    with pytest.raises(kp.ReadError, match=f"line 4: '{last}' and '{first}'.*`as_text=True`"):
        kp.read_labels(path)
    assert kp.read_labels(path, as_text=True).tolist() == values.split()
    assert kp.read_labels(path, as_text=False).nunique() == 2


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("1 1.0 +1 0 0.0", [1, 1, 1, 0, 0]),
        ("0.5 0.50 2", [0.5, 0.5, 2]),
        ("0.5 .5 2", [0.5, 0.5, 2]),
        ("1.1 1.10 2.05", [1.1, 1.1, 2.05]),
        ("1.10 1.20 1.10", [1.1, 1.2, 1.1]),
        ("1E+00 1.0E+00", [1, 1]),
        ("1 TRUE False", [1, 1, 0]),
        ("90071992547409921 90071992547409922", ["90071992547409921", "90071992547409922"]),
    ],
)
def test_spellings_of_numbers_that_leave_no_doubt(write, values, expected):
    assert kp.read_labels(labels_file(write, values)).tolist() == expected


def protein_groups():
    columns = {
        "Protein IDs": ["P1;P2", "P3", "REV__P4"],
        "Peptide counts (all)": ["5;3", "2", "1"],
        "Gene names": ["B", "007", ""],
        "Number of proteins": [2, 1, 1],
        "Peptides": [5, 2, 1],
        "Peptides s": [4, 2, 1],
        "Mol. weight [kDa]": [43.6, 12.1, 8.0],
        "Score": [323.3, 6.1, -2.0],
        "Intensity": [90, 80, 70],
        "Intensity s": [40, 30, 20],
        "Intensity t": [50, 50, 50],
        "LFQ intensity s": [41, 0, 21],
        "LFQ intensity t": [51, 52, 53],
        "Reverse": ["", "", "+"],
        "Potential contaminant": "",
        "id": [0, 1, 2],
        "Peptide IDs": ["0;1", "2", "3"],
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize("space", [" ", "."], ids=["MaxQuant", "through R"])
def test_maxquant_gives_its_lfq_intensities_or_an_error(write, space):
    groups = protein_groups()
    groups.columns = groups.columns.str.replace(r"\W" if space == "." else " ", space, regex=True)
    samples = list(groups.filter(like="LFQ"))
    found = kp.read_table(write(groups.to_csv(sep="\t", index=False), "groups.txt"), PRIOR)
    same(found, pd.DataFrame([[41, 0], [51, 52]], samples, ["B", "007"]))

    path = write(groups.drop(columns=samples).to_csv(sep="\t", index=False), "groups.txt")
    with pytest.raises(kp.ReadError, match=r"'Peptides', 'Mol.*describe proteins.*`drop=`"):
        kp.read_table(path, PRIOR)
    found = kp.read_table(path, PRIOR, drop=[1, *range(3, 9), 11, 12, 14])
    assert found.B.to_dict() == {f"Intensity{space}s": 40, f"Intensity{space}t": 50}


def test_annotations_are_left_out_but_may_name_the_samples(write):
    path = write("stage,patient,B\n1,p,5\n2b,q,6\n1,r,7\n")
    found = kp.read_table(path, PRIOR, annotations=["Stage", "patient", "absent"])
    same(found, pd.DataFrame({"B": [5, 6, 7]}, ["p", "q", "r"]))
