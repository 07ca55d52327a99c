"""Whatever a user changes in a layer, every path gives the numbers of the definition.

Each seed draws a prior, a model, options, and a hook or override for some of the layers. The
definition here is plain PyTorch, edge by edge, and calls none of the layers' code.
"""

import random
from types import MethodType

import numpy as np
import pytest
import torch
from support import graphs, prior, random_dag
from torch import nn
from torch.nn.utils import parametrize, prune

import kpnn2_pyg as kp

ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": nn.functional.silu,
    "softsign": nn.functional.softsign,
}


def bend(values):
    """A change that is not linear and differs by position, so that any other order shows."""
    return values.sin() * torch.linspace(0.6, 1, values.shape[-1], dtype=values.dtype)


class Bend(nn.Module):
    def forward(self, values):
        return bend(values)


class OwnWeight(kp.PackedLinear):
    def effective_weight(self):
        return bend(super().effective_weight())


class OwnMessage(kp.PackedLinear):
    def message(self, x_j, weight):
        return bend(x_j * weight)


class OwnAggregate(kp.PackedLinear):
    def aggregate(self, inputs, index, bias):
        return bend(super().aggregate(inputs, index, bias))


class OwnUpdate(kp.PackedLinear):
    def update(self, inputs):
        return bend(inputs)


class OwnFusedStep(kp.PackedLinear):
    def message_and_aggregate(self, edge_index, x, weight, bias):
        return super().message_and_aggregate(edge_index, x, bend(weight), bias)


def after(step):
    return lambda layer: getattr(layer, f"register_{step}forward_hook")(lambda *a: bend(a[-1]))


def on_instance(name, method):
    return lambda layer: setattr(layer, name, MethodType(method, layer))


def bent_weight(layer, given):
    return *given[:-1], {**given[-1], "weight": bend(given[-1]["weight"])}


# What each change bends, and a subclass or a function that changes a layer.
CHANGES = [
    ("stored", lambda layer: parametrize.register_parametrization(layer, "weight", Bend())),
    ("pruned", lambda layer: prune.custom_from_mask(layer, "weight", torch.arange(layer.nnz) % 2)),
    ("weight", OwnWeight),
    ("weight", on_instance("effective_weight", lambda s: bend(type(s).effective_weight(s)))),
    ("scaled", OwnFusedStep),
    ("scaled", lambda layer: layer.register_propagate_forward_pre_hook(bent_weight)),
    ("scaled", lambda layer: layer.register_message_and_aggregate_forward_pre_hook(bent_weight)),
    ("input", lambda layer: layer.register_forward_pre_hook(lambda _, given: bend(given[0]))),
    ("message", OwnMessage),
    ("message", on_instance("message", OwnMessage.message)),
    ("message", after("message_")),
    ("sums", OwnAggregate),
    ("sums", OwnUpdate),
    ("sums", after("aggregate_")),
    ("sums", after("message_and_aggregate_")),
    ("sums", after("propagate_")),
    ("sums", after("")),
    (None, lambda layer: setattr(layer, "fuse", False)),
]


def changed(layer, rebuild, change):
    """The layer with a change, which it names in ``bends`` for the definition."""
    bends, how = change
    if isinstance(how, type):
        other = rebuild(how, layer.bias is not None, constraint=layer.constraint).double()
        other.load_state_dict(layer.state_dict())
        layer = other
    layer.bends, layer.raw = bends, [layer.weight]
    if how is not None and not isinstance(how, type):
        how(layer)
    return layer


def defined_sums(layer, x, factors):
    def at(place, values):
        return bend(values) if layer.bends == place else values

    slots, weight = layer.slots, at("stored", layer.raw[0])
    if layer.bends == "pruned":
        weight = weight * (torch.arange(len(weight)) % 2)
    if layer.constraint is not None:
        weight = weight.tanh()
    weight = torch.where(weight * torch.tensor(slots.signs) < 0, -weight, weight)
    weight = at("weight", weight)
    if factors is not None:
        weight = weight * factors[:, slots.edges.tolist()]
    messages = at("message", at("input", x)[:, slots.sources.tolist()] * at("scaled", weight))
    sums = messages @ torch.eye(layer.out_features, dtype=x.dtype)[slots.targets.tolist()]
    return at("sums", sums if layer.bias is None else sums + layer.bias)


def defined_stack(stack, act, x, factors, kept, nudge):
    spec, state, sums = stack.spec, (x * kept[: x.shape[1]] + nudge[:, : x.shape[1]]), []
    for number, layer in enumerate(stack.hops):
        sums.append(defined_sums(layer, state[:, layer.slots.source_axis.tolist()], factors))
        value, units = sums[-1], layer.slots.target_axis.tolist()
        if stack.norms is not None:
            norm = stack.norms[number]
            value = nn.functional.batch_norm(value, None, None, norm.weight, norm.bias, True)
        state = torch.cat([state, act(value) * kept[units] + nudge[:, units]], dim=1)
    outputs = spec.registry.units(spec.registry.outputs)
    return torch.cat(sums, dim=1)[:, (outputs - x.shape[1]).tolist()] * kept[outputs], state


def defined_steady(model, act, x, factors, kept, nudge):
    spec, values = model.spec, torch.zeros_like(nudge)
    for _ in range(model.steps or 60):
        state = values.index_copy(1, torch.tensor(spec.input_index), x) * kept + nudge
        values = act(defined_sums(model.layer, state, factors))
    state = values.index_copy(1, torch.tensor(spec.input_index), x) * kept + nudge
    return state[:, spec.output_index], state


