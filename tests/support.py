"""Small priors, and a dense reference that shares no code with the layers."""

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch_geometric.data import Batch, Data

import kpnn2_pyg as kp


def prior(text, **columns):
    """``"a>H H>Y"`` as an edge table."""
    rows = [edge.split(">") for edge in text.split()]
    return pd.DataFrame(rows, columns=["source", "target"]).assign(**columns)


def small_spec(**options):
    """Layers (a, z) (H, Q) (Y), with a skip edge and an output below the top."""
    return kp.parse_layered(prior("z>H a>H H>Y z>Y a>Q"), **options)


def random_dag(seed, nodes=40, density=0.12):
    """A shuffled edge table with skips, and options with random widths and, at times, ranks."""
    rng = np.random.default_rng(seed)
    names = [f"n{i}" for i in rng.permutation(nodes)]
    linked = np.triu(rng.random((nodes, nodes)) < density, 1)
    linked[:, : nodes // 2] = False
    rows = [(names[i], names[j]) for i, j in rng.permutation(np.argwhere(linked))]
    graph = nx.DiGraph(rows)
    computed = [node for node in graph if graph.in_degree(node)]
    options = {"widths": {node: int(rng.integers(1, 4)) for node in computed}}
    if seed % 2:
        ranks = options["ranks"] = {}
        for node in nx.topological_sort(graph):
            below = [ranks[parent] for parent in graph.predecessors(node)]
            ranks[node] = max(below) + int(rng.integers(1, 4)) if below else 0
    return pd.DataFrame(rows, columns=["source", "target"]), options


def random_spec(seed, **sizes):
    edges, options = random_dag(seed, **sizes)
    return kp.parse_layered(edges, **options)


def dense_reference(stack, x, act=torch.tanh, knockout=()):
    """Outputs and activations, node by node with one dense block per named edge."""
    spec = stack.spec
    graph = nx.from_pandas_edgelist(spec.to_edgelist(), create_using=nx.DiGraph)
    values, sums = {}, {}
    for node in nx.topological_sort(graph):
        if node in spec.input_nodes:
            value = x[..., [spec.input_nodes.index(node)]]
        else:
            layer, units = spec.node_units(node)
            bias = stack.hops[layer - 1].bias
            sums[node] = 0 if bias is None else bias[units]
            for parent in graph.predecessors(node):
                hop, slots = spec.edge_location(parent, node)
                block = stack.hops[hop].effective_weight()[list(slots)]
                sums[node] = (
                    sums[node] + values[parent] @ block.view(units.stop - units.start, -1).T
                )
            value = act(sums[node])
        values[node] = torch.zeros_like(value) if node in knockout else value
    return (
        torch.cat([sums[node] for node in spec.output_nodes], dim=-1),
        torch.cat([values[node] for node in spec.registry.names], dim=-1),
    )


def dense_matrix(layer):
    weight = layer.effective_weight()
    matrix = weight.new_zeros(layer.out_features, layer.in_features)
    return matrix.index_put((layer.target_index, layer.source_index), weight)


def assert_same_function(found, expected, leaves, **tolerance):
    """Equal values, and equal gradients under one random projection."""
    found, expected = (r if isinstance(r, tuple) else (r,) for r in (found, expected))
    torch.testing.assert_close(found, expected, **tolerance)
    directions = [torch.randn_like(result) for result in found]
    gradients = [
        torch.autograd.grad(results, leaves, directions, materialize_grads=True)
        for results in (found, expected)
    ]
    torch.testing.assert_close(*gradients, **tolerance)


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


class LoopNet(nn.Module):
    """A network as kpnn2's users write it, under either library."""

    def __init__(self, spec, library=kp, act=torch.tanh, **options):
        super().__init__()
        self.spec, self.gather, self.act = spec, library.gather_hop_inputs, act
        self.lins = nn.ModuleList(library.PackedLinear.from_hop(h, **options) for h in spec.hops)

    def forward(self, x):
        saved, sums = {0: x}, {}
        for layer, (lin, hop) in enumerate(zip(self.lins, self.spec.hops, strict=True), start=1):
            sums[layer] = lin(self.gather(saved, hop))
            saved[layer] = self.act(sums[layer])
        places = map(self.spec.node_units, self.spec.output_nodes)
        return torch.cat([sums[layer][..., units] for layer, units in places], dim=-1)


def narrow_spec(seed):
    return kp.parse_layered(random_dag(seed, nodes=24, density=0.25)[0])


def cyclic_spec():
    """Signed loops, a wide node, an input with a parent, and an output with a child."""
    edges = prior(
        "L>A M>B A>B B>C C>A C>C C>L B>Y Y>A C>Z", effect=[1, -1, 1, 0, -1, 0, 1, 1, 0, 1]
    )
    options = {"inputs": ["M", "L"], "outputs": ["Z", "Y"], "widths": {"B": 2, "Z": 2}}
    return kp.parse_adjacency(edges, sign="effect", **options)


def graphs(spec, x):
    """``[samples, inputs]`` or ``[samples, inputs, channels]`` as a Batch, by PyG's collation."""
    registry, items = spec.registry, []
    for number, features in enumerate(x.reshape(*x.shape[:2], -1)):
        rows = features.new_zeros(registry.num_nodes, features.shape[1])
        rows[registry.inputs.tolist()] = features
        edges = torch.tensor(np.stack([registry.sources, registry.targets]))
        n_id = torch.arange(len(rows))
        items.append(Data(rows, edges, n_id=n_id, registry=registry, sample_id=f"s{number}"))
    return Batch.from_data_list(items)


class ConvNet(nn.Module):
    """Hops in graph form, with one of PyG's layers after the first. It reads the last node."""

    def __init__(self, spec, gnn=None, channels=4, outputs=2):
        super().__init__()
        self.nodes = spec.registry.num_nodes
        self.embed = nn.Linear(1, channels, bias=False)
        self.hops = nn.ModuleList(kp.HopConv(hop, channels, act="tanh") for hop in spec.hops)
        self.gnn = gnn and gnn(channels, channels)
        self.head = nn.Linear(channels, outputs)

    def forward(self, x, edge_index):
        x = self.hops[0](self.embed(x), edge_index)
        if self.gnn:
            x = x + self.gnn(x, edge_index)
        for hop in self.hops[1:]:
            x = hop(x, edge_index)
        return self.head(x[self.nodes - 1 :: self.nodes])
