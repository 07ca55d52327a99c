"""Giving a prior's nodes other names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error, PriorError, advice, brief, preview
from kpnn2_pyg.prior.edgelist.display_labels import with_labels
from kpnn2_pyg.prior.edgelist.edges import ENDS, Edgelist, Edges, as_edges
from kpnn2_pyg.prior.edgelist.merging import merge_repeats
from kpnn2_pyg.prior.edgelist.mismatch import near_misses
from kpnn2_pyg.registry import Indices, expand_ranges


def separate_nodes(
    edgelist: Edgelist, side: str = "target", suffix: str = " (factor)"
) -> pd.DataFrame:
    """Add a suffix to every name on one side, so that a factor is not the gene of its name.

    The result has two layers and no cycle. The other side keeps the names of the data.

    Parameters
    ----------
    edgelist
        A DataFrame with columns ``source`` and ``target``, or a directed graph.
    side
        ``"source"`` or ``"target"``: the column to rename.
    suffix
        The text to add to each name.

    Returns
    -------
    DataFrame
        The renamed edges. Labels get the suffix too.

    Examples
    --------
    >>> regulons = pd.DataFrame({"source": ["MYC", "TERT"], "target": "MYC"})  # gene -> factor
    >>> kp.parse_layered(kp.separate_nodes(regulons)).layer_nodes
    (('MYC', 'TERT'), ('MYC (factor)',))
    """
    if side not in ENDS:
        raise Kpnn2Error(f"`side` must be 'source' or 'target', not {brief(side)}.")
    edges = as_edges(edgelist)
    own, other = (edges.sources, edges.targets)[:: 1 if side == "source" else -1]
    renamed = edges.names + require(suffix, str, "suffix")
    if taken := sorted(set(renamed[edges.marks(own)]) & set(edges.names[edges.marks(other)])):
        raise PriorError(f"The prior already has {preview(taken)}. Choose another `suffix`.", taken)
    table = edges.to_table()
    table[side] = renamed[own]
    labels = {node + suffix: label + suffix for node, label in edges.labels.items()}
    return with_labels(table, {**labels, **edges.labels})


def map_ids(
    edgelist: Edgelist, mapping: Mapping[Any, Any] | pd.Series | pd.DataFrame
) -> pd.DataFrame:
    """Rename nodes by a table. Names that it lacks stay, and `prune` counts them as unmeasured.

    A name with several new ones is repeated for each. Names with the same new one become one
    node, and their edges are merged as in `prune`.

    Parameters
    ----------
    edgelist
        A DataFrame with columns ``source`` and ``target``, or a directed graph.
    mapping
        From the prior's names to new ones: a dict, a Series, or a DataFrame of those two columns.

    Returns
    -------
    DataFrame
        The edges under their new names.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["P04637", "P01106"], "target": "Cell cycle"})
    >>> kp.map_ids(edges, {"P04637": "TP53"}).source.tolist()
    ['TP53', 'P01106']
    """
    edges, pairs = as_edges(edgelist), _pairs(mapping)
    old = edges.find(pairs["old"].tolist())
    if (old < 0).all():
        hints = list(map(str, near_misses(edges.names, pairs["old"].unique())))
        if (edges.find(pairs["new"].tolist()) >= 0).any():
            hints = ["Its new names are the prior's: swap its two sides."]
        raise PriorError(
            f"None of the names in `mapping` ({preview(pairs['old'].tolist()) or 'none'}) is in "
            f"the prior ({preview(edges.names.tolist())}). "
            + (hints[0] if hints else "It must lead from the prior's names to new ones.")
        )
    kept = np.flatnonzero(~edges.marks(old[old >= 0]))
    nodes = np.concatenate([old[old >= 0], kept])
    written = np.concatenate([pairs["new"].to_numpy(object)[old >= 0], edges.names[kept]])
    codes, names = pd.factorize(written, sort=True)
    _refuse_mixed_roles(edges, nodes, codes, names)

    counts = np.bincount(nodes)
    by_node, starts = codes[np.argsort(nodes, kind="stable")], np.cumsum(counts) - counts
    sizes = counts[edges.sources] * counts[edges.targets]
    copies = edges.take(np.repeat(np.arange(len(sizes)), sizes))
    steps = np.divmod(expand_ranges(np.zeros_like(sizes), sizes), counts[copies.targets])
    sources = by_node[starts[copies.sources] + steps[0]]
    targets = by_node[starts[copies.targets] + steps[1]]
    named = zip(edges.names[nodes], written, strict=True)
    labels = {new: edges.labels[name] for name, new in named if name in edges.labels}
    renamed = Edges(names, sources, targets, copies.attributes, labels)
    return merge_repeats(renamed).to_table()


def _pairs(mapping: object) -> pd.DataFrame:
    """The distinct pairs as text, without blanks."""
    if isinstance(mapping, Mapping):
        mapping = pd.Series(dict(mapping), dtype=object).explode()
    if isinstance(mapping, pd.Series):
        mapping = pd.DataFrame({"old": mapping.index, "new": mapping.to_numpy()})
    if not isinstance(mapping, pd.DataFrame) or mapping.shape[1] != 2:
        raise Kpnn2Error(
            "`mapping` must be a dict, a Series, or a DataFrame of two columns, such as "
            "table[['uniprot', 'symbol']]."
        )
    # Blanks make pandas read whole numbers, such as Entrez IDs, as floats.
    filled = mapping.set_axis(["old", "new"], axis=1).dropna().infer_objects().convert_dtypes()
    pairs = filled.astype(str).apply(lambda names: names.str.strip())
    return pairs[(pairs != "").all(axis=1)].drop_duplicates()


def _refuse_mixed_roles(edges: Edges, nodes: Indices, codes: Indices, names: np.ndarray) -> None:
    computed = edges.marks(edges.targets)[nodes]
    if mixed := names[np.intersect1d(codes[computed], codes[~computed])].tolist():
        raise PriorError(
            f"`mapping` would make an input and a computed node one, named {preview(mixed)}. "
            + advice("Remove those rows from it, or use <separate_nodes> first."),
            mixed,
        )
