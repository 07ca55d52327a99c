"""Lifting, matrices and names of simplicial complexes."""

import copy
import json
import pickle
import subprocess
import sys
from itertools import combinations, permutations
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from support import prior
from torch_geometric.data import Batch, Data

import kpnn2_pyg as kp
from kpnn2_pyg.simplicial import complex as complex_module
from kpnn2_pyg.simplicial import homology, tables

KARATE = kp.lift(nx.karate_club_graph())
KITE = kp.lift([("a", "b", "c"), ("c", "d")])


def as_sets(cx):
    return {frozenset(s) for rank in range(len(cx.shape)) for s in cx.simplices(rank)}


def random_complex(seed):
    rng = np.random.default_rng(seed)
    return kp.lift([rng.choice(12, rng.integers(1, 6), replace=False) for _ in range(25)])


@pytest.mark.parametrize(
    ("rank", "counts", "largest", "gap", "no_coface"),
    [
        (0, (34, 0, 1, 0, 190, 190), 18.1367, 0.4685, 0),
        (1, (78, 33, 9, 1134, 337, 864), 18.1367, 0.4685, 11),
        (2, (45, 36, 0, 347, 156, 215), 12.0448, 0.8642, 21),
        (3, (11, 9, 0, 59, 49, 19), 6, 4, 2),
        (4, (2, 2, 0, 4, 0, 4), 6, 4, 2),
    ],
)
def test_karate_figures(rank, counts, largest, gap, no_coface):
    cx = KARATE
    down, up, hodge = cx.down_laplacian(rank), cx.up_laplacian(rank), cx.hodge_laplacian(rank)
    boundary_rank = np.linalg.matrix_rank(down.toarray())
    found = cx.shape[rank], boundary_rank, cx.betti_numbers()[rank], down.nnz, up.nnz, hodge.nnz
    assert found == counts
    spectrum = np.linalg.eigvalsh(hodge.toarray())
    assert (spectrum[-1], spectrum[counts[2]]) == pytest.approx((largest, gap), abs=1e-4)
    assert (up.diagonal() == 0).sum() == no_coface


def test_karate_top_simplices_and_cut():
    assert KARATE.simplices(4) == [("0", "1", "2", "3", "7"), ("0", "1", "2", "3", "13")]
    assert kp.lift(nx.karate_club_graph(), max_rank=2).betti_numbers() == (1, 9, 9)


@pytest.mark.parametrize(
    "graph",
    [nx.karate_club_graph(), nx.les_miserables_graph(), nx.powerlaw_cluster_graph(60, 4, 0.5, 1)],
)
def test_matrices_equal_toponetx(graph):
    tnx = pytest.importorskip("toponetx", reason="oracle: see tests/benchmarks/simplicial.py")
    ours, theirs = kp.lift(graph, 3), tnx.graph_to_clique_complex(graph, max_rank=3)
    assert ours.shape == theirs.shape
    for rank in range(4):
        assert ours.simplices(rank) == [tuple(map(str, s)) for s in theirs.skeleton(rank)]
        pairs = [(ours.hodge_laplacian(rank), theirs.hodge_laplacian_matrix(rank))]
        if rank > 0:
            pairs.append((ours.down_laplacian(rank), theirs.down_laplacian_matrix(rank)))
            pairs += [
                (ours.incidence(rank, s), theirs.incidence_matrix(rank, s)) for s in (True, False)
            ]
        if rank < 3:
            pairs.append((ours.up_laplacian(rank), theirs.up_laplacian_matrix(rank)))
        for found, expected in pairs:
            np.testing.assert_array_equal(found.toarray(), expected.toarray())


