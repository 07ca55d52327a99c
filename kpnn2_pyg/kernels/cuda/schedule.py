"""A `Plan` as work for a GPU: lists of edges that are summed side by side, level by level."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels.plan import Plan, index_tensor
from kpnn2_pyg.kernels.resident import derived

# The most edges that one program sums. A list's earlier edges are summed beforehand, in pieces.
PIECE = 64


class Level(NamedTuple):
    """Lists that do not depend on each other, and the pieces to sum before them."""

    lists: range
    pieces: range


class Lists(NamedTuple):
    """Edges grouped by the end that sums them.

    ``reads`` has each edge's other end. ``spans`` has a row for each of the ``size`` lists and
    then for each piece: where its edges start and stop, and where its pieces do.
    """

    spans: Tensor
    reads: Tensor
    size: int
    levels: list[Level]

    def to(self, device: torch.device) -> "Lists":
        return self._replace(spans=self.spans.to(device), reads=self.reads.to(device))


class Schedule(NamedTuple):
    """``incoming`` has a list per row. ``outgoing`` has one per unit, the inputs as level 0.

    ``order`` has the weight of each outgoing edge. ``sources`` and ``targets`` are the ends of the
    weights and then of the biases, whose source is one past the last unit.
    """

    incoming: Lists
    outgoing: Lists
    order: Tensor
    sources: Tensor
    targets: Tensor


def schedule(plan: Plan, device: torch.device) -> Schedule:
    return derived(plan.table, (Schedule, device), lambda: _build(plan, device))


def _build(plan: Plan, device: torch.device) -> Schedule:
    inputs, rows, edges = plan.inputs, plan.rows, plan.edges
    ends = plan.ends()
    sources, targets = ends[:, :edges].numpy()
    bounds = _level_bounds(sources - inputs, targets, rows)
    order = np.argsort(sources, kind="stable")
    units = [0, *(inputs + row for row in bounds)]
    return Schedule(
        _pooled(_lists(targets, sources, bounds), inputs).to(device),
        _lists(sources[order], targets[order], units).to(device),
        index_tensor(order).to(device),
        *(end.to(device, copy=True) for end in ends),
    )


def _level_bounds(read_rows: np.ndarray, targets: np.ndarray, rows: int) -> list[int]:
    """Cut the rows into runs, none of which reads a row of its own."""
    latest = np.maximum.accumulate(read_rows, dtype=np.int64)
    bounds = [0]
    while bounds[-1] < rows:
        edge = np.searchsorted(latest, bounds[-1])
        bounds.append(int(targets[edge]) if edge < len(targets) else rows)
    return bounds


def _lists(owners: np.ndarray, reads: np.ndarray, bounds: list[int]) -> Lists:
    """From edges sorted by ``owners``; ``bounds`` are those of the levels."""
    size = bounds[-1]
    starts = np.searchsorted(owners, np.arange(size + 1))
    counts = np.maximum(np.diff(starts) - 1, 0) // PIECE
    pieces = np.concatenate([[0], counts.cumsum()])
    hubs = np.repeat(np.arange(size), counts)
    cuts = starts[hubs] + (np.arange(len(hubs)) - pieces[hubs]) * PIECE

    spans = np.zeros((size + len(hubs), 4), dtype=np.int64)
    spans[:, 0] = np.concatenate([starts[:-1] + counts * PIECE, cuts])
    spans[:, 1] = np.concatenate([starts[1:], cuts + PIECE])
    spans[:size, 2], spans[:size, 3] = pieces[:-1], pieces[1:]
    levels = [
        Level(range(first, end), range(size + pieces[first], size + pieces[end]))
        for first, end in pairwise(bounds)
    ]
    return Lists(index_tensor(spans), index_tensor(reads), size, levels)


def _pooled(incoming: Lists, inputs: int) -> Lists:
    """Move pieces to an earlier launch if that has all they read, as with pieces of inputs."""
    last_read = incoming.reads.numpy()[incoming.spans[:, 1].numpy() - 1]
    levels, first = list(incoming.levels), 0
    for number, (lists, pieces) in enumerate(incoming.levels):
        ready, pool = levels[first]
        if (last_read[pieces.start : pieces.stop] >= inputs + ready.start).any():
            first = number
        elif number > first:
            levels[first] = Level(ready, range(pool.start, pieces.stop))
            levels[number] = Level(lists, range(0))
    return incoming._replace(levels=levels)
