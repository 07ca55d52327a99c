"""Weights with which the default network computes a teacher's function, in closed form.

Each input's effect flows along its edges, mostly towards the chosen nodes, and leaves through
the head. Every sum is kept so small that tanh is straight there, except at the teacher's bends.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.prediction.predictor import Predictor
from kpnn2_pyg.analysis.prediction.teacher import Teacher
from kpnn2_pyg.analysis.upstream import depths
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.registry import Indices

_STRAIGHTNESS = 10
_POWER_STEPS = 6
_TINY = 1e-12


class _Wires(NamedTuple):
    """Every weight of the network: the registry's units at its ends, and its sign or 0."""

    sources: Indices
    targets: Indices
    signs: Indices


def follow(
    predictor: Predictor, teacher: Teacher, spread: float, random: np.random.Generator
) -> None:
    """Set the weights. ``spread`` is the standard deviation of the teacher's output.

    With one output and no signs, the network then equals the teacher. A unit can carry only one
    direction among several outputs, and a sign can bar an input's effect.
    """
    registry = predictor.spec.registry
    layers: list[Any] = [m for m in predictor.network.modules() if isinstance(m, PackedLinear)]
    parts = [
        (s.source_axis[s.sources], s.target_axis[s.targets], s.signs)
        for s in (layer.slots for layer in layers)
    ]
    wires = _Wires(*map(np.concatenate, zip(*parts, strict=True)))
    owners = registry.owners(np.arange(registry.num_units))[0]
    levels = depths(predictor.spec)[owners]
    is_forward = (levels[wires.sources] >= 0) & (levels[wires.sources] < levels[wires.targets])
    stages = [
        np.flatnonzero(is_forward & (levels[wires.targets] == level))
        for level in range(1, levels.max() + 1)
    ]
    positions = registry.positions(predictor.nodes)
    relevance, bends = np.zeros(registry.num_nodes), np.zeros((registry.num_nodes, 3))
    relevance[positions[list(teacher.relevance)]] = list(teacher.relevance.values())
    for node, bend in teacher.bends.items():
        # The units of a wide node share its sum.
        bends[positions[node]] = np.array(bend[1:]) / registry.widths[positions[node]]
    shares = _shares(wires, stages, relevance[owners]) * is_forward

    # What a unit's value adds to the outputs, and the deviation of that over its own.
    worth = np.zeros((registry.num_units, teacher.weights.shape[1]))
    worth[np.searchsorted(owners, registry.inputs)] = teacher.weights
    deviation, head = np.ones(len(worth)), np.zeros_like(worth)
    weights, biases = np.zeros(len(shares)), np.zeros(len(worth))
    largest = max(spread, float(np.linalg.norm(teacher.weights)), _TINY)
    for stage in filter(len, stages):
        sources, signs = wires.sources[stage], wires.signs[stage]
        units, ends = np.unique(wires.targets[stage], return_inverse=True)
        arriving = shares[stage, None] * worth[sources]
        directions = _directions(arriving * deviation[sources, None], ends, signs, random)
        passed = (arriving * directions[ends]).sum(axis=1)
        passed[passed * signs < 0] = 0
        np.subtract.at(head, sources, passed[:, None] * directions[ends])
        size = np.sqrt(np.bincount(ends, np.square(passed * deviation[sources]))) + _TINY * largest
        centre, width, height = bends[owners[units]].T
        scale = np.where(width > 0, width, _STRAIGHTNESS * np.sqrt(size * largest))
        weights[stage], biases[units] = passed / scale[ends], -centre * directions[:, 0] / scale
        worth[units] = np.where(width > 0, height, scale)[:, None] * directions
        deviation[units] = np.minimum(size / scale, 1)

    sizes = np.cumsum([len(layer.weight) for layer in layers])
    for layer, values in zip(layers, np.split(weights, sizes[:-1]), strict=True):
        layer.weight.detach().copy_(torch.from_numpy(values))
        layer.bias.detach().copy_(torch.from_numpy(biases[layer.slots.target_axis]))
    computed = ~np.isin(owners, registry.inputs)
    predictor.head.weight.detach().copy_(torch.from_numpy((worth + head)[computed].T))
    predictor.head.bias.detach().copy_(torch.from_numpy(teacher.bias))


def _shares(wires: _Wires, stages: list[Indices], relevance: Floats) -> Floats:
    """The share of its source that each weight passes on. The rest of a node goes to the head."""
    count, pull = len(relevance), relevance.copy()
    for stage in reversed(stages):
        np.maximum.at(pull, wires.sources[stage], pull[wires.targets[stage]])
    forward = np.concatenate(stages)
    sources = wires.sources[forward]
    attraction = np.zeros(len(wires.sources))
    attraction[forward] = 1 / np.bincount(sources)[sources] + pull[wires.targets[forward]]
    to_head = relevance + (np.bincount(wires.targets[forward], minlength=count) > 0)
    totals = np.bincount(wires.sources, attraction, count) + to_head
    return attraction / totals[wires.sources].clip(min=_TINY)


def _directions(
    arriving: Floats, ends: Indices, signs: Indices, random: np.random.Generator
) -> Floats:
    """Per unit, the main direction of what arrives, turned to agree with the prior's signs."""
    summing = sparse.csr_array((np.ones(len(ends)), (ends, np.arange(len(ends)))))
    directions = np.ones((summing.shape[0], 1))
    if arriving.shape[1] > 1:
        directions = random.standard_normal((len(directions), arriving.shape[1]))
        for _ in range(_POWER_STEPS):
            directions = summing @ (arriving * (arriving * directions[ends]).sum(axis=1)[:, None])
            directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-300)
    passed = (arriving * directions[ends]).sum(axis=1)
    return directions * np.where(summing @ (signs * passed * np.abs(passed)) < 0, -1, 1)[:, None]
