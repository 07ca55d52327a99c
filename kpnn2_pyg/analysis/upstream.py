"""Which inputs each node can see."""

from typing import Any

import numpy as np

from kpnn2_pyg.prior.spec import Spec


def upstream_inputs(spec: Spec) -> Any:
    """A sparse boolean ``[nodes, inputs]``, in the order of the registry and of its inputs."""
    from scipy import sparse

    registry = spec.registry
    size, inputs = registry.num_nodes, registry.inputs
    # Inputs are clamped, so nothing passes through them.
    live = ~np.isin(registry.targets, inputs)
    ends = registry.targets[live], registry.sources[live]
    parents = sparse.csr_array((np.ones(live.sum(), dtype=bool), ends), shape=(size, size))
    reached = fresh = parents[:, inputs]
    while fresh.nnz:
        fresh = (parents @ fresh) > reached
        reached = reached + fresh
    return reached


def first_alike(reached: Any) -> np.ndarray:
    """For each row, the first that has the same entries."""
    reached = reached.sorted_indices()
    first: dict[bytes, int] = {}
    rows = np.split(reached.indices, reached.indptr[1:-1])
    return np.array([first.setdefault(row.tobytes(), i) for i, row in enumerate(rows)])
