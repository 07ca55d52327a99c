"""The contenders: the same network written in several ways."""

import numpy as np
import torch
from torch import nn


class HopLoop(nn.Module):
    """One PackedLinear per hop, under either library."""

    def __init__(self, library, spec, act=nn.Tanh):
        super().__init__()
        self.hops = spec.hops
        self.gather = library.gather_hop_inputs
        self.layers = nn.ModuleList(library.PackedLinear.from_hop(hop) for hop in spec.hops)
        self.acts = nn.ModuleList(act() for _ in spec.hops)

    def forward(self, x):
        saved = {0: x}
        for i, (layer, hop) in enumerate(zip(self.layers, self.hops, strict=True)):
            x = layer(self.gather(saved, hop))
            if i + 1 < len(self.hops):
                x = self.acts[i](x)
            saved[i + 1] = x
        return x


class BagNetwork(nn.Module):
    """The fastest plain PyTorch we know: embedding_bag on node-major tensors.

    Input and hidden sources get a bag each, so that the inputs are never copied again and need
    no gradient.
    """

    def __init__(self, spec):
        super().__init__()
        self.bags, self.weights, self.biases = [], nn.ParameterList(), nn.ParameterList()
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
        for bags, weight, bias in zip(self.bags, self.weights, self.biases, strict=True):
            total = bias
            weights = weight.split([len(index) for index, _ in bags])
            for table, (index, offsets), w in zip((inputs, hidden), bags, weights, strict=True):
                if len(index):
                    total = total + nn.functional.embedding_bag(
                        index, table, offsets, mode="sum", per_sample_weights=w
                    )
            hidden = total.tanh() if hidden is None else torch.cat([hidden, total.tanh()])
        return total.t()
