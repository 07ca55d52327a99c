"""A hop, all edges entering one layer, and a skip, an edge that spans several."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.prior.edgelist.topology import distinct
from kpnn2_pyg.prior.pickling import restore_hop
from kpnn2_pyg.prior.slots import Slots, Wired
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices, NameRegistry

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Skip:
    """An edge that spans two or more layers, from ``spec.skips``.

    Attributes
    ----------
    source, target : str
        The names of its ends.
    source_layer, target_layer : int
        Their layers.
    source_in_layer, target_in_layer : int
        The first unit of each within its layer.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H", "b"], "target": ["H", "H", "Y", "Y"]})
    >>> [(skip.source, skip.target) for skip in kp.parse_layered(edges).skips]
    [('b', 'Y')]
    """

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

    layers = layer_offsets.searchsorted(units, side="right")
    ends = [end + 1 for end in (layers[1:] != layers[:-1]).nonzero()[0].tolist()]
    routes = []
    for start, end in pairwise([0, *ends, len(units)]):
        layer = layers.item(start) - 1
        first, last = layer_offsets.item(layer), layer_offsets.item(layer + 1)
        part, chosen = units[start:end], None
        if len(part) != last - first or np.count_nonzero(part[1:] <= part[:-1]):
            with torch.inference_mode(False):
                chosen = torch.from_numpy(part - first)
        routes.append(Route(layer, last - first, chosen))
    return tuple(routes)


class Hop(Wired):
    """All edges entering one layer, skip edges included.

    Its source axis holds, layer by layer, the nodes it reads from earlier layers and then, if it
    reads the layer directly beneath, the whole of that layer.

    Parameters
    ----------
    spec, target_layer, layer_offsets
        The prior, the layer to feed, and the first unit of each layer. Take a hop from
        ``spec.hops``, which gives these.

    Attributes
    ----------
    target_layer, target_dim : int
        The layer it feeds, and the units in that layer (also ``out_features``).
    source_layers, source_dims : tuple of int
        The layers it reads, and the number of columns that each has on the source axis.
    in_features : int
        The length of the source axis.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H", "b"], "target": ["H", "H", "Y", "Y"]})
    >>> hop = kp.parse_layered(edges).hops[1]
    >>> hop.source_nodes, hop.out_features
    (('b', 'H'), 1)
    """

    target_layer: int
    target_dim: int
    source_layers: tuple[int, ...]
    source_dims: tuple[int, ...]
    in_features: int
    out_features: int
    routes: tuple[Route, ...]

    def __init__(self, spec: Spec, target_layer: int, layer_offsets: Indices) -> None:
        registry = spec.registry
        # The first node of the layer beneath, of this one and of the next.
        nodes = registry.layers.searchsorted((target_layer - 1, target_layer, target_layer + 1))
        beneath, first, _ = nodes.tolist()
        edges = slice(*registry.targets.searchsorted(nodes[1:]).tolist())
        sources = registry.sources[edges]
        skipping = sources[sources < beneath]
        read = np.arange(beneath, beneath if len(skipping) == len(sources) else first)
        if len(skipping):
            read = np.concatenate([distinct(skipping), read])
        source_axis = registry.units(read)
        target_axis = np.arange(*layer_offsets[target_layer : target_layer + 2].tolist())
        routes = routes_to(source_axis, layer_offsets)
        self._freeze(
            target_layer=target_layer,
            target_dim=len(target_axis),
            source_layers=tuple(route.layer for route in routes),
            source_dims=tuple(route.size for route in routes),
            in_features=len(source_axis),
            out_features=len(target_axis),
            routes=routes,
            slots=Slots.of_edges(spec, edges, source_axis, target_axis),
        )

    @property
    def registry(self) -> NameRegistry:
        return self.slots.spec.registry

    @property
    def column_offsets(self) -> tuple[int, ...]:
        """The first column of each source layer, if all of them are whole on the source axis."""
        if cut := [route.layer for route in self.routes if route.columns is not None]:
            raise PriorError(
                f"This hop's source axis holds only the nodes that it reads of layer "
                f"{preview(cut)}, so an offset plus a node's place in its layer would be another "
                "node's column. Find columns with spec.hop_units(hop, name).",
                cut,
            )
        return tuple(accumulate(self.source_dims[:-1], initial=0))

    @cached_property
    def source_nodes(self) -> tuple[str, ...]:
        """The names on the source axis, once per node."""
        nodes = np.unique(self.registry.owners(self.slots.source_axis)[0])
        return tuple(self.registry.names_at(nodes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hop) and self.__reduce__() == other.__reduce__()

    def __reduce__(self) -> tuple[object, ...]:
        return restore_hop, (self.slots.spec, self.target_layer)

    def __hash__(self) -> int:
        return hash((self.registry.fingerprint, self.target_layer))

    def __repr__(self) -> str:
        return (
            f"Hop(target_layer={self.target_layer}, source_layers={self.source_layers}, "
            f"in_features={self.in_features}, out_features={self.out_features})"
        )
