"""Labels as clinics and databases write them."""

import numpy as np
import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.io.notes import notes_of

SAMPLES = [f"S{i}" for i in range(1, 6)]
WORDS = ["[Not Available]", "[Discrepancy]", "not reported", "Unknown", "'--", ".", "?", "n.a."]
WORDS += ["n.d.", "Data not available", "unknown/not reported", "missing: not collected"]


@pytest.fixture
def read(tmp_path):
    def run(content, samples=SAMPLES, name="labels.tsv", **options):
        if not isinstance(content, str):
            content = pd.Series(content, SAMPLES, name="y").to_csv(sep="\t", index_label="sample")
        (tmp_path / name).write_bytes(content.encode())
        return kp.read_labels(tmp_path / name, samples, **options)

    return run


@pytest.mark.parametrize("word", [*WORDS, "-Inf"])
@pytest.mark.parametrize("first", [61, 12.5])
def test_a_word_for_no_value_among_numbers(read, word, first):
    for missing in (None, word):
        found = read([str(first), word, "45", word, "45"], missing=missing)
        np.testing.assert_array_equal(found, [first, np.nan, 45, np.nan, 45])
        assert (repr(word) in "".join(notes_of(found))) == (missing is None)


def test_another_word_or_a_code_among_numbers(read):
    ages = ["61", "refused", "45", "70", "-999.0"]
    with pytest.raises(kp.ReadError, match="line 3: 'refused'.*`missing='refused'`.*`as_text"):
        read(ages)
    np.testing.assert_array_equal(
        read(ages, missing=["refused", "-999"]), [61, np.nan, 45, 70, np.nan]
    )
    assert read(ages, as_text=True).tolist() == ages


@pytest.mark.parametrize("word", WORDS)
def test_a_word_for_no_value_is_no_class_unasked(read, word):
    classes = ["ill", "well", word, "ill", "NA"]
    with pytest.raises(kp.ReadError, match="line 4: .*`missing="):
        read(classes)
    with pytest.raises(kp.ReadError, match="line 6: 'NA'.* as well"):
        read(classes, missing=word)
    assert read(classes, missing=[word, "NA"]).dropna().tolist() == ["ill", "well", "ill"]
    assert read(classes, missing=["NA", ""]).dropna().tolist() == classes[:4]


def test_minus_beside_plus_is_a_class(read):
    assert read(list("+-+-+")).tolist() == list("+-+-+")


def test_h5ad_treats_words_for_no_value_alike(tmp_path):
    anndata = pytest.importorskip("anndata")
    columns = {
        "group": ["a", "b", "NA", "a", "b"],
        "age": ["61", "45", "unknown", "61", "45"],
        "days": [3, 4, -1, 5, 6],
        "cluster": list("01201"),
    }
    obs = pd.DataFrame(columns, SAMPLES)
    anndata.AnnData(np.ones((5, 1)), obs).write_h5ad(path := tmp_path / "d.h5ad")
    with pytest.raises(kp.ReadError, match="`missing='NA'`"):
        kp.read_labels(path, column="group")
    group = kp.read_labels(path, column="group", missing="NA")
    assert list(group.cat.categories) == ["a", "b"] and group.isna().tolist() == [0, 0, 1, 0, 0]
    np.testing.assert_array_equal(kp.read_labels(path, column="age"), [61, 45, np.nan, 61, 45])
    assert kp.read_labels(path, column="days", missing="-1").dropna().tolist() == [3, 4, 5, 6]
    assert kp.read_labels(path, column="cluster").tolist() == list("01201")
    assert kp.read_labels(path, ["4"], column="cluster", index="days").tolist() == ["1"]
    with pytest.raises(kp.ReadError, match="`sep=`"):
        kp.read_labels(path, column="group", sep=",")


