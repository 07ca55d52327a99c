"""Layers, cycles and reachability, by NetworkX.

Nodes without parents are most of a typical prior and need no search, so NetworkX sees only the
edges among the others.
"""

import networkx as nx
import numpy as np

from kpnn2_pyg.errors import PriorError, advice, brief
from kpnn2_pyg.prior.edgelist.edges import Edges
from kpnn2_pyg.registry import Indices

_CYCLE_SHOWN = 8
_BITSET_BUDGET = 2**32


def distinct(codes: Indices) -> Indices:
    """As ``np.unique``, whose hashing is many times slower than sorting."""
    ordered = np.sort(codes)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def interior_graph(sources: Indices, targets: Indices) -> nx.DiGraph:
    """The graph among the nodes that have a parent."""
    graph = nx.DiGraph()
    graph.add_nodes_from(distinct(targets).tolist())
    inner = np.isin(sources, targets, kind="table")
    graph.add_edges_from(zip(sources[inner].tolist(), targets[inner].tolist(), strict=True))
    return graph


def longest_path_layers(edges: Edges) -> Indices:
    """Layer 0 for nodes without parents; one above the deepest parent for the rest."""
    graph = interior_graph(edges.sources, edges.targets)
    layers = np.zeros(len(edges.names), dtype=np.int64)
    try:
        for layer, nodes in enumerate(nx.topological_generations(graph), start=1):
            layers[nodes] = layer
    except nx.NetworkXUnfeasible:
        members = graph.subgraph(nodes_on_cycles(graph))
        raise _cycle_error([edges.names[node] for node, _ in nx.find_cycle(members)]) from None
    return layers


def cycle_groups(graph: nx.DiGraph) -> list[set[int]]:
    """The largest groups of several nodes that all reach each other."""
    return [nodes for nodes in nx.strongly_connected_components(graph) if len(nodes) > 1]


def nodes_on_cycles(graph: nx.DiGraph) -> set[int]:
    return set(nx.nodes_with_selfloops(graph)).union(*cycle_groups(graph))


def reachable(graph: nx.DiGraph, starts: Indices) -> list[int]:
    """``starts`` and everything downstream of them."""
    inside = [node for node in distinct(starts).tolist() if node in graph]
    return starts.tolist() + [node for layer in nx.bfs_layers(graph, inside) for node in layer]


def count_ancestors(
    sources: Indices, targets: Indices, counted: np.ndarray, ranks: Indices | None = None
) -> Indices:
    """``[kinds, nodes]``: how many other nodes flagged in each row of ``counted`` reach a node.

    ``ranks`` rise along every edge, if such numbers are known.
    """
    size = counted.shape[1]
    group = np.arange(size)
    if ranks is None:
        group, ranks = _cycle_ranks(sources, targets, size)
    order = np.argsort(ranks[targets], kind="stable")
    links = list(zip(group[sources[order]].tolist(), group[targets[order]].tolist(), strict=True))
    # Only nodes that feed another get a bit, and only those that are fed are counted for.
    feeders, fed = distinct(sources), distinct(group[targets]).tolist()
    totals = np.zeros((len(counted), size), dtype=np.int64)
    step = max(64, _BITSET_BUDGET // size)
    for first in range(0, len(feeders), step):
        chosen, upstream = feeders[first : first + step], [0] * size
        for bit, member in enumerate(group[chosen].tolist()):
            upstream[member] |= 1 << bit
        for source, target in links:
            upstream[target] |= upstream[source]
        for total, flags in zip(totals, counted, strict=True):
            mask = int.from_bytes(np.packbits(flags[chosen], bitorder="little").tobytes(), "little")
            total[fed] += [(upstream[node] & mask).bit_count() for node in fed]
    is_own_bit = (np.bincount(sources, minlength=size) > 0) & (
        np.bincount(targets, minlength=size) > 0
    )
    return totals[:, group] - (counted & is_own_bit)


def _cycle_ranks(sources: Indices, targets: Indices, size: int) -> tuple[Indices, Indices]:
    """Per node, one node that stands for its cycle, and a rank that no edge lowers."""
    components = nx.condensation(interior_graph(sources, targets))
    group, ranks = np.arange(size), np.zeros(size, dtype=np.int64)
    for rank, component in enumerate(nx.topological_sort(components), start=1):
        members = list(components.nodes[component]["members"])
        group[members], ranks[members] = members[0], rank
    return group, ranks


def _cycle_error(cycle: list[str]) -> PriorError:
    shown = [brief(name) for name in cycle[:_CYCLE_SHOWN]]
    if len(cycle) > _CYCLE_SHOWN:
        shown.append(f"({len(cycle) - _CYCLE_SHOWN:,} more)")
    return PriorError(
        f"The prior has a cycle, so it has no layers: {' -> '.join([*shown, shown[0]])}. "
        + advice("Remove one of these edges; or use <separate_nodes>, if one name stands for a ")
        + "factor and a gene; or use parse_adjacency, which allows cycles.",
        cycle,
    )
