"""An acyclic prior as layers, with one hop into each."""

import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_integer, require
from kpnn2_pyg.errors import Kpnn2Error, PriorError, brief, preview
from kpnn2_pyg.prior.build import build_registry, warn_of_dangling_sinks
from kpnn2_pyg.prior.edgelist.edges import Edgelist
from kpnn2_pyg.prior.hop import Hop, Route, Skip, routes_to
from kpnn2_pyg.prior.payload import edges_by_name
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices, NameRegistry, find_sorted


def parse_layered(
    edgelist: Edgelist,
    *,
    widths: Mapping[Any, int] | None = None,
    ranks: Mapping[Any, int] | None = None,
    outputs: Iterable[object] | None = None,
    sign: str | None = None,
    labels: Mapping[Any, str] | pd.Series | None = None,
) -> "LayeredSpec":
    """Sort an acyclic prior into layers.

    Parameters
    ----------
    edgelist
        Columns ``source`` and ``target``, or a directed graph, pointing the way data flows.
        Other columns are kept as edge attributes.
    widths
        Units per node, where not 1. Inputs have one.
    ranks
        A rank for every node, in place of the default: one above the deepest parent.
    outputs
        The nodes to read out, in this order. By default the sinks, sorted.
    sign
        A column of 1, -1 and 0 (free). Layers hold each weight to its edge's sign.
    labels
        Display labels by node ID, beside those that a reader attached to ``edgelist``.

    Returns
    -------
    LayeredSpec
        The validated prior, with a hop into each layer above the inputs.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H", "b"], "target": ["H", "H", "Y", "Y"]})
    >>> kp.parse_layered(edges).layer_nodes
    (('a', 'b'), ('H',), ('Y',))
    """
    options: dict[str, Any] = {"widths": widths, "ranks": ranks, "outputs": outputs, "sign": sign}
    spec = LayeredSpec(*build_registry("layered", edgelist, labels=labels, **options))
    warn_of_dangling_sinks(spec.registry)
    return spec


