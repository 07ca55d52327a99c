"""Norms and activations outside the whole plan give the numbers of calling every module."""

import copy
from functools import partial

import pytest
import torch
from support import prior, random_spec
from test_fast_paths import assert_same, by_messages
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import kpnn2_pyg as kp

SPEC = random_spec(3, nodes=90)
NORMS = [
    {},
    {"momentum": None},
    {"affine": False, "eps": 0.1},
    {"track_running_stats": False},
    {"momentum": 0.0},
]
BOTH = pytest.mark.parametrize("options", [{"norm": "batch"}, {"act": nn.Softsign()}])


def samples(batch, spec=SPEC):
    return torch.randn(batch, len(spec.input_nodes), dtype=torch.double)


def pair(spec=SPEC, **options):
    stack = kp.HopStack(spec, **options).double()
    for parameter in stack.norms.parameters() if stack.norms else ():
        nn.init.normal_(parameter)
    return stack, by_messages(stack)


def is_one_kernel(stack, x):
    return hasattr(stack(x).grad_fn, "normed")


@pytest.mark.parametrize("act", ["gelu", "silu", "mish"])
@pytest.mark.parametrize("norm", [None, "batch"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_activations_whose_slope_needs_the_input(act, norm, dropout):
    stack, reference = pair(act=act, norm=norm, dropout=dropout)
    x = torch.randn(21, len(stack.spec.input_nodes), dtype=torch.float64, requires_grad=True)
    results = []
    for network in (stack, reference):
        torch.manual_seed(1)
        out = network(x)
        leaves = [x, *network.parameters()]
        results.append((out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("batch", "count"), [(2, 1), (16, 2), (37, 1), (900, 3)])
@pytest.mark.parametrize("seed", range(len(NORMS)))
def test_batch_norm_in_training_and_evaluation(seed, batch, count, threads):
    threads(count)
    act, norm = ["tanh", "relu", "sigmoid", "elu", None][seed], NORMS[seed]
    spec = random_spec(seed, nodes=90)
    stack, reference = pair(spec, act=act, norm=partial(nn.BatchNorm1d, **norm), bias=seed != 1)
    x = samples(batch, spec)
    for modes in ([True], [False], [False, True]):
        for network in (stack, reference):
            for i, module in enumerate(network.norms):
                module.train(modes[i % len(modes)])
        assert is_one_kernel(copy.deepcopy(stack), x)
        assert_same(stack, reference, x, rtol=1e-5, atol=1e-5)
        with torch.no_grad():
            torch.testing.assert_close(stack(x), reference(x))
        torch.testing.assert_close(stack.state_dict(), reference.state_dict())


def test_batch_norm_is_accurate_beside_a_large_offset():
    stack = kp.HopStack(kp.parse_layered(prior("a>H H>Y")), norm="batch", bias=False)
    stack.hops[0].weight.data.fill_(1)
    reference, x = by_messages(stack).double(), torch.randn(5000, 1) + 1000
    torch.testing.assert_close(stack(x).double(), reference(x.double()), rtol=0, atol=1e-4)


@BOTH
def test_dropout_and_knockout(options):
    results, x = [], samples(35)
    for network in pair(dropout=0.3, **options):
        torch.manual_seed(0)
        out = network(x, knockout=SPEC.hidden_nodes[:2])
        out.sin().sum().backward()
        results.append((out, [parameter.grad for parameter in network.parameters()]))
    torch.testing.assert_close(*results)


@BOTH
def test_batched_repeated_and_checkpointed_gradients(options):
    results, x = [], samples(5).requires_grad_()
    for network in pair(**options):
        wanted = [x, *network.hops.parameters()]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            out = network(x)
        ones = out.new_ones(2, *out.shape)
        gradients = partial(torch.autograd.grad, inputs=wanted, retain_graph=True)
        with torch.autograd.set_detect_anomaly(True):
            first = gradients(out.sum())
        batched = gradients(out, grad_outputs=ones, is_grads_batched=True)
        again = gradients(checkpoint(network, x, use_reentrant=False).sum())
        results.append((first, batched, gradients(out.sum()), again))
    torch.testing.assert_close(*results)


def test_gradients_of_one_low_layer_and_with_frozen_hops():
    results, x = [], samples(20)
    for network in pair(act=nn.PReLU()):
        low = network(x, return_activations=SPEC.layer_nodes[2])[1].sum()
        gradients = torch.autograd.grad(low, list(network.parameters()), materialize_grads=True)
        network.hops.requires_grad_(False)
        results.append((gradients, torch.autograd.grad(network(x).sum(), network.acts[1].weight)))
    torch.testing.assert_close(*results)


class Marked(torch.Tensor):
    pass


def test_an_activation_may_return_a_view_or_a_subclass_but_no_other_shape():
    for act in (lambda z: z.T.contiguous().T.sin(), lambda z: z.sin().as_subclass(Marked)):
        stack, reference = pair(act=torch.sin)
        stack.acts[1].function = act
        x = samples(20)
        found, expected = (
            torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (stack, reference)
        )
        torch.testing.assert_close(found, expected)
    with pytest.raises(kp.Kpnn2Error, match="whole of layer 1"):
        kp.HopStack(SPEC, lambda z: z[:, 1:]).double()(samples(3))


def test_norms_that_the_kernel_cannot_stand_in_for_are_called():
    x = samples(20)
    for change in (
        lambda norm: norm.register_forward_hook(lambda _, __, out: 2 * out),
        lambda norm: prune.l1_unstructured(norm, "weight", 1),
        lambda norm: setattr(norm, "running_var", norm.running_var.repeat(2)[::2]),
    ):
        networks = pair(norm="batch")
        for network in networks:
            change(network.norms[0])
        assert_same(*networks, x)
        assert not is_one_kernel(networks[0], x)
    stack = pair(norm="batch")[0]
    with pytest.raises(ValueError, match="more than 1 value"):
        stack(x[:1])
    stack.norms[0] = nn.BatchNorm1d(1000).double()
    with pytest.raises(RuntimeError, match="running_mean"):
        stack(x)


def test_a_hook_on_the_top_activation_runs():
    stack, seen = pair(act=nn.Softsign())[0], []
    stack.acts[-1].register_forward_hook(lambda *_: seen.append(1))
    stack(samples(2))
    assert seen == [1]
