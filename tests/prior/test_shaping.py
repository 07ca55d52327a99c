import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

import kpnn2_pyg as kp


def table(*rows, columns=("source", "target")):
    return pd.DataFrame(rows, columns=list(columns))


def signed(*rows):
    return table(*rows, columns=("source", "target", "sign"))


def hierarchy(seed):
    rng = np.random.default_rng(seed)
    rows = {(f"g{rng.integers(30)}", f"S{i}") for i in range(15) for _ in range(rng.integers(1, 5))}
    rows |= {(f"S{i}", f"S{j}") for j in range(15) for i in range(j) if rng.random() < 0.15}
    return table(*sorted(rows))


def genes_beneath(edges):
    graph = nx.DiGraph(zip(edges.source, edges.target, strict=True))
    return {s: {g for g in nx.ancestors(graph, s) if g[0] == "g"} for s in graph if s[0] == "S"}


@pytest.mark.parametrize("seed", range(10))
def test_size_limits_keep_the_genes_of_the_other_sets(seed):
    edges = hierarchy(seed)
    expected = {s: genes for s, genes in genes_beneath(edges).items() if 3 <= len(genes) <= 12}
    assert genes_beneath(kp.filter_sets(edges, 3, 12)) == expected


@pytest.mark.parametrize("depth", [1, 2, 3, 50])
@pytest.mark.parametrize("seed", range(5))
def test_a_depth_cut_keeps_the_top_sets_whole(seed, depth):
    edges = hierarchy(seed)
    cut, before = kp.cut_depth(edges, depth), genes_beneath(edges)
    graph = nx.DiGraph(zip(edges.target, edges.source, strict=True))
    top = {s for level in list(nx.topological_generations(graph))[:depth] for s in level}
    assert genes_beneath(cut) == {s: genes for s, genes in before.items() if s in top}
    assert len(kp.parse_layered(cut).hops) <= depth


def test_signs_multiply_along_a_removed_path():
    edges = signed(("a", "P", -1), ("b", "P", 1), ("P", "R", -1), ("b", "R", 1))
    assert kp.cut_depth(edges, 1).set_index("source").sign.to_dict() == {"a": 1, "b": 0}
    with pytest.raises(kp.PriorError, match="sizes run from 2 to 2"):
        kp.filter_sets(edges, 5)


def test_joining():
    first, second = signed(("a", "P", 0), ("b", "P", 1)), nx.DiGraph([("a", "P", {"sign": -1})])
    first.attrs["labels"] = {"P": "first"}
    second.add_edge("P", "Q", n=3)
    nx.set_node_attributes(second, {"P": "second", "Q": "top"}, "label")
    spec = kp.parse_layered(kp.join_priors(first, second), sign="sign")
    assert spec.registry.signs.tolist() == [-1, 1, 0]
    assert spec.labels[["P", "Q"]].tolist() == ["first", "top"]
    with pytest.raises(kp.PriorError, match="opposite signs: 'b' -> 'P'"):
        kp.join_priors(first, signed(("b", "P", -1)))


def test_separate_nodes():
    edges = kp.separate_nodes(table(("A", "A"), ("A", "B"), ("B", "A")), "source", "_tf")
    assert edges.to_numpy().tolist() == [["A_tf", "A"], ["A_tf", "B"], ["B_tf", "A"]]
    with pytest.raises(kp.PriorError, match="another `suffix`"):
        kp.separate_nodes(table(("A", "A")), suffix="")


def test_mapping_ids():
    edges = signed(("1", "P", 1), ("2", "P", 0), ("3", "P", -1), ("4", "P", 1))
    mapping = pd.DataFrame({"entrez": [1, 2, 3, 3, None], "symbol": ["A", "A", "B", "C", "D"]})
    mapped = kp.map_ids(edges, mapping).set_index("source").sign.to_dict()
    assert mapped == {"A": 1, "B": -1, "C": -1, "4": 1}
    with pytest.raises(kp.PriorError, match="swap"):
        kp.map_ids(edges, mapping[["symbol", "entrez"]])
    with pytest.raises(kp.PriorError, match="opposite signs"):
        kp.map_ids(edges, {"1": "A", "3": "A"})
    with pytest.raises(kp.PriorError, match="an input and a computed node"):
        kp.map_ids(edges, {"1": "P"})


def degrees(edges):
    return edges.source.value_counts().to_dict(), edges.target.value_counts().to_dict()


@pytest.mark.parametrize("seed", range(5))
def test_rewiring_keeps_degrees_layers_and_signs(seed):
    edges = hierarchy(seed)
    edges["sign"] = np.where(edges.source < "g2", 1, -1)
    spec = kp.parse_layered(edges, widths={"S3": 2}, sign="sign")
    for rewired in (kp.rewire(spec, seed).to_edgelist(), kp.rewire(edges, seed)):
        again = kp.parse_layered(rewired, widths={"S3": 2}, sign="sign")
        assert degrees(rewired) == degrees(edges)
        assert again.layer_nodes == spec.layer_nodes
        assert (rewired.sign == np.where(rewired.source < "g2", 1, -1)).all()
        assert len(rewired.merge(edges)) < len(edges) / 2
    assert kp.rewire(spec, seed) == kp.LayeredSpec.from_dict(kp.rewire(spec, seed).to_dict())
    assert kp.rewire(edges, seed).equals(kp.rewire(edges[::-1], seed))
    assert kp.rewire(spec, seed) != kp.rewire(spec, seed + 1)


def test_rewiring_a_cyclic_prior_makes_no_loop():
    edges = nx.to_pandas_edgelist(nx.gnm_random_graph(12, 50, seed=0, directed=True)).astype(str)
    rewired = kp.parse_adjacency(kp.rewire(edges)).to_edgelist()
    assert degrees(rewired) == degrees(edges)
    assert (rewired.source != rewired.target).all()


def test_labels_reach_results_and_checkpoints(tmp_path):
    edges = table(("a", "P"), ("b", "Q"), ("P", "Y"), ("Q", "Y"))
    plain = kp.parse_layered(edges)
    edges.attrs["labels"] = {"P": "Growth", "Q": "Death", "gone": "Unused"}
    spec = kp.parse_layered(kp.prune(edges, root="top")[0], labels={"a": "Gene a"})
    shown = {"a": "Gene a", "b": "b", "P": "Growth", "Q": "Death", "Y": "Y", "top": "top"}
    model = kp.HopStack(spec)
    kp.save_checkpoint(tmp_path / "model", model)
    for copy in (spec, kp.load_spec(tmp_path / "model"), pickle.loads(pickle.dumps(spec))):
        assert copy.labels.to_dict() == copy.node_table().label.to_dict() == shown
    scores = kp.aggregate_node_attributions(kp.node_attributions(model, torch.randn(3, 2)))
    assert scores.label.sel(node="Q").item() == "Death"
    weights = kp.weight_table(model)
    assert weights.target_label.tolist() == [shown[node] for node in weights.target]
    assert kp.parse_layered(edges) == plain
