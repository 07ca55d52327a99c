import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import prior, random_dag

import kpnn2_pyg as kp


def pairs(table):
    return {f"{s}>{t}" for s, t in zip(table.source, table.target, strict=True)}


def test_a_pathway_without_genes_goes_even_if_a_column_has_its_name():
    edges = prior("a>P b>Q P>R Q>R a>P")
    pruned, report = kp.prune(edges, inputs=["a", "Q", "other"], root="out")
    assert pairs(pruned) == {"a>P", "P>R", "R>out"}
    assert (report.kept_inputs, report.unmeasured_inputs) == (("a",), ("b",))
    assert (report.unused_features, report.dropped_nodes) == (("Q", "other"), ("Q", "b"))
    assert (pairs(report.dropped_edges), pairs(report.repeated_edges)) == ({"b>Q", "Q>R"}, {"a>P"})
    assert "2 nodes, 2 edges and 1 repeated" in str(report)


@pytest.mark.parametrize("seed", range(8))
def test_exactly_the_edges_on_a_path_from_inputs_to_outputs_remain(seed):
    edges, _ = random_dag(seed, density=0.2)
    graph = nx.from_pandas_edgelist(edges, create_using=nx.DiGraph)
    inputs = [node for node in graph if not graph.in_degree(node)][::2]
    outputs = sorted(set(edges.target))[::4]
    below = set(inputs).union(*(nx.descendants(graph, node) for node in inputs))
    above = set(outputs).union(*(nx.ancestors(graph, node) for node in outputs))
    pruned, report = kp.prune(graph, inputs, outputs)
    assert pairs(pruned) == {f"{s}>{t}" for s, t in graph.edges if s in below and t in above}
    assert set(report.dropped_outputs) == set(outputs) - below
    assert set(kp.parse_layered(pruned).input_nodes) == set(report.kept_inputs) <= set(inputs)


def test_an_input_on_a_cycle_starts_paths():
    pruned, report = kp.prune(prior("L>A A>L A>T U>V V>U V>T"), inputs=["L"])
    assert (pairs(pruned), report.kept_inputs) == ({"L>A", "A>L", "A>T"}, ("L",))


def test_merged_rows_lose_no_value_and_opposite_signs_never_pass():
    edges = prior(
        "a>Y a>Y b>Y b>Y c>Y", effect=[1, -1, np.nan, 1, -1], code=["IEA", "TAS", "IEA", "IEA", "X"]
    )
    pruned, _ = kp.prune(edges, root="out")
    assert pruned.code.tolist()[:3] == ["IEA; TAS", "IEA", "X"]
    with pytest.raises(kp.PriorError, match="not one sign") as caught:
        kp.parse_layered(pruned, sign="effect")
    assert caught.value.offenders == [("a", "Y")]
    spec = kp.parse_layered(pruned[1:], sign="effect")
    assert spec.registry.signs.tolist() == [1, -1, 0]


def test_the_root_is_fed_by_declared_outputs_and_isolated_nodes_are_reported():
    graph = nx.DiGraph({"a": ["P"], "P": ["R"], "lonely": []})
    pruned, report = kp.prune(graph, outputs=["P", "R"], root="out")
    assert pairs(pruned) == {"a>P", "P>R", "P>out", "R>out"}
    assert report.dropped_nodes == ("lonely",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["A"]}, "letter case"),
        ({"inputs": ["P"]}, "wrong way"),
        ({"inputs": "a"}, "list of names"),
        ({"outputs": ["X"]}, "lacks"),
        ({"inputs": ["a"], "outputs": ["Q"]}, "No path"),
        ({"root": "P"}, "new, non-empty name"),
    ],
)
def test_hopeless_requests_are_explained(options, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.prune(prior("a>P b>Q"), **options)


def test_signs_that_agree_merge_and_integers_stay_exact():
    edges = prior("a>Y a>Y a>Y", effect=["+", "", "activation"], pmid=2**53 + 1, direct=True)
    pruned, _ = kp.prune(edges, root="out")
    assert kp.parse_layered(pruned, sign="effect").registry.signs.tolist() == [1, 0]
    assert (pruned.pmid[0], pruned.direct[0]) == (2**53 + 1, True)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (([1, 2], [3]), pd.ArrowDtype(pa.list_(pa.int64()))),
        ((b"x", b"\xff"), object),
        ((1.0, 2.0), "Sparse[float]"),
    ],
)
def test_repeats_merge_whatever_their_columns_hold(values, dtype):
    column = pd.Series([None, values[0], values[1]], dtype=dtype)
    merged = kp.prune(prior("a>P a>P b>P", note=column))[0].note
    assert (merged.dtype, merged.tolist()) == (column.dtype, list(values))
