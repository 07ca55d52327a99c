"""A second graph on a prior's names, in the registry's order."""

from typing import TypeAlias, TypedDict, Unpack, overload

import networkx as nx
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kpnn2_pyg.arguments import positive_integer, require
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief, preview
from kpnn2_pyg.graph import tile_edges
from kpnn2_pyg.prior.edgelist.edges import (
    ENDS,
    check_columns,
    check_distinct_nodes,
    check_filled,
    table_of,
)
from kpnn2_pyg.prior.spec import Spec, registry_of
from kpnn2_pyg.registry import Indices, NameRegistry

Graph: TypeAlias = pd.DataFrame | nx.Graph


class _Options(TypedDict, total=False):
    undirected: bool
    drop_unknown: bool
    num_graphs: int


@overload
def align_edges(
    graph: Graph, spec: Spec | NameRegistry, *, weight: None = None, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def align_edges(
    graph: Graph, spec: Spec | NameRegistry, *, weight: str, **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def align_edges(
    graph: Graph,
    spec: Spec | NameRegistry,
    *,
    weight: str | None = None,
    undirected: bool = False,
    drop_unknown: bool = False,
    num_graphs: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    """The ``edge_index`` of a named graph, over the rows of a prior's ``x``.

    Edges are ordered by target and then source. A repeated edge counts once.

    Parameters
    ----------
    graph
        A DataFrame with columns ``source`` and ``target``, or a NetworkX graph.
    spec
        The parsed prior, or its registry.
    weight
        A column or edge attribute. The result is then ``(edge_index, edge_weight)``.
    undirected
        Add each edge's reverse, as always for an undirected NetworkX graph.
    drop_unknown
        Leave out edges with an end that the prior lacks, instead of raising.
    num_graphs
        Repeat the graph for a batch of this many samples.

    Returns
    -------
    Tensor or tuple of Tensor
        ``edge_index`` ``[2, edges]``; with ``weight``, also ``edge_weight`` ``[edges]``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> kp.align_edges(pd.DataFrame({"source": ["b"], "target": ["a"]}), spec, undirected=True)
    tensor([[1, 0],
            [0, 1]])
    """
    registry = registry_of(spec)
    num_graphs = positive_integer(num_graphs, "num_graphs")
    undirected = require(undirected, bool, "undirected")
    undirected = undirected or (isinstance(graph, nx.Graph) and not graph.is_directed())
    graph = _checked_table(graph, weight)
    ends = _positions(graph, registry, require(drop_unknown, bool, "drop_unknown"))
    known = (ends[0] >= 0) & (ends[1] >= 0)
    ends = ends[:, known]
    values = np.ones(known.sum(), np.float32) if weight is None else _numbers(graph[weight], known)
    if not (finite := np.isfinite(values)).all():
        pairs = _pairs(registry, ends[:, ~finite])
        raise Kpnn2Error(
            f"{brief(weight)} is not a finite number for {preview(pairs)}. Give every edge a "
            "weight, or leave out `weight`.",
            pairs,
        )
    if undirected:
        ends, values = np.concatenate([ends, ends[::-1]], axis=1), np.tile(values, 2)
    keys = ends[1] * registry.num_nodes + ends[0]
    _, first, copies = np.unique(keys, return_index=True, return_inverse=True)
    if (differs := values != values[first][copies]).any():
        pairs = _pairs(registry, ends[:, differs])
        raise Kpnn2Error(
            f"The graph repeats {preview(pairs)} with different weights. Keep one weight for each "
            "edge; in an undirected graph both directions are the same edge.",
            pairs,
        )
    single = torch.from_numpy(np.ascontiguousarray(ends[:, first]))
    edge_index = tile_edges(single, registry.num_nodes, num_graphs)
    if weight is None:
        return edge_index
    return edge_index, torch.from_numpy(values[first]).repeat(num_graphs)


def _checked_table(graph: Graph, weight: str | None) -> pd.DataFrame:
    if weight in ENDS:
        raise Kpnn2Error(f"`weight` must name a column of numbers, not {brief(weight)}.")
    wanted = ENDS if weight is None else [*ENDS, weight]
    if isinstance(graph, nx.Graph):
        check_distinct_nodes(graph, AlignmentError)
        graph = table_of(graph.edges(data=True), wanted[2:])
    check_columns(graph, wanted, "graph", Kpnn2Error)
    for end in ENDS:
        check_filled(graph[end], "graph", AlignmentError)
    return graph


def _positions(table: pd.DataFrame, registry: NameRegistry, drop_unknown: bool) -> Indices:
    names = list(map(str, table["source"].tolist() + table["target"].tolist()))
    found = registry.find(names)
    ends = found.reshape(2, len(table))
    unknown = sorted({names[i] for i in np.flatnonzero(found < 0)})
    if unknown and not (ends >= 0).all(axis=0).any():
        raise AlignmentError(
            f"No edge of the graph joins two nodes of the prior. It names {preview(unknown)}, the "
            f"prior {preview(registry.names)}. Match the spelling.",
            unknown,
        )
    if unknown and not drop_unknown:
        raise AlignmentError(
            f"The graph names {preview(unknown)}, which the prior lacks. Match the spelling, or "
            "pass drop_unknown=True to align_edges to leave out their edges.",
            unknown,
        )
    return ends


def _numbers(column: pd.Series, rows: NDArray[np.bool_]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return pd.to_numeric(column[rows], errors="coerce").to_numpy(np.float32, na_value=np.nan)


def _pairs(registry: NameRegistry, ends: Indices) -> list[tuple[str, str]]:
    return list(dict.fromkeys(zip(*registry.names_at(ends), strict=True)))
