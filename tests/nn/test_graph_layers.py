"""HopStack, HopConv and SteadyState on PyG's Data and Batch."""

import copy
import pickle

import pytest
import torch
from support import (
    ConvNet,
    assert_same_function,
    cyclic_spec,
    dense_matrix,
    graphs,
    narrow_spec,
    prior,
    random_spec,
    small_spec,
)
from torch import nn
from torch_geometric import transforms
from torch_geometric.data import Batch
from torch_geometric.nn import GATConv, GCNConv, SAGEConv, Sequential

import kpnn2_pyg as kp

SPEC = narrow_spec(0)


@pytest.mark.parametrize(
    "build", [lambda: kp.HopStack(random_spec(1)), lambda: kp.SteadyState(cyclic_spec())]
)
def test_matrix_data_and_batch_calls_agree(build):
    model = build()
    x = torch.randn(5, len(model.spec.input_nodes))
    batch, expected = graphs(model.spec, x), model(x)
    shuffled = batch.edge_index[:, torch.randperm(batch.num_edges)]
    for found in [
        model(batch),
        model(batch.x, batch.edge_index),
        model(batch.x, shuffled),
        model(batch.x.view(5, -1, 1), batch[0].edge_index),
        torch.cat([model(data) for data in batch.to_data_list()]),
    ]:
        torch.testing.assert_close(found, expected)


def test_a_chain_of_hop_convs_is_the_stack():
    stack, convs = kp.HopStack(SPEC), nn.ModuleList(kp.HopConv(h, act="tanh") for h in SPEC.hops)
    kp.transfer_weights(stack, convs)
    x = torch.randn(4, len(SPEC.input_nodes))
    batch = graphs(SPEC, x)
    rows = batch.x
    for conv in convs:
        rows = conv(rows, batch.edge_index)
    torch.testing.assert_close(rows.view(4, -1), stack(x, return_activations=True)[1])


@pytest.mark.parametrize(("channels", "mixed"), [(1, False), (3, False), (16, True), (5, True)])
def test_hop_conv_equals_a_dense_reference(channels, mixed):
    hop, names = SPEC.hops[1], SPEC.registry.names
    conv = kp.HopConv(hop, channels if mixed else None, act="tanh", residual=mixed).double()
    x = torch.randn(7, len(names), channels, dtype=torch.float64, requires_grad=True)
    sources, targets = (
        [names.index(n) for n in ns] for ns in (hop.source_nodes, SPEC.layer_nodes[2])
    )
    sums = dense_matrix(conv) @ x[:, sources] + conv.bias[:, None]
    expected = x.clone()
    expected[:, targets] = (sums @ conv.mix + x[:, targets] if mixed else sums).tanh()
    batch = graphs(SPEC, torch.zeros(7, len(SPEC.input_nodes)))
    batch.x = x.flatten(0, 1)
    for found in [conv(batch), torch.cat([conv(data) for data in batch.to_data_list()])]:
        torch.testing.assert_close(found.view_as(x), expected)
    assert_same_function(conv(x, batch[0].edge_index), expected, [x, *conv.parameters()])


@pytest.mark.parametrize("gnn", [GCNConv, GATConv, SAGEConv])
def test_a_mixed_batch_equals_a_loop_over_samples(gnn):
    model, batch = ConvNet(SPEC, gnn), graphs(SPEC, torch.randn(3, len(SPEC.input_nodes)))
    looped = torch.cat([model(data.x, data.edge_index) for data in batch.to_data_list()])
    assert_same_function(model(batch.x, batch.edge_index), looped, list(model.parameters()))


def test_hop_conv_copies_compiles_and_works_in_pygs_sequential():
    conv = kp.HopConv(SPEC.hops[0], 2, act="relu")
    batch = graphs(SPEC, torch.randn(3, len(SPEC.input_nodes), 2))
    torch.compiler.reset()
    for twin in [
        copy.deepcopy(conv),
        pickle.loads(pickle.dumps(conv)),
        torch.compile(conv, fullgraph=True, backend="aot_eager"),
        Sequential("x, edge_index", [(conv, "x, edge_index -> x")]),
    ]:
        torch.testing.assert_close(twin(batch.x, batch.edge_index), conv(batch))
    assert conv(batch.x[:0]).shape == (0, 2)


def test_a_node_whose_only_input_is_inhibitory():
    spec = kp.parse_layered(prior("a>Y", effect=-1), sign="effect")
    out = kp.HopConv(spec.hops[0], bias=False)(graphs(spec, torch.ones(1, 1)))
    assert out[0] == 1 and -1 <= out[1] < 0


@pytest.mark.parametrize("build", [kp.HopStack, lambda spec: kp.HopConv(spec.hops[0])])
def test_graphs_whose_names_cannot_be_trusted_are_refused(build):
    spec, other = (kp.parse_layered(prior(text)) for text in ("a>Y b>Y", "a>Y c>Y"))
    model, data, foreign = build(spec), *(graphs(s, torch.ones(1, 2))[0] for s in (spec, other))
    unnamed = data.clone()
    del unnamed.registry
    for graph, message in [
        (foreign, "another prior"),
        (Batch.from_data_list([data, foreign]), "mixes priors"),
        (data.subgraph(torch.tensor([1, 0, 2])), "reordered"),
        (transforms.VirtualNode()(data), "added"),
        (data.edge_subgraph(torch.tensor([0])), "lacks the prior's edge 'b' -> 'Y'"),
        (unnamed, "no registry"),
    ]:
        with pytest.raises(kp.AlignmentError, match=message):
            model(graph)
    model(data)
    data.n_id[:2] = torch.tensor([1, 0])
    with pytest.raises(kp.AlignmentError, match="reordered"):
        model(data)


def test_wrong_shapes_are_explained():
    spec = small_spec()
    data = graphs(spec, torch.ones(1, 2, 3))
    for call, message in [
        (lambda: kp.HopStack(spec)(data), "one feature per node"),
        (lambda: kp.HopConv(spec.hops[0], 4)(data), "4 channels"),
        (lambda: kp.HopConv(spec.hops[0])(data.x[1:], data.edge_index), "one row per node"),
        (lambda: kp.HopConv(small_spec(widths={"H": 2}).hops[0]), "wide"),
    ]:
        with pytest.raises(kp.Kpnn2Error, match=message):
            call()


@pytest.mark.parametrize(("hop", "channels"), [(0, 1), (1, 1), (0, 2), (1, 2)])
def test_hop_conv_derivatives(hop, channels):
    conv = kp.HopConv(SPEC.hops[hop], channels, act="tanh", residual=True).double()
    x = torch.randn(2 * SPEC.registry.num_nodes, channels, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(conv, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(conv, x, fast_mode=True)
