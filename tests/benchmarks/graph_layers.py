"""HopConv and node_attributions on Reactome, beside their peers. See docs/performance.md."""

import argparse
import time

import kpnn2
import torch
from captum.attr import LayerConductance
from measure import alternate, load_prior, start
from networks import HopLoop
from torch import nn
from torch_geometric.nn import MessagePassing

import kpnn2_pyg as kp


class PlainHop(MessagePassing):
    """A hop as one writes it in PyG: gather, weigh and scatter the batch's edges."""

    def __init__(self, hop, samples):
        super().__init__(aggr="sum")
        slots, self.nodes = hop.slots, hop.registry.num_nodes
        sources, targets = slots.source_axis[slots.sources], slots.target_axis[slots.targets]
        offsets = torch.arange(samples)[:, None] * self.nodes
        self.edges = torch.stack(
            [(torch.tensor(e) + offsets).flatten() for e in (sources, targets)]
        )
        self.targets = (torch.tensor(slots.target_axis) + offsets).flatten()
        self.weight = nn.Parameter(torch.randn(len(sources)) * 0.1)
        self.bias = nn.Parameter(torch.zeros(hop.out_features))

    def forward(self, x, _):
        samples = len(x) // self.nodes
        sums = self.propagate(self.edges, x=x, weight=self.weight.repeat(samples))[self.targets]
        return x.index_copy(0, self.targets, sums + self.bias.repeat(samples)[:, None])

    def message(self, x_j, weight):
        return x_j * weight[:, None]


class PlainNetwork(MessagePassing):
    """A whole prior as PyG's explainers need it: every step passes messages along all edges."""

    def __init__(self, spec):
        super().__init__(aggr="sum")
        registry = spec.registry
        self.nodes, self.outputs = registry.num_nodes, torch.tensor(registry.outputs)
        self.steps, self.weight = (
            len(spec.hops),
            nn.Parameter(torch.randn(registry.num_edges) * 0.1),
        )

    def forward(self, x, edge_index):
        rows, weight = x, self.weight.repeat(len(x) // self.nodes)
        for _ in range(self.steps):
            rows = x + self.propagate(edge_index, x=rows, weight=weight).tanh()
        return rows.view(-1, self.nodes)[:, self.outputs]

    def message(self, x_j, weight):
        return x_j * weight[:, None]


def compare_hops(spec, samples, channels, hops):
    x = torch.randn(samples * spec.registry.num_nodes, channels, requires_grad=True)
    edges = kp.align_edges(spec.to_edgelist(), spec, num_graphs=samples)
    direction = torch.randn_like(x)

    def step(layers):
        rows = x
        for layer in layers:
            rows = layer(rows, edges)
        torch.autograd.grad(rows, [x, *layers.parameters()], direction)

    ours = nn.ModuleList(map(kp.HopConv, hops))
    plain = nn.ModuleList(PlainHop(hop, samples) for hop in hops)
    ms = alternate({"ours": lambda: step(ours), "plain": lambda: step(plain)}, 2, seconds=0.3)
    print(
        f"HopConv, {len(hops)} hops, {channels} channels: {ms['ours']:.1f} ms against "
        f"{ms['plain']:.0f} ({ms['plain'] / ms['ours']:.1f}x)"
    )


def compare_conductance(edges, spec, samples):
    x = torch.randn(samples, len(spec.input_nodes))
    stack, peer = kp.HopStack(spec), HopLoop(kpnn2, kpnn2.parse_layered(edges))
    ours = alternate({"ours": lambda: kp.node_attributions(stack, x)}, 1, seconds=0)["ours"] / 1e3
    peer(x)
    began = time.perf_counter()
    for act in peer.acts[:-1]:
        LayerConductance(peer, act).attribute(x, target=0, internal_batch_size=4 * samples)
    theirs = time.perf_counter() - began
    print(
        f"Conductance: {ours:.2f} s against Captum on kpnn2's {theirs:.0f} ({theirs / ours:.0f}x)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--only", choices=["hops", "conductance"])
    options = parser.parse_args()
    start(threads=2)
    edges, _ = load_prior()
    spec = kp.parse_layered(edges)
    if options.only != "conductance":
        for channels, hops in [(1, spec.hops[:1]), (1, spec.hops), (16, spec.hops[:1])]:
            compare_hops(spec, options.batch, channels, hops)
    if options.only != "hops":
        compare_conductance(edges, spec, options.batch)


if __name__ == "__main__":
    main()
