import numpy as np
import pytest
import torch
from support import assert_same_function, dense_matrix, prior, random_spec, small_spec
from torch import nn
from torch_geometric.nn import MessagePassing

import kpnn2_pyg as kp

KINDS = [kp.PackedLinear, kp.MaskedLinear]


def shuffled_layer(outputs=37, inputs=53, **options):
    pairs = torch.randperm(outputs * inputs)[:200]
    return kp.PackedLinear(pairs % inputs, pairs // inputs, outputs, inputs, **options)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (33,), (2, 0), (3, 2, 17)])
def test_packed_equals_a_dense_product(shape, fuse):
    layer = shuffled_layer()
    layer.fuse = fuse
    x = torch.randn(*shape, 53, requires_grad=True)
    expected = x @ dense_matrix(layer).T + layer.bias
    assert_same_function(layer(x), expected, [x, *layer.parameters()])


def test_packed_is_message_passing_and_hooks_see_its_steps():
    layer, x, seen = shuffled_layer(), torch.randn(4, 53), []
    assert isinstance(layer, MessagePassing)
    layer.register_message_and_aggregate_forward_hook(lambda *_: seen.append("kernel"))
    plain = layer(x)
    layer.register_message_forward_hook(lambda _, __, messages: messages * 2)
    torch.testing.assert_close(layer(x) - layer.bias, 2 * (plain - layer.bias))
    assert seen == ["kernel"]


def test_masked_equals_packed_and_keeps_its_mask():
    hop = random_spec(0).hops[1]
    packed, masked = kp.PackedLinear.from_hop(hop).double(), kp.MaskedLinear(hop.to_mask()).double()
    assert (masked.weight[masked.mask == 0] == 0).all()
    masked.weight.data = dense_matrix(packed).detach() + 5 * (1 - masked.mask)
    masked.bias.data = packed.bias.data
    x = torch.randn(5, hop.in_features, requires_grad=True)
    assert_same_function(masked(x), packed(x), [x])
    assert masked.mask.dtype == torch.float32
    assert "mask" not in masked.state_dict()


@pytest.mark.parametrize("kind", KINDS)
def test_init_is_bounded_by_fan_in_and_spares_the_global_generator(kind):
    spec = kp.parse_adjacency(prior(" ".join(f"g{i}>Y" for i in range(400))))
    state = torch.get_rng_state()
    first, second = (
        kind.from_adjacency(spec, generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first.weight, second.weight)
    assert first.init_bound().max().item() == pytest.approx(0.05)
    assert (first.weight.abs() <= first.init_bound()).all()
    assert first.weight.min() < -0.045 < 0.045 < first.weight.max()
    assert first.bias.count_nonzero() == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("constraint", [None, nn.Softplus()])
def test_signs_hold_while_training_pushes_against_them(kind, constraint):
    edges = prior("a>Y b>Y c>Y", effect=[1, -1, 0])
    hop = kp.parse_layered(edges, sign="effect", widths={"Y": 2}).hops[0]
    layer = kind.from_hop(hop, bias=False, constraint=constraint)
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        acting = layer(torch.eye(3))
        assert (acting[0] >= 0).all() and (acting[1] <= 0).all()
        (acting - torch.tensor([[-1.0], [1.0], [2.0]])).square().sum().backward()
        optimizer.step()
    assert acting[2].tolist() == pytest.approx([2, 2], abs=0.1)


def test_right_inverse_places_the_draw():
    class Scaled(nn.Module):
        def forward(self, weight):
            return weight * 100

        def right_inverse(self, weight):
            return weight / 100

    plain = shuffled_layer()
    torch.manual_seed(0)
    torch.testing.assert_close(shuffled_layer(constraint=Scaled()).effective_weight(), plain.weight)
    Scaled.right_inverse = lambda self, weight: weight.log()
    with pytest.raises(kp.Kpnn2Error, match="not finite"):
        shuffled_layer(constraint=Scaled())


@pytest.mark.parametrize("tie", [True, False])
def test_transpose(tie):
    layer = shuffled_layer(constraint=nn.Tanh()).double()
    back = layer.transpose(tie=tie)
    assert (back.weight is layer.weight) == (back.constraint is layer.constraint) == tie
    x = torch.randn(20, 53, dtype=torch.float64, requires_grad=True)
    expected = (x @ dense_matrix(layer).T + layer.bias) @ dense_matrix(back).T + back.bias
    assert torch.equal(dense_matrix(back), dense_matrix(layer).T)
    assert_same_function(back(layer(x)), expected, [x, layer.weight, back.bias])


@pytest.mark.parametrize(
    "build",
    [
        lambda: kp.PackedLinear([0], [0], 0, 1),
        lambda: kp.PackedLinear([0], [0], True, 1),
        lambda: kp.PackedLinear([0], [0], 10**12, 1),
        lambda: kp.PackedLinear([], [], 1, 1),
        lambda: kp.PackedLinear({0}, [0], 1, 1),
        lambda: kp.PackedLinear([0, True], [0, 0], 1, 2),
        lambda: kp.PackedLinear(np.zeros(1), [0], 1, 1),
        lambda: kp.PackedLinear(torch.zeros(1, 1, dtype=torch.long), [0], 1, 1),
        lambda: kp.PackedLinear([0, 1], [0], 1, 2),
        lambda: kp.PackedLinear([-1], [0], 1, 1),
        lambda: kp.PackedLinear([0], [1], 1, 1),
        lambda: kp.PackedLinear([0, 0], [0, 0], 1, 1),
        lambda: kp.PackedLinear([0], [0], 1, 1, bias=1),
        lambda: kp.PackedLinear([0], [0], 1, 1, identity=1),
        lambda: kp.PackedLinear([0], [0], 1, 1, generator=1),
        lambda: kp.PackedLinear([0], [0], 1, 1, constraint=torch.abs),
        lambda: kp.PackedLinear.from_hop(small_spec()),
        lambda: kp.PackedLinear.from_adjacency(small_spec()),
        lambda: kp.MaskedLinear([[1]]),
        lambda: kp.MaskedLinear(torch.ones(2)),
        lambda: kp.MaskedLinear(torch.zeros(2, 2)),
        lambda: kp.MaskedLinear(torch.tensor([[1, 0.5]])),
        lambda: kp.MaskedLinear(torch.ones(2, 2), constraint=nn.Flatten(0)),
    ],
)
def test_bad_arguments_are_refused(build):
    with pytest.raises(kp.Kpnn2Error):
        build()


@pytest.mark.parametrize(
    "x",
    [np.ones(2), torch.ones(3), torch.tensor(1.0), torch.ones(2).long(), torch.eye(2).to_sparse()],
)
def test_bad_input_is_refused(x):
    spec = small_spec()
    for layer in [kp.HopStack(spec), *(kind.from_hop(spec.hops[0]) for kind in KINDS)]:
        with pytest.raises(kp.Kpnn2Error, match="align_inputs"):
            layer(x)


def test_a_replaced_weight_of_the_wrong_size_never_reaches_the_kernel():
    layer = shuffled_layer()
    layer.bias = nn.Parameter(torch.zeros(3))
    with pytest.raises(RuntimeError, match="shape"):
        layer(torch.ones(53))
