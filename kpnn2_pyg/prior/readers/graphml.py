"""GraphML, as NetworkX, Cytoscape, igraph and yEd write it."""

import io
import re
import warnings
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx
import pandas as pd

from kpnn2_pyg.arguments import repeated, require
from kpnn2_pyg.errors import brief, preview
from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.prior.edges import ENDS, table_of
from kpnn2_pyg.prior.readers.result import edge_table

_SERIAL_NUMBER = re.compile(r"n?\d+")


def read_graphml(
    path: FilePath, *, names: str | None = None, undirected: bool = False
) -> pd.DataFrame:
    """Read a GraphML file as edges with their attributes. Nodes without an edge are left out.

    Parameters
    ----------
    names
        The node attribute that names nodes, or ``"id"``. By default the IDs, labelled by ``label``
        or ``name``; but ``name`` where the IDs are only numbers, as in Cytoscape's and igraph's.
    undirected
        Accept an undirected graph, and give each edge in both directions.
    """
    file = Source(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of ports and untyped keys, which do no harm here
            graph = nx.read_graphml(io.BytesIO(file.read_bytes()), force_multigraph=True)
    except (nx.NetworkXError, ParseError, KeyError, ValueError, LookupError) as cause:
        raise file.damaged(cause, "GraphML") from None
    if not graph.is_directed():
        if not require(undirected, bool, "undirected"):
            raise file.error(
                "The graph is undirected, so it does not say which way data flows. Export it as "
                "directed, or pass `undirected=True` for an edge in each direction."
            )
        graph = graph.to_directed()
    name = _node_names(file, graph, names)
    labels = {
        name[node]: str(shown)
        for node, data in graph.nodes(data=True)
        if (shown := data.get("label") or data.get("name"))
    }
    default = graph.graph.get("edge_default", {})
    table = table_of((name[u], name[v], default | data) for u, v, data in graph.edges(data=True))
    sources, targets = (table.pop(end).tolist() for end in ENDS)
    return edge_table(file, sources, targets, dict(table.items()), labels)


def _node_names(file: Source, graph: Any, attribute: str | None) -> dict[str, str]:
    if attribute is None:
        named = all(data.get("name") for _, data in graph.nodes(data=True))
        attribute = "name" if named and all(map(_SERIAL_NUMBER.fullmatch, graph)) else "id"
    values = graph.nodes(data=attribute, default="")
    names = {node: str(node if attribute == "id" else value).strip() for node, value in values}
    known = sorted({"id"}.union(*(data for _, data in graph.nodes(data=True))))
    advice = f"Give `names=` one of {preview(known)} that tells all nodes apart."
    if blank := [node for node, name in names.items() if not name]:
        raise file.error(f"Node {preview(blank)} has no {brief(attribute)}. {advice}", None, blank)
    if twice := repeated(names.values()):
        raise file.error(f"Several nodes are named {preview(twice)}. {advice}", None, twice)
    return names
