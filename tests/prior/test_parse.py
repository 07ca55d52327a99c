import itertools
import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from support import prior, random_dag, small_spec

import kpnn2_pyg as kp

PARSERS = [kp.parse_layered, kp.parse_adjacency]


def table(sources, targets):
    return pd.DataFrame({"source": pd.Series(sources, dtype=object), "target": targets})


@pytest.mark.parametrize("parse", PARSERS)
@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([("a", "b")], "DataFrame"),
        (prior("a>b").rename(columns={"source": "Source"}), "no column 'source'.*'Source'"),
        (pd.concat([prior("a>b"), prior("a>b")], axis=1), "several columns"),
        (prior(""), "no edges"),
        (nx.DiGraph(), "no edges"),
        (table(["a", None], "b"), "row 1"),
        (table([("a", 1)], "b"), "text or numbers"),
        (table([" "], "b"), "empty"),
        (table(["A", "A "], ["b", "c"]), "spaces"),
        (table([1, "1"], "b"), "repeats '1' -> 'b'"),
        (nx.Graph([("a", "b")]), "undirected"),
        (nx.MultiDiGraph([("a", "b"), ("a", "b")]), "repeats"),
        (nx.DiGraph([(1, "b"), ("1", "c")]), "all written '1'"),
        (nx.DiGraph({"a": ["b"], "lonely": []}), "lonely"),
    ],
)
def test_malformed_priors_are_refused(parse, edges, message):
    with pytest.raises(kp.PriorError, match=message):
        parse(edges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": [2]}, "must be a dict"),
        ({"widths": {"H": 0}}, "from 1 up"),
        ({"widths": {"H": True}}, "from 1 up"),
        ({"widths": {"X": 2}}, "'X', which the prior lacks"),
        ({"widths": {"a": 2}}, "width is 1"),
        ({"widths": {"H": 10**12}}, "limit"),
        ({"ranks": {"a": 0}}, "lacks 'H'"),
        ({"ranks": dict(zip("azHQY", [0, 1, 2, 2, 3], strict=True))}, "input 'z'"),
        ({"ranks": dict(zip("azHQY", [0, 0, 1, 0, 3], strict=True))}, "raise 'Q'"),
        ({"ranks": dict(zip("azHQY", [0, 0, 2, 1, 2], strict=True))}, "'H' -> 'Y'"),
        ({"outputs": "Y"}, "list of names"),
        ({"outputs": []}, "empty"),
        ({"outputs": ["a"]}, "both an input and an output"),
        ({"outputs": ["Y", "Y"]}, "repeats"),
        ({"sign": "effect"}, "must name a column"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        small_spec(**options)


def test_a_cycle_error_shows_one_real_cycle_and_nothing_downstream():
    edges = prior("in>A A>B B>C C>A C>D D>out")
    with pytest.raises(kp.PriorError, match="parse_adjacency") as caught:
        kp.parse_layered(edges)
    cycle = caught.value.offenders
    assert sorted(cycle) == ["A", "B", "C"]
    assert set(itertools.pairwise([*cycle, cycle[0]])) <= set(edges.itertuples(index=False))
    assert "'D'" not in str(caught.value)
    with pytest.raises(kp.PriorError, match="self-loops"):
        kp.parse_layered(prior("a>B B>B"))


def test_inexact_names_warn_at_the_callers_line():
    with pytest.warns(UserWarning, match="floats") as caught:
        spec = kp.parse_layered(table([1, 1.0], "Y"))
    assert spec.input_nodes == ("1", "1.0")
    assert caught[0].filename == __file__


def test_names_are_text_in_string_order():
    spec = kp.parse_layered(table([10, 2, "a", "Z", "NA", "é\0x", "é\0y"], "Y"))
    assert spec.input_nodes == ("10", "2", "NA", "Z", "a", "é\0x", "é\0y")
    assert spec.node_units(2) == (0, slice(1, 2))


@pytest.mark.parametrize("parse", PARSERS)
def test_a_graph_parses_like_its_table_which_is_left_unmodified(parse):
    edges = prior("a>H b>H H>Y", effect=[1, -1, 0], note=["x", "y", "z"])
    before = edges.copy()
    graph = nx.from_pandas_edgelist(edges, edge_attr=True, create_using=nx.DiGraph)
    assert parse(graph, sign="effect").to_dict() == parse(edges, sign="effect").to_dict()
    pd.testing.assert_frame_equal(edges, before)


def test_a_graphs_own_source_attribute_is_kept():
    graph = nx.DiGraph([("a", "b", {"source": "KEGG"})])
    assert kp.parse_layered(graph).to_edgelist().iloc[0].tolist() == ["a", "b", "KEGG"]


def test_declared_roles_keep_their_order():
    spec = small_spec(outputs=["Y", "H"])
    assert (spec.output_nodes, spec.hidden_nodes) == (("Y", "H"), ("Q",))
    cyclic = kp.parse_adjacency(prior("L>A A>L A>B B>A M>B"), inputs=["M", "L"], outputs={"B"})
    assert (cyclic.input_nodes, cyclic.input_index, cyclic.output_index) == (
        ("M", "L"),
        (3, 2),
        (1,),
    )
    assert kp.AdjacencySpec.from_dict(cyclic.to_dict()) == cyclic


def test_sign_spellings_agree_and_other_values_are_refused():
    def parse(*signs):
        return kp.parse_layered(prior("a>Y b>Y c>Y", effect=signs), sign="effect")

    assert parse(1, -1, 0) == parse("+", " - ", None) == parse(1.0, -1.0, np.nan)
    assert parse(1, -1, 0) == parse("Activation", "inhibition", "")
    for wrong in [(1, 0.5, 1), (True, False, True), ("+", "binds", "-")]:
        with pytest.raises(kp.PriorError, match="not one sign"):
            parse(*wrong)


def test_the_fingerprint_covers_the_network_and_nothing_else():
    edges = prior("a>H b>H H>Y a>Q", effect=[1, -1, 0, 0])
    same = [edges, edges[::-1], edges.assign(note="x"), edges[["source", "target"]]]
    assert len({kp.parse_layered(e).fingerprint for e in same}) == 1
    different = [
        kp.parse_layered(edges),
        kp.parse_adjacency(edges),
        kp.parse_layered(edges.replace("H", "I")),
        kp.parse_layered(edges, sign="effect"),
        kp.parse_layered(edges.assign(effect=-edges.effect), sign="effect"),
        kp.parse_layered(edges, widths={"H": 2}),
        kp.parse_layered(edges, outputs=["Y", "Q"]),
        kp.parse_layered(edges, ranks={"a": 0, "b": 0, "H": 1, "Q": 2, "Y": 2}),
    ]
    assert len({spec.fingerprint for spec in different}) == len(set(different)) == len(different)


@pytest.mark.parametrize("seed", range(6))
def test_dicts_round_trip_through_json(seed):
    edges, options = random_dag(seed)
    edges["effect"] = np.random.default_rng(seed).integers(-1, 2, len(edges))
    edges["score"] = np.where(edges.effect > 0, np.nan, 0.25)
    spec = kp.parse_layered(edges, sign="effect", outputs=edges.target.unique()[:3], **options)
    again = kp.LayeredSpec.from_dict(json.loads(json.dumps(spec.to_dict(), allow_nan=False)))
    assert again == spec
    pd.testing.assert_frame_equal(again.to_edgelist(), spec.to_edgelist())


@pytest.mark.parametrize(
    "change",
    [
        {"kpnn2_spec": 2},
        {"kpnn2_spec": True},
        {"layout": "adjacency"},
        {"edges": ["ab"]},
        {"edges": None},
        {"edges": [["a", ""]]},
        {"widths": [1]},
        {"signs": [1]},
        {"edge_attributes": [1]},
    ],
)
def test_damaged_dicts_are_refused(change):
    with pytest.raises(kp.PriorError):
        kp.LayeredSpec.from_dict({**small_spec().to_dict(), **change})


def test_a_very_deep_prior_parses():
    spec = kp.parse_layered(table(range(2000), range(1, 2001)))
    assert len(spec.hops) == 2000
    assert spec.node_table().loc["2000", "n_ancestors"] == 2000
