"""A stack's hops as one: whether they may be joined, and their joined wiring and weights."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels.plan import Walk
from kpnn2_pyg.nn.base.overrides import SKIPPED, has_own_steps, overrides
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.prior.layered import LayeredSpec
from kpnn2_pyg.pyg_private import is_every_module_hooked, is_hop_untouched

# Edges per hop from which calling each hop costs little.
_LARGE_HOP = 4096


def are_hops_plain(hops: list[Any], wirings: list[Wiring]) -> bool:
    """Whether the hops' weights may be used without calling the hops."""
    unbiased = hops[0]._parameters.get("bias") is None
    for hop, wiring in zip(hops, wirings, strict=True):
        if type(hop) is not PackedLinear or not is_hop_untouched(hop):
            return False
        parameters = hop._parameters
        if (
            hop.wiring is not wiring
            or not ("weight" in parameters and "bias" in parameters)
            or (parameters["bias"] is None) != unbiased
            or hop.prior_mask is not None
            or (hop.has_had_methods and (overrides(hop, *SKIPPED) or has_own_steps(hop)))
        ):
            return False
        if hop._buffers.get("wiring_key") is not hop._own_key or hop._shown:
            hop.check_wiring()
    return not (overrides(hops[0], *SKIPPED) or is_every_module_hooked())


def joined_parameters(hops: list[Any]) -> tuple[Tensor, Tensor | None]:
    """All effective weights and all biases, without the modules' slow attribute lookup."""
    weights = [
        hop._parameters["weight"] if hop.is_unconstrained() else hop.effective_weight()
        for hop in hops
    ]
    biases = [hop._parameters["bias"] for hop in hops]
    return torch.cat(weights), None if biases[0] is None else torch.cat(biases)


def walk_order(spec: LayeredSpec) -> np.ndarray:
    """The slots of all hops, joined, in the order of a walk: by target and then source."""
    orders = [hop.slots.by_target for hop in spec.hops]
    firsts = accumulate(map(len, orders), initial=0)
    return np.concatenate([order + first for order, first in zip(orders, firsts, strict=False)])


def walk_units(spec: LayeredSpec) -> tuple[np.ndarray, np.ndarray]:
    """The source and target unit of every weight of a walk."""
    registry, slots = spec.registry, [hop.slots for hop in spec.hops]
    if registry.num_units == registry.num_nodes:
        return registry.sources, registry.targets
    return (
        np.concatenate([s.source_axis[s.sources[s.by_target]] for s in slots]),
        np.concatenate([s.target_axis[s.targets[s.by_target]] for s in slots]),
    )


def dense_hop(wirings: list[Wiring]) -> tuple[int, tuple[int, int]] | None:
    """The edges and size of a hop that has most of a large prior's edges."""
    largest = max(wirings, key=lambda wiring: wiring.walk.edges)
    edges, total = largest.walk.edges, sum(wiring.walk.edges for wiring in wirings)
    return (edges, largest.size) if edges >= max(total / 2, _LARGE_HOP * len(wirings)) else None


def whole_walk(spec: LayeredSpec) -> Walk:
    registry, inputs = spec.registry, spec.layer_dims[0]
    sources, targets = walk_units(spec)
    return Walk.build(
        sources,
        targets - inputs,
        inputs,
        registry.num_units - inputs,
        emit=registry.units(registry.outputs) - inputs,
    )