def draw_prior(draw, seed, is_cyclic):
    shape = draw.choice(["sparse", "tiny", "dense"])
    if shape == "dense":
        pairs = [f"g{i}>P{j}" for i in range(14) for j in range(11) if draw.random() < 0.9]
        edges, options = prior(" ".join(pairs + [f"P{j}>Y" for j in range(11)])), {}
    else:
        edges, options = random_dag(seed, *((30, 0.2) if shape == "sparse" else (10, 0.6)))
    edges["effect"] = [draw.choice([-1, 0, 1] if seed % 3 else [0]) for _ in edges.index]
    spec = kp.parse_layered(edges, sign="effect", **options)
    if not is_cyclic:
        return spec
    back = edges[~edges.source.isin(spec.input_nodes)][:3]
    back = back.rename(columns={"source": "target", "target": "source"})
    roles = {"inputs": spec.input_nodes, "outputs": spec.output_nodes}
    edges = edges.merge(back, how="outer")
    return kp.parse_adjacency(edges, sign="effect", widths=options.get("widths"), **roles)


def draw_model(draw, seed, samples):
    """A model, and its activation as a function. Each change comes up under each kind of model."""
    is_cyclic, name = seed % 2 == 1, draw.choice(list(ACTIVATIONS))
    spec, act = draw_prior(draw, seed, is_cyclic), ACTIVATIONS[name]
    options = {"bias": draw.random() < 0.7, "constraint": draw.choice([None, nn.Tanh()])}
    changes = [*CHANGES, *[(None, None)] * (len(CHANGES) // 2)]
    change = changes[seed // 2 % len(changes)]
    if is_cyclic:
        model = kp.SteadyState(spec, name, tol=1e-14, steps=draw.choice([None, None, 3]), **options)
        layer = model.double().layer
        layer.weight.data *= 0.5
        model.layer = changed(layer, lambda k, *a, **o: k.from_adjacency(spec, *a, **o), change)
    else:
        norm = draw.choice([None, None, "batch"]) if samples > 1 else None
        model = kp.HopStack(spec, name, norm=norm, **options).double()
        chosen = draw.randrange(len(spec.hops))
        for i, hop in enumerate(spec.hops):
            model.hops[i] = changed(
                model.hops[i],
                lambda kind, *a, hop=hop, **o: kind.from_hop(hop, *a, **o),
                change if i == chosen else (None, None),
            )
    if draw.random() < 0.75:
        return model, act

    def mixed(values):
        return values - 0.3 * values.mean(dim=-1, keepdim=True)

    for module in model.acts:
        module.register_forward_hook(lambda *given: mixed(given[-1]))
    return model, lambda sums: mixed(act(sums))


def derivatives(run, leaves):
    """The results, with first and second derivatives and the gradient at the activations."""

    def loss():
        out, activations, at, reported_units = run()
        return out.sin().sum() + activations.cos().sum(), out, activations, at, reported_units

    total, out, activations, _, _ = loss()
    first = torch.autograd.grad(total, leaves, materialize_grads=True)
    total, _, _, at, reported_units = loss()
    whole = torch.autograd.grad(total, at)[0][:, reported_units] if activations.numel() else None
    nested = torch.autograd.grad(loss()[0], leaves, create_graph=True, materialize_grads=True)
    penalty = sum(gradient.square().sum() for gradient in nested)
    second = torch.autograd.grad(penalty, leaves, materialize_grads=True)
    return {"values": (out, activations), "first": first, "whole": whole, "second": second}


@pytest.mark.parametrize("seed", range(108))
def test_every_path_equals_the_definition(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    samples = draw.choice([1, 7, 130])
    model, act = draw_model(draw, seed, samples)
    spec, registry = model.spec, model.spec.registry
    x = torch.randn(samples, len(spec.input_nodes), dtype=torch.float64, requires_grad=True)
    leaves, given, factors = [x, *model.parameters()], x, None
    if samples < 100 and draw.random() < 0.3:
        factors = torch.rand(samples, registry.num_edges, dtype=torch.float64, requires_grad=True)
        given, shuffled = graphs(spec, x.detach()), torch.randperm(factors.numel())
        given.edge_index, leaves[0] = given.edge_index[:, shuffled], factors
    knockout = draw.sample(registry.names, draw.choice([0, 0, 2]))
    names = draw.sample(registry.names, draw.choice([0, 3, len(registry.names)]))
    reported_units, closed = (
        registry.units(registry.positions(n)).tolist() for n in (names, knockout)
    )
    kept = torch.tensor(~np.isin(np.arange(registry.num_units), closed))

    def ours():
        if factors is not None:
            given.edge_weight = factors.flatten()[shuffled]
        out, activations = model(given, knockout=knockout or None, return_activations=names)
        return out, activations, activations, slice(None)

    def defined():
        nudge = x.new_zeros(samples, registry.num_units, requires_grad=True)
        run = defined_stack if spec.layout == "layered" else defined_steady
        out, state = run(model, act, x, factors, kept, nudge)
        return out, state[:, reported_units], nudge, reported_units

    expected = derivatives(defined, leaves)
    torch.testing.assert_close(derivatives(ours, leaves), expected, rtol=1e-6, atol=1e-7)
    with torch.no_grad():
        torch.testing.assert_close(ours()[:2], expected["values"])
    if spec.layout == "layered" and model.norms is None and factors is None:
        each = torch.vmap(lambda row: model(row, knockout=knockout))(x)
        torch.testing.assert_close(each, expected["values"][0])
