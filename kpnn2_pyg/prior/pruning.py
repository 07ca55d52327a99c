"""Cut a prior to what was measured and what is wanted."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import name_collection, require
from kpnn2_pyg.errors import PriorError, brief, preview
from kpnn2_pyg.prior.edges import Edges, Mask, isolated_nodes, read_edges
from kpnn2_pyg.prior.labels import with_labels
from kpnn2_pyg.prior.topology import interior_graph, nodes_on_cycles, reachable


@dataclass(frozen=True, repr=False, eq=False)
class PruneReport:
    """What `prune` kept and what went. Printing it gives the counts.

    Attributes
    ----------
    kept_inputs, unmeasured_inputs : tuple of str
        The prior's inputs that remain, and those that were not in ``inputs``.
    unused_features : tuple of str
        Names in ``inputs`` that are not inputs of the pruned prior.
    dropped_nodes, dropped_outputs : tuple of str
        Every node that went, and those of them that were in ``outputs``.
    dropped_edges, repeated_edges : DataFrame
        The edges that went, and the rows merged into an earlier row for the same edge.
    """

    kept_inputs: tuple[str, ...]
    unmeasured_inputs: tuple[str, ...]
    unused_features: tuple[str, ...]
    dropped_nodes: tuple[str, ...]
    dropped_outputs: tuple[str, ...]
    dropped_edges: pd.DataFrame
    repeated_edges: pd.DataFrame

    def __repr__(self) -> str:
        text = (
            f"Kept {len(self.kept_inputs):,} inputs; {len(self.unmeasured_inputs):,} were not "
            f"measured, and {len(self.unused_features):,} features are unused. Dropped "
            f"{len(self.dropped_nodes):,} nodes, {len(self.dropped_edges):,} edges and "
            f"{len(self.repeated_edges):,} repeated rows."
        )
        if self.dropped_outputs:
            text += f" No input reaches the wanted outputs {preview(self.dropped_outputs)}."
        return text


def prune(
    edgelist: pd.DataFrame | nx.DiGraph,
    inputs: Iterable[Any] | None = None,
    outputs: Iterable[Any] | None = None,
    *,
    root: str | None = None,
) -> tuple[pd.DataFrame, PruneReport]:
    """Keep the edges that lie on a path from a measured input to a wanted output.

    A node that had parents never becomes an input: a pathway that loses all its genes goes too.
    Rows that repeat an edge become one; where another column differs among them, it holds all
    their values, joined by ``"; "``.

    Parameters
    ----------
    edgelist
        As for `parse_layered`. Cycles are allowed.
    inputs
        The measured names, such as ``table.columns``. Paths start at those that have no parent
        or lie on a cycle. By default nothing is cut for want of data.
    outputs
        The nodes to keep paths to. By default all.
    root
        The name of a new node to be fed by ``outputs``, or else by every sink.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "P", "Q"], "target": ["P", "Q", "Y", "Y"]})
    >>> edges, report = kp.prune(edges, inputs=["a"])
    >>> report.dropped_nodes
    ('Q', 'b')
    """
    edges = read_edges(edgelist)
    graph = interior_graph(edges.sources, edges.targets)
    parentless = ~edges.marks(edges.targets)
    keep = np.ones(len(edges.sources), dtype=bool)
    features, starts = [], parentless
    if inputs is not None:
        features = name_collection(inputs, "inputs")
        starts = _measured_starts(edges, features, parentless, graph)
        fed = edges.marks(reachable(graph, edges.targets[starts[edges.sources]]))
        keep &= (starts | fed)[edges.sources]
    wanted = np.zeros(0, dtype=np.int64)
    if outputs is not None:
        wanted = edges.codes(name_collection(outputs, "outputs"), "outputs")
        keep &= edges.marks(reachable(graph.reverse(copy=False), wanted))[edges.targets]
    if not keep.any():
        raise PriorError(
            "No path leads from `inputs` to `outputs`. Check that edges point the way data "
            "flows, from genes to pathways."
        )

    repeats = edges.keys().duplicated()
    table = edges.to_table()
    pruned = _merge_repeats(table[keep], edges.keys()[keep])
    feeds, fed = edges.marks(edges.sources[keep]), edges.marks(edges.targets[keep])
    if root is not None:
        tops = fed & (~feeds if outputs is None else edges.marks(wanted))
        exact = [name for name in table.columns[2:] if pruned[name].dtype.kind in "iub"]
        # Nullable types, or the root's blank cells would turn these columns into floats.
        pruned = pruned.astype({name: pruned[name].convert_dtypes().dtype for name in exact})
        pruned = pd.concat([pruned, _root_edges(edges, tops, root)], ignore_index=True)

    kept_inputs = edges.names[starts & feeds].tolist()
    used, gone = set(kept_inputs), ~(feeds | fed)
    return with_labels(pruned, edges.labels), PruneReport(
        kept_inputs=tuple(kept_inputs),
        unmeasured_inputs=tuple(edges.names[parentless & ~starts]),
        unused_features=tuple(name for name in features if name not in used),
        dropped_nodes=tuple(sorted([*edges.names[gone], *isolated_nodes(edgelist)])),
        dropped_outputs=tuple(edges.names[gone & edges.marks(wanted)]),
        dropped_edges=table[~keep & ~repeats].reset_index(drop=True),
        repeated_edges=table[repeats].reset_index(drop=True),
    )


def _measured_starts(edges: Edges, features: list[str], parentless: Mask, graph: Any) -> Mask:
    codes = edges.find(features)
    measured = edges.marks(codes[codes >= 0])
    starts = measured & parentless
    if (measured & ~parentless).any():
        starts |= measured & edges.marks(list(nodes_on_cycles(graph)))
    if not starts.any():
        advice = (
            "Some are nodes with parents, so the prior may point the wrong way: edges must run "
            "from what is measured to what is computed."
            if measured.any()
            else "Names are matched exactly, so both must use the same kind of ID and letter case."
        )
        raise PriorError(
            f"None of `inputs` ({preview(features)}) is an input of the prior "
            f"({preview(edges.names[parentless].tolist())}). {advice}",
            features,
        )
    return starts


def _merge_repeats(table: pd.DataFrame, keys: pd.Index) -> pd.DataFrame:
    first = ~keys.duplicated()
    merged = table[first].set_axis(keys[first])
    shared = keys.duplicated(keep=False)
    repeats = table[shared].set_axis(keys[shared])
    for name in table.columns[2:]:
        values = repeats[name].dropna()
        texts = values.astype(str)
        distinct = texts[~pd.MultiIndex.from_arrays([texts.index, texts]).duplicated()]
        joined = distinct[distinct.index.duplicated(keep=False)].groupby(level=0).agg("; ".join)
        known = values[~values.index.duplicated()]
        column = merged[name]
        if len(joined):
            column, known = column.astype(object), known.astype(object)
            known.loc[joined.index] = joined
        merged[name] = column.mask(column.index.isin(known.index), known) if len(known) else column
    return merged.reset_index(drop=True)


def _root_edges(edges: Edges, tops: Mask, root: str) -> pd.DataFrame:
    if not require(root, str, "root").strip() or edges.find([root])[0] >= 0:
        raise PriorError(f"`root` must be a new, non-empty name, not {brief(root)}.", [root])
    if not tops.any():
        raise PriorError("The prior has no sink to feed `root`. Name its feeders in `outputs`.")
    return pd.DataFrame({"source": edges.names[tops], "target": root})
