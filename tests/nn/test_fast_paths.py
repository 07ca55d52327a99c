"""Each shortcut gives the numbers of plain message passing."""

import copy
import itertools

import networkx as nx
import pandas as pd
import pytest
import torch
from support import assert_same_function, random_spec, small_spec
from torch import nn
from torch_geometric.nn import MessagePassing

import kpnn2_pyg as kp
from kpnn2_pyg.kernels.cpu.pool import huge_bytes


def by_messages(model):
    plain = copy.deepcopy(model)
    for module in plain.modules():
        if isinstance(module, MessagePassing):
            module.fuse = False
    return plain


def assert_same(model, reference, x, **tolerances):
    results = []
    for network in (model, reference):
        given = x.clone().requires_grad_()
        wanted = [given, *network.parameters()]
        out = network(given)
        first = torch.autograd.grad(
            out.sin().sum(), wanted, create_graph=True, materialize_grads=True
        )
        second = torch.autograd.grad(first[0].square().sum(), wanted, materialize_grads=True)
        direct = torch.autograd.grad(network(given).sin().sum(), wanted, materialize_grads=True)
        results.append((out, first, second, direct))
    torch.testing.assert_close(*results, **tolerances)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("options", [{"norm": "batch"}, {"act": nn.Softsign(), "bias": False}])
def test_stages(seed, options):
    stack = kp.HopStack(random_spec(seed), **options).double()
    x = torch.randn(20, len(stack.spec.input_nodes), dtype=torch.double)
    assert_same(stack, by_messages(stack), x)


def dense_spec(share):
    pairs = itertools.product((f"g{i}" for i in range(150)), (f"P{i}" for i in range(80)))
    edges = pd.DataFrame(pairs, columns=["source", "target"]).sample(frac=share, random_state=0)
    return kp.parse_layered(kp.prune(edges, root="Y")[0])


@pytest.mark.parametrize("share", [0.8, 1.0])
def test_dense_hops(share):
    stack = kp.HopStack(dense_spec(share)).double()
    assert_same(stack, by_messages(stack), torch.randn(200, 150, dtype=torch.double))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nothing_spreads_through_an_absent_edge_of_a_tiny_hop(value):
    out = kp.PackedLinear([0, 1, 1], [0, 1, 2], 3, 2)(torch.tensor([[value, 1.0]]))
    assert out.isfinite().tolist() == [[False, True, True]]


def test_a_nan_does_not_spread_through_a_nearly_dense_hop():
    layer, x = kp.PackedLinear.from_hop(dense_spec(0.8).hops[0]), torch.randn(200, 150)
    x[0, 0] = torch.nan
    assert layer(x).isnan().sum() == (layer.source_index == 0).sum() < 80


def test_a_large_sparse_mask_and_changes_to_it():
    layer = kp.MaskedLinear((torch.rand(200, 200) < 0.05).float()).double()
    x = torch.randn(2, 3, 200, dtype=torch.double)
    for _ in range(2):
        out, expected = layer(x), x @ (layer.weight * layer.mask).T + layer.bias
        gradients = [torch.autograd.grad(o.sin().sum(), layer.weight) for o in (out, expected)]
        torch.testing.assert_close((out, gradients[0]), (expected, gradients[1]))
        layer.mask[:50] = 0


def test_many_channels():
    mix = kp.HopStack(dense_spec(0.1), channels=3).mix.double()
    nn.init.normal_(mix.weight)
    x = torch.randn(100, 150, 3, dtype=torch.double)
    out, expected = mix(x), (x * mix.weight).sum(-1)
    gradients = [torch.autograd.grad(o.sin().sum(), mix.weight) for o in (out, expected)]
    torch.testing.assert_close((out, gradients[0]), (expected, gradients[1]))


def test_layers_built_from_one_inspection_share_no_hooks():
    stack = kp.HopStack(dense_spec(0.1))
    stack.hops[0].register_propagate_forward_hook(lambda *_: None)
    stack.hops[0].register_forward_hook(lambda *_: None)
    stack.acts[0].register_forward_hook(lambda *_: None)
    other = kp.PackedLinear([0], [0], 1, 1)
    for hop in (stack.hops[1], other):
        assert not hop._propagate_forward_hooks and not hop._forward_hooks
    assert not stack.acts[1]._forward_hooks


@pytest.mark.parametrize("seed", range(10))
def test_node_table_counts_equal_networkx(seed):
    graph = nx.relabel_nodes(nx.gnm_random_graph(30, 40, seed, directed=True), str)
    graph.remove_nodes_from(list(nx.isolates(graph)))
    graph.add_edge("loop", "loop")
    spec = kp.parse_adjacency(graph, inputs=sorted(graph)[:5])
    for node, row in spec.node_table().iterrows():
        above = nx.ancestors(graph, node)
        counts = len(above), len(nx.descendants(graph, node)), len(above & set(spec.input_nodes))
        assert (row.n_ancestors, row.n_descendants, row.n_input_ancestors) == counts


def test_memory_is_used_again_only_once_every_view_of_it_is_gone():
    first = huge_bytes(2**20 + 1)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    second = huge_bytes(2**20 + 1)
    assert second.data_ptr() != address
    del view
    assert huge_bytes(2**20 + 1).data_ptr() == address


@pytest.mark.parametrize("options", [{}, {"act": nn.Softsign()}, {"norm": "batch"}])
def test_a_prior_that_outgrows_the_cache(monkeypatch, options, threads):
    threads(2)
    monkeypatch.setattr("kpnn2_pyg.kernels.thresholds.HUGE_BYTES", 1)
    monkeypatch.setattr("kpnn2_pyg.kernels.thresholds.BLOCKS_FROM_INPUTS", 1)
    pairs = [(f"g{i}", f"P{i % 97}") for i in range(70_001)]
    pairs += [(f"P{i}", f"Q{i % 5}") for i in range(97)] + [("g3", "Q1"), ("Q1", "Y"), ("P2", "Y")]
    edges = pd.DataFrame(pairs, columns=["source", "target"])
    stack = kp.HopStack(kp.parse_layered(edges), **options).double()
    x = torch.randn(20, 70_001, dtype=torch.double)
    assert_same(stack, by_messages(stack), x)
    for names in (["g7", "P7"], ["Q1"]):
        found, expected = (m(x, return_activations=names) for m in (stack, by_messages(stack)))
        torch.testing.assert_close(found, expected)


def test_a_large_gathered_input_may_be_changed_in_place():
    hop = small_spec().hops[1]
    saved = {layer: torch.randn(2**14, 2, requires_grad=True) for layer in (0, 1)}
    expected = torch.cat([saved[0][:, 1:], saved[1]], dim=1).relu()
    assert_same_function(kp.gather_hop_inputs(saved, hop).relu_(), expected, list(saved.values()))


@pytest.mark.parametrize("seed", range(4))
def test_blocks_of_inputs_change_nothing(monkeypatch, seed, threads):
    threads(3)
    monkeypatch.setattr("kpnn2_pyg.kernels.thresholds.BLOCKS_FROM_INPUTS", 1)
    monkeypatch.setattr("kpnn2_pyg.kernels.cpu.blocks._LEAST_WIDTH", 1)
    stack = kp.HopStack(random_spec(seed, nodes=200, density=0.02), bias=seed > 0).double()
    x = torch.randn(len(stack.spec.input_nodes), 300, dtype=torch.double).T
    assert x.shape[1] > 16
    assert_same(stack, by_messages(stack), x)
    x[5, 0] = torch.nan
    torch.testing.assert_close(stack(x), by_messages(stack)(x), equal_nan=True)