@pytest.mark.parametrize("seed", range(6))
def test_cliques_equal_networkx_in_any_node_order(seed, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK", 7)
    graph = nx.gnp_random_graph(20, 0.1 * (seed + 1), seed)
    cx = kp.lift(graph)
    assert as_sets(cx) == {frozenset(map(str, c)) for c in nx.enumerate_all_cliques(graph)}
    messy = nx.MultiDiGraph([(str(v), str(u)) for u, v in reversed(list(graph.edges))] * 2)
    messy.add_edges_from((str(node), str(node)) for node in graph)
    assert kp.lift(messy) == cx == kp.lift(nx.find_cliques(graph))
    assert kp.lift(graph, 1) == kp.lift(nx.find_cliques(graph), 1)


@pytest.mark.parametrize("seed", range(6))
def test_boundaries_and_betti_numbers(seed):
    cx = random_complex(seed)
    for rank in range(1, len(cx.shape)):
        faces, expected = cx.simplices(rank - 1), np.zeros(cx.shape[rank - 1 : rank + 1])
        for column, simplex in enumerate(cx.simplices(rank)):
            for i in range(rank + 1):
                expected[faces.index(simplex[:i] + simplex[i + 1 :]), column] = (-1) ** i
        np.testing.assert_array_equal(cx.incidence(rank).toarray(), expected)
    kernels = [
        size - np.linalg.matrix_rank(cx.hodge_laplacian(rank).toarray())
        for rank, size in enumerate(cx.shape)
    ]
    assert list(cx.betti_numbers()) == kernels


def test_betti_numbers_are_real_ones():
    faces = "123 134 145 156 126 235 346 245 356 246"
    projective_plane = kp.lift(map(tuple, faces.split()))
    assert projective_plane.betti_numbers() == (1, 0, 0)
    assert kp.lift(combinations("abcd", 3)).betti_numbers() == (1, 0, 1)
    assert kp.lift(nx.empty_graph(3)).betti_numbers() == (3,)


def test_feed_forward_loops_are_triangles():
    edges = prior("a>H H>Y a>Y b>H")
    for source in (kp.parse_layered(edges), kp.parse_adjacency(edges), edges):
        assert kp.lift(source).simplices(2) == [("H", "Y", "a")]
    assert kp.lift([("a", "b"), ("b", "c"), ("a", "c")]).shape == (3, 3)


def test_limits(monkeypatch):
    for source in ([range(60)], nx.complete_graph(60), combinations(range(20), 3)):
        with pytest.raises(kp.PriorError, match="limit of 1,000 simplices"):
            kp.lift(source, max_simplices=1000)
    with pytest.raises(kp.PriorError, match="limit of 5,000,000"):
        kp.lift([range(10_000)])
    assert kp.lift([range(60)], max_rank=1).shape == (60, 1770)
    assert kp.lift(nx.karate_club_graph(), max_simplices=170) == KARATE
    with pytest.raises(kp.Kpnn2Error, match="20,000 simplices meet"):
        kp.lift(nx.star_graph(20_000)).to_data(1)
    monkeypatch.setattr(homology, "MAX_UPDATES", 0)
    with pytest.raises(kp.Kpnn2Error, match="elimination"):
        kp.lift(nx.gnp_random_graph(30, 0.4, 0)).betti_numbers()
    monkeypatch.setattr(complex_module, "MAX_PAIRS", 1055)
    with pytest.raises(kp.Kpnn2Error, match="1,056 pairs"):
        KARATE.down_laplacian(1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "nothing to lift"),
        (nx.Graph(), "nothing to lift"),
        ("abc", "not str"),
        (["abc"], "no simplex"),
        ([("a", "a")], "no simplex"),
        ([()], "no simplex"),
        ([[["a"], "b"]], "no simplex"),
        ([(1, "1")], "Different nodes"),
        ([("a", float("nan"))], "no name"),
        ([("a", None)], "no name"),
        (pd.DataFrame({"a": [1], "b": [2]}), "source"),
        (torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]]), "may be an edge_index"),
        ([("a", "b", 0.5)], "floats"),
        ([(1, 2), (2.0, 3)], "floats"),
        (nx.les_miserables_graph().edges(data="weight"), "graph itself"),
        ([nx.path_graph(3)], "one graph"),
        (KITE.to_data(1), "have names"),
        (Data(num_nodes=3), "no `edge_index`"),
        (Data(edge_index=torch.tensor([[0], [3]]), num_nodes=3), "among 3 nodes"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(kp.PriorError, match=message):
        kp.lift(source)


def test_values_follow_names_and_orientation():
    flows = {("b", "a"): 1, ("c", "d"): 2, ("c", "b"): 3, ("a", "c"): 4}
    series = pd.Series(flows)
    for values in (flows, series, series.to_frame(), series.set_axis(["b|a", "c|d", "c|b", "a|c"])):
        assert KITE.to_data(1, values).x.tolist() == [[-1], [4], [-3], [2]]
    assert KITE.to_data(1, flows, oriented=False).x.tolist() == [[1], [4], [3], [2]]
    with pytest.raises(kp.Kpnn2Error, match="Only `x` is aligned"):
        KITE.to_data(1, flows, y=series)
    assert KITE.align({"d": [1, 2]}, 0, fill=0).tolist() == [[0, 0]] * 3 + [[1, 2]]
    for order in permutations(range(3)):
        sign = np.linalg.det(np.eye(3)[list(order)])
        assert KITE.align({tuple("abc"[i] for i in order): 1}, 2).item() == sign
    assert KARATE.align({(10, 4): 1}, 1, fill=0)[KARATE.simplices(1).index(("4", "10"))] == -1


def test_awkward_names_stay_apart():
    cx = kp.lift([("a|b", "c"), ("a", "b|c"), ("a\\", "|", "x\ny")])
    for rank in range(3):
        x = torch.randn(cx.shape[rank], 2)
        assert len(set(cx.registry(rank).names)) == cx.shape[rank]
        named = kp.label_simplices(x, cx.registry(rank))
        assert torch.equal(cx.align(named[::-1], rank), x)
        assert torch.equal(cx.align(dict(zip(cx.simplices(rank), x, strict=True)), rank), x)
    grid = kp.lift(nx.grid_2d_graph(2, 2))
    assert grid.align({((0, 1), (0, 0)): 1}, 1, fill=0)[0] == -1
    assert grid.align({(1, 1): 1}, 0, fill=0)[3] == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({("a", "b"): 1}, "3 of 4 simplices have no value"),
        ({("a", "d"): 1}, "no simplex"),
        ({("a", "z"): 1}, "no simplex"),
        ({("a", "b", "c"): 1}, "no simplex"),
        (pd.Series([1, 2, 3, 4]), "no simplex"),
        ({("a", "b"): 1, ("b", "a"): -1}, "more than once"),
        ({("a", "b"): np.nan}, "missing or infinite"),
        ({("a", "b"): 1e300}, "infinite in torch.float32"),
        ({("a", "b"): {"u": 1}, ("a", "c"): {"v": 1}}, "missing or infinite"),
        ({("a", "b"): [1], ("a", "c"): [1, 2]}, "as many numbers"),
        (pd.DataFrame({"u": ["a"], "v": ["b"], "flow": [1]}), "set_index"),
        (torch.ones(5, 4), "has 4 simplices"),
    ],
)
def test_bad_values(values, message):
    with pytest.raises(kp.AlignmentError, match=message):
        KITE.to_data(1, values)


