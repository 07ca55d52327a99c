"""Models whose state release 0.1.0 saved in ``fixtures/states_v1.pt``, with their outputs."""

import torch
from support import cyclic_spec, prior
from torch import nn
from torch.nn.utils import parametrize, prune

import kpnn2_pyg as kp

EDGES = prior("z>H a>H m>G z>G a>K H>Y G>Y K>Y z>Y H>X K>X", effect=[1, -1, 0, 1] + [0] * 7)


class PerSlot(nn.Module):
    """A constraint with a learned scale per slot, and one frozen edge that it does not save."""

    def __init__(self, spec):
        super().__init__()
        count = len(spec.hops[0].source_index)
        self.scale = nn.Parameter(torch.linspace(1, 2, count))
        self.register_buffer("kept", torch.ones(count), persistent=False)
        self.kept[list(spec.edge_location("z", "G")[1])] = 0

    def forward(self, weight):
        return weight * self.scale * self.kept


def models():
    """By name: a model and its arguments."""
    signed = kp.parse_layered(EDGES, sign="effect", widths={"H": 2})
    spec, x = kp.parse_layered(EDGES), torch.tensor([[1.0, -2.0, 3.0]])
    hop, tokens = spec.hops[0], torch.arange(6.0).view(3, 2).sin()
    tied, wrapped = kp.PackedLinear.from_hop(signed.hops[0]), kp.HopStack(spec)
    prune.l1_unstructured(wrapped.hops[0], "weight", 2)
    parametrize.register_parametrization(wrapped.hops[1], "weight", nn.Tanh())
    return {
        "stack": (kp.HopStack(signed), [x]),
        "steady": (kp.SteadyState(cyclic_spec()), [x[:, :2]]),
        "tied": (nn.Sequential(tied, tied.transpose()), [x]),
        "wrapped": (wrapped, [x]),
        "per slot": (kp.PackedLinear.from_hop(hop, constraint=PerSlot(spec)), [x]),
        "listed": (kp.PackedLinear(list(hop.source_index), list(hop.target_index), 3, 3), [x]),
        "masked": (kp.MaskedLinear.from_hop(signed.hops[0]), [x]),
        "conv": (kp.HopConv(hop, 5), [torch.arange(40.0).view(8, 5).sin()]),
        "attention": (kp.PackedMultiheadAttention.from_hop(hop, 2, 1), [tokens] * 3),
    }


def output(model, arguments):
    out = model(*arguments)
    return (out[0] if isinstance(out, tuple) else out).detach()
