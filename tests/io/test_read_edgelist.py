import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile
from functools import partial
from itertools import product

import pandas as pd
import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.io import source

ROWS = [
    ["NA", "P", "1"],
    ["NaN", "P", "-1"],
    ["None", "Q", "1"],
    ["007", "Q", ""],
    ["1e5", "P", "1"],
]
HEADER = ["source", "target", "sign"]


def text_of(rows, sep=",", end="\n"):
    return "".join(sep.join(row) + end for row in rows)


@pytest.fixture
def read(tmp_path):
    def run(content, *arguments, name="prior.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return kp.read_edgelist(path, *arguments, **options)

    return run


def pairs(edges):
    return list(zip(edges.source, edges.target, strict=True))


RESPELLINGS = {
    "clean": lambda rows: text_of([HEADER, *rows]),
    "semicolons": lambda rows: text_of([HEADER, *rows], ";"),
    "tabs": lambda rows: text_of([HEADER, *rows], "\t"),
    "comma and space": lambda rows: text_of([HEADER, *rows], ", "),
    "quotes and spaces": lambda rows: text_of(
        [[f'"{c}"' for c in r] for r in [HEADER, *rows]], ", "
    ),
    "BOM and CRLF": lambda rows: "\ufeff" + text_of([HEADER, *rows], end="\r\n"),
    "header case": lambda rows: text_of([["Source", "TARGET ", "Sign"], *rows]),
    "blank rows": lambda rows: text_of([[""], HEADER, *rows[:-1], ["", "", ""], [" "], rows[-1]]),
    "title": lambda rows: "My prior, version 2\nExported;today\n\n" + text_of([HEADER, *rows]),
    "comments": lambda rows: "# a, b, c\n" * 150 + text_of([HEADER, *rows]),
    "inner comment": lambda rows: text_of([HEADER, *rows[:-1], ["# a", "b", "c"], rows[-1]]),
    "blank columns": lambda rows: text_of([["", *row, ""] for row in [HEADER, *rows]]),
    "column order": lambda rows: text_of([row[::-1] for row in [HEADER, *rows]]),
    "R's row names": lambda rows: text_of([HEADER, *([str(i), *r] for i, r in enumerate(rows))]),
}


@pytest.mark.parametrize("extra", [0, 300], ids=["short", "long"])
@pytest.mark.parametrize("how", RESPELLINGS)
def test_a_respelled_file_gives_the_clean_result(read, how, extra):
    rows = [[f"g{i}", "Q", "-1"] for i in range(extra)] + ROWS
    edges = read(RESPELLINGS[how](rows))
    assert list(edges.columns) == HEADER
    assert edges.to_numpy().tolist() == [[s, t, int(sign or 0)] for s, t, sign in rows]


@pytest.mark.parametrize("seed", range(20))
def test_any_names_survive_pythons_csv_writer(read, seed):
    rng = random.Random(seed)
    letters = "ab ,;\"'|é#0"

    def name(i):
        return f"n{''.join(rng.choices(letters, k=rng.randrange(4)))}{i}"

    rows = [(name(i), "t" + name(i)) for i in range(rng.choice([3, 250]))]
    note = "two,\nlines" if seed % 2 else "one line"
    out = io.StringIO()
    csv.writer(out, delimiter=rng.choice(",;\t")).writerows(
        [("source", "target", "note"), *((*row, note) for row in rows)]
    )
    assert pairs(read(out.getvalue())) == rows


def zipped(data):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("prior.csv", data)
    return out.getvalue()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("GZ", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", zipped)],
)
def test_compressed_files(read, suffix, pack):
    data, name = text_of([HEADER, *ROWS]).encode(), f"prior.csv.{suffix}"
    assert read(pack(data), name=name).equals(read(data))
    with pytest.raises(kp.ReadError, match="cannot be read"):
        read(pack(data)[:-12], name=name)


def test_excel_and_parquet(tmp_path, read):
    table, clean = pd.DataFrame(ROWS, columns=HEADER), read(text_of([HEADER, *ROWS]))
    table.to_parquet(tmp_path / "p.parquet")
    assert kp.read_edgelist(tmp_path / "p.parquet").equals(clean)
    with pd.ExcelWriter(tmp_path / "p.xlsx") as book:
        table.to_excel(book, sheet_name="mine", index=False, startrow=2, startcol=1)
        pd.DataFrame({"source": [7157], "target": ["P"]}).to_excel(book, sheet_name="ids")
    with pytest.raises(kp.ReadError, match="`sheet=` one of 'mine', 'ids'"):
        kp.read_edgelist(tmp_path / "p.xlsx")
    assert kp.read_edgelist(tmp_path / "p.xlsx", sheet="mine").equals(clean)
    assert pairs(kp.read_edgelist(tmp_path / "p.xlsx", sheet=1)) == [("7157", "P")]


def test_direction_comes_from_the_header_or_the_caller(read):
    assert pairs(read("Parent,Child\nP,a\n")) == [("a", "P")]
    assert pairs(read("set,member\nP,a\n", "Member", "set")) == [("a", "P")]
    assert pairs(read("P a\nP  b\n", 1, 0)) == [("a", "P"), ("b", "P")]
    assert pairs(read("source,target\nP,a\n", 1, 0)) == [("a", "P")]
    assert pairs(read("T\tP\tdefault\nP\ta\tgene\n")) == [("P", "T"), ("a", "P")]
    unclear = "set,member\nP,a\nP,b\n"
    assert len(read(unclear, 1, 0, header=True)) == 2
    assert len(read(unclear, 1, 0, header=False)) == 3
    with pytest.raises(kp.ReadError, match="line 1: .* could be a header"):
        read(unclear, 1, 0)


@pytest.mark.parametrize(
    ("content", "options", "signs"),
    [
        ("source,target,weight\na,P,1\nb,P,-1\n", {}, [1, -1]),
        ("source,target,weight\na,P,1\nb,P,1\n", {}, None),
        ("source,target,weight\na,P,0.3\nb,P,-2\n", {}, None),
        ("source,target,weight\na,P,0.3\nb,P,-2\n", {"sign": "weight"}, [1, -1]),
        ("source,target,stimulation,inhibition\na,P,0,1\nb,P,0,0\nc,P,1,1\n", {}, [-1, 0, 0]),
        ("source,target,up,down\na,P,True,False\n", {"sign": ("up", "down")}, [1]),
        ("source,target,sign\na,P,\na,P,inhibition\n", {}, [-1]),
        ("source,target,sign\na,P,+\na,P,-\n", {"sign": False}, None),
    ],
)
def test_signs(read, content, options, signs):
    edges = read(content, **options)
    assert (edges["sign"].tolist() if "sign" in edges else None) == signs


def test_opposite_signs_name_the_edge_and_its_lines(read):
    with pytest.raises(kp.PriorError, match="lines 2, 5: .*'a' -> 'P'") as caught:
        read("source,target,weight\na,P,1\nb,P,1\n\na,P,-1\n")
    assert caught.value.offenders == [("a", "P")]


def test_incomplete_rows_go_only_on_request(read):
    text = "gene,pathway\n" + "a,P\nb,\n" * 80 + "c,Q\n"
    with pytest.raises(kp.ReadError, match="`skip_incomplete=True`"):
        read(text)
    assert pairs(read(text, skip_incomplete=True)) == [("a", "P"), ("c", "Q")]
    with pytest.raises(kp.ReadError, match="line 1: This row has 2 cells"):
        read("a,P\nb,P,x,y\nc,P,x,y\n", 0, 1, header=False)


def test_other_columns_and_labels(read):
    edges = read("source,target,target_label,n,code\na,P,Growth,1,007\nb,P,Growth,2,8\nb,P,,2,9\n")
    assert edges.to_dict("list") == {
        "source": ["a", "b"],
        "target": ["P", "P"],
        "n": [1, 2],
        "code": ["007", "8; 9"],
    }
    assert kp.parse_layered(edges).labels["P"] == "Growth"


def with_columns(sep, *columns):
    out, header = io.StringIO(), ["source", "target", *"xyz"[: len(columns)]]
    rows = zip(*(column.split(" ") for column in columns), strict=True)
    csv.writer(out, delimiter=sep).writerows([header, *([i, "P", *r] for i, r in enumerate(rows))])
    return out.getvalue()


@pytest.mark.parametrize(
    ("sep", "cells"),
    [
        *product(",;", ["1.1 2.1 1.10", "0.1 0.10", "250.5 250.50", "007 7", "-007 -7", "20 2E1"]),
        *product("\t;", ["1,1 1,10", "10022519,11114733 9837776", "1,2,3 4,5"]),
        (",", "90071992547409921 NA 90071992547409922"),
        ("\t", "1,2 3"),
        ("\t", "123,456 7"),
    ],
)
def test_an_attribute_that_would_lose_something_as_numbers_stays_text(read, sep, cells):
    assert read(with_columns(sep, cells)).x.tolist() == cells.split()


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize(
    ("columns", "clean"),
    [
        (["0.5 0.50 1"], [[0.5, 0.5, 1]]),
        (["1.5 1.50 2.25"], [[1.5, 1.5, 2.25]]),
        (["1 1.0 -2"], [[1, 1.0, -2]]),
        (["0,5 0,50 NA"], [[0.5, 0.5, None]]),
        (["\N{MINUS SIGN}2,25 1,5e-3", "1,5 2"], [[-2.25, 0.0015], [1.5, 2]]),
        (["1.200 7", "1.234,5 0,53"], [[1200, 7], [1234.5, 0.53]]),
        (["1,200 7", "1,234.5 0.53"], [[1200, 7], [1234.5, 0.53]]),
        (["0,05 1", "1.2 2.1"], [[0.05, 1], [1.2, 2.1]]),
    ],
)
def test_numbers_in_attributes_however_they_are_spelled(read, sep, columns, clean):
    found = read(with_columns(sep, *columns)).iloc[:, 2:]
    pd.testing.assert_frame_equal(found, pd.DataFrame(dict(zip("xy", clean, strict=False))))


@pytest.mark.parametrize(
    "other", ["0,2,3", "672,675", "672,675,580", "672 675", "14.01.2027", "2.7.11.1", "51,52, 53"]
)
@pytest.mark.parametrize("suffix", ["tsv", "parquet", "xlsx"])
def test_lists_and_dates_stay_text_and_change_no_other_column(tmp_path, suffix, other):
    edges = pd.DataFrame({"source": ["a", "b"], "target": "P", "x": [1.234, 2.501]})
    edges, path = edges.assign(y=[other, "1"]), tmp_path / f"prior.{suffix}"
    write = {"tsv": partial(edges.to_csv, sep="\t"), "xlsx": edges.to_excel}
    write.get(suffix, edges.to_parquet)(path, index=False)
    found = kp.read_edgelist(path)
    assert (found.x.tolist(), found.y.tolist()) == ([1.234, 2.501], [other, "1"])
    if suffix != "tsv":
        assert kp.read_edgelist(path, decimal=",").x.tolist() == [1.234, 2.501]


@pytest.mark.parametrize(
    "other", ["14.01.2027 15.03.2026", "2.7.11.1 3.1.3.16", "10022519,11114730 7"]
)
def test_text_shows_no_decimal_mark(read, other):
    assert read(with_columns(";", "1,5 2,75", other)).x.tolist() == [1.5, 2.75]
    with pytest.raises(kp.ReadError, match="`decimal="):
        read(doubtful := with_columns(";", "1,234 2,345", other))
    found = read(doubtful, decimal=",")
    assert (found.x.tolist(), found.y.tolist()) == ([1.234, 2.345], other.split())


def test_a_pair_beside_decimal_points_is_a_list(read):
    assert read(with_columns("\t", "0.5 0.7", "0,2 1")).y.tolist() == ["0,2", "1"]
    assert read(with_columns(";", "0.5 0.7", "1,2 1")).y.tolist() == ["1,2", "1"]
    with pytest.raises(kp.ReadError, match="'1.234' could separate"):
        read(doubtful := with_columns("\t", "1.234 2.345", "-1,1 1"))
    found = read(doubtful, decimal=".")
    assert (found.x.tolist(), found.y.tolist()) == ([1.234, 2.345], ["-1,1", "1"])


def test_the_decimal_mark_of_attributes_in_a_semicolon_file(read):
    assert read(with_columns(";", "1,5 2")).x.tolist() == [1.5, 2]
    doubtful = with_columns(";", "2 1,234")
    with pytest.raises(kp.ReadError, match=r"line 3: The mark in '1,234'.*`decimal="):
        read(doubtful)
    assert read(doubtful, decimal=",").x.tolist() == [2, 1.234]
    assert read(doubtful, decimal=".").x.tolist() == [2, 1234]


@pytest.mark.parametrize("before", [1, 300])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Signaling, by X,P,1", "This row has 4 cells"),
        ("a,P", "This row has 2 cells"),
        ("Total,,3", "The target is missing"),
        ("a,P,up-ish", "'up-ish' is not a sign"),
        ("source,target,1", "The header is repeated"),
        ('a,P,"1', "This row cannot be split"),
    ],
)
def test_a_faulty_row_is_named_by_its_line(read, row, message, before):
    good = "".join(f"g{i},P,1\n" for i in range(before))
    with pytest.raises(kp.ReadError, match=f"'prior.csv', line {before + 3}: {message}"):
        read(f"source,target,sign\n\n{good}{row}\nz,P,1\ny,P,1\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (",,\n,,\n", "no rows"),
        ("source,target\n", "no rows below"),
        ('source,target\n"a,P\nb,P\n"c,P\nd,P\n', "line 2: .* stray quote"),
        ("a\nb\n", "two columns"),
        ("P,a\nP,b\n", "`source=1` with `target=0`"),
        ("source,target\na,P,1\nb,P,1\n", "The header has 2 names"),
        ("source,target,source\na,P,b\n", "Several columns"),
        ("TF,Target,Source\nMYC,TERT,TRRUST\n", "allows both"),
        ("a,b;c\nd,e;f\n", "`sep=`"),
        ("source,target\né,P\n".encode("cp1252"), "line 2: This is not UTF-8"),
        ("source,target\na,P\n".encode("utf-16"), "not UTF-8"),
        (",".join(["x" * 5000] * 50) + "\n", "No header"),
    ],
    ids=range(13),
)
def test_a_faulty_file_gets_a_short_message(read, content, message):
    with pytest.raises(kp.ReadError, match=message) as caught:
        read(content)
    assert len(str(caught.value)) < 1000


def test_names_that_differ_in_case_stay_apart_with_a_warning(read):
    with pytest.warns(UserWarning, match="'Growth', 'growth'"):
        assert read("source,target\na,Growth\nb,growth\n").target.nunique() == 2


def test_missing_and_oversized_files(read, tmp_path, monkeypatch):
    with pytest.raises(kp.ReadError, match="no file"):
        kp.read_edgelist(tmp_path / "absent.csv")
    monkeypatch.setattr(source, "MAX_BYTES", 1000)
    with pytest.raises(kp.ReadError, match="limit"):
        read(gzip.compress(b"a,b\n" * 1000), name="prior.csv.gz")
