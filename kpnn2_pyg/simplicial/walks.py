"""A generated task: which way does a walk go round two holes?"""

from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
from numpy.random import Generator

from kpnn2_pyg.arguments import positive_integer
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.simplicial.complex import NamedComplex
from kpnn2_pyg.simplicial.lifting import lift

_MIN_POINTS = 150
_ATTEMPTS = 1000
_HOLES = (0.3, 0.3), (0.7, 0.7)
# The start, the corner of each class, and the end.
_CORNERS = (0.1, 0.9), (0.1, 0.1), (0.9, 0.9), (0.9, 0.1)
_DETOURS = 0.1


class TwoHoleWalks(NamedTuple):
    complex: NamedComplex
    walks: list[list[str]]
    labels: np.ndarray
    positions: pd.DataFrame


def two_hole_walks(num_walks: int = 1200, num_points: int = 200, seed: int = 0) -> TwoHoleWalks:
    """A triangulated square with two holes, and walks across it, as in Bodnar et al. (2021).

    Each walk goes from the top left to the bottom right, by the bottom left (label 0) or the top
    right (label 1). One step in ten is random. Labels alternate.

    Parameters
    ----------
    num_walks
        How many walks to draw.
    num_points
        The points of the mesh before the holes are cut; at least 150.
    seed
        The same seed gives the same mesh and walks.

    Returns
    -------
    complex, walks, labels, positions
        ``complex.flows(walks)`` gives the signals; ``positions`` has ``x`` and ``y`` by vertex.

    Examples
    --------
    >>> cx, walks, labels, positions = kp.two_hole_walks(10)
    >>> cx.betti_numbers()
    (1, 2, 0)
    """
    labels = np.arange(positive_integer(num_walks, "num_walks")) % 2
    if positive_integer(num_points, "num_points") < _MIN_POINTS:
        raise Kpnn2Error(f"Two holes need `num_points` of {_MIN_POINTS} or more, not {num_points}.")
    rng = np.random.default_rng(seed)
    cx, points = _mesh(num_points, rng)
    graph = nx.Graph((int(u), int(v)) for u, v in cx.simplices(1))
    corners = [np.intersect1d(_within(points, corner), graph) for corner in _CORNERS]
    walks = []
    for label in labels:
        walk: list[int] = []
        while not walk:
            stops = [int(rng.choice(corners[corner])) for corner in (0, 1 + label, 3)]
            walk = _walk(graph, points, stops, rng)
        walks.append(list(map(str, walk)))
    positions = pd.DataFrame(points, columns=["x", "y"]).rename(index=str).loc[list(cx.vertices)]
    return TwoHoleWalks(cx, walks, labels, positions)


def _within(points: np.ndarray, centre: tuple[float, float]) -> np.ndarray:
    return np.flatnonzero(np.abs(points - centre).max(axis=1) <= 0.1)


def _mesh(size: int, rng: Generator) -> tuple[NamedComplex, np.ndarray]:
    from scipy.spatial import Delaunay

    for _ in range(_ATTEMPTS):
        points = rng.uniform(-0.05, 1.05, (size, 2))
        triangles = Delaunay(points).simplices
        removed = np.concatenate([_within(points, hole) for hole in _HOLES])
        cx = lift(triangles[~np.isin(triangles, removed).any(axis=1)])
        kept = points[list(map(int, cx.vertices))]
        if cx.betti_numbers() == (1, 2, 0) and all(len(_within(kept, c)) for c in _CORNERS):
            return cx, points
    raise Kpnn2Error("No mesh with two holes was found. Raise `num_points`.")


def _walk(graph: nx.Graph, points: np.ndarray, stops: list[int], rng: Generator) -> list[int]:
    """A path through ``stops`` that visits no vertex twice, or an empty one if it gets stuck."""
    path, seen = stops[:1], set(stops[:1])
    for goal in stops[1:]:
        while path[-1] != goal:
            if not (options := [vertex for vertex in graph[path[-1]] if vertex not in seen]):
                return []
            distances = ((points[options] - points[goal]) ** 2).sum(axis=1)
            pick = rng.integers(len(options)) if rng.random() < _DETOURS else distances.argmin()
            path.append(options[pick])
            seen.add(path[-1])
    return path