def test_pyg_graphs_lift_by_row_number():
    graph = nx.karate_club_graph()
    edges = torch.tensor(list(graph.edges)).T
    graph.add_node(34)
    assert kp.lift(Data(edge_index=edges, num_nodes=35)) == kp.lift(graph)


def test_equal_nodes_have_one_name():
    grid = kp.lift(nx.grid_2d_graph(2, 2))
    assert grid.align({tuple(np.array([1, 0])): 1}, 0, fill=0)[2] == 1
    assert torch.equal(KARATE.flows(torch.tensor([[2, 1, 0]])), KARATE.flows([[2, 1, 0]]))
    # 0 and 8 collide in a small set, so it prints in the order of insertion.
    blocks = [kp.lift(nx.Graph([(frozenset(block), "a")])) for block in ([0, 8], [8, 0])]
    assert blocks[0] == blocks[1] and blocks[0].vertices == ("a", "{0, 8}")
    cx = kp.lift(nx.Graph([((1,), 1)]))
    assert cx.vertices == ("1", "(1,)") and cx.align({(1,): 5, 1: 6}, 0).tolist() == [[6], [5]]


def test_channels_and_signals_follow_their_names():
    values = {("a", "b"): pd.Series({"v": 1, "u": 2}), ("c", "a"): pd.Series({"u": 2, "v": 1})}
    assert KITE.align(values, 1, fill=0)[:2].tolist() == [[1, 2], [-1, -2]]
    x = torch.randn(3, 4, 2)
    named = kp.label_simplices(x, KITE.registry(1))
    named = named.assign_coords(node=["b|a", "a|c", "b|c", "c|d"])[:, ::-1].T
    x[:, 0] *= -1
    assert torch.equal(KITE.to_data(1, named).x, x)
    assert torch.equal(KITE.align(named.sel(channel=0), 1), x[..., :1])


def test_scipy_is_imported_on_use():
    code = "import sys, kpnn2_pyg; sys.exit('scipy.sparse' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_walks_become_flows():
    flows = KITE.flows([list("abca"), list("dcdc"), ["a"]])
    assert flows[..., 0].tolist() == [[1, -1, 1, 0], [0, 0, 0, -1], [0, 0, 0, 0]]
    with pytest.raises(kp.AlignmentError, match="no simplex"):
        KITE.flows([("a", "d")])
    cx, walks, labels, positions = kp.two_hole_walks(20, seed=3)
    divergence = cx.move(cx.flows(walks), 1, 0, signed=True)
    assert cx.betti_numbers() == (1, 2, 0) and (divergence.abs().sum(dim=1) == 2).all()
    sides = [positions.loc[walk].sum(axis=1).mean() > 1 for walk in walks]
    assert sides == list(labels) and walks == kp.two_hole_walks(20, seed=3).walks


