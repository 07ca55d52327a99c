"""What the layered and the adjacency spec share."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, Self

import networkx as nx
import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_from, name_list
from kpnn2_pyg.errors import Kpnn2Error, PriorError, preview
from kpnn2_pyg.prior.edgelist.display_labels import id_hint, labels_of, with_labels
from kpnn2_pyg.prior.edgelist.edges import Edgelist, as_edges
from kpnn2_pyg.prior.edgelist.topology import count_ancestors
from kpnn2_pyg.prior.payload import (
    edges_by_name,
    from_payload,
    restored_column,
    stored_column,
    to_payload,
)
from kpnn2_pyg.prior.pickling import restore_spec
from kpnn2_pyg.prior.summary import summary_html
from kpnn2_pyg.registry import Immutable, Indices, NameRegistry


class Spec(Immutable):
    """A parsed prior: what `LayeredSpec` and `AdjacencySpec` share.

    Get one from `parse_layered` or `parse_adjacency`. It is immutable, and two specs are equal when
    their fingerprints are.

    Parameters
    ----------
    registry, attributes
        The prior's names, and its other columns in the registry's edge order. The parser gives
        both.

    Attributes
    ----------
    input_nodes, output_nodes : tuple of str
        The nodes of a model's input and output columns, in that order.
    hidden_nodes : tuple of str
        The other nodes, sorted.
    fingerprint : str
        A hash of names, edges, layers, widths, roles and signs.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> spec = kp.parse_layered(edges)
    >>> isinstance(spec, kp.Spec), spec.hidden_nodes
    (True, ('H',))
    """

    layout: ClassVar[str]
    registry: NameRegistry
    fingerprint: str
    input_nodes: tuple[str, ...]
    output_nodes: tuple[str, ...]
    hidden_nodes: tuple[str, ...]
    _attributes: pd.DataFrame
    _locations: dict[str, dict[str, Any]]

    def __init__(self, registry: NameRegistry, attributes: pd.DataFrame) -> None:
        self._freeze(
            registry=registry,
            fingerprint=registry.fingerprint,
            input_nodes=tuple(registry.names_at(registry.inputs)),
            output_nodes=tuple(registry.names_at(registry.outputs)),
            hidden_nodes=tuple(sorted(registry.names_at(registry.hidden))),
            _attributes=attributes,
            _locations={},
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[object, ...]:
        columns = [stored_column(column) for _, column in self._attributes.items()]
        return restore_spec, (self.registry, columns, dict(labels_of(self._attributes)))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(inputs={len(self.input_nodes)}, "
            f"hidden={len(self.hidden_nodes)}, outputs={len(self.output_nodes)}, "
            f"edges={self.registry.num_edges})"
        )

    def _repr_html_(self) -> str:
        return summary_html(type(self).__name__, self.registry, self.labels.to_numpy())

    @property
    def labels(self) -> pd.Series:
        """Each node's display label, by ID. A node without one shows its ID."""
        names = self.registry.names
        shown = names if self.label_array is None else self.label_array.copy()
        return pd.Series(shown, index=pd.Index(names, name="node"), name="label")

    @cached_property
    def label_array(self) -> np.ndarray | None:
        """`labels` by node position, or None if the prior has no labels."""
        if not (labels := labels_of(self._attributes)):
            return None
        shown = np.array([labels.get(name, name) for name in self.registry.names], dtype=object)
        shown.flags.writeable = False
        return shown

    def to_dict(self) -> dict[str, Any]:
        """The whole spec in plain values, fit for JSON and ``torch.load(weights_only=True)``."""
        return to_payload(self.registry, self._attributes)

    @classmethod
    def from_dict(cls, payload: dict[str, Any]) -> Self:
        """The spec that `to_dict` described. The prior is validated again."""
        return cls(*from_payload(payload, cls.layout))

    @classmethod
    def from_columns(
        cls, registry: NameRegistry, columns: list[dict[str, Any]], labels: dict[str, str]
    ) -> Self:
        """The spec from what a pickle holds."""
        restored = {stored["name"]: restored_column(stored) for stored in columns}
        attributes = pd.DataFrame(restored, pd.RangeIndex(registry.num_edges))
        return cls(registry, with_labels(attributes, labels, registry.names))

    def to_edgelist(self) -> pd.DataFrame:
        """``source``, ``target`` and the prior's other columns, sorted by name."""
        registry = self.registry
        order = edges_by_name(registry)
        table = self._attributes.iloc[order].reset_index(drop=True)
        table.insert(0, "source", registry.names_at(registry.sources[order]))
        table.insert(1, "target", registry.names_at(registry.targets[order]))
        return table

    def node_table(self) -> pd.DataFrame:
        """Per node: its layer, width, degrees, and the other nodes upstream and downstream."""
        registry = self.registry
        sources, targets, size = registry.sources, registry.targets, registry.num_nodes
        kinds = np.ones((2, size), dtype=bool)
        kinds[1] = np.bincount(registry.inputs, minlength=size)
        layered = self.layout == "layered"
        up, down = (registry.layers, -registry.layers) if layered else (None, None)
        ancestors, input_ancestors = count_ancestors(sources, targets, kinds, up)
        columns = {
            **({"layer": registry.layers} if layered else {}),
            "width": registry.widths,
            "in_degree": np.bincount(targets, minlength=size),
            "out_degree": np.bincount(sources, minlength=size),
            "n_ancestors": ancestors,
            "n_descendants": count_ancestors(targets, sources, kinds[:1], down)[0],
            "n_input_ancestors": input_ancestors,
        }
        index = pd.Index(registry.names, name="node")
        table = pd.DataFrame(np.stack(list(columns.values())).T, index, list(columns), copy=False)
        return table if self.label_array is None else table.assign(label=self.label_array)

    def edge_location(self, source: Any, target: Any) -> Any:
        """Where an edge's weights are: its slots, after its hop's position in a layered spec."""
        try:
            return self._locations[target][source]
        except (KeyError, TypeError):
            edge = int(self._edges([source], [target])[0])
        # Loops over edges are common, so all edges into this target are looked up at once.
        registry = self.registry
        node = int(registry.targets[edge])
        edges = np.arange(*np.searchsorted(registry.targets, [node, node + 1]))
        if (name := registry.names[node]) not in self._locations:
            sources = registry.names_at(registry.sources[edges])
            self._locations[name] = dict(zip(sources, self._locate(edges), strict=True))
        return self._locations[name][registry.names[registry.sources[edge]]]

    def _locate(self, edges: Indices) -> list[Any]:
        """`edge_location` for edges into one node."""
        raise NotImplementedError

    def position(self, name: object) -> int:
        """A node's position in the registry."""
        try:
            return int(self.registry.positions([name])[0])
        except PriorError as error:
            hint = id_hint(error.offenders, labels_of(self._attributes))
            raise PriorError(f"{error}{hint}", error.offenders) from None

    def _units_from(self, node: int, first: int) -> slice:
        return slice(int(first), int(first + self.registry.widths[node]))

    def _edges(self, sources: Iterable[object], targets: Iterable[object]) -> Indices:
        """The registry's position of each named edge."""
        sources, targets = name_list(sources, "sources"), name_list(targets, "targets")
        if len(sources) != len(targets):
            raise PriorError(
                f"Got {len(sources)} sources and {len(targets)} targets; give one of each per edge."
            )
        registry = self.registry
        edges = registry.find_edges(registry.positions(sources), registry.positions(targets))
        if absent := [(sources[i], targets[i]) for i in np.flatnonzero(edges < 0)]:
            raise PriorError(
                f"The prior has no edge {preview(absent)}; spec.to_edgelist() lists its edges.",
                absent,
            )
        return edges


def node_names(prior: object) -> list[str] | None:
    """The names in a spec, an edge table or a graph; None for anything else."""
    if isinstance(prior, Spec):
        return list(prior.registry.names)
    is_prior = isinstance(prior, pd.DataFrame | nx.Graph)
    return as_edges(prior).names.tolist() if is_prior else None


def input_names(prior: Spec | Edgelist) -> list[str]:
    """A spec's inputs; of other priors, the nodes without parents, or else all."""
    if isinstance(prior, Spec):
        return list(prior.input_nodes)
    edges = as_edges(prior)
    return edges.names[edges.parentless].tolist() or edges.names.tolist()


def registry_of(spec: object) -> NameRegistry:
    """The registry of a spec, a ``Data`` or a ``Batch``, or the registry itself."""
    if isinstance(spec, Spec):
        return spec.registry
    if isinstance(spec, NameRegistry):
        return spec
    if is_from(spec, "torch_geometric.data", "Data"):
        from kpnn2_pyg.graph import check_graph

        return check_graph(spec)[0]
    raise Kpnn2Error(
        "`spec` must come from parse_layered or parse_adjacency, or be its registry or Data, not "
        f"{type(spec).__name__}."
    )
