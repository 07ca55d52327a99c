"""One training step of SteadyState on a cyclic prior of the size of LEMBAS's macrophage network.

python tests/benchmarks/steady_state.py [threads]
"""

import sys

import networkx as nx
import torch
from measure import alternate, start
from torch import nn

import kpnn2_pyg as kp


class Unrolled(nn.Module):
    """Plain PyTorch: a node-major embedding_bag per iteration, as many as SteadyState takes."""

    def __init__(self, model):
        super().__init__()
        layer, spec = model.layer, model.spec
        order = layer.target_index.argsort(stable=True)
        self.sources, self.iterations = layer.source_index[order], model.convergence.iterations
        self.starts = torch.searchsorted(layer.target_index[order], torch.arange(spec.state_dim))
        self.weight = nn.Parameter(layer.weight.detach()[order])
        self.bias = nn.Parameter(layer.bias.detach()[:, None].clone())
        self.inputs, self.outputs = torch.tensor(spec.input_index), torch.tensor(spec.output_index)

    def forward(self, x):
        state = x.new_zeros(len(self.bias), len(x))
        for _ in range(self.iterations + 1):
            state = state.index_copy(0, self.inputs, x.t())
            sums = nn.functional.embedding_bag(
                self.sources, state, self.starts, mode="sum", per_sample_weights=self.weight
            )
            state = (sums + self.bias).tanh()
        return state[self.outputs].t()


def training_step(model, x):
    optimiser = torch.optim.Adam(model.parameters(), lr=0, fused=True)

    def step():
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()

    return step


def main(threads=2):
    start(threads)
    graph = nx.gnm_random_graph(1128, 5732, seed=0, directed=True)
    spec = kp.parse_adjacency(graph, inputs=range(12), outputs=range(12, 70))
    model = kp.SteadyState(spec)
    model.layer.weight.data *= 2.5  # About the loop gain that training reaches.
    for batch in (22, 256):
        x = torch.rand(batch, 12)
        out = model(x)
        unrolled = Unrolled(model)
        torch.testing.assert_close(unrolled(x), out, atol=1e-4, rtol=0)
        steps = {"SteadyState": training_step(model, x), "unrolled": training_step(unrolled, x)}
        times = alternate(steps, rounds=3, seconds=0.3)
        listed = ", ".join(f"{name} {ms:.2f} ms" for name, ms in times.items())
        ratio = times["unrolled"] / times["SteadyState"]
        print(f"batch {batch}, {unrolled.iterations} iterations: {listed}; {ratio:.1f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
