"""Making a prior smaller or shallower, and joining priors."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import positive_integer
from kpnn2_pyg.errors import Kpnn2Error, PriorError, advice
from kpnn2_pyg.prior.edgelist.display_labels import with_labels
from kpnn2_pyg.prior.edgelist.edges import Edgelist, Edges, Mask, append_rows, as_edges
from kpnn2_pyg.prior.edgelist.merging import merge_repeats
from kpnn2_pyg.prior.edgelist.signs import SIGN, edge_signs
from kpnn2_pyg.prior.edgelist.topology import count_ancestors, longest_path_layers
from kpnn2_pyg.registry import Indices, expand_ranges


def filter_sets(edgelist: Edgelist, min_size: int = 1, max_size: int | None = None) -> pd.DataFrame:
    """Remove the sets with too few or too many inputs beneath them, at any depth.

    What fed a removed set feeds the nearest kept sets above it, so those keep their size. To
    count measured genes only, `prune` first.

    Parameters
    ----------
    edgelist
        A DataFrame with columns ``source`` and ``target``, or a directed graph.
    min_size, max_size
        The fewest and the most inputs that a kept set has. By default there is no upper limit.

    Returns
    -------
    DataFrame
        The edges among the inputs and the kept sets.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "P"], "target": ["P", "Q", "Q"]})
    >>> kp.filter_sets(edges, min_size=2).to_numpy().tolist()
    [['b', 'Q'], ['a', 'Q']]
    """
    lowest = positive_integer(min_size, "min_size")
    highest = np.inf if max_size is None else positive_integer(max_size, "max_size")
    edges = merge_repeats(as_edges(edgelist))
    layers = longest_path_layers(edges)
    is_set = layers > 0
    (sizes,) = count_ancestors(edges.sources, edges.targets, ~is_set[None], layers)
    removed = is_set & ((sizes < lowest) | (sizes > highest))
    if removed[is_set].all():
        raise PriorError(
            f"No set is within these limits: sizes run from {sizes[is_set].min():,} to "
            f"{sizes.max():,}. " + advice("Widen `min_size` and `max_size`.")
        )
    return _bypass(edges, removed, layers)


def cut_depth(edgelist: Edgelist, depth: int) -> pd.DataFrame:
    """Keep the top ``depth`` levels of sets; inputs of deeper ones feed the nearest kept ones.

    Sinks are level 1, and any other set is one below the deepest that it feeds, so the result
    has at most ``depth`` hops. Cut before you add a root.

    Parameters
    ----------
    edgelist
        A DataFrame with columns ``source`` and ``target``, or a directed graph.
    depth
        How many levels to keep.

    Returns
    -------
    DataFrame
        The edges among the inputs and the kept sets.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "P", "Q"], "target": ["P", "Q", "R"]})
    >>> kp.cut_depth(edges, 2).to_numpy().tolist()
    [['Q', 'R'], ['a', 'Q']]
    """
    depth = positive_integer(depth, "depth")
    edges = merge_repeats(as_edges(edgelist))
    layers = longest_path_layers(edges)
    inner = edges.take(layers[edges.sources] > 0)
    below_top = longest_path_layers(replace(inner, sources=inner.targets, targets=inner.sources))
    return _bypass(edges, (layers > 0) & (below_top >= depth), layers)


def join_priors(*edgelists: Edgelist) -> pd.DataFrame:
    """One prior with the edges, columns and labels of all. Equal names are one node.

    Repeated edges are merged as in `prune`. Of two labels for a node, the first stays.

    Parameters
    ----------
    edgelists
        Edge tables or directed graphs.

    Returns
    -------
    DataFrame
        Each edge once. A column that a prior lacks is blank in its rows.

    Examples
    --------
    >>> first = pd.DataFrame({"source": ["a"], "target": "P"})
    >>> second = pd.DataFrame({"source": ["a", "b"], "target": "P"})
    >>> kp.join_priors(first, second).source.tolist()
    ['a', 'b']
    """
    if not edgelists:
        raise Kpnn2Error("Give join_priors the priors to join: join_priors(first, second).")
    parts = [as_edges(edgelist) for edgelist in edgelists]
    labels = {node: label for part in parts[::-1] for node, label in part.labels.items()}
    table = append_rows(*(part.to_table() for part in parts))
    return merge_repeats(replace(as_edges(table), labels=labels)).to_table()


def _bypass(edges: Edges, removed: Mask, layers: Indices) -> pd.DataFrame:
    """Replace each path through removed nodes by an edge, with the product of its signs.

    Where the paths between two nodes differ in sign, their edge has the sign 0.
    """
    signed = SIGN in edges.attributes
    signs = edge_signs(edges, SIGN if signed else None)
    leaving = np.flatnonzero(removed[edges.sources])
    leaving = leaving[np.argsort(-layers[edges.sources[leaving]], kind="stable")]
    exits: dict[int, set[tuple[int, int]]] = defaultdict(set)
    columns = (column[leaving].tolist() for column in (edges.sources, edges.targets, signs))
    for source, target, sign in zip(*columns, strict=True):
        onward = exits[target] if removed[target] else [(target, 1)]
        exits[source].update((end, sign * later) for end, later in onward)
    counts = np.zeros(len(removed), dtype=np.int64)
    counts[list(exits)] = list(map(len, exits.values()))
    flat = np.array([end for node in sorted(exits) for end in sorted(exits[node])], np.int64)
    ends, factors = flat.reshape(-1, 2).T

    entering = np.flatnonzero(~removed[edges.sources] & removed[edges.targets])
    via = edges.targets[entering]
    chosen = expand_ranges((np.cumsum(counts) - counts)[via], counts[via])
    entering = np.repeat(entering, counts[via])
    direct = ~(removed[edges.sources] | removed[edges.targets])
    size = len(removed)
    keys = np.concatenate([edges.keys()[direct], edges.sources[entering] * size + ends[chosen]])
    paths = pd.Series(np.concatenate([signs[direct], signs[entering] * factors[chosen]]))
    by_edge = paths.groupby(keys, sort=False).agg(["min", "max"])

    sources, targets = np.divmod(by_edge.index.to_numpy()[direct.sum() :], size)
    added = pd.DataFrame({"source": edges.names[sources], "target": edges.names[targets]})
    table = append_rows(edges.take(direct).to_table(), added)
    if signed:
        table[SIGN] = by_edge["min"].where(by_edge["min"] == by_edge["max"], 0).to_numpy()
    return with_labels(table, edges.labels)
