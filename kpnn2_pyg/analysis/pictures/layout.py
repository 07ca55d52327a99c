"""A small directed graph in columns, with no edge running through a box."""

from collections.abc import Hashable
from itertools import pairwise
from statistics import fmean
from typing import Any

import networkx as nx
import numpy as np

_LANE = 0.07
_SWEEPS = 8

Place = tuple[int, float]


def arrange(
    graph: nx.DiGraph, heights: dict[Any, float]
) -> tuple[dict[str, Place], dict[tuple[str, str], list[Place]]]:
    """The column and height of each node, and of each edge in every column that it meets.

    This is Sugiyama's method: an edge that skips a column gets a lane of its own there.
    """
    column = _columns(graph)
    lanes, routes = nx.Graph(), {}
    lanes.add_nodes_from(graph)
    for edge in graph.edges:
        first, last = column[edge[0]], column[edge[1]]
        step = 1 if last > first else -1
        between = {(edge, i): i for i in range(first + step, last, step)}
        column.update(between)
        routes[edge] = [edge[0], *between, edge[1]]
        lanes.add_edges_from(pairwise(routes[edge]))

    columns: list[list[Hashable]] = [[] for _ in range(max(column.values()) + 1)]
    # Nodes start in the order of a search, which keeps unconnected parts apart.
    y = {node: _LANE * i for i, node in enumerate(nx.dfs_preorder_nodes(lanes))}
    for node in y:
        columns[column[node]].append(node)
    for sweep in range(_SWEEPS + 1):
        for members in columns[:: 1 if sweep % 2 else -1]:
            wanted = {node: fmean(y[n] for n in lanes[node] or [node]) for node in members}
            members.sort(key=wanted.__getitem__)
            sizes = np.array([heights.get(node, _LANE) for node in members])
            y.update(zip(members, _spread([wanted[n] for n in members], sizes), strict=True))
    places = {node: (column[node], y[node]) for node in lanes}
    paths = {edge: [places[node] for node in route] for edge, route in routes.items()}
    return {node: places[node] for node in graph}, paths


def _columns(graph: nx.DiGraph) -> dict[Hashable, int]:
    """One past the deepest parent. Edges that close a cycle count as reversed."""
    starts = sorted(graph, key=graph.in_degree)
    search = nx.DiGraph()
    search.add_nodes_from(starts)
    search.add_edges_from(graph.edges)
    finished = {node: i for i, node in enumerate(nx.dfs_postorder_nodes(search))}
    forward = nx.create_empty_copy(graph)
    forward.add_edges_from(sorted(edge, key=lambda node: -finished[node]) for edge in graph.edges)
    layers = enumerate(nx.topological_generations(forward))
    return {node: i for i, layer in layers for node in layer}


def _spread(wanted: list[float], sizes: np.ndarray) -> np.ndarray:
    """The centres nearest to those wanted at which items of these sizes do not overlap."""
    from sklearn.isotonic import isotonic_regression

    stacked = sizes.cumsum() - sizes / 2
    return isotonic_regression(wanted - stacked, sample_weight=sizes) + stacked
