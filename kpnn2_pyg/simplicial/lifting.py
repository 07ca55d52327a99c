"""From a graph, a prior or a list of simplices to a named complex."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import networkx as nx
import numpy as np
import pandas as pd
from networkx.classes import reportviews
from torch_geometric.data import Data

from kpnn2_pyg.arguments import is_ordered, optional_count, positive_integer, repeated
from kpnn2_pyg.errors import PriorError, brief, preview
from kpnn2_pyg.prior.edgelist.edges import as_edges
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices
from kpnn2_pyg.simplicial.complex import NamedComplex
from kpnn2_pyg.simplicial.names import in_vertex_order, vertex_name
from kpnn2_pyg.simplicial.tables import cliques, closure

MAX_SIMPLICES = 5_000_000
Liftable: TypeAlias = nx.Graph | Data | Spec | pd.DataFrame | Iterable[Iterable[Hashable]]


def lift(
    source: Liftable, max_rank: int | None = None, *, max_simplices: int = MAX_SIMPLICES
) -> NamedComplex:
    """The clique complex of a graph, or the complex that listed simplices span.

    Parameters
    ----------
    source
        A NetworkX or PyG graph, a spec, or a table with ``source`` and ``target``: every clique
        becomes a simplex, whatever the edges' directions, repeats and self-loops. Or a list of
        simplices, each a collection of vertices: their faces are added, and no other clique.
    max_rank
        The highest rank to keep; all by default. A layer at rank ``k`` reads rank ``k + 1``.
    max_simplices
        The lift is refused as soon as it has more simplices than this.

    Returns
    -------
    NamedComplex
        The simplices of every rank, by name.

    Examples
    --------
    >>> import networkx as nx
    >>> kp.lift(nx.karate_club_graph()).shape
    (34, 78, 45, 11, 2)
    >>> kp.lift([("a", "b", "c"), ("c", "d")]).shape
    (4, 4, 1)
    """
    limit = positive_integer(max_simplices, "max_simplices")
    highest = optional_count(max_rank, "max_rank")
    highest = limit if highest is None else highest
    if isinstance(source, nx.Graph):
        vertices, codes = _number(source)
        edges = np.array([(codes[u], codes[v]) for u, v in source.edges()], dtype=np.int64)
    elif isinstance(source, Spec | pd.DataFrame):
        prior = source.registry if isinstance(source, Spec) else as_edges(source)
        vertices, codes = _number(prior.names)
        edges = np.array(list(codes.values()))[np.stack([prior.sources, prior.targets], axis=1)]
    elif isinstance(source, Data):
        edges = _data_edges(source)
        vertices, _ = _number(range(source.num_nodes))
    else:
        listed = _listed(source)
        vertices, codes = _number(vertex for simplex in listed for vertex in simplex)
        coded = [[codes[vertex] for vertex in simplex] for simplex in listed]
        return NamedComplex.from_tables(vertices, closure(coded, highest, limit))
    tables = cliques(edges.reshape(-1, 2), len(vertices), highest, limit)
    return NamedComplex.from_tables(vertices, tables)


def _number(nodes: Iterable[Hashable]) -> tuple[list[str], dict[Hashable, int]]:
    """The vertices' names in order, and each node's place among them."""
    names = {node: vertex_name(node) for node in nodes}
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


def _data_edges(data: Data) -> Indices:
    if "registry" in data:
        raise PriorError("This graph's rows have names. Lift the spec or graph that it came from.")
    if data.edge_index is None:
        raise PriorError("The graph has no `edge_index`. For a mesh, lift data.face.T.tolist().")
    edges = data.edge_index.long().numpy(force=True).T
    if edges.shape[1:] != (2,) or not ((edges >= 0) & (edges < data.num_nodes)).all():
        raise PriorError(f"`edge_index` must be [2, edges], among {data.num_nodes:,} nodes.")
    return edges


def _refuse_cells(value: object) -> None:
    """TopoNetX's cells, paths and hyperedges list their vertices, but do not link each pair."""
    own = [kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("toponetx")]
    if own and not any(name.startswith("Simpl") for name in own):
        raise PriorError(
            f"A {own[0]} of TopoNetX is not made of simplices: a square would become a solid "
            "tetrahedron. Lift its graph, or cut each cell into triangles and lift a list of those "
            "and of its edges."
        )


def _listed(source: Any) -> list[list[Hashable]]:
    _refuse_cells(source)
    if isinstance(source, reportviews.OutEdgeView | reportviews.OutEdgeDataView):
        raise PriorError("Lift the graph itself, or list(graph.edges()) to fill no triangle.")
    if hasattr(source, "tolist"):
        if getattr(source, "ndim", 1) == 2 and len(source) == 2:
            raise PriorError(
                "An array with two rows may be an edge_index or two simplices. Lift "
                "Data(edge_index=array, num_nodes=n) for the first, array.tolist() for the second."
            )
        source = source.tolist()
    if not isinstance(source, Iterable) or isinstance(source, str | bytes | Mapping):
        raise PriorError(
            "lift takes a NetworkX or PyG graph, a spec, an edge table or a list of simplices, "
            f"not {type(source).__name__}."
        )
    listed = []
    for simplex in source:
        if type(simplex) not in (tuple, list):
            _refuse_cells(simplex)
        if isinstance(simplex, nx.Graph | Data):
            raise PriorError("lift takes one graph. Lift each of them, and batch their Data.")
        fits = is_ordered(simplex) or isinstance(simplex, set | frozenset)
        vertices = list(simplex.tolist() if hasattr(simplex, "tolist") else simplex) if fits else []
        try:
            fits = 0 < len(set(vertices)) == len(vertices)
        except TypeError:
            fits = False
        if not fits:
            raise PriorError(
                f"{brief(simplex)} is no simplex. List each as different vertices, such as "
                "('a', 'b', 'c'). For an adjacency matrix, lift a NetworkX graph of it.",
                [simplex],
            )
        listed.append(vertices)
    # NaN is a missing name, which has its own message.
    if floats := [v for s in listed for v in s if isinstance(v, float | np.floating) and v == v]:
        raise PriorError(
            f"Listed vertices cannot be floats, such as {preview(floats)}. Drop the edges' "
            "weights, or make the names integers or text.",
            floats,
        )
    return listed
