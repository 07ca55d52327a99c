"""A stack's hops as one: whether they may be joined, and their joined wiring and weights."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels.columns import Permutation
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.thresholds import DENSE_STACK_EDGES_PER_HOP
from kpnn2_pyg.nn.base.overrides import SKIPPED, has_own_steps, overrides
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.prior.layered import LayeredSpec
from kpnn2_pyg.pyg_private import is_every_module_hooked, is_hop_untouched


class JoinedHops:
    """The ``plan`` of all hops of a spec, and the ``sorting`` of their joined weights into it.

    ``dense_hop`` has the edges and size of a hop that has most of a large prior's edges, if any.
    """

    def __init__(self, spec: LayeredSpec, hops: Sequence[PackedLinear]) -> None:
        registry, (inputs, *self.widths) = spec.registry, spec.layer_dims
        self.wirings = [hop.wiring for hop in hops]
        sources, targets = edge_units(spec)
        outputs = registry.units(registry.outputs) - inputs
        self.plan = Plan.build(sources, targets - inputs, inputs, sum(self.widths), outputs)
        orders = [hop.slots.by_target for hop in spec.hops]
        pairs = zip(orders, accumulate(map(len, orders), initial=0), strict=False)
        self.sorting = Permutation.of(np.concatenate([order + first for order, first in pairs]))
        largest = max(self.wirings, key=lambda wiring: wiring.plan.edges)
        least = max(self.plan.edges / 2, DENSE_STACK_EDGES_PER_HOP * len(hops))
        self.dense_hop = (largest.plan.edges, largest.size) if largest.plan.edges >= least else None

    def change_in(self, hops: Sequence[PackedLinear]) -> str | None:
        """Why the hops must be called, or None if their weights may be used without that."""
        unbiased = hops[0]._parameters.get("bias") is None
        for number, (hop, wiring) in enumerate(zip(hops, self.wirings, strict=True)):
            parameters = hop._parameters
            if (
                type(hop) is not PackedLinear
                or hop.wiring is not wiring
                or not is_hop_untouched(hop)
                or not ("weight" in parameters and "bias" in parameters)
                or (parameters["bias"] is None) != unbiased
                or hop.prior_mask is not None
                or (hop.may_be_changed and (overrides(hop, *SKIPPED) or has_own_steps(hop)))
            ):
                return (
                    f"hops[{number}] is hooked, masked, replaced or overridden, or fuse is False."
                )
            if hop._buffers.get("wiring_key") is not hop._own_key or hop._shown:
                hop.check_wiring()
        if overrides(hops[0], *SKIPPED) or is_every_module_hooked():
            return "A method of PackedLinear is replaced, or a hook watches every module."
        return None


def joined_parameters(hops: Sequence[PackedLinear]) -> tuple[Tensor, Tensor | None]:
    """All effective weights and all biases, without the modules' slow attribute lookup."""
    weights: list = [
        hop._parameters["weight"] if hop.is_unconstrained() else hop.effective_weight()
        for hop in hops
    ]
    biases: list = [hop._parameters["bias"] for hop in hops]
    return torch.cat(weights), None if biases[0] is None else torch.cat(biases)


def edge_units(spec: LayeredSpec) -> tuple[np.ndarray, np.ndarray]:
    """The source and target unit of every weight, in the order of the plan."""
    registry, slots = spec.registry, [hop.slots for hop in spec.hops]
    if registry.num_units == registry.num_nodes:
        return registry.sources, registry.targets
    return (
        np.concatenate([s.source_axis[s.sources[s.by_target]] for s in slots]),
        np.concatenate([s.target_axis[s.targets[s.by_target]] for s in slots]),
    )
