"""A control for a prior: the same degrees, other partners."""

from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_integer
from kpnn2_pyg.errors import Kpnn2Error, PriorError, brief
from kpnn2_pyg.prior.build import refuse_repeats
from kpnn2_pyg.prior.edgelist.edges import Edgelist, as_edges
from kpnn2_pyg.prior.edgelist.topology import longest_path_layers
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices

# Each round offers every edge one swap.
_ROUNDS = 16


def rewire(prior: Spec | Edgelist, seed: int = 0) -> Any:
    """Swap the targets of random pairs of edges. Every node keeps its in- and out-degree.

    In an acyclic prior, swapped edges leave the same layer, so every node keeps its layer too.
    Signs and other columns stay with the source. Self-loops stay, and none is made.

    Parameters
    ----------
    prior
        A spec, which gives a spec with the same nodes, widths and roles; or an edge table or
        graph, which gives an edge table. The result does not depend on the order of its rows.
    seed
        The same seed gives the same control.

    Returns
    -------
    Spec or DataFrame
        The rewired prior: a spec if ``prior`` is one, and otherwise an edge table.

    Examples
    --------
    >>> spec = kp.parse_layered(kp.datasets.reactome())
    >>> control = kp.rewire(spec, seed=1)
    >>> control.layer_nodes == spec.layer_nodes, control == spec
    (True, False)
    """
    if not is_integer(seed) or seed < 0:
        raise Kpnn2Error(f"`seed` must be an integer from 0 up, not {brief(seed)}.")
    if isinstance(prior, Spec):
        return _rewired_spec(prior, seed)
    edges = as_edges(prior)
    refuse_repeats(edges)
    try:
        groups = longest_path_layers(edges)
    except PriorError:
        groups = edges.marks(edges.targets).astype(np.int64)
    order = edges.keys().argsort()
    table = edges.to_table().iloc[order].reset_index(drop=True)
    targets = _swapped(edges.sources[order], edges.targets[order], groups, seed)
    table["target"] = edges.names[targets]
    return table


def _rewired_spec(spec: Spec, seed: int) -> Spec:
    old = spec.registry
    groups = 2 * old.layers + np.isin(np.arange(old.num_nodes), old.inputs)
    targets = _swapped(old.sources, old.targets, groups, seed)
    order = np.argsort(targets * old.num_nodes + old.sources)
    registry = old.replace(
        sources=old.sources[order], targets=targets[order], signs=old.signs[order]
    )
    return type(spec)(registry, spec._attributes.iloc[order].reset_index(drop=True))


def _swapped(sources: Indices, targets: Indices, groups: Indices, seed: int) -> Indices:
    """New targets, exchanged among edges whose sources are in the same group."""
    rng, targets, size = np.random.default_rng(seed), targets.copy(), len(groups)
    movable = np.flatnonzero(sources != targets)
    group = groups[sources].astype(np.min_scalar_type(groups.max()))
    for _ in range(_ROUNDS):
        order = rng.permutation(movable)
        order = order[np.argsort(group[order], kind="stable")][rng.integers(2) :]
        pairs = order[: len(order) // 2 * 2].reshape(-1, 2)
        # Declining some swaps keeps a pair that has only each other from swapping in lockstep.
        pairs = pairs[(group[pairs[:, 0]] == group[pairs[:, 1]]) & (rng.random(len(pairs)) < 0.9)]
        offered = targets[pairs[:, ::-1]]
        keys = np.concatenate([sources * size + targets, (sources[pairs] * size + offered).ravel()])
        taken = pd.Index(keys).duplicated(keep=False)[len(sources) :].reshape(-1, 2)
        free = ~(taken | (sources[pairs] == offered)).any(axis=1)
        targets[pairs[free]] = offered[free]
    return targets
