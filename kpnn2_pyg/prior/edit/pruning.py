"""Cut a prior to what was measured and what is wanted."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import name_collection, require
from kpnn2_pyg.errors import PriorError, brief, preview
from kpnn2_pyg.prior.edgelist.display_labels import with_labels
from kpnn2_pyg.prior.edgelist.edges import (
    Edgelist,
    Edges,
    Mask,
    append_rows,
    as_edges,
    isolated_nodes,
)
from kpnn2_pyg.prior.edgelist.merging import merge_repeats
from kpnn2_pyg.prior.edgelist.mismatch import Mismatch
from kpnn2_pyg.prior.edgelist.topology import interior_graph, nodes_on_cycles, reachable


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
    hints : tuple of str
        Why unused features may be unmeasured inputs under another spelling, with the fix.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> _, report = kp.prune(edges, inputs=["a"])
    >>> report.unmeasured_inputs, report.measured_share
    (('b',), 0.5)
    """

    kept_inputs: tuple[str, ...]
    unmeasured_inputs: tuple[str, ...]
    unused_features: tuple[str, ...]
    dropped_nodes: tuple[str, ...]
    dropped_outputs: tuple[str, ...]
    dropped_edges: pd.DataFrame
    repeated_edges: pd.DataFrame
    hints: tuple[str, ...]

    @property
    def measured_share(self) -> float:
        """The kept inputs, as a share of those and the unmeasured ones."""
        return len(self.kept_inputs) / (len(self.kept_inputs) + len(self.unmeasured_inputs) or 1)

    def __repr__(self) -> str:
        text = (
            f"Kept {len(self.kept_inputs):,} inputs ({self.measured_share:.1%}); "
            f"{len(self.unmeasured_inputs):,} were not measured, and "
            f"{len(self.unused_features):,} features are unused. Dropped "
            f"{len(self.dropped_nodes):,} nodes, {len(self.dropped_edges):,} edges and "
            f"{len(self.repeated_edges):,} repeated rows."
        )
        if self.dropped_outputs:
            text += f" No input reaches the wanted outputs {preview(self.dropped_outputs)}."
        return " ".join([text, *self.hints])


def prune(
    edgelist: Edgelist,
    inputs: Iterable[object] | None = None,
    outputs: Iterable[object] | None = None,
    *,
    root: str | None = None,
) -> tuple[pd.DataFrame, PruneReport]:
    """Keep the edges that lie on a path from a measured input to a wanted output.

    A node that had parents never becomes an input: a pathway that loses all its genes goes too.
    Rows that repeat an edge become one; where another column differs among them, it holds all
    their values, joined by ``"; "``. Opposite values in the column ``sign`` raise.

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

    Returns
    -------
    edges : DataFrame
        The kept edges, with their other columns and labels.
    report : PruneReport
        What was kept and what went.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "P", "Q"], "target": ["P", "Q", "Y", "Y"]})
    >>> edges, report = kp.prune(edges, inputs=["a"])
    >>> report.dropped_nodes
    ('Q', 'b')
    """
    edges = as_edges(edgelist)
    graph = interior_graph(edges.sources, edges.targets)
    keep = np.ones(len(edges.sources), dtype=bool)
    features, starts, hints = [], edges.parentless, []
    if inputs is not None:
        features = name_collection(inputs, "inputs")
        starts, mismatch = measure_overlap(edges, features, graph)
        if mismatch.is_fatal:
            raise PriorError(mismatch.summary(), mismatch.unused)
        if mismatch.damage:
            warnings.warn(f"Measured inputs are being dropped. {mismatch.damage[0]}", stacklevel=2)
        hints = mismatch.hints
        fed = edges.marks(reachable(graph, edges.targets[starts[edges.sources]]))
        keep &= (starts | fed)[edges.sources]
    wanted = np.zeros(0, dtype=np.int64)
    if outputs is not None:
        wanted = edges.codes(outputs, "outputs")
        keep &= edges.marks(reachable(graph.reverse(copy=False), wanted))[edges.targets]
    if not keep.any():
        raise PriorError(
            "No path leads from `inputs` to `outputs`. Check that edges point the way data "
            "flows, from genes to pathways."
        )

    repeats = edges.keys().duplicated()
    pruned = merge_repeats(edges.take(keep)).to_table()
    feeds, fed = edges.marks(edges.sources[keep]), edges.marks(edges.targets[keep])
    if root is not None:
        tops = fed & (~feeds if outputs is None else edges.marks(wanted))
        pruned = append_rows(pruned, _root_edges(edges, tops, root))
        with_labels(pruned, edges.labels)

    kept_inputs = edges.names[starts & feeds].tolist()
    used, gone = set(kept_inputs), ~(feeds | fed)
    return pruned, PruneReport(
        kept_inputs=tuple(kept_inputs),
        unmeasured_inputs=tuple(edges.names[edges.parentless & ~starts]),
        unused_features=tuple(name for name in features if name not in used),
        dropped_nodes=tuple(sorted([*edges.names[gone], *isolated_nodes(edgelist)])),
        dropped_outputs=tuple(edges.names[gone & edges.marks(wanted)]),
        dropped_edges=edges.take(~keep & ~repeats).to_table(),
        repeated_edges=edges.take(repeats).to_table(),
        hints=tuple(hints),
    )


def measure_overlap(edges: Edges, features: list[str], graph: nx.DiGraph) -> tuple[Mask, Mismatch]:
    """The measured nodes where paths start, and what the other names show."""
    codes, parentless = edges.find(features), edges.parentless
    measured = edges.marks(codes[codes >= 0])
    starts = measured & parentless
    if (measured & ~parentless).any():
        starts |= measured & edges.marks(list(nodes_on_cycles(graph)))
    missing = edges.names[parentless & ~starts].tolist()
    unused = [features[i] for i in np.flatnonzero((codes < 0) | ~starts[codes])]
    return starts, Mismatch(missing, unused, int(starts.sum()), edges.names[edges.childless])


def _root_edges(edges: Edges, tops: Mask, root: str) -> pd.DataFrame:
    if not require(root, str, "root").strip() or edges.find([root])[0] >= 0:
        raise PriorError(f"`root` must be a new, non-empty name, not {brief(root)}.", [root])
    if not tops.any():
        raise PriorError("The prior has no sink to feed `root`. Name its feeders in `outputs`.")
    return pd.DataFrame({"source": edges.names[tops], "target": root})
