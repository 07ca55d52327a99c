"""Tables as programs write them: which columns are samples, and which rows are features."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.io.notes import notes_of

GENES = ["TP53", "MDM2", "ATM", "KRAS"]
PRIOR = pd.DataFrame({"source": GENES, "target": "P"})
COUNTS = pd.DataFrame([[51, 7, 330, 12], [44, 9, 301, 0], [60, 3, 280, 25]], list("STU"), GENES)
WHOLE = [2000, 310, 4500, 96]


@pytest.fixture
def read(tmp_path):
    def run(table, prior=PRIOR, **options):
        text = table if isinstance(table, str) else table.to_csv(sep="\t", index_label="gene")
        (tmp_path / "data.txt").write_bytes(text.encode())
        return kp.read_table(tmp_path / "data.txt", prior, **options)

    return run


def same(found, expected):
    assert [list(axis) for axis in found.axes] == [list(axis) for axis in expected.axes]
    np.testing.assert_array_equal(found.to_numpy(), expected.to_numpy(np.float32))


@pytest.mark.parametrize(
    "about",
    [
        {"Length": WHOLE, "EffectiveLength": [1820.4, 130.5, 4320.1, 3]},
        {"eff_length": WHOLE, "GC": [0.4, 0.5, 0.6, 0.4]},
        {"N.Sequences": WHOLE, "N.Proteotypic.Sequences": WHOLE},
        {"# Unique Peptides": WHOLE, "Coverage [%]": WHOLE, "MW [kDa]": WHOLE, "calc. pI": WHOLE},
        {"Chr": [1, 2, "X", 3], "Start": ["1;50", 2, 3, 4], "End": ["9;70", 8, 9, 9], "Strand": 1},
        {"start": [1, 20, 300, 40], "end": [900, 800, 700, 600], "width": WHOLE},
        {"chrom": "chr1", "pos": WHOLE},
        {"baseMean": WHOLE, "log2FoldChange": [0.5, -1, 0, 2], "padj": 0.5},
        {"DESCRIPTION": "na"},
        {"Beschreibung": "NA"},
        {"Description": ["a kinase", "44256", "", "na"]},
        {"EntrezID": WHOLE, "X": [1, 2, 3, 4]},
    ],
    ids=lambda about: next(iter(about)),
)
def test_columns_about_the_features_are_left_out_and_named(read, about):
    found = read(pd.concat([pd.DataFrame(about, GENES), COUNTS.T], axis=1))
    same(found, COUNTS)
    assert all(repr(title) in notes_of(found)[0] for title in about)


@pytest.mark.parametrize(
    "names",
    ["start middle end", "Start End Later", "Ref A B", "X Y Z", "Model Donor Patient", "GC PI LEN",
     "pos neg Total"],
)  # fmt: skip
@pytest.mark.parametrize("offset", [0, 0.5])
def test_samples_may_be_named_like_annotations(read, names, offset):
    table = COUNTS.set_axis(names.split()) + offset
    same(found := read(table.T), table)
    assert not notes_of(found)


def test_a_sample_can_be_kept_whatever_its_name(read):
    table = COUNTS.set_axis(["Length", "NT", "U"])
    same(read(table.T), table[1:])
    same(read(table.T, keep=["Length", "absent"]), table)


@pytest.mark.parametrize("units", ["TPM NumReads", "est_counts tpm", "expected_count FPKM"])
def test_the_units_of_one_sample_are_not_samples(read, units):
    table = COUNTS.set_axis(["Length", *units.split()]).T
    with pytest.raises(kp.ReadError, match="only one sample.*`drop=`"):
        read(table)
    assert read(table, drop=2).shape == (1, 4)


@pytest.mark.parametrize(
    "name",
    ["__no_feature", "X__ambiguous", "alignment_not_unique", "N_unmapped", "N_noFeature", "*",
     "Unassigned_NoFeatures", "UNMAPPED", "Total", "library size"],
)  # fmt: skip
@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_counters_summary_is_no_feature(read, name, place, transposed):
    table = COUNTS.copy()
    table.insert(place, name, [900, 800, 7000])
    same(found := read(table.T if transposed else table), COUNTS)
    assert repr(name) in notes_of(found)[0]
    assert name in read(table.T, pd.DataFrame({"source": [*GENES, name], "target": "P"}))


def test_sums_and_means_of_the_samples_are_no_samples(read):
    same(read(COUNTS.T.assign(Sum=COUNTS.sum(), mean=COUNTS.mean().round(2))), COUNTS)


@pytest.mark.parametrize("comment", ["!FLAGGED\t1\t2", "## x\t1\t2", " # x\t1\t2", "! a note"])
@pytest.mark.parametrize("place", [3, 120, 150])
def test_a_comment_is_one_on_any_line(read, comment, place):
    rows = [f"g{i}\t1\t2" for i in range(150)]
    rows.insert(place, comment)
    found = read("\n".join(["gene\tS\tT", *rows]), None, features_in="rows")
    assert found.shape == (2, 150)
    noted = [f"Left out as comments, the lines of 'data.txt': {place + 2}."]
    assert notes_of(found) == noted * ("\t" in comment)


@pytest.mark.parametrize(
    "about",
    [
        {"Sum PEP Score": WHOLE},
        {"GC": 0.4, "TSS": WHOLE},
        {"highly_variable": [True, False, False, True]},
        {"S1.Detection Pval": 0.01, "S2.Detection Pval": 0.2},
    ],
    ids=lambda about: next(iter(about)),
)
def test_columns_that_are_unlike_numbered_samples(read, about):
    table = COUNTS.set_axis(["S1", "S2", "S3"])
    same(read(table.T.assign(**about)), table)


def test_text_about_the_samples_is_named_as_left_out(read):
    found = read(COUNTS.assign(batch=list("aab"), group="x"), annotations="group")
    assert notes_of(found) == ["Left out as columns that describe the samples: 'batch'."]


def test_points_between_thousands_are_not_taken_for_decimals(read):
    table = (COUNTS + 100).astype(str).replace("430", "1.041")
    with pytest.raises(kp.ReadError, match="line 4: The mark in '1.041'"):
        read(table.T)
    assert read(table.T, decimal=",").ATM["S"] == 1041
    assert read(table.T.replace("401", "0.5")).ATM["S"] == pytest.approx(1.041)


def test_a_very_long_cell(read):
    limit = csv.field_size_limit()
    same(read(COUNTS.T.assign(exons="chr1;" * limit)), COUNTS)
    assert csv.field_size_limit() == limit


def long_form():
    return COUNTS.rename_axis("who").reset_index().melt("who", None, "Assay", "NPX")


@pytest.mark.parametrize("title", ["SampleID", "tissue"])
def test_a_long_table(read, title):
    rows = long_form().assign(LOD=lambda t: t.Assay.str.len(), Index=[1, 2, 3] * 4, Panel="a")
    rows = rows.rename(columns={"who": title})
    same(read(rows.to_csv(index=False)), COUNTS)
    same(read(rows[:-1].to_csv(index=False)), COUNTS.mask(COUNTS == 25))
    twice = pd.concat([rows, rows[:1].assign(NPX=1)]).to_csv(index=False)
    with pytest.raises(kp.ReadError, match="'TP53' is repeated, first in lines 2, 14"):
        read(twice)
    same(read(twice, repeats="mean"), COUNTS.replace(51, 26))


def test_doubts_about_a_long_table(read):
    rows = long_form().rename(columns={"NPX": "raw"}).assign(scaled=lambda t: t.raw / 2)
    with pytest.raises(kp.ReadError, match="'raw', 'scaled' could each"):
        read(rows.to_csv(index=False), repeats="mean")
    same(read(rows.to_csv(index=False), drop="scaled"), COUNTS)
    with pytest.raises(kp.ReadError, match="'sample_id'"):
        read(long_form().assign(who=[0, 6, 24] * 4).to_csv(index=False), repeats="mean")
    with pytest.raises(kp.ReadError, match="'Total' is not a measurement"):
        read(long_form().rename(columns={"who": "sample"}).to_csv(index=False) + "Total,,1122\n")
    with pytest.raises(kp.ReadError, match="no column of numbers"):
        read("gene,sample,position\nTP53,S,100\nATM,T,200\n")


def test_mutation_calls(read):
    calls = "TP53 1 Missense_Mutation S,TP53 2 Splice_Site S,ATM 3 Silent T,ATM 4 In_Frame_Del U"
    header = (
        "#version 2.4\nHugo_Symbol\tStart_Position\tVariant_Classification\tTumor_Sample_Barcode\n"
    )
    text = header + calls.replace(" ", "\t").replace(",", "\n")
    expected = pd.DataFrame({"TP53": [1, 0, 0], "ATM": [0, 0, 1]}, list("STU"))
    same(read(text), expected)
    same(read(text, kp.parse_layered(PRIOR)), expected.assign(KRAS=0, MDM2=0))
    with pytest.raises(kp.ReadError, match="line 5: 'Odd'"):
        read(text.replace("Silent", "Odd"))


def test_probes_are_named_as_the_cause(read):
    with pytest.raises(kp.ReadError, match="probe IDs.*map_ids"):
        read("id,S\n1007_s_at,1\n1053_at,2\n")


@pytest.mark.parametrize("how", ["sum", "mean"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_h5ad_merges_repeated_symbols_as_a_table_does(tmp_path, read, how, is_sparse):
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    names = ["TP53", "ATM", "TP53", "__no_feature", "x", "x"]
    values = np.float32([[1, 2, 4, 9, 0, 1], [np.nan, 0, 3, 9, 1, 1], [np.nan, 1, np.nan, 9, 0, 0]])
    var = pd.DataFrame({"symbol": names}, list("abcdef"))
    matrix = sparse.csr_matrix(values) if is_sparse else values
    anndata.AnnData(matrix, COUNTS[[]], var).write_h5ad(path := tmp_path / "d.h5ad")
    with pytest.raises(kp.ReadError, match="'TP53' is repeated.*`repeats='sum'`"):
        kp.read_table(path, PRIOR, index="symbol")
    found = kp.read_table(path, PRIOR, index="symbol", repeats=how)
    same(found.to_df(), read(pd.DataFrame(values, COUNTS.index, names).T, repeats=how))
    assert found.to_df().TP53.tolist()[:2] == [5 if how == "sum" else 2.5, 3]
    assert sparse.issparse(found.X) == is_sparse and len(notes_of(found)) == 2


def test_h5ad_from_a_newer_anndata(tmp_path):
    anndata, h5py = pytest.importorskip("anndata"), pytest.importorskip("h5py")
    anndata.AnnData(COUNTS.astype(float), uns={"a": 1}).write_h5ad(path := tmp_path / "d.h5ad")
    with h5py.File(path, "r+") as file:
        file["uns/a"].attrs["encoding-type"] = "of-the-future"
    with pytest.raises(kp.ReadError, match="'d.h5ad'.*--upgrade anndata"):
        kp.read_table(path)


def test_cell_ranger(tmp_path):
    pytest.importorskip("anndata")
    h5py, sparse = pytest.importorskip("h5py"), pytest.importorskip("scipy.sparse")
    counts = sparse.coo_matrix(COUNTS.assign(CD3=5000).T.to_numpy())
    features = {
        "id": [f"E{i}" for i in range(5)],
        "name": [*GENES, "CD3"],
        "feature_type": ["Gene Expression"] * 4 + ["Antibody Capture"],
    }
    cells = zip(counts.row + 1, counts.col + 1, counts.data, strict=True)
    text = f"%%MatrixMarket matrix coordinate integer general\n5 3 {counts.nnz}\n"
    text += "".join("{} {} {}\n".format(*cell) for cell in cells)
    (tmp_path / "run_matrix.mtx.gz").write_bytes(gzip.compress(text.encode()))
    pd.DataFrame(features).to_csv(
        tmp_path / "run_features.tsv", sep="\t", header=False, index=False
    )
    with pytest.raises(kp.ReadError, match="'run_barcodes.tsv'"):
        kp.read_table(tmp_path)
    (tmp_path / "run_barcodes.tsv").write_text('"S"\nT \n \nU\n')
    with h5py.File(tmp_path / "run.h5", "w") as file:
        for name in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{name}"] = getattr(counts.tocsc(), name)
        file["matrix/barcodes"] = np.bytes_(list("STU"))
        for name, values in features.items():
            file[f"matrix/features/{name}"] = np.bytes_(values)
    for name in ("", "run_matrix.mtx.gz", "run.h5"):
        same((found := kp.read_table(tmp_path / name, PRIOR)).to_df(), COUNTS)
        assert "'Antibody Capture'" in notes_of(found)[0]
    by_id = kp.read_table(tmp_path, PRIOR.assign(source=features["id"][:4]))
    assert list(by_id.var_names) == features["id"][:4]


def test_published_tables(real):
    prior = kp.read_gmt(real / "hallmark" / "h.all.v7.0.symbols.gmt")
    p53 = kp.read_table(real / "p53" / "P53.txt.gz", prior)
    assert len(p53) == 50 and not p53.isna().any(axis=None)
    classes = kp.read_labels(real / "p53" / "P53.cls", p53)
    assert classes.value_counts().to_dict() == {"MUT": 33, "WT": 17}
    for name in ("airway/airway_rawcounts", "mouse_influenza/GSE96870_counts_cerebellum"):
        path = real / f"{name}.csv.gz"
        plain = pd.read_csv(path, index_col=0, keep_default_na=False)
        same(kp.read_table(path, features_in="rows"), plain.T)