def test_moving_between_ranks():
    x = torch.randn(2, 78, 3, dtype=torch.float64)
    lower, upper = (torch.tensor(KARATE.incidence(rank).toarray()) for rank in (1, 2))
    torch.testing.assert_close(KARATE.move(x, 1, 0, signed=True), lower @ x)
    torch.testing.assert_close(KARATE.move(x, 1, 2, signed=True), upper.T @ x)
    nodes = torch.tensor([3.0, 6, 9, 1])
    assert KITE.move(nodes, 0, 1, signed=False).tolist() == [4.5, 6, 7.5, 5]
    assert KITE.move(nodes, 0, 2, signed=False).tolist() == [6]
    assert KITE.move(torch.ones(1), 2, 0, signed=False).tolist() == [1, 1, 1, 0]
    with pytest.raises(kp.Kpnn2Error, match="adjacent"):
        KITE.move(nodes, 0, 2, signed=True)
    with pytest.raises(kp.Kpnn2Error, match="ranks 0 to 2"):
        KITE.move(nodes, 0, 3, signed=False)


@pytest.mark.parametrize("rank", range(5))
def test_data_holds_both_laplacians(rank):
    data = KARATE.to_data(rank, torch.randn(KARATE.shape[rank]), y=torch.tensor([1]))
    assert data.validate() and data.registry is KARATE.registry(rank)
    dense = torch.zeros(2, data.num_nodes, data.num_nodes)
    dense.index_put_((data.edge_type, *data.edge_index), data.edge_weight, accumulate=True)
    expected = [m(rank).toarray() for m in (KARATE.down_laplacian, KARATE.up_laplacian)]
    np.testing.assert_array_equal(dense, expected)
    assert KARATE.to_data(rank).edge_index is data.edge_index


def test_changing_a_result_leaves_the_complex_alone():
    cx = kp.lift([("a", "b", "c")])
    cx.to_data(1).edge_weight.zero_()
    cx.incidence(1).data[:] = 0
    assert cx.to_data(1).edge_weight.all() and cx.down_laplacian(1).nnz == 9


def test_labels_follow_batches_and_subgraphs():
    items = [KITE.to_data(1), KARATE.to_data(4)]
    batch = Batch.from_data_list(items)
    named = kp.label_simplices(torch.arange(6.0), batch)
    assert named.sel(node="0|1|2|3|13").item() == 5 and named.graph.values.tolist()[3:] == [0, 1, 1]
    weights = kp.label_pairs(batch.edge_weight, batch)
    assert weights.sel(source="a|b", target="b|c", neighbourhood="down", graph=0).item() == -1
    assert weights.sel(source="a|b", target="b|c", neighbourhood="up", graph=0).item() == 1
    part = items[0].subgraph(torch.tensor([3, 0]))
    assert kp.label_simplices(torch.ones(2), part).node.values.tolist() == ["c|d", "a|b"]
    with pytest.raises(kp.AlignmentError, match="do not fit"):
        kp.label_simplices(torch.ones(5), items[0])


def test_storing():
    assert pickle.loads(pickle.dumps(KARATE)) == KARATE and copy.deepcopy(KARATE) is KARATE
    assert kp.lift([("a", "b"), ("b", "c"), ("a", "c"), ("c", "d")]) != KITE
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "complex_v1.json").read_text())
    assert kp.NamedComplex.from_dict(stored) == KITE and KITE.to_dict() == stored
    with pytest.raises(kp.CheckpointError, match="damaged"):
        kp.NamedComplex.from_dict({**stored, "vertices": list("abdc")})
    with pytest.raises(kp.CheckpointError, match="format 2"):
        kp.NamedComplex.from_dict({**stored, "kpnn2_complex": 2})


def test_cells_are_not_taken_for_simplices():
    toponetx = pytest.importorskip("toponetx")
    square = toponetx.CellComplex([["a", "b", "c", "d"]])
    for source in (square, square.cells, [toponetx.Cell(["a", "b", "c", "d"])]):
        with pytest.raises(kp.PriorError, match="not made of simplices"):
            kp.lift(source)
    assert kp.lift(toponetx.SimplicialComplex([["a", "b", "c"]]).simplices).shape == (3, 3, 1)
