"""From a graph, a prior or a list of simplices to a named complex."""

from collections.abc import Iterable, Mapping
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_integer, is_ordered, positive_integer, repeated
from kpnn2_pyg.errors import Kpnn2Error, PriorError, brief, preview
from kpnn2_pyg.prior.edges import read_edges
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.simplicial.complex import NamedComplex
from kpnn2_pyg.simplicial.names import in_vertex_order
from kpnn2_pyg.simplicial.tables import cliques, closure

MAX_SIMPLICES = 5_000_000


def lift(
    source: Any, max_rank: int | None = None, *, max_simplices: int = MAX_SIMPLICES
) -> NamedComplex:
    """The clique complex of a graph, or the complex that listed simplices span.

    Parameters
    ----------
    source
        A NetworkX graph, a spec, or a table with ``source`` and ``target``: every clique becomes a
        simplex, whatever the edges' directions, repeats and self-loops. Or a list of simplices,
        each a collection of vertices: their faces are added, and no other clique is filled.
    max_rank
        The highest rank to keep; all by default. A layer at rank ``k`` reads rank ``k + 1``.
    max_simplices
        The lift is refused as soon as it has more simplices than this.

    Examples
    --------
    >>> import networkx as nx
    >>> kp.lift(nx.karate_club_graph()).shape
    (34, 78, 45, 11, 2)
    >>> kp.lift([("a", "b", "c"), ("c", "d")]).shape
    (4, 4, 1)
    """
    limit = positive_integer(max_simplices, "max_simplices")
    if max_rank is not None and not (is_integer(max_rank) and max_rank >= 0):
        raise Kpnn2Error(f"`max_rank` must be None or an integer from 0, not {brief(max_rank)}.")
    highest = limit if max_rank is None else int(max_rank)
    if isinstance(source, nx.Graph):
        vertices, codes = _number(source)
        edges = np.array([(codes[u], codes[v]) for u, v in source.edges()], dtype=np.int64)
    elif isinstance(source, Spec | pd.DataFrame):
        prior = source.registry if isinstance(source, Spec) else read_edges(source)
        vertices, codes = _number(prior.names)
        edges = np.array(list(codes.values()))[np.stack([prior.sources, prior.targets], axis=1)]
    else:
        listed = _listed(source)
        vertices, codes = _number(vertex for simplex in listed for vertex in simplex)
        coded = [[codes[vertex] for vertex in simplex] for simplex in listed]
        return NamedComplex.from_tables(vertices, closure(coded, highest, limit))
    tables = cliques(edges.reshape(-1, 2), len(vertices), highest, limit)
    return NamedComplex.from_tables(vertices, tables)


def _number(nodes: Iterable[Any]) -> tuple[list[str], dict[Any, int]]:
    """The vertices' names in order, and each node's place among them."""
    names = {node: str(node) for node in nodes}
    if not names:
        raise PriorError("There is nothing to lift. Give a graph with nodes, or some simplices.")
    if blank := [node for node, name in names.items() if not name or pd.isna(node) is True]:
        raise PriorError(f"A vertex has no name: {preview(blank)}. Name it or drop it.", blank)
    if twice := repeated(names.values()):
        raise PriorError(
            f"Different nodes read as {preview(twice)}. Names are text, so rename one of each.",
            twice,
        )
    vertices = in_vertex_order(names.values())
    places = {name: place for place, name in enumerate(vertices)}
    return vertices, {node: places[name] for node, name in names.items()}


def _listed(source: Any) -> list[list[Any]]:
    if hasattr(source, "tolist"):
        source = source.tolist()
    if not isinstance(source, Iterable) or isinstance(source, str | bytes | Mapping):
        raise PriorError(
            "lift takes a NetworkX graph, a spec, an edge table or a list of simplices, not "
            f"{type(source).__name__}."
        )
    listed = []
    for simplex in source:
        fits = is_ordered(simplex) or isinstance(simplex, set | frozenset)
        vertices = list(simplex.tolist() if hasattr(simplex, "tolist") else simplex) if fits else []
        try:
            fits = 0 < len(set(vertices)) == len(vertices)
        except TypeError:
            fits = False
        if not fits:
            raise PriorError(
                f"{brief(simplex)} is no simplex. List each as different vertices, such as "
                "('a', 'b', 'c'). For an edge_index, lift a NetworkX graph of it.",
                [simplex],
            )
        listed.append(vertices)
    return listed
