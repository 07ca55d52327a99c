import copy
import io
import pickle

import networkx as nx
import pandas as pd
import pytest
import torch
from support import prior, random_spec, small_spec
from torch_geometric.data import Batch, Data

import kpnn2_pyg as kp
from kpnn2_pyg.prior.edgelist import topology


def test_a_layered_spec_checked_by_hand():
    spec = small_spec(widths={"H": 2})
    assert spec.layer_nodes == (("a", "z"), ("H", "Q"), ("Y",))
    assert (spec.layer_dims, spec.layer_widths) == ((2, 3, 1), ((1, 1), (2, 1), (1,)))
    assert (spec.output_nodes, spec.hidden_nodes) == (("Q", "Y"), ("H",))
    assert spec.skips == (kp.Skip("z", "Y", 0, 2, 1, 0),)
    top = spec.hops[1]
    assert top.source_nodes == ("z", "H", "Q")
    assert (top.source_layers, top.source_dims) == ((0, 1), (1, 3))
    assert top.to_mask().tolist() == [[1, 1, 1, 0]]
    assert spec.hop_units(top, "H") == slice(1, 3)
    assert spec.unit_index(["Q", "H", "Q"], layer=1) == (2, 0, 1, 2)
    assert spec.edge_location("z", "H") == (0, (3, 4))
    assert spec.edge_index(["a", "z"], ["Q", "H"], hop=spec.hops[0]) == (2, 3, 4)
    assert spec.unit_index([], layer=0) == spec.edge_index([], [], hop=top) == ()


def test_an_adjacency_spec_checked_by_hand():
    spec = kp.parse_adjacency(prior("L>A A>A A>B"), widths={"A": 2})
    assert (spec.nodes, spec.node_widths, spec.state_dim) == (("A", "B", "L"), (2, 1, 1), 4)
    assert spec.to_mask().tolist() == [[1, 1, 0, 1], [1, 1, 0, 1], [1, 1, 0, 0], [0, 0, 0, 0]]
    assert spec.node_units("A") == slice(0, 2)
    assert spec.unit_index(["L", "A"]) == (3, 0, 1)
    assert spec.slot_table().loc[list(spec.edge_location("L", "A"))].source.tolist() == ["L", "L"]


@pytest.mark.parametrize("seed", range(6))
def test_every_slot_joins_the_units_that_its_names_say(seed):
    spec = random_spec(seed)
    table = spec.slot_table()
    seen = 0
    for source, target in spec.to_edgelist().itertuples(index=False):
        position, slots = spec.edge_location(source, target)
        hop = spec.hops[position]
        rows = range(hop.out_features)[spec.node_units(target)[1]]
        columns = range(hop.in_features)[spec.hop_units(hop, source)]
        found = [(hop.target_index[slot], hop.source_index[slot]) for slot in slots]
        assert found == [(row, column) for row in rows for column in columns]
        assert all(table.loc[position, slot].tolist() == [source, target] for slot in slots)
        seen += len(slots)
    assert seen == len(table)


@pytest.mark.parametrize("seed", range(3))
def test_node_tables_agree_with_networkx_on_cycles(seed, monkeypatch):
    monkeypatch.setattr(topology, "_BITSET_BUDGET", 1)
    graph = nx.gnm_random_graph(150, 200, seed=seed, directed=True)
    graph.add_edge(0, 0)
    graph = nx.relabel_nodes(graph.edge_subgraph(graph.edges), str)
    spec = kp.parse_adjacency(graph)
    for node, row in spec.node_table().iterrows():
        above = nx.ancestors(graph, node)
        assert row.tolist() == [
            *(1, graph.in_degree(node), graph.out_degree(node), len(above)),
            *(len(nx.descendants(graph, node)), len(above & set(spec.input_nodes))),
        ]


@pytest.mark.parametrize(
    ("lookup", "message"),
    [
        (lambda s: s.node_units("x"), "no node named 'x'"),
        (lambda s: s.edge_location("a", "Y"), "no edge 'a' -> 'Y'"),
        (lambda s: s.edge_index(["a"], [], hop=s.hops[0]), "one of each"),
        (lambda s: s.edge_index(["a"], ["H"], hop=s.hops[1]), "Another hop"),
        (lambda s: s.hop_units(s.hops[1], "a"), "not on the source axis"),
        (lambda s: s.hop_units(small_spec(widths={"Y": 2}).hops[0], "a"), "another prior"),
        (lambda s: s.unit_index(["a"], layer=1), "does not hold 'a'"),
        (lambda s: s.unit_index(["a"], layer=-1), "from 0 to 2"),
        (lambda s: s.unit_index({"a"}, layer=0), "ordered list"),
    ],
)
def test_bad_lookups_are_refused(lookup, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        lookup(small_spec())


def test_specs_are_immutable_and_picklable():
    spec = small_spec()
    with pytest.raises(AttributeError):
        spec.input_nodes = ()
    with pytest.raises(ValueError, match="read-only"):
        spec.registry.sources[0] = 1
    again, hop = pickle.loads(pickle.dumps((spec, spec.hops[1])))
    assert (again, hop, hash(hop)) == (spec, spec.hops[1], hash(spec.hops[1]))
    pd.testing.assert_frame_equal(again.slot_table(), spec.slot_table())


def test_one_registry_object_survives_pyg_and_serialisation():
    registry = small_spec().registry
    data = Data(x=torch.ones(5, 1), registry=registry)
    batch = Batch.from_data_list([data, data]).to("cpu").clone()
    buffer = io.BytesIO()
    torch.save(data.to_dict(), buffer)
    buffer.seek(0)
    copies = [
        small_spec().registry,
        copy.deepcopy(registry),
        pickle.loads(pickle.dumps(data)).registry,
        batch.to_data_list()[1].registry,
        torch.load(buffer, weights_only=True)["registry"],
    ]
    assert all(found is registry for found in copies)


def test_a_stored_registry_is_not_trusted():
    registry = kp.parse_layered(prior("gene1>Y")).registry
    with pytest.raises(kp.CheckpointError, match="fingerprint"):
        pickle.loads(pickle.dumps(registry).replace(b"gene1", b"gene2"))
