from functools import partial

import pytest
import torch
from support import (
    assert_same_function,
    dense_matrix,
    dense_reference,
    prior,
    random_dag,
    random_spec,
    small_spec,
)
from torch import nn

import kpnn2_pyg as kp


class InPlace(nn.Module):
    def forward(self, x):
        return x.tanh_()


ACTIVATIONS = [
    ("tanh", torch.tanh),
    ("relu", torch.relu),
    ("sigmoid", torch.sigmoid),
    (nn.LeakyReLU(0.3), lambda z: nn.functional.leaky_relu(z, 0.3)),
    (nn.ELU(0.7), lambda z: nn.functional.elu(z, 0.7)),
    (None, lambda z: z),
    ("GELU", nn.functional.gelu),
    (nn.GELU("tanh"), partial(nn.functional.gelu, approximate="tanh")),
    ("mish", nn.functional.mish),
    ("softsign", nn.functional.softsign),
    (nn.SiLU(inplace=True), nn.functional.silu),
    (torch.sin, torch.sin),
    (torch.relu_, torch.relu),
    (nn.Sequential(nn.ReLU(inplace=True)), torch.relu),
    (InPlace(), torch.tanh),
]


def unfuse(stack):
    stack.hops[0].register_forward_hook(lambda *_: None)
    return stack


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("seed", range(len(ACTIVATIONS)))
def test_stack_equals_the_dense_reference(seed, fused):
    act, function = ACTIVATIONS[seed]
    edges, options = random_dag(seed)
    edges["effect"] = torch.randint(-1, 2, (len(edges),)).numpy()
    spec = kp.parse_layered(edges, sign="effect", outputs=edges.target.unique()[:6], **options)
    stack = kp.HopStack(spec, act, bias=seed % 3 > 0).double()
    x = torch.randn(35, len(spec.input_nodes), dtype=torch.float64, requires_grad=True)
    silenced = [spec.input_nodes[0], spec.hidden_nodes[0]]
    if not fused:
        unfuse(stack)
    for knockout in (None, silenced):
        found = stack(x, knockout=knockout, return_activations=True)
        expected = dense_reference(stack, x, function, knockout or ())
        assert_same_function(found, expected, [x, *stack.parameters()], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("seed", range(9))
def test_the_kernels_for_one_sample(seed, monkeypatch):
    monkeypatch.setattr("kpnn2_pyg.kernels.thresholds.SINGLE_FROM_EDGES", 1)
    act, function = ACTIVATIONS[seed]
    spec = random_spec(seed, nodes=100, density=(0.1, 0.5, 0.9)[seed // 3])
    stack = kp.HopStack(spec, act, bias=seed % 3 > 0).double()
    columns = torch.randn(len(spec.input_nodes), 2, dtype=torch.float64)
    for knockout in ([], spec.hidden_nodes[::5]):
        x = columns.requires_grad_(bool(knockout)).T[:1]
        found = stack(x, knockout=knockout, return_activations=True)
        expected = dense_reference(stack, x, function, knockout)
        assert_same_function(found, expected, [x] * bool(knockout) + list(stack.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("share", [0.3, 0.55, 0.95])
def test_one_sample_through_a_crowded_hop(share, dtype):
    targets, sources = (torch.rand(100, 300) < share).nonzero().T
    layer = kp.PackedLinear(sources, targets, 100, 300).to(dtype)
    x = torch.randn(1, 300, dtype=dtype, requires_grad=True)
    expected = x @ dense_matrix(layer).T + layer.bias
    assert_same_function(layer(x), expected, [x, *layer.parameters()])
    x.data[0, 7] = torch.nan
    assert layer(x)[0].isnan().nonzero().flatten().equal(targets[sources == 7])


def test_a_plain_stack_is_one_autograd_node_until_someone_hooks_in():
    stack, x = kp.HopStack(random_spec(0)), torch.randn(3, len(random_spec(0).input_nodes))
    assert stack(x).grad_fn.plan.deep
    seen = []
    for module in (stack.hops[1], stack.acts[1]):
        with module.register_forward_hook(lambda module, *_: seen.append(module)):
            stack(x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        stack(x)
    assert seen[:3] == [stack.hops[1], stack.acts[1], stack.hops[0]]


def test_replaced_parts_are_used():
    spec = small_spec()
    stack, x = kp.HopStack(spec), torch.randn(4, 2)
    stack.hops[0] = kp.PackedLinear.from_hop(spec.hops[0], bias=False)
    torch.testing.assert_close(stack(x), dense_reference(stack, x)[0])
    stack = kp.HopStack(spec)
    stack.acts[0] = nn.Sigmoid()
    torch.testing.assert_close(stack(x), dense_reference(stack, x, torch.sigmoid)[0])


def test_activations_come_in_the_order_asked_for():
    spec = small_spec(widths={"H": 2})
    stack, x = kp.HopStack(spec), torch.randn(2, 3, 2, requires_grad=True)
    _, some = stack(x, return_activations=["Y", "H", "z", "Y"])
    assert_same_function(some, dense_reference(stack, x)[1][..., [5, 2, 3, 1, 5]], [x])
    with pytest.raises(kp.PriorError, match="'nobody'"):
        stack(x, knockout={"nobody"})
    with pytest.raises(kp.Kpnn2Error, match="list of names"):
        stack(x, knockout="H")


@pytest.mark.parametrize("fused", [True, False])
def test_a_knockout_stops_even_nan_and_zeroes_an_output(fused):
    stack = kp.HopStack(kp.parse_layered(prior("a>H H>Y b>Y b>Z")))
    stack = stack if fused else unfuse(stack)
    x = torch.tensor([[torch.nan, 1.0]])
    assert stack(x, knockout=["a"]).isfinite().all()
    assert stack(x, knockout=["H"]).isfinite().all()
    assert (stack(x, knockout=["a", "Z"]) == 0).tolist() == [[False, True]]


def test_dropout_is_seeded_unbiased_and_the_same_fused_or_not():
    spec = random_spec(2)
    stack = kp.HopStack(spec, dropout=0.3)
    x = torch.randn(1, len(spec.input_nodes)).expand(4000, -1)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(stack(x, return_activations=spec.layer_nodes[1]))
        unfuse(stack)
    assert_same_function(*results, list(stack.parameters()), rtol=1e-3, atol=1e-3)
    dropped = results[0][1]
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert not torch.equal(stack(x), results[0][0])
    _, kept = stack.eval()(x[0], return_activations=spec.layer_nodes[1])
    torch.testing.assert_close(dropped.mean(0), kept, rtol=0.05, atol=0)


def test_batch_norm_sits_before_the_activation_and_after_the_read_out():
    stack = kp.HopStack(kp.parse_layered(prior("a>H H>Y")), "relu", norm="batch")
    x = torch.randn(50, 1)
    hidden = nn.functional.batch_norm(stack.hops[0](x), None, None, training=True).relu()
    torch.testing.assert_close(stack(x), stack.hops[1](hidden))


def test_each_hop_has_its_own_activation_and_constraint():
    stack = kp.HopStack(small_spec(), nn.PReLU(), constraint=nn.Softplus())
    assert stack.acts[0] is not stack.acts[1]
    assert stack.hops[0].constraint is not stack.hops[1].constraint
    x = torch.randn(3, 2)
    expected = dense_reference(stack, x, stack.acts[0])[0]
    torch.testing.assert_close(stack(x), expected)
    stack.reset_parameters()
    assert not torch.allclose(stack(x), expected)


@pytest.mark.parametrize(
    "options",
    [{"act": "tanhh"}, {"act": 3}, {"dropout": 1.5}, {"norm": "layer"}, {"constraint": nn.ReLU}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(kp.Kpnn2Error, match=next(iter(options))):
        kp.HopStack(small_spec(), **options)


def test_the_weight_table_names_the_weights_that_act():
    edges = prior("b>Y a>Y", effect=[-1, 1])
    spec = kp.parse_layered(edges, sign="effect", widths={"Y": 2})
    stack = kp.HopStack(spec, bias=False)
    stack.hops[0].weight.data = torch.tensor([1.0, -3.0, 2.0, -4.0])
    table = kp.weight_table(nn.Sequential(stack))
    assert set(table.module) == {"0.hops.0"}
    for row in table.itertuples():
        x = torch.tensor([float(name == row.source) for name in spec.input_nodes])
        assert stack(x)[row.target_unit] == row.weight
    assert table.weight.tolist() == [1, 3, -2, -4]
    with pytest.raises(kp.Kpnn2Error, match="no layer"):
        kp.weight_table(nn.Linear(1, 1))


@pytest.mark.parametrize("spec", [small_spec(), random_spec(2)])
def test_norms_activations_and_hooks_may_work_in_place(spec):
    x, results = torch.randn(6, len(spec.input_nodes)), []
    for inplace in (False, True):
        torch.manual_seed(0)
        steps = nn.Dropout(0.5, inplace), nn.Tanh()
        normed = kp.HopStack(spec, nn.ReLU(inplace), norm=lambda _, s=steps: nn.Sequential(*s))
        hooked, double = kp.HopStack(spec), torch.Tensor.mul_ if inplace else torch.mul
        for act in hooked.acts:
            act.register_forward_pre_hook(lambda _, given, double=double: double(given[0], 2))
        for stack in (normed, hooked):
            out = stack(x)
            results.append([out, torch.autograd.grad(out.sum(), stack.hops[0].weight)])
    torch.testing.assert_close(results[:2], results[2:])
