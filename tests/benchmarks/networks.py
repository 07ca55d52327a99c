"""The contenders: the same network written in several ways."""

import numpy as np
import torch
from torch import nn


class Swish(nn.Module):
    """An activation of the user's own, which no kernel has."""

    def forward(self, x):
        return x * torch.sigmoid(1.5 * x)


def after_hops(spec, act, dropout, norm):
    """What follows each hop, as one module."""
    modules = nn.ModuleList()
    for hop in spec.hops:
        steps = [nn.BatchNorm1d(hop.out_features)] * norm + [act()]
        steps += [nn.Dropout(dropout)] * (dropout > 0)
        modules.append(steps[0] if len(steps) == 1 else nn.Sequential(*steps))
    return modules


class HopLoop(nn.Module):
    """One layer per hop, under either library. ``layer`` builds it from the hop."""

    def __init__(self, library, spec, act=nn.Tanh, dropout=0, norm=False, layer=None):
        super().__init__()
        self.hops = spec.hops
        self.gather = library.gather_hop_inputs
        self.layers = nn.ModuleList(map(layer or library.PackedLinear.from_hop, spec.hops))
        self.acts = after_hops(spec, act, dropout, norm)

    def forward(self, x):
        saved = {0: x}
        for i, (layer, act, hop) in enumerate(zip(self.layers, self.acts, self.hops, strict=True)):
            x = layer(self.gather(saved, hop))
            if i + 1 < len(self.hops):
                x = act(x)
            saved[i + 1] = x
        return x


class DenseHop(nn.Linear):
    """A hop as a masked matrix product."""

    def __init__(self, hop):
        super().__init__(hop.in_features, hop.out_features)
        self.mask = hop.to_mask()

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.mask, self.bias)


class BagNetwork(nn.Module):
    """The fastest plain PyTorch we know: embedding_bag on node-major tensors.

    Input and hidden sources get a bag each, so that the inputs are never copied again and need
    no gradient. With ``signed``, weights are held positive.
    """

    def __init__(self, spec, act=nn.Tanh, dropout=0, norm=False, signed=False):
        super().__init__()
        self.bags, self.weights, self.biases = [], nn.ParameterList(), nn.ParameterList()
        self.acts, self.norm, self.signed = after_hops(spec, act, dropout, norm), norm, signed
        inputs = spec.layer_dims[0]
        for hop in spec.hops:
            sources, targets = hop.slots.source_axis[hop.slots.sources], hop.slots.targets
            bags = []
            for chosen, first in [(sources < inputs, 0), (sources >= inputs, inputs)]:
                offsets = np.searchsorted(targets[chosen], np.arange(hop.out_features))
                bags.append((torch.tensor(sources[chosen] - first), torch.tensor(offsets)))
            self.bags.append(bags)
            self.weights.append(torch.randn(len(sources)) * 0.1)
            self.biases.append(torch.zeros(hop.out_features, 1))

    def forward(self, x):
        inputs, hidden = x.t().contiguous(), None
        hops = zip(self.bags, self.weights, self.biases, self.acts, strict=True)
        for bags, weight, total, act in hops:
            weights = (weight.abs() if self.signed else weight).split([len(i) for i, _ in bags])
            for table, (index, offsets), w in zip((inputs, hidden), bags, weights, strict=True):
                if len(index):
                    total = total + nn.functional.embedding_bag(
                        index, table, offsets, mode="sum", per_sample_weights=w
                    )
            value = act(total[None])[0] if self.norm else act(total)
            hidden = value if hidden is None else torch.cat([hidden, value])
        return total.t()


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


class Iterated(nn.Module):
    """The same iterations through one square layer of another library."""

    def __init__(self, model, layer):
        super().__init__()
        self.layer, self.iterations = layer, model.convergence.iterations
        self.inputs, self.outputs = map(
            torch.tensor, (model.spec.input_index, model.spec.output_index)
        )

    def forward(self, x):
        state = x.new_zeros(len(x), self.layer.in_features)
        for _ in range(self.iterations + 1):
            state = self.layer(state.index_copy(1, self.inputs, x)).tanh()
        return state[:, self.outputs]


class Mixed(nn.Module):
    """A network behind a weighted sum of each input's channels."""

    def __init__(self, network, inputs, channels):
        super().__init__()
        self.network, self.weight = network, nn.Parameter(torch.randn(inputs, channels))

    def forward(self, x):
        return self.network((x * self.weight).sum(-1))


def training_step(model, x, fused=False, lr=1e-3):
    """Forward, backward and Adam."""
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=fused or None)
    with torch.no_grad():
        y = torch.randn_like(model(x))

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    return step
