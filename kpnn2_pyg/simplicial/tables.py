"""Simplices as integer tables, one per rank: rows of ascending vertices, in lexicographic order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from math import comb

import numpy as np

from kpnn2_pyg.errors import PriorError
from kpnn2_pyg.registry import Indices, expand_ranges, find_sorted

# Rows tried at one time. This bounds memory, and how far a lift runs past its limit.
_CHUNK = 2**19


def cliques(edges: Indices, size: int, max_rank: int, limit: int) -> list[Indices]:
    """The cliques of a graph on ``size`` vertices. ``edges`` ``[edges, 2]`` may repeat or loop."""
    # Cliques grow towards vertices of higher degree, so that a hub has few candidates.
    vertex_at = np.argsort(np.bincount(edges.ravel(), minlength=size), kind="stable")
    ends = np.sort(np.argsort(vertex_at)[edges[edges[:, 0] != edges[:, 1]]], axis=1)
    keys = np.unique(ends[:, 0] * size + ends[:, 1])
    ptr = np.searchsorted(keys, np.arange(size + 1) * size)
    tables, total = [np.arange(size)[:, None]], size
    _check_count(total, 0, limit)
    while len(tables) <= max_rank:
        pieces = []
        for piece in _extensions(tables[-1], keys, ptr):
            _check_count(total := total + len(piece), len(tables), limit)
            pieces.append(piece)
        if not any(map(len, pieces)):
            break
        tables.append(np.concatenate(pieces))
    return [_distinct(np.sort(vertex_at[table], axis=1)) for table in tables]


def closure(simplices: Sequence[Sequence[int]], max_rank: int, limit: int) -> list[Indices]:
    """These simplices and all of their faces."""
    groups = defaultdict(list)
    for simplex in simplices:
        groups[len(simplex)].append(simplex)
    width = min(max(groups), max_rank + 1)
    _check_certain_faces(simplices, width, limit)
    pending = [np.sort(np.array(group, dtype=np.int64), axis=1) for group in groups.values()]
    tables, total = [], 0
    for rank in reversed(range(width)):
        table = np.empty((0, rank + 1), dtype=np.int64)
        for larger in (group for group in pending if group.shape[1] > rank):
            picks = np.array(list(combinations(range(larger.shape[1]), rank + 1)))
            step = limit // len(picks)
            for first in range(0, len(larger), step):
                found = larger[first : first + step, picks].reshape(-1, rank + 1)
                table = _distinct(np.concatenate([table, found]))
                _check_count(total + len(table), rank, limit)
        pending = [table, *(group for group in pending if group.shape[1] <= rank)]
        tables.append(table)
        total += len(table)
    return tables[::-1]


def face_positions(tables: Sequence[Indices], rank: int) -> Indices:
    """``[simplices, rank + 1]``: the row, one rank down, of the face without each vertex."""
    size = len(tables[0])
    keys: list[Indices] = []

    def locate(rows: Indices) -> Indices:
        found = rows[:, 0]
        for column in range(1, rows.shape[1]):
            found = np.searchsorted(keys[column - 1], found * size + rows[:, column])
        return found

    # A simplex's key is the row of all but its last vertex, and then that vertex.
    for table in tables[1:rank]:
        keys.append(locate(table[:, :-1]) * size + table[:, -1])
    return np.stack([locate(np.delete(tables[rank], i, axis=1)) for i in range(rank + 1)], axis=1)


def _extensions(table: Indices, keys: Indices, ptr: Indices) -> Iterator[Indices]:
    """Each clique with each later vertex that is adjacent to all of it."""
    size, counts = len(ptr) - 1, np.diff(ptr)[table[:, -1]]
    cuts = np.searchsorted(np.cumsum(counts), np.arange(_CHUNK, counts.sum(), _CHUNK))
    for first, end in pairwise([0, *cuts, len(table)]):
        rows = np.repeat(np.arange(first, end), counts[first:end])
        added = keys[expand_ranges(ptr[table[first:end, -1]], counts[first:end])] % size
        for column in table.T[:-1]:
            adjacent = find_sorted(keys, column[rows] * size + added) >= 0
            rows, added = rows[adjacent], added[adjacent]
        yield np.column_stack([table[rows], added])


def _distinct(table: Indices) -> Indices:
    """The distinct rows, in order. Several columns are sorted as one integer."""
    bits = max(1, int(table.max()).bit_length())
    groups = np.split(table, range(63 // bits, table.shape[1], 63 // bits), axis=1)
    words = np.stack([g @ (1 << bits * np.arange(g.shape[1]))[::-1] for g in groups])
    order = np.lexsort(words[::-1]) if len(words) > 1 else np.argsort(words[0])
    return table[order[np.diff(words[:, order], prepend=-1).any(axis=0)]]


def _check_certain_faces(simplices: Sequence[Sequence[int]], width: int, limit: int) -> None:
    """Count, without making them, the faces with a vertex that no larger simplex has."""
    seen: set[int] = set()
    kinds: Counter[tuple[int, int]] = Counter()
    for simplex in sorted(simplices, key=len, reverse=True):
        kinds[len(simplex), len(seen.intersection(simplex))] += 1
        seen.update(simplex)
    total = 0
    for size in range(1, width + 1):
        total += sum(n * (comb(all_, size) - comb(old, size)) for (all_, old), n in kinds.items())
        _check_count(total, size - 1, limit)


def _check_count(count: int, rank: int, limit: int) -> None:
    if count > limit:
        raise PriorError(
            f"The complex passes the limit of {limit:,} simplices at rank {rank}. Lower "
            "`max_rank`, thin the graph, or raise `max_simplices`."
        )
