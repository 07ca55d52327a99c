"""Betti numbers by sparse elimination in whole numbers, so without a threshold."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from kpnn2_pyg.errors import Kpnn2Error

MAX_UPDATES = 20_000_000

# Ranks modulo a prime are the real ones unless the complex has torsion of just that order.
_PRIME = 2**31 - 1


def betti_numbers(shape: Sequence[int], incidences: Sequence[csr_array]) -> tuple[int, ...]:
    """From the signed incidence matrices of ranks 1 and up."""
    ranks = [0]
    pivots: set[int] = set()
    for rank, incidence in enumerate(incidences, start=1):
        # A pivot of the rank below is a combination of the other rows, so it is skipped.
        pivots = _spanning_forest(incidence) if rank == 1 else _pivots(incidence, pivots)
        ranks.append(len(pivots))
    ranks.append(0)
    return tuple(size - ranks[k] - ranks[k + 1] for k, size in enumerate(shape))


def _spanning_forest(incidence: csr_array) -> set[int]:
    from scipy.sparse import csgraph

    size, edges = incidence.shape
    ends = incidence.tocsc().indices.reshape(edges, 2).T.astype(np.int32)
    numbered = csr_array((np.arange(edges, 0, -1), tuple(ends)), shape=(size, size))
    return set((edges - csgraph.minimum_spanning_tree(numbered).data).astype(int).tolist())


def _pivots(incidence: csr_array, skipped: set[int]) -> set[int]:
    """Columns that form a basis. A row is reduced until no other ends in the same column."""
    ptr, columns = incidence.indptr.tolist(), incidence.indices.tolist()
    signs = incidence.data.astype(int).tolist()
    reduced: dict[int, dict[int, int]] = {}
    updates = 0
    for number in range(incidence.shape[0]):
        if number in skipped:
            continue
        span = slice(ptr[number], ptr[number + 1])
        row = dict(zip(columns[span], signs[span], strict=True))
        while row and (other := reduced.setdefault(last := max(row), row)) is not row:
            factor = row[last] * pow(other[last], -1, _PRIME)
            for column, value in other.items():
                if left := (row.pop(column, 0) - factor * value) % _PRIME:
                    row[column] = left
            if (updates := updates + len(other) + len(row) // 8) > MAX_UPDATES:
                raise Kpnn2Error(
                    f"The Betti numbers need more than the limit of {MAX_UPDATES:,} elimination "
                    "steps. Lift with a lower `max_rank`, or take a part of the graph."
                )
    return set(reduced)
