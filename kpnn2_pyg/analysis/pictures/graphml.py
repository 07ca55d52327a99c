"""A prior with its weights and scores, for Cytoscape."""

import re
from typing import Any

import networkx as nx
import xarray as xr
from torch import nn

from kpnn2_pyg.analysis.pictures.selection import ranked
from kpnn2_pyg.analysis.pictures.weights import edge_weights, spec_of
from kpnn2_pyg.analysis.ranking.stored import MEASURES, checked, one_target, target_names
from kpnn2_pyg.errors import Kpnn2Error, preview
from kpnn2_pyg.io.source import FilePath
from kpnn2_pyg.io.writing import replacing_file
from kpnn2_pyg.prior.spec import Spec

_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def write_graphml(
    path: FilePath,
    model: nn.Module | Spec,
    ranking: xr.Dataset | None = None,
    target: Any = None,
    *,
    data: Any = None,
) -> None:
    """Write the whole network as GraphML, for Cytoscape.

    Nodes have ``name`` (the ID), ``label``, ``kind`` and ``layer``. Edges have ``weight``, and
    ``sign`` in a signed prior.

    Parameters
    ----------
    path
        The file. It is replaced whole or not at all.
    model
        A module with our layers, or a spec for a network without weights.
    ranking
        Gives the nodes ``n_inputs``, ``score``, ``p``, ``q``, ``direction``, ``theme``,
        ``reliance`` and ``stability``; for several targets, as ``score: <target>``.
    target
        The one target to write. Weights are then signed as in `plot_subnetwork`.
    data
        The table on which a predictor's nodes are turned to rise with its output for ``target``,
        since a free node's sign is arbitrary. Without it, the inputs vary independently.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": [*"abcd"], "target": [*"PPQQ"]}))
    >>> table, y, _ = kp.simulate(spec, "Q", samples=60)
    >>> ranking = kp.rank_nodes(spec, table, y, repeats=1, progress=False)
    >>> kp.write_graphml("network.graphml", spec, ranking)
    """
    ranking = None if ranking is None else checked(ranking)
    spec = spec_of(model, ranking)
    if target is not None:
        if ranking is None:
            raise Kpnn2Error("`target` chooses among the targets of a `ranking`. Pass one.")
        ranking = ranking.sel(target=[target := one_target(ranking, target)])
    registry = spec.registry
    check_names(spec)

    graph = nx.DiGraph()
    kinds = dict.fromkeys(spec.output_nodes, "output") | dict.fromkeys(spec.input_nodes, "input")
    for (name, label), layer in zip(spec.labels.items(), registry.layers.tolist(), strict=True):
        label = _NOT_XML.sub(" ", label)
        graph.add_node(name, name=name, label=label, kind=kinds.get(name, "hidden"), layer=layer)
    ends = list(zip(*registry.names_at([registry.sources, registry.targets]), strict=True))
    graph.add_edges_from(ends)
    if registry.signs.any():
        nx.set_edge_attributes(graph, dict(zip(ends, registry.signs.tolist(), strict=True)), "sign")
    if not isinstance(model, Spec):
        nx.set_edge_attributes(graph, edge_weights(model, target, data).to_dict(), "weight")
    if ranking is not None:
        _add_scores(graph, ranking)
    with replacing_file(path) as draft:
        nx.write_graphml_xml(graph, draft)


def check_names(spec: Spec) -> None:
    if unfit := [name for name in spec.registry.names if _NOT_XML.search(name)]:
        raise Kpnn2Error(
            f"GraphML cannot hold the control characters in {preview(unfit)}. Rename those nodes.",
            unfit,
        )


def _add_scores(graph: nx.DiGraph, ranking: xr.Dataset) -> None:
    targets = target_names(ranking)
    for target in targets:
        table = ranked(ranking, target)
        suffix = f": {_NOT_XML.sub(' ', target)}" if len(targets) > 1 else ""
        for measure in [*MEASURES, "direction", "theme"]:
            nx.set_node_attributes(graph, table[measure].to_dict(), measure + suffix)
    nx.set_node_attributes(graph, table["n_inputs"].to_dict(), "n_inputs")