@pytest.mark.parametrize(
    "top",
    [
        "#Patient Identifier\tAge at entry\n#ID\tYears\n#STRING\tNUMBER\n#1\t1\nPATIENT_ID\tAGE",
        "#Code\tAge at entry\n#STRING\tNUMBER\nCASE\tAGE",
        "#SampleID\tAGE\n#q2:types\tnumeric",
        "sample-id\tAGE\n#q2:types\tnumeric",
    ],
)
@pytest.mark.parametrize("samples", [None, ["P-1", "P-2"]])
def test_rows_that_describe_the_columns(read, top, samples):
    for column in [None, 1, "AGE", *["Age at entry"] * ("entry" in top)]:
        found = read(top + "\nP-1\t41\nP-2\t43\n", samples, column=column)
        assert (found.name, found.to_dict()) == ("AGE", {"P-1": 41, "P-2": 43})


@pytest.mark.parametrize("row", ["Total,3", "Grand total,3\nMean,1.5", "Sum:,"])
@pytest.mark.parametrize("options", [{}, {"samples": ["a", "b"], "by_position": True}])
def test_a_total_is_no_label(read, row, options):
    found = read(f"sample,y\na,1\nb,2\n{row}\n", **{"samples": None, **options})
    assert found.to_dict() == {"a": 1, "b": 2} and "totals" in notes_of(found)[0]


def test_a_sample_may_be_named_total(read):
    assert read("sample,y\na,1\nTotal,2\n", ["Total", "a"]).tolist() == [2, 1]


@pytest.mark.parametrize("line", ["ill ill well well ill", "0 0 1 1 0", "x\tx\ty\ty\tx"])
def test_cls(read, line):
    found = read(f"5 2 1\n# ill well\n{line}\n", name="a.cls")
    assert found.to_dict() == dict(zip(SAMPLES, ["ill", "ill", "well", "well", "ill"], strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5 2 1\n# ill well\n1 1 0 0 1", "Programs differ"),
        ("5 2 1\n# ill well\n0 0 1 1", "announces 5"),
        ("4 2 1\n# ill well\n0 0 1 1", "4 labels for 5 samples"),
        ("#numeric\n#age\n1 2 3 4 5", "three numbers"),
    ],
)
def test_faulty_cls(read, text, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        read(text, name="a.cls")


def test_geo(read):
    text = (
        '!Series_title\t"A study"\n\n!Sample_title\t"one"\t"two"\n'
        '!Sample_geo_accession\t"GSM1"\t"GSM2"\n'
        '!Sample_characteristics_ch1\t"dose: high"\t"age: 43"\n'
        '!Sample_characteristics_ch1\t"age: 41"\t"dose: 1:10"\n'
        '!series_matrix_table_begin\n"ID_REF"\t"GSM1"\t"GSM2"\n"a"\t1\t2\n!series_matrix_table_end\n'
    )
    assert read(text, ["GSM2", "GSM1"], column="dose").tolist() == ["1:10", "high"]
    assert read(text, ["one", "two"], column="age").tolist() == [41, 43]
    with pytest.raises(kp.ReadError, match="'dose', 'age'"):
        read(text, ["GSM1", "GSM2"], column="sex")


@pytest.mark.parametrize(
    "form",
    [
        "aligned/{}.bam",
        "{}Aligned.out.bam",
        "LFQ intensity {}",
        "C:\\{0}_run\\{0}.raw",
        "{}/hits.bam",
    ],
)
def test_samples_named_by_their_files(read, form):
    text, samples = "sample,y\nS1,a\nS10,b\nS2,c\nS20,d\n", [form.format(s) for s in ("S10", "S20")]
    with pytest.raises(kp.AlignmentError, match="`restore_names=True`"):
        read(text, samples, skip_absent=True, restore_names=False)
    assert read(text, samples).to_dict() == {samples[0]: "b", samples[1]: "d"}
    with pytest.raises(kp.AlignmentError, match="2 of 2 samples are absent"):
        read("sample,y\nS1,a\nS2,c\n", samples, restore_names=True)


def test_samples_that_went_through_r(read):
    found = read("sample,y\n1-A,a\nB,b\nC,a\n", ["B", "X1.A"])
    assert found.to_dict() == {"B": "b", "X1.A": "a"}
    assert "as R rewrites it" in notes_of(found)[0] and "'C'" in notes_of(found)[1]
