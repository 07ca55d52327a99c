"""What a user overrides, edits or asks of autograd takes effect, or is refused."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from support import cyclic_spec, graphs, narrow_spec, prior, random_spec, small_spec
from torch import nn

import kpnn2_pyg as kp

SIGNED = prior("a>Y b>Y c>Y c>Z", effect=[1, -1, 0, 1])


@pytest.mark.parametrize("size", [3, 200])
def test_a_masked_layer_uses_an_overridden_effective_weight(size):
    class Shifted(kp.MaskedLinear):
        def effective_weight(self):
            return super().effective_weight() + 1

    layer, x = Shifted(torch.eye(size), bias=False), torch.randn(2, size)
    torch.testing.assert_close(layer(x), x @ layer.effective_weight().T)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, mask: layer.mask.copy_(mask),
        lambda layer, mask: setattr(layer, "mask", mask),
        lambda layer, mask: layer.mask.data.copy_(mask),
        lambda layer, mask: setattr(layer.mask, "data", mask),
        lambda layer, mask: layer.mask.numpy().__setitem__(..., mask.numpy()),
    ],
)
@pytest.mark.parametrize("scale", [1, 0.5])
def test_a_changed_mask_takes_effect(change, scale):
    layer, x = kp.MaskedLinear(torch.eye(200), bias=False), torch.randn(2, 200)
    nn.init.normal_(layer.weight)
    layer(x)
    change(layer, mask := scale * torch.eye(200).roll(1, 0))
    torch.testing.assert_close(layer(x), x @ (layer.weight * mask).T)


def run_stacked(models, *arguments):
    base = copy.deepcopy(models[0]).to("meta")
    state = torch.func.stack_module_state(models)
    return torch.vmap(lambda *own: torch.func.functional_call(base, own, arguments))(*state)


@pytest.mark.parametrize(
    "models",
    [
        lambda: [kp.MaskedLinear(mask) for mask in (torch.eye(2), 1 - torch.eye(2))],
        lambda: [kp.PackedLinear([1, 0], [0, 1], 2, 2) for _ in range(2)],
        lambda: [kp.HopStack(small_spec()) for _ in range(2)],
    ],
)
def test_stacked_states_run_as_their_models(models):
    models, x = models(), torch.randn(3, 2)
    torch.testing.assert_close(run_stacked(models, x), torch.stack([m(x) for m in models]))


@pytest.mark.parametrize(
    "build",
    [
        lambda spec: kp.HopStack(spec),
        lambda spec: kp.PackedLinear.from_hop(spec.hops[0]),
        lambda spec: kp.MaskedLinear.from_hop(spec.hops[0]),
    ],
)
def test_the_state_of_a_layer_with_other_signs_is_refused(build):
    models = [build(kp.parse_layered(SIGNED, sign=sign)) for sign in (None, "effect")]
    state = dict(models[1].named_parameters()), dict(models[1].named_buffers())
    with pytest.raises(kp.Kpnn2Error, match="other edges or signs"):
        run_stacked(models, torch.ones(1, 3))
    with pytest.raises(kp.Kpnn2Error, match="other edges or signs"):
        torch.func.functional_call(models[0], state, torch.ones(1, 3))


def test_the_state_of_a_layer_with_other_indices_is_refused():
    with pytest.raises(kp.Kpnn2Error, match="other edges"):
        run_stacked([kp.PackedLinear(s, [0, 1], 2, 2) for s in ([0, 1], [1, 0])], torch.ones(2))


def test_an_edit_of_the_indices_is_refused():
    stack, x = kp.HopStack(small_spec()), torch.ones(2)
    before = stack(x)
    stack.hops[0].source_index.data[0] = 1
    with pytest.raises(kp.Kpnn2Error, match="`source_index` was changed"):
        stack(x)
    assert stack.hops[0].source_index[0] == 0 and torch.equal(stack(x), before)


@pytest.mark.parametrize(
    "build",
    [
        lambda hop: kp.MaskedLinear(hop.to_mask().double()),
        lambda hop: kp.MaskedLinear(hop.to_mask().T),
        lambda hop: kp.PackedLinear(list(hop.source_index), list(hop.target_index), 2, 3),
        lambda hop: kp.PackedLinear(torch.tensor(hop.target_index), hop.source_index, 3, 2),
    ],
)
def test_a_copy_never_loses_signs_silently(build):
    signed, free = (kp.parse_layered(SIGNED, sign=sign).hops[0] for sign in ("effect", None))
    with pytest.raises(kp.Kpnn2Error, match="prior with signs"):
        build(signed)
    build(free)


def test_a_method_replaced_on_the_class_acts(monkeypatch):
    stack, x = kp.HopStack(small_spec(), None, bias=False), torch.randn(3, 2)
    monkeypatch.setattr(kp.PackedLinear, "message", lambda self, x_j, weight: 0 * x_j)
    assert not stack(x).any()


def test_an_overridden_message_acts_when_compiled_and_in_graph_form():
    class Squared(kp.HopConv):
        def message(self, x_j, weight):
            return (x_j * weight).square()

    layer = Squared(kp.parse_layered(prior("a>Y b>Y")).hops[0], bias=False)
    torch.compiler.reset()
    for run in (layer, torch.compile(layer, backend="eager", fullgraph=True)):
        torch.testing.assert_close(run(torch.ones(3, 1))[-1, 0], layer.weight.square().sum())


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_an_overridden_message_of_attention_gets_the_slots_in_order(chunk_size):
    class Gated(kp.PackedMultiheadAttention):
        def message(self, value_j, alpha):
            return value_j * (alpha * (torch.arange(len(alpha)) == 1).view(-1, 1, 1))[..., None]

    spec = kp.parse_adjacency(prior("a>Y a>Z b>X b>Y"))
    layer, x = Gated.from_adjacency(spec, 4, 2, chunk_size=chunk_size), torch.randn(5, 4)
    assert [spec.nodes[i] for i in layer(x, x, x)[0].any(dim=1).nonzero()] == ["Z"]


def test_an_overridden_message_of_san_acts():
    class Silent(kp.SANConv):
        def message(self, x_j, alpha, factor):
            return 0 * x_j

    data = kp.lift([("a", "b", "c")]).to_data(1, torch.randn(3, 2))
    assert not Silent(2, 4, harmonic_steps=None)(data).any()


def test_edge_weights_scale_messages_wherever_a_batch_goes():
    spec = narrow_spec(0)
    batch = graphs(spec, torch.randn(3, len(spec.input_nodes)))
    halved = copy.copy(batch)
    halved.edge_weight = torch.full((batch.num_edges,), 0.5)
    conv, stack = kp.HopConv(spec.hops[0]), kp.HopStack(spec)
    options = {"method": "activation_x_gradient", "target": 0}

    def results(given):
        scores = [kp.node_attributions(m, given, **options) for m in (stack, nn.Sequential(stack))]
        return conv(given), stack(given), [s.values for s in scores]

    found = results(halved)
    for layer in (conv, *stack.hops):
        layer.weight.data *= 0.5
    torch.testing.assert_close(found, results(batch))
    halved.edge_weight = halved.edge_weight[1:]
    with pytest.raises(kp.AlignmentError, match="one value for each"):
        stack(halved)


def test_an_edge_weight_of_zero_deletes_an_edge_from_attention():
    spec = kp.parse_adjacency(prior("a>Y b>Y"))
    layer, data = (
        kp.PackedMultiheadAttention.from_adjacency(spec, 2, 1),
        graphs(spec, torch.randn(1, 2, 2)),
    )
    data.edge_weight = torch.tensor([0.0, 1.0])
    assert layer(data, need_weights=True)[1].tolist() == [[0, 1]]


def chain_and_gradient(**options):
    """A chain without activations, and the gradient of Y + H + K at (H, K)."""
    stack = kp.HopStack(kp.parse_layered(prior("a>H H>K K>Y")), None, **options)
    _, second, third = (hop.weight.item() for hop in stack.hops)
    return stack, torch.tensor([[1 + second * (1 + third), 1 + third]] * 4)


@pytest.mark.parametrize("options", [{}, {"norm": lambda _: nn.Identity()}])
@pytest.mark.parametrize("way", ["grad", "retain", "hook", "inputs"])
def test_the_gradient_at_returned_activations_is_whole(options, way):
    stack, expected = chain_and_gradient(**options)
    out, hidden = stack(torch.randn(4, 1), return_activations=["H", "K"])
    loss, seen = out.sum() + hidden.sum(), []
    if way == "grad":
        seen = torch.autograd.grad(loss, [hidden, *stack.parameters()])
    elif way == "hook":
        hidden.register_hook(seen.append)
        torch.autograd.grad(loss, stack.hops[0].weight)
    else:
        if way == "retain":
            hidden.retain_grad()
        torch.autograd.backward(loss, inputs=[hidden] if way == "inputs" else None)
        seen = [hidden.grad]
    torch.testing.assert_close(seen[0], expected)


def test_a_hook_cannot_half_change_the_gradient_at_returned_activations():
    _, hidden = chain_and_gradient()[0](torch.randn(4, 1), return_activations=["H"])
    hidden.register_hook(torch.neg)
    with pytest.raises(kp.Kpnn2Error, match="cannot change"):
        hidden.sum().backward()


def test_returned_activations_are_otherwise_ordinary():
    stack = kp.HopStack(spec := random_spec(0))
    hidden = stack(torch.randn(4, len(spec.input_nodes)), return_activations=True)[1]
    assert type(hidden + 1) is type(hidden.detach()) is torch.Tensor
    assert repr(hidden).startswith("tensor(") and f"{hidden.sum():.1f}"
    torch.save(hidden, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file), hidden)
    assert torch.equal(pickle.loads(pickle.dumps(hidden)), hidden)
    head = nn.Linear(hidden.shape[1], 1)
    sparse = kp.PackedLinear([0, 5], [0, 0], 1, hidden.shape[1])
    torch.testing.assert_close(sparse(hidden), sparse(hidden.clone()))
    hidden.retain_grad()
    head(hidden.relu_()).sum().backward()
    alive = weakref.ref(hidden)
    del hidden
    assert alive() is None


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler reads it.
def test_returned_activations_and_the_compiler():
    (stack, expected), x = chain_and_gradient(), torch.randn(4, 1)
    torch.compiler.reset()
    head = torch.compile(lambda h: h.sum(), backend="aot_eager", fullgraph=True)
    out, hidden = stack(x, return_activations=["H", "K"])
    torch.testing.assert_close(torch.autograd.grad(out.sum() + head(hidden), hidden)[0], expected)
    compiled = torch.compile(stack, backend="aot_eager", fullgraph=True)
    out, hidden = compiled(x, return_activations=["H", "K"])
    with pytest.raises(kp.Kpnn2Error, match="uncompiled"):
        torch.autograd.grad(out.sum() + hidden.sum(), hidden)
    hidden.sum().backward()


def test_second_derivatives_of_a_steady_state_that_is_applied_twice():
    spec = kp.parse_adjacency(prior("L>A A>B B>A"), outputs=["B"])
    models = [kp.SteadyState(spec, nn.PReLU(), tol=1e-14, steps=s).double() for s in (None, 80)]
    models[1].layer, models[1].acts = models[0].layer, nn.ModuleList([models[0].acts[0]] * 80)
    x, results = torch.randn(5, 1, dtype=torch.float64, requires_grad=True), []
    for model in models:
        leaves = [x, *model.parameters()]
        first = torch.autograd.grad(model(model(x)).sin().sum(), leaves, create_graph=True)
        results.append([first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)])
    torch.testing.assert_close(*results)


def test_loop_gain_follows_a_hook_on_the_layer():
    model, x = kp.SteadyState(cyclic_spec(), None, bias=False).double(), torch.randn(3, 2)
    plain = model.loop_gain(x)
    model.layer.register_forward_hook(lambda *given: given[-1] / 2)
    halved = model.loop_gain(x)
    torch.testing.assert_close(halved, plain / 2)
    gradients = [torch.autograd.grad(g.sum(), model.layer.weight)[0] for g in (halved, plain / 2)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize("act", [nn.BatchNorm1d(9), nn.LazyBatchNorm1d()], ids=["buffers", "lazy"])
def test_a_steady_state_in_half_precision_takes_any_activation(act, steps):
    half, x = kp.SteadyState(cyclic_spec(), act, steps=steps).half().eval(), torch.randn(6, 2)
    out = half(x).float()
    torch.testing.assert_close(out, copy.deepcopy(half).float()(x), atol=0.02, rtol=0.02)
    assert torch.autograd.grad(out.sum(), half.acts[-1].weight)[0].any()
    if steps:
        half.train()(x)
        assert half.acts[0].running_mean.any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", ["packed", "masked"])
@pytest.mark.parametrize(("size", "share"), [(4, 0.5), (40, 0.8), (200, 0.05)])
def test_nothing_travels_along_an_absent_edge(kind, size, share, value):
    mask = torch.rand(size, size) < share
    mask[0, :2], mask[:2, 0] = torch.tensor([True, False]), torch.tensor([True, False])
    targets, sources = mask.nonzero().T
    packed = kp.PackedLinear(sources, targets, size, size)
    layer = packed if kind == "packed" else kp.MaskedLinear(mask)
    x, given = torch.randn(130, size, requires_grad=True), torch.ones(130, size)
    given[0, 0] = value
    assert torch.equal(~layer(given)[0].isfinite(), mask[:, 0])
    for nested in (False, True):
        (gradient,) = torch.autograd.grad(layer(x), x, given, create_graph=nested)
        assert torch.equal(~gradient[0].isfinite(), mask[0]) and gradient[1:].isfinite().all()
    layer(x).backward(given)
    assert (~layer.weight.grad.isfinite()).sum() == mask[0].sum()


@pytest.mark.parametrize("kind", [kp.PackedLinear, kp.MaskedLinear])
@pytest.mark.parametrize("constraint", [nn.ReLU(), nn.Hardtanh(-2, 0), nn.Hardtanh(0.5, 1)])
def test_no_weight_starts_where_its_constraint_is_flat(kind, constraint):
    edges = prior(" ".join(f"g{i}>Y" for i in range(99)), effect=[1, -1, 0] * 33)
    layer = kind.from_hop(kp.parse_layered(edges, sign="effect").hops[0], constraint=constraint)
    layer(torch.ones(99)).backward()
    assert layer.weight.grad.all()
