import io
import itertools
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch
from support import random_dag

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.pictures.layout import arrange
from kpnn2_pyg.analysis.pictures.text import captions
from kpnn2_pyg.analysis.pictures.weights import edge_weights

LABELS = {"P": r"$\frac{$ <b>&", "Q": "Regulation of " * 12, "R": "W" * 200}
QUICK = {"folds": 3, "repeats": 2, "steps": 30, "controls": [], "progress": False}


@pytest.fixture(scope="module")
def study():
    pairs = ["aP", "bP", "cQ", "dQ", "eR", "fR", "QT", "PY", "TY", "RY", "aY"]
    edges = pd.DataFrame(map(tuple, pairs), columns=["source", "target"])
    spec = kp.parse_layered(edges, labels=LABELS)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 6)), columns=list("abcdef"))
    y = pd.Series(np.select([table.a - table.b > 0.7, table.c > 0], ["$^$", "two"], "three"))
    return kp.rank_nodes(spec, table, y, **QUICK), kp.fit_predictor(spec, table, y), table


def drawn(figure):
    FigureCanvasAgg(figure).draw()
    return figure.axes[0]


def assert_apart_and_inside(figure, artists):
    boxes = [artist.get_window_extent() for artist in artists]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_dots_stand_beside_their_own_names(study):
    ranking = study[0]
    axes = drawn(figure := kp.plot_ranking(ranking, "$^$"))
    names = [text.get_text() for text in axes.get_yticklabels()]
    nodes = ranking[["score", "theme", "q"]].sel(target="$^$").to_dataframe()
    themes = nodes.sort_values("score", ascending=False).drop_duplicates("theme")
    assert len(names) == len(themes) < len(nodes)
    assert names[0] == f"{LABELS['P']} [+{(nodes.theme == 'P').sum() - 1}]"
    dots = {y: x for dots in axes.collections[1:] for x, y in dots.get_offsets()}
    assert [dots[row] for row in range(len(names))] == themes.score.tolist()
    directions = set(ranking.direction.sel(target="$^$", node=themes.theme.tolist()).values)
    assert {text.get_text() for text in axes.get_legend().texts} == directions
    assert_apart_and_inside(figure, axes.get_yticklabels())


def test_heatmap_cells_are_under_their_own_names(study):
    ranking = study[0].isel(node=slice(None, None, -1), target=[2, 0, 1]).transpose()
    axes = drawn(figure := kp.plot_heatmap(ranking))
    rows, columns = (
        [text.get_text() for text in texts]
        for texts in (axes.get_yticklabels(), axes.get_xticklabels())
    )
    cells = pd.DataFrame(axes.collections[0].get_array(), rows, columns)
    assert cells.loc[LABELS["P"]].to_dict() == ranking.score.sel(node="P").to_series().to_dict()
    assert_apart_and_inside(figure, [*axes.get_yticklabels(), *axes.get_xticklabels()])


def test_the_size_plot_has_every_node(study):
    ranking = study[0]
    assert sum(len(c.get_offsets()) for c in drawn(kp.plot_size(ranking)).collections) == 15
    named = {text.get_text(): text.xy for text in drawn(kp.plot_size(ranking, "$^$")).texts}
    assert list(named[f"1. {LABELS['P']} [+1]"]) == [2, ranking.score.sel(target="$^$", node="P")]


def test_the_subnetwork_shows_signs_that_follow_the_data(study):
    ranking, model, table = study
    for data in (table, None):
        weights = edge_weights(model, "$^$", data)
        assert weights["a", "P"] > 0 > weights["b", "P"]
    np.testing.assert_array_equal(weights.abs(), edge_weights(model).abs())
    axes = drawn(kp.plot_subnetwork(ranking, model, "$^$", data=table, top=1))
    heights = {text.get_text(): text.get_position()[1] for text in axes.texts}
    edges = [patch for patch in axes.patches if isinstance(patch, PathPatch)]
    solid = {edge.get_path().vertices[0, 1]: edge.get_linestyle() == "-" for edge in edges}
    assert solid == {heights["a"]: True, heights["b"]: False}


def test_turning_nodes_changes_no_activity_but_for_its_sign(study):
    _, model, table = study
    weights = edge_weights(model, "two", table) * edge_weights(model)
    graph = nx.Graph()
    graph.add_weighted_edges_from(
        (s if s.isupper() else "in", t, w) for (s, t), w in weights.items()
    )
    for cycle in nx.cycle_basis(graph):
        pairs = itertools.pairwise([*cycle, cycle[0]])
        assert np.prod([graph.edges[pair]["weight"] for pair in pairs]) > 0


def test_text_stays_in_its_box(study):
    ranking, model, _ = study
    axes = drawn(figure := kp.plot_subnetwork(ranking, model, "two"))
    boxes = [patch for patch in axes.patches if isinstance(patch, FancyBboxPatch)]
    assert_apart_and_inside(figure, [*boxes, *axes.texts[len(boxes) :]])
    for box, text in zip(boxes, axes.texts, strict=False):
        assert all(box.get_window_extent().contains(*c) for c in text.get_window_extent().corners())