class LayeredSpec(Spec):
    """A prior in layers, from `parse_layered`.

    Parameters
    ----------
    registry, attributes
        The prior's names, and its other columns in the registry's edge order. The parser gives
        both.

    Attributes
    ----------
    layer_nodes, layer_widths : tuple of tuples
        Per layer: its sorted names, and the width of each.
    layer_dims : tuple of int
        Units per layer.
    hops : tuple of Hop
        ``hops[i]`` feeds layer ``i + 1``.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> spec = kp.parse_layered(edges, widths={"H": 3})
    >>> spec.layer_dims, spec.node_units("H")
    ((2, 3, 1), (1, slice(0, 3, None)))
    """

    layout = "layered"
    layer_nodes: tuple[tuple[str, ...], ...]
    layer_widths: tuple[tuple[int, ...], ...]
    layer_dims: tuple[int, ...]
    _layer_offsets: Indices

    def __init__(self, registry: NameRegistry, attributes: pd.DataFrame) -> None:
        super().__init__(registry, attributes)
        if not self.output_nodes:
            raise PriorError("`outputs` is empty. Name at least one node, or leave it out.")
        bounds = np.searchsorted(registry.layers, np.arange(registry.layers[-1] + 2)).tolist()
        offsets, widths = registry.offsets[bounds], tuple(registry.widths.tolist())
        self._freeze(
            layer_nodes=tuple(registry.names[a:b] for a, b in pairwise(bounds)),
            layer_widths=tuple(widths[a:b] for a, b in pairwise(bounds)),
            layer_dims=tuple(np.diff(offsets).tolist()),
            _layer_offsets=offsets,
        )
        # Hops hold tensors, so they wait while PyTorch is not in use.
        if "torch" in sys.modules:
            self._freeze(hops=self.hops)

    @cached_property
    def hops(self) -> tuple[Hop, ...]:
        # Any model reads the hops first, and torch.compile could not make these in a forward pass.
        self._freeze(output_routes=self.output_routes)
        layers = range(1, len(self.layer_dims))
        return tuple(Hop(self, layer, self._layer_offsets) for layer in layers)

    @cached_property
    def output_routes(self) -> tuple[Route, ...]:
        return routes_to(self.registry.units(self.registry.outputs), self._layer_offsets)

    @cached_property
    def skips(self) -> tuple[Skip, ...]:
        """The edges that span two or more layers, sorted by name. Hops already hold them."""
        registry = self.registry
        order = edges_by_name(registry)
        ends = np.stack([registry.sources[order], registry.targets[order]])
        ends = ends[:, registry.layers[ends[1]] - registry.layers[ends[0]] > 1]
        layers = registry.layers[ends]
        in_layer = registry.offsets[ends] - self._layer_offsets[layers]
        return tuple(map(Skip, *registry.names_at(ends), *layers.tolist(), *in_layer.tolist()))

    def node_units(self, name: object) -> tuple[int, slice]:
        """A node's layer, and its units within that layer."""
        node = self.position(name)
        layer = int(self.registry.layers[node])
        first = self.registry.offsets[node] - self._layer_offsets[layer]
        return layer, self._units_from(node, first)

    def hop_units(self, hop: Hop, name: object) -> slice:
        """A node's columns on a hop's source axis."""
        axis = check_hop(self.registry, hop).slots.source_axis
        node = self.position(name)
        first = int(find_sorted(axis, self.registry.offsets[[node]])[0])
        if first < 0:
            raise PriorError(
                f"{brief(name)} is not on the source axis of the hop into layer "
                f"{hop.target_layer}; hop.source_nodes lists the nodes that are.",
                [str(name)],
            )
        return self._units_from(node, first)

    def unit_index(self, names: Iterable[object], *, layer: int) -> tuple[int, ...]:
        """The units of these nodes within ``layer``, in the order given."""
        registry = self.registry
        layer = check_layer(registry, layer)
        nodes = registry.positions(names)
        if others := registry.names_at(nodes[registry.layers[nodes] != layer]).tolist():
            raise PriorError(
                f"Layer {layer} does not hold {preview(others)}; spec.node_units(name) gives a "
                "node's layer.",
                others,
            )
        return tuple((registry.units(nodes) - self._layer_offsets[layer]).tolist())

    def _locate(self, edges: Indices) -> list[tuple[int, tuple[int, ...]]]:
        position = int(self.registry.layers[self.registry.targets[edges[0]]]) - 1
        return [(position, slots) for slots in self.hops[position].slots.locate_each(edges)]

    def edge_index(
        self, sources: Iterable[object], targets: Iterable[object], *, hop: Hop
    ) -> tuple[int, ...]:
        """The slots of these edges in ``hop``: weight positions, not PyG's ``edge_index``."""
        registry = self.registry
        check_hop(registry, hop)
        edges = self._edges(sources, targets)
        outside = edges[registry.layers[registry.targets[edges]] != hop.target_layer]
        if pairs := registry.edge_names(outside):
            raise PriorError(
                f"Another hop holds {preview(pairs)}; spec.edge_location(source, target) gives an "
                "edge's hop.",
                pairs,
            )
        return hop.slots.locate(edges)

    def slot_table(self) -> pd.DataFrame:
        """``source`` and ``target`` of every weight, indexed by (``hop``, ``slot``)."""
        tables = [pd.DataFrame(hop.slots.names()) for hop in self.hops]
        return pd.concat(tables, keys=range(len(tables)), names=["hop", "slot"])


def check_layer(registry: NameRegistry, layer: object) -> int:
    last = int(registry.layers[-1])
    if not is_integer(layer) or not 0 <= layer <= last:
        raise Kpnn2Error(f"`layer` must be an integer from 0 to {last}, not {brief(layer)}.")
    return int(layer)


def check_hop(registry: NameRegistry, hop: Hop) -> Hop:
    if require(hop, Hop, "hop").registry is not registry:
        raise PriorError("The hop belongs to another prior. Take it from this spec's `hops`.")
    return hop
