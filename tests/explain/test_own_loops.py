"""In a user's own loop over hops, a node is scored after its activation, however that is made."""

import pytest
import torch
from support import prior
from torch import nn

import kpnn2_pyg as kp

SPEC = kp.parse_layered(prior("a>P b>P b>Q c>R P>Y Q>Y R>Y a>Y"))


class Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.sigmoid())
        return y

    @staticmethod
    def backward(ctx, given):
        (y,) = ctx.saved_tensors
        return given * y * (1 - y)


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x.sigmoid()


def shifted(x):
    x += 1
    return x.tanh_()


ACTIVATIONS = {
    "function": lambda: Sigmoid.apply,
    "scripted": lambda: torch.jit.script(sigmoid),
    "both": lambda: lambda x: 2 * Sigmoid.apply(torch.jit.script(sigmoid)(x + 1)),
    "in place": lambda: shifted,
    "layer norm": lambda: lambda x: nn.functional.layer_norm(x, [3]).tanh(),
    "own norm": lambda: lambda x: (x - x.mean(dim=1, keepdim=True)).tanh(),
    "gated": lambda: lambda x: x * x.sigmoid(),
}


class Loop(nn.Module):
    def __init__(self, act, reader):
        super().__init__()
        self.first, self.top = (kp.PackedLinear.from_hop(hop) for hop in SPEC.hops)
        self.act, self.reader, self.head = act, reader, nn.Linear(3, 3)
        self.scripted = torch.jit.script(nn.Linear(3, 1))

    def read(self, x, hidden):
        if self.reader == "gather":
            return self.top(kp.gather_hop_inputs({0: x, 1: hidden}, SPEC.hops[1]))
        if self.reader == "cat":
            return self.top(torch.cat([x[:, :1], hidden], dim=1))
        if self.reader == "head":
            return self.head(hidden).tanh().sum(dim=1, keepdim=True)
        return self.scripted(hidden.clone())

    def forward(self, x):
        return self.read(x, self.act(self.first(x)))


@pytest.mark.parametrize("reader", ["gather", "cat", "head", "scripted"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nodes_are_scored_after_their_activation(name, reader):
    model, x = Loop(ACTIVATIONS[name](), reader), 2 * torch.randn(3, 3)
    hidden = model.act(model.first(x)).detach().requires_grad_()
    out = model.read(x, hidden)
    expected = {
        "activation_x_gradient": hidden * torch.autograd.grad(out.sum(), hidden)[0],
        "knockout": torch.cat([out - model.read(x, hidden * (1 - e)) for e in torch.eye(3)], dim=1),
    }
    for method, values in expected.items():
        scores = kp.node_attributions(model, x, method=method).sel(node=["P", "Q", "R"])
        torch.testing.assert_close(scores.values, values.detach().numpy())


@pytest.mark.parametrize("act", [lambda x: x.softmax(dim=1), lambda x: (x > 0).float()])
def test_whatever_the_next_hop_reads_is_the_value(act):
    model, x = Loop(act, "gather"), torch.randn(3, 3)
    scores = kp.node_attributions(model, x, method="knockout").sel(node="Q")
    weight = model.top.weight[list(SPEC.edge_location("Q", "Y")[1])]
    torch.testing.assert_close(scores.values, (act(model.first(x))[:, 1] * weight).detach().numpy())


@pytest.mark.parametrize("before", [lambda x: x, lambda x: 2 * x])
def test_values_inside_a_script_are_refused(before):
    model = Loop(before, "scripted")
    model.scripted = torch.jit.script(nn.Sequential(nn.Sigmoid(), nn.Linear(3, 1)))
    model.read = lambda x, hidden: model.scripted(hidden)
    with pytest.raises(kp.Kpnn2Error, match="cannot be reached"):
        kp.node_attributions(model, torch.randn(3, 3))
