"""Validate a prior with its options, and fix every node's position."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_integer
from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.prior.edgelist.display_labels import as_labels, with_labels
from kpnn2_pyg.prior.edgelist.edges import Edgelist, Edges, Mask, as_edges, isolated_nodes
from kpnn2_pyg.prior.edgelist.signs import edge_signs
from kpnn2_pyg.prior.edgelist.topology import longest_path_layers
from kpnn2_pyg.registry import MAX_SLOTS, Indices, NameRegistry


def build_registry(
    layout: str,
    prior: Edgelist,
    *,
    widths: Mapping[Any, int] | None = None,
    ranks: Mapping[Any, int] | None = None,
    inputs: Iterable[object] | None = None,
    outputs: Iterable[object] | None = None,
    sign: str | None = None,
    labels: Mapping[Any, str] | pd.Series | None = None,
) -> tuple[NameRegistry, pd.DataFrame]:
    """The prior's registry, and its other columns in the registry's edge order, with labels."""
    edges = as_edges(prior)
    if isolated := isolated_nodes(prior):
        raise PriorError(
            f"Nodes without any edge cannot be part of a network: {preview(isolated)}. "
            "Connect them, or remove them with prune(graph).",
            isolated,
        )
    refuse_repeats(edges)
    layered = layout == "layered"
    layers = _layers(edges, ranks) if layered else np.zeros(len(edges.names), dtype=np.int64)
    input_codes, output_codes = _roles(edges, inputs, outputs)
    node_widths = _widths(edges, widths, input_codes)
    signs = edge_signs(edges, sign)

    node_order = np.argsort(layers, kind="stable")
    position = np.argsort(node_order)
    sources, targets = position[edges.sources], position[edges.targets]
    edge_order = np.argsort(targets * len(position) + sources)
    registry = NameRegistry.build(
        layout,
        edges.names[node_order].tolist(),
        widths=node_widths[node_order],
        layers=layers[node_order],
        inputs=position[input_codes],
        outputs=position[output_codes],
        sources=sources[edge_order],
        targets=targets[edge_order],
        signs=signs[edge_order],
    )
    attributes = edges.take(edge_order).attributes
    labels = edges.labels if labels is None else {**edges.labels, **as_labels(labels)}
    return registry, with_labels(attributes, labels, registry.names)


def warn_of_dangling_sinks(registry: NameRegistry) -> None:
    """Tell the parser's caller of the sinks that `outputs` leaves out."""
    is_read = np.zeros(registry.num_nodes, dtype=bool)
    is_read[registry.sources] = is_read[registry.outputs] = is_read[registry.inputs] = True
    if len(registry.outputs) and (names := registry.names_at(np.flatnonzero(~is_read)).tolist()):
        warnings.warn(
            f"`outputs` leaves out the sink {preview(names)}, which then reaches no output: no "
            "loss on the outputs trains its edges, and it scores 0. List it in `outputs`, or drop "
            "its edges.",
            stacklevel=3,
        )


def refuse_repeats(edges: Edges) -> None:
    if edges.has_repeats():
        twice = edges.pairs(edges.keys().duplicated())
        raise PriorError(
            f"The prior repeats {preview(twice)}. An edge has one weight: merge repeated rows "
            "with `edges, report = prune(edges)`.",
            twice,
        )


def _layers(edges: Edges, ranks: object) -> Indices:
    if loops := edges.pairs(edges.sources == edges.targets):
        raise PriorError(
            f"A layered prior cannot have self-loops: {preview(loops)}. Drop those rows, or use "
            "parse_adjacency.",
            loops,
        )
    default = longest_path_layers(edges)
    if ranks is None:
        return default
    given = _per_node(edges, ranks, "ranks", lowest=0, absent=-1)
    _refuse(edges, given < 0, "`ranks` must give every node a rank, but lacks {}.")
    layers = np.unique(given, return_inverse=True)[1]
    _refuse(edges, (default == 0) & (layers > 0), "`ranks` must give the lowest rank to input {}.")
    _refuse(edges, (default > 0) & (layers == 0), "The lowest rank is for inputs only; raise {}.")
    if backward := edges.pairs(layers[edges.sources] >= layers[edges.targets]):
        raise PriorError(
            f"Every edge must go to a higher rank, but not so {preview(backward)}. "
            "Raise the rank of those targets.",
            backward,
        )
    return layers


def _roles(edges: Edges, inputs: object, outputs: object) -> tuple[Indices, Indices]:
    """Declared nodes keep the caller's order; otherwise sources and sinks, sorted."""
    input_codes = (
        np.flatnonzero(edges.parentless) if inputs is None else edges.codes(inputs, "inputs")
    )
    sinks = np.flatnonzero(edges.childless & ~edges.marks(input_codes))
    output_codes = sinks if outputs is None else edges.codes(outputs, "outputs")
    _refuse(
        edges,
        edges.marks(input_codes) & edges.marks(output_codes),
        "A node cannot be both an input and an output: {}. Remove it from `outputs`.",
    )
    return input_codes, output_codes


def _widths(edges: Edges, widths: object, input_codes: Indices) -> Indices:
    if widths is None:
        return np.ones(len(edges.names), dtype=np.int64)
    given = _per_node(edges, widths, "widths", lowest=1, absent=1)
    _refuse(
        edges,
        edges.marks(input_codes) & (given > 1),
        "An input is one column of data, so its width is 1. Remove {} from `widths`.",
    )
    slots = np.multiply(given[edges.sources], given[edges.targets], dtype=np.float64).sum()
    if slots > MAX_SLOTS:
        raise PriorError(
            f"These widths need {slots:,.0f} weights; the limit is {MAX_SLOTS:,}. An edge has "
            "one weight per pair of units, so choose smaller widths."
        )
    return given


def _per_node(edges: Edges, values: object, argument: str, lowest: int, absent: int) -> Indices:
    if not isinstance(values, Mapping):
        raise PriorError(
            f"`{argument}` must be a dict from node name to integer, not {type(values).__name__}."
        )
    if bad := [k for k, v in values.items() if not (is_integer(v) and lowest <= v < 2**63)]:
        raise PriorError(
            f"`{argument}` must hold 64-bit integers from {lowest} up; correct {preview(bad)}.", bad
        )
    result = np.full(len(edges.names), absent, dtype=np.int64)
    if values:
        result[edges.codes(values.keys(), argument)] = list(values.values())
    return result


def _refuse(edges: Edges, at_fault: Mask, message: str) -> None:
    if names := edges.names[at_fault].tolist():
        raise PriorError(message.format(preview(names)), names)
