"""A prior, cycles allowed, as one state vector over all nodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.prior.build import build_registry, warn_of_dangling_sinks
from kpnn2_pyg.prior.edgelist.edges import Edgelist
from kpnn2_pyg.prior.slots import Slots, Wired
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices, NameRegistry


def parse_adjacency(
    edgelist: Edgelist,
    *,
    widths: Mapping[Any, int] | None = None,
    inputs: Iterable[object] | None = None,
    outputs: Iterable[object] | None = None,
    sign: str | None = None,
    labels: Mapping[Any, str] | pd.Series | None = None,
) -> "AdjacencySpec":
    """Place all nodes of a prior in one state vector. Cycles and self-loops are allowed.

    Parameters
    ----------
    edgelist, widths, sign, labels
        As for `parse_layered`.
    inputs, outputs
        The nodes that take data and that are read out, in this order. By default the nodes
        without parents and without children, sorted; either may be empty.

    Returns
    -------
    AdjacencySpec
        The validated prior, with its nodes sorted by name.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["L", "A", "B"], "target": ["A", "B", "A"]})
    >>> spec = kp.parse_adjacency(edges, outputs=["B"])
    >>> spec.nodes, spec.input_index, spec.output_index
    (('A', 'B', 'L'), (2,), (1,))
    """
    options: dict[str, Any] = {"widths": widths, "inputs": inputs, "outputs": outputs, "sign": sign}
    spec = AdjacencySpec(*build_registry("adjacency", edgelist, labels=labels, **options))
    warn_of_dangling_sinks(spec.registry)
    return spec


class AdjacencySpec(Spec, Wired):
    """A prior as one state vector, from `parse_adjacency`.

    Parameters
    ----------
    registry, attributes
        The prior's names, and its other columns in the registry's edge order. The parser gives
        both.

    Attributes
    ----------
    nodes, node_widths : tuple
        The sorted names, and the width of each.
    state_dim : int
        Units in the state.
    input_index, output_index : tuple of int
        The units of ``input_nodes`` and ``output_nodes``.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> spec = kp.parse_adjacency(edges)
    >>> spec.nodes, spec.to_mask().shape
    (('H', 'Y', 'a', 'b'), torch.Size([4, 4]))
    """

    layout = "adjacency"
    nodes: tuple[str, ...]
    node_widths: tuple[int, ...]
    state_dim: int
    input_index: tuple[int, ...]
    output_index: tuple[int, ...]

    def __init__(self, registry: NameRegistry, attributes: pd.DataFrame) -> None:
        super().__init__(registry, attributes)
        state = np.arange(registry.num_units)
        self._freeze(
            nodes=registry.names,
            node_widths=tuple(registry.widths.tolist()),
            state_dim=registry.num_units,
            input_index=tuple(registry.units(registry.inputs).tolist()),
            output_index=tuple(registry.units(registry.outputs).tolist()),
            slots=Slots.of_edges(self, slice(None), state, state),
        )

    def node_units(self, name: object) -> slice:
        """A node's units in the state."""
        node = self.position(name)
        return self._units_from(node, self.registry.offsets[node])

    def unit_index(self, names: Iterable[object]) -> tuple[int, ...]:
        """The units of these nodes, in the order given."""
        return tuple(self.registry.units(self.registry.positions(names)).tolist())

    def _locate(self, edges: Indices) -> list[tuple[int, ...]]:
        return self.slots.locate_each(edges)

    def edge_index(self, sources: Iterable[object], targets: Iterable[object]) -> tuple[int, ...]:
        """The slots of these edges: weight positions, not PyG's ``edge_index``."""
        return self.slots.locate(self._edges(sources, targets))

    def slot_table(self) -> pd.DataFrame:
        """``source`` and ``target`` of every weight, indexed by ``slot``."""
        return pd.DataFrame(self.slots.names()).rename_axis("slot")