@pytest.mark.parametrize("seed", range(4))
def test_no_edge_runs_through_a_box(seed):
    graph = nx.from_pandas_edgelist(random_dag(seed, 20, 0.2)[0], create_using=nx.DiGraph)
    graph.add_edges_from(edge[::-1] for edge in list(graph.edges)[: 2 * seed])
    places, routes = arrange(graph, dict.fromkeys(graph, 0.5))
    lanes = [place for route in routes.values() for place in route[1:-1]]
    for node, (column, y) in places.items():
        assert all(
            abs(y - at) > 0.499 for n, (c, at) in places.items() if c == column and n != node
        )
        assert all(abs(y - at) > 0.25 for c, at in lanes if c == column)
    assert all((r[0], r[-1]) == (places[s], places[t]) for (s, t), r in routes.items())


def test_equal_captions_get_their_ids():
    nodes = pd.DataFrame(
        {"label": ["x" * 300, "x" * 301, "a\nb\0"], "others": [0, 2, 0]}, list("PQR")
    )
    found = captions(nodes, 20, 2)
    assert found[0].endswith("(P)") and found[1].endswith("(Q) [+2]") and found[2] == "a b"


def test_pictures_take_selections_and_axes_and_change_no_setting(study):
    before = dict(matplotlib.rcParams.copy())
    one = study[0].sel(target="two")
    figure = Figure()
    for plot, ax in zip(
        (kp.plot_ranking, kp.plot_size, kp.plot_heatmap), figure.subplots(3), strict=True
    ):
        assert plot(one, ax=ax) is figure
    figure.savefig(io.BytesIO(), format="svg")
    assert kp.plot_ranking(one.isel(repeat=0))._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams.copy()) == before


def test_matplotlib_is_imported_on_use():
    code = "import sys, kpnn2_pyg.cli; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_mistakes(study):
    ranking, model, _ = study
    other = kp.HopStack(kp.parse_layered(pd.DataFrame({"source": ["a"], "target": ["P"]})))
    for call, message in [
        (lambda: kp.plot_ranking(ranking), "`target` must be one of"),
        (lambda: kp.plot_size(ranking, "four"), "not 'four'"),
        (lambda: kp.plot_ranking(ranking, "two", top=10**9), "at most 300"),
        (lambda: kp.plot_heatmap(ranking[["score"]]), "lacks 'p'"),
        (lambda: kp.plot_heatmap(ranking.score), "type Dataset"),
        (lambda: kp.plot_subnetwork(ranking, other, "two"), "fingerprint"),
        (lambda: kp.plot_subnetwork(ranking, model.spec, "two"), "type Module"),
        (lambda: kp.write_graphml("no/folder/x.graphml", model), "Cannot write"),
    ]:
        with pytest.raises(kp.Kpnn2Error, match=message):
            call()


def test_graphml_holds_weights_and_scores_by_name(study, tmp_path):
    ranking, model, _ = study
    kp.write_graphml(path := tmp_path / "x.graphml", model, ranking)
    graph = nx.read_graphml(path)
    weights = kp.weight_table(model).set_index(["source", "target"]).weight
    assert nx.get_edge_attributes(graph, "weight") == weights.to_dict()
    assert graph.nodes["P"]["label"] == LABELS["P"]
    assert graph.nodes["R"]["q: two"] == ranking.q.sel(target="two", node="R")
    assert [graph.nodes[n]["kind"] for n in "aPY"] == ["input", "hidden", "output"]
    kp.write_graphml(path, model, ranking, "two")
    assert nx.read_graphml(path).nodes["Q"]["score"] == ranking.score.sel(target="two", node="Q")
    assert list(tmp_path.iterdir()) == [path]


def test_graphml_of_a_signed_spec_reads_back(tmp_path):
    edges = pd.DataFrame({"source": ["a<", "b"], "target": "é&", "sign": [1, -1]})
    spec = kp.parse_layered(edges, sign="sign")
    kp.write_graphml(tmp_path / "x.graphml", spec)
    assert kp.parse_layered(kp.read_graphml(tmp_path / "x.graphml"), sign="sign") == spec


def test_a_wide_edge_shows_its_largest_weight():
    edges = pd.DataFrame({"source": ["a", "P"], "target": ["P", "Y"]})
    model = kp.HopStack(kp.parse_layered(edges, widths={"P": 3}))
    with torch.no_grad():
        model.hops[0].weight.copy_(torch.tensor([1.0, -3, 2]))
    assert edge_weights(model)["a", "P"] == -3


def test_the_summary_of_a_spec(study):
    page = ElementTree.fromstring(study[1].spec._repr_html_())
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert [row[:3] for row in rows[1:]] == [
        ["0", "6", "0"],
        ["1", "3", "6"],
        ["2", "1", "1"],
        ["3", "1", "4"],
    ]
    assert rows[2][3].startswith(LABELS["P"])
    chain = pd.DataFrame({"source": range(50), "target": range(1, 51)}).astype(str)
    assert "19 to 50" in kp.parse_layered(chain)._repr_html_()
    assert "49 hidden" in kp.parse_adjacency(chain)._repr_html_()
