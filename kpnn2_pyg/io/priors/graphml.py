"""GraphML, as NetworkX, Cytoscape, igraph and yEd write it.

NetworkX's reader is slower, refuses a graph with both directed and undirected edges, and skips
nested graphs that are not yEd's. The XML parser itself refuses entities that expand without bound.
"""

import re
import unicodedata
from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

import pandas as pd

from kpnn2_pyg.arguments import repeated, require
from kpnn2_pyg.collector import collector_paused
from kpnn2_pyg.errors import advice, brief, preview
from kpnn2_pyg.io.priors.result import edge_table
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.prior.edgelist.edges import ENDS

_SERIAL_NUMBER = re.compile(r"n?\d+")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_TYPES: dict[str | None, Callable[[str], object]] = {
    **dict.fromkeys(["int", "integer", "long"], int),
    **dict.fromkeys(["float", "double"], float),
    "boolean": lambda text: _TRUTH[text.strip().lower()],
}

# Per attribute, a value for each node or edge; None where it has none.
Columns = dict[str, list[Any]]


# An XML tree has no cycles, and searching it for some takes longer than parsing it.
@collector_paused()
def read_graphml(
    path: FilePath, *, names: str | None = None, undirected: bool = False
) -> pd.DataFrame:
    """Read a GraphML file as edges with their attributes. Nodes without an edge are left out.

    Parameters
    ----------
    path
        The file, which may be compressed.
    names
        The node attribute that names nodes, or ``"id"``. By default the IDs, labelled by ``label``
        or ``name``; but ``name`` where the IDs are only numbers, as in Cytoscape's and igraph's.
    undirected
        Accept undirected edges, and give each in both directions.

    Returns
    -------
    DataFrame
        ``source``, ``target`` and a column for each attribute of the edges.

    Examples
    --------
    >>> import networkx as nx
    >>> nx.write_graphml(nx.DiGraph([("TP53", "BAX")]), "network.graphml")
    >>> kp.read_graphml("network.graphml").to_numpy().tolist()
    [['TP53', 'BAX']]
    """
    file = Source(path)
    content = file.read_bytes()
    try:
        root = fromstring(content)
        if not content.isascii() or b"&#" in content:
            _compose_accents(root)
        space = root.tag.removesuffix("graphml")
        graphs, nodes, edges = (list(root.iter(space + tag)) for tag in ("graph", "node", "edge"))
        if len(root.findall(space + "graph")) != 1 or list(root.iter(space + "hyperedge")):
            raise ValueError("it must hold one graph, without hyperedges")
        ids = [node.get("id", "") for node in nodes]
        sources, targets = ([edge.get(end, "") for edge in edges] for end in ENDS)
        if not all(chain(ids, sources, targets)):
            raise ValueError("a node lacks its id, or an edge its source or target")
        about, columns = _columns(root, space, "node", nodes), _columns(root, space, "edge", edges)
    except (ParseError, ValueError, LookupError) as cause:
        raise file.damaged(cause, "GraphML") from None

    name = _node_names(file, ids, {*sources, *targets}, about, names)
    labels = {
        name[node]: str(shown)
        for attribute in ("name", "label")
        for node, shown in zip(ids, about.get(attribute, ()), strict=False)
        if shown
    }
    sources, targets = ([name[node] for node in end] for end in (sources, targets))
    if rows := _undirected(graphs, space, edges):
        if not require(undirected, bool, "undirected"):
            raise file.error(
                "The graph has undirected edges, which do not say which way data flows. Export it "
                + advice("as directed, or pass `undirected=True` for an edge in each direction.")
            )
        for column, back in [(sources, targets), (targets, sources)]:
            column += [back[row] for row in rows]
        columns = {key: values + [values[row] for row in rows] for key, values in columns.items()}
    columns = {f"edge_{key}" if key in ENDS else key: values for key, values in columns.items()}
    return edge_table(file, sources, targets, columns, labels)


def _compose_accents(root: Element) -> None:
    """As in every other file, so that names match however the accents were stored."""
    for element in root.iter():
        if element.text and not element.text.isascii():
            element.text = unicodedata.normalize("NFC", element.text)
        for key, value in element.items():
            if not value.isascii():
                element.set(key, unicodedata.normalize("NFC", value))


def _undirected(graphs: list[Element], space: str, edges: list[Element]) -> list[int]:
    """The rows of the edges that say so themselves, or else whose graph does."""
    plain = (graph for graph in graphs if graph.get("edgedefault") != "directed")
    by_default = {edge for graph in plain for edge in graph.findall(space + "edge")}
    said = (_TRUTH.get(edge.get("directed", ""), edge not in by_default) for edge in edges)
    return [row for row, is_directed in enumerate(said) if not is_directed]


def _columns(root: Element, space: str, tag: str, elements: list[Element]) -> Columns:
    """The attributes of nodes or of edges. Only edges take defaults, which would name no node."""
    keys: dict[str | None, tuple[list[object], Callable[[str], object]]] = {}
    columns: Columns = {}
    for key in root.findall(space + "key"):
        # Cytoscape declares one ID for nodes, and again for edges.
        applies = key.get("for", "all") in (tag, "all")
        if applies or key.get("id") not in keys:
            name = key.get("attr.name") or key.get("id", "")
            values = columns.setdefault(name, [None] * len(elements))
            convert = _TYPES.get(key.get("attr.type"), str)
            keys[key.get("id")] = values, convert
            if applies and tag == "edge" and (default := key.findtext(space + "default")):
                values[:] = [convert(default)] * len(elements)
    data_tag = space + "data"
    drawn = columns.setdefault("label", [None] * len(elements))
    for row, element in enumerate(elements):
        for data in element.findall(data_tag):
            if (found := keys.get(data.get("key"))) is None:
                raise ValueError(f"no key {brief(data.get('key'))} is declared")
            if len(data):  # yEd's drawing
                drawn[row] = data.findtext(f".//{{*}}{tag.title()}Label") or drawn[row]
            elif data.text or found[1] is str:
                found[0][row] = found[1](data.text or "")
    return {name: values for name, values in columns.items() if values.count(None) < len(values)}


def _node_names(
    file: Source, ids: list[str], ends: set[str], about: Columns, attribute: str | None
) -> dict[str, str]:
    """By ID, also for the ends of edges that are not declared as nodes."""
    undeclared = sorted(ends.difference(ids))
    if attribute is None:
        named = not undeclared and all(about.get("name", [None]))
        attribute = "name" if named and all(map(_SERIAL_NUMBER.fullmatch, ids)) else "id"
    ids = ids + undeclared
    values = ids if attribute == "id" else about.get(attribute, [])
    pairs = zip_longest(ids, values)
    names = {node: "" if value is None else str(value).strip() for node, value in pairs}
    choices = preview(sorted({"id", *about}))
    fix = advice("Give `names=` one of {} that tells all nodes apart.", choices)
    if blank := [node for node, name in names.items() if not name]:
        raise file.error(f"Node {preview(blank)} has no {brief(attribute)}. " + fix, None, blank)
    if twice := repeated(names.values()):
        raise file.error(f"Several nodes are named {preview(twice)}. " + fix, None, twice)
    return names
