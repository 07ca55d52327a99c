"""Which inputs each node can see."""

import numpy as np
from scipy.sparse import csr_array

from kpnn2_pyg.prior.layered import LayeredSpec
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Indices


def computed_nodes(spec: Spec) -> tuple[str, ...]:
    inputs = set(spec.input_nodes)
    return tuple(name for name in spec.registry.names if name not in inputs)


def node_members(spec: Spec) -> csr_array:
    """A sparse ``[computed nodes, inputs]`` that is 1 where the input is upstream of the node."""
    rows = spec.registry.positions(computed_nodes(spec))
    return upstream_inputs(spec)[rows].astype(np.float64).sorted_indices()


def depths(spec: Spec) -> Indices:
    """Each node's layer or, in a cyclic prior, its distance from the inputs; -1 if it has none."""
    registry = spec.registry
    if isinstance(spec, LayeredSpec):
        return registry.layers
    found = np.full(registry.num_nodes, -1)
    fresh, depth = registry.inputs, 0
    while len(fresh):
        found[fresh] = depth
        reached = registry.targets[found[registry.sources] == depth]
        fresh, depth = reached[found[reached] < 0], depth + 1
    return found


def upstream_inputs(spec: Spec) -> csr_array:
    """A sparse boolean ``[nodes, inputs]``, in the order of the registry and of its inputs."""
    registry = spec.registry
    size, inputs = registry.num_nodes, registry.inputs
    # Inputs are clamped, so nothing passes through them.
    live = ~np.isin(registry.targets, inputs)
    ends = registry.targets[live], registry.sources[live]
    parents = csr_array((np.ones(live.sum(), dtype=bool), ends), shape=(size, size))
    return _closure(parents, parents[:, inputs])


def signed_members(spec: Spec) -> csr_array:
    """As `node_members`, but -1 where all paths inhibit, and 0 where paths of both signs exist."""
    registry = spec.registry
    if not (registry.signs < 0).any():
        return node_members(spec)
    size, live = registry.num_nodes, ~np.isin(registry.targets, registry.inputs)
    # Each node is there twice, as raised and as lowered. An inhibiting edge crosses over.
    turn = size * (registry.signs[live] < 0)
    sources, targets = registry.sources[live], registry.targets[live]
    ends = np.append(targets + turn, targets + size - turn), np.append(sources, sources + size)
    parents = csr_array((np.ones(2 * live.sum(), dtype=bool), ends), shape=(2 * size, 2 * size))
    reached = _closure(parents, parents[:, registry.inputs]).astype(np.float64)
    rows = registry.positions(computed_nodes(spec))
    return reached[rows] - reached[rows + size]


def _closure(parents: csr_array, reached: csr_array) -> csr_array:
    fresh = reached
    while fresh.nnz:
        fresh = (parents @ fresh) > reached
        reached = reached + fresh
    return reached


def first_alike(reached: csr_array) -> np.ndarray:
    """For each row, the first that has the same entries."""
    reached = reached.sorted_indices()
    first: dict[bytes, int] = {}
    rows = np.split(reached.indices, reached.indptr[1:-1])
    return np.array([first.setdefault(row.tobytes(), i) for i, row in enumerate(rows)])
