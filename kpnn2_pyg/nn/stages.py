"""A stack's sums, a layer at a time, for steps between hops that no kernel has.

A hop pulls from all earlier layers, so a wide layer is copied for every hop that reads it. A stage
instead pushes one layer, once, into the sums of all the layers that it feeds.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.wiring import Wiring

# Stages are not used if long skip edges would make them carry this many times the network's size.
_MOST_CARRIED = 4


class Stages(NamedTuple):
    """``wirings[i]`` leads from layer ``i`` to the next layers, as far as any so far reaches.

    ``order`` sorts the hops' weights, their biases and one zero into each stage's weights and
    biases, which have the ``sizes``. A bias enters with the first stage that reaches its unit.
    """

    wirings: list[Wiring]
    order: Tensor
    sizes: list[int]

    @classmethod
    @torch.inference_mode(False)
    def build(cls, sources: np.ndarray, targets: np.ndarray, dims: list[int]) -> "Stages | None":
        """From the source and target unit of every weight, and the units per layer."""
        bounds, edges = np.cumsum([0, *dims]), len(sources)
        layers = np.searchsorted(bounds, sources, side="right") - 1
        by_layer = np.argsort(layers, kind="stable")
        groups = np.split(by_layer, np.searchsorted(layers[by_layer], np.arange(1, len(dims) - 1)))
        if not all(map(len, groups)):
            return None
        farthest = np.maximum.accumulate([targets[group[-1]] for group in groups])
        ends = bounds[np.searchsorted(bounds, farthest, side="right")]
        if (ends - bounds[1:-1]).sum() > _MOST_CARRIED * (bounds[-1] + edges):
            return None
        wirings, pieces, biased = [], [], bounds[1]
        for layer, (group, end) in enumerate(zip(groups, ends, strict=True)):
            first = bounds[layer + 1]
            size = dims[layer], int(end - first)
            wirings.append(
                Wiring(sources[group] - bounds[layer], targets[group] - first, size, None)
            )
            units = np.arange(first, end)
            pieces += [group, edges - bounds[1] + np.where(units < biased, bounds[-1], units)]
            biased = end
        return cls(wirings, torch.from_numpy(np.concatenate(pieces)), list(map(len, pieces)))


class Pusher:
    """One pass through the stages: from each layer's values, the next one's sums."""

    def __init__(
        self, stages: Stages, weight: Tensor, bias: Tensor | None, dims: list[int]
    ) -> None:
        rest = weight.new_zeros(1 if bias is not None else sum(dims[1:]) + 1)
        joined = torch.cat([weight, rest] if bias is None else [weight, bias, rest])
        ordered = joined.index_select(0, resident(stages.order, weight.device))
        self.parameters = ordered.split_with_sizes(stages.sizes)
        self.wirings, self.dims = stages.wirings, dims
        self.pending: Tensor | None = None

    def __call__(self, layer: int, values: dict[int, Tensor]) -> Tensor:
        weight, bias = self.parameters[2 * layer : 2 * layer + 2]
        sums, pending = self.wirings[layer].apply(values[layer], weight, bias), self.pending
        width, own = sums.shape[1], self.dims[layer + 1]
        if pending is not None:
            lacking = width - pending.shape[1]
            sums = sums + (nn.functional.pad(pending, (0, lacking)) if lacking else pending)
        self.pending = None
        if own < width:
            sums, self.pending = sums.split_with_sizes([own, width - own], dim=1)
        return sums.contiguous()
