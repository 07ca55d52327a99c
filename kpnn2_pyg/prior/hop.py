"""A hop, all edges entering one layer, and a skip, an edge that spans several."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kpnn2_pyg.prior.slots import Slots, Wired
from kpnn2_pyg.prior.topology import distinct
from kpnn2_pyg.registry import Indices, NameRegistry

if TYPE_CHECKING:
    from torch import Tensor

    from kpnn2_pyg.prior.spec import Spec


@dataclass(frozen=True)
class Skip:
    """An edge spanning two or more layers. ``*_in_layer`` is the node's first unit there."""

    source: str
    target: str
    source_layer: int
    target_layer: int
    source_in_layer: int
    target_in_layer: int


class Route(NamedTuple):
    """Which ``columns`` a hop takes from a layer of ``width`` units; None for all."""

    layer: int
    width: int
    columns: "Tensor | None"

    @property
    def size(self) -> int:
        return self.width if self.columns is None else len(self.columns)


def routes_to(units: Indices, layer_offsets: Indices) -> tuple[Route, ...]:
    """The routes whose columns, joined, are these units of the registry."""
    import torch

    layers = layer_offsets.searchsorted(units, side="right") - 1
    ends = ((layers[1:] != layers[:-1]).nonzero()[0] + 1).tolist()
    routes = []
    for start, end in pairwise([0, *ends, len(units)]):
        layer = int(layers[start])
        first, last = layer_offsets[layer : layer + 2].tolist()
        columns, chosen = units[start:end] - first, None
        if len(columns) != last - first or (columns[1:] <= columns[:-1]).any():
            with torch.inference_mode(False):
                chosen = torch.from_numpy(columns)
        routes.append(Route(layer, last - first, chosen))
    return tuple(routes)


class Hop(Wired):
    """All edges entering one layer, skip edges included.

    Its source axis holds, layer by layer, the nodes it reads from earlier layers and then, if it
    reads the layer directly beneath, the whole of that layer.

    Attributes
    ----------
    target_layer, target_dim : int
        The layer it feeds, and the units in that layer (also ``out_features``).
    source_layers, source_dims, column_offsets : tuple of int
        The layers it reads, the columns that each has on the source axis, and the first of those.
    in_features : int
        The length of the source axis.
    """

    target_layer: int
    target_dim: int
    source_layers: tuple[int, ...]
    source_dims: tuple[int, ...]
    column_offsets: tuple[int, ...]
    in_features: int
    out_features: int
    routes: tuple[Route, ...]

    def __init__(self, spec: "Spec", target_layer: int, layer_offsets: Indices) -> None:
        registry = spec.registry
        targets = registry.layer_positions(target_layer)
        edges = slice(*registry.targets.searchsorted([targets[0], targets[-1] + 1]))
        read = distinct(registry.sources[edges])
        beneath = registry.layer_positions(target_layer - 1)
        if read[-1] >= beneath[0]:
            read = np.concatenate([read[read < beneath[0]], beneath])
        source_axis, target_axis = registry.units(read), registry.units(targets)
        routes = routes_to(source_axis, layer_offsets)
        sizes = [route.size for route in routes]
        self._freeze(
            target_layer=target_layer,
            target_dim=len(target_axis),
            source_layers=tuple(route.layer for route in routes),
            source_dims=tuple(sizes),
            column_offsets=tuple(accumulate(sizes[:-1], initial=0)),
            in_features=len(source_axis),
            out_features=len(target_axis),
            routes=routes,
            slots=Slots.of_edges(spec, edges, source_axis, target_axis),
        )

    @property
    def registry(self) -> NameRegistry:
        return self.slots.spec.registry

    @cached_property
    def source_nodes(self) -> tuple[str, ...]:
        """The names on the source axis, once per node."""
        nodes = np.unique(self.registry.owners(self.slots.source_axis)[0])
        return tuple(self.registry.names_at(nodes))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Hop)
            and self.registry is other.registry
            and self.target_layer == other.target_layer
        )

    def __hash__(self) -> int:
        return hash((self.registry.fingerprint, self.target_layer))

    def __repr__(self) -> str:
        return (
            f"Hop(target_layer={self.target_layer}, source_layers={self.source_layers}, "
            f"in_features={self.in_features}, out_features={self.out_features})"
        )
