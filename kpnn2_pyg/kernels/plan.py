"""A sparse network as the index tables that the kernels read."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kpnn2_pyg.kernels.activations import IDENTITY
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.kernels.vectors.lanes import LANES

_CPU = torch.device("cpu")


class Plan(NamedTuple):
    """``rows`` units, each computed in turn from ``inputs`` units and earlier rows.

    A row's *sum* is its bias plus its weighted sources. Its *value*, which later rows read, is
    the activation of that sum times an optional gate. A run gives the *outputs*, which are the sums
    of the distinct ``output_rows``, and the values of the ``reported_units``, which count the
    inputs first and then the rows. The plan is ``deep`` if a row reads another.
    """

    table: Tensor
    output_rows: Tensor
    reported_units: Tensor
    inputs: int
    rows: int
    edges: int
    deep: bool
    activation: int = IDENTITY
    slope: float = 0.0

    @property
    def parameters(self) -> int:
        """Weights and biases, rounded up to whole vectors. ``table`` starts with their ends."""
        return (self.edges + self.rows + LANES - 1) // LANES * LANES

    def ends(self, device: torch.device = _CPU) -> Tensor:
        """``[2, parameters]``: the source and the target of each. Do not change the result."""
        return resident(self.table, device)[: 2 * self.parameters].view(2, -1)

    @classmethod
    def build(
        cls,
        sources: np.ndarray,
        targets: np.ndarray,
        inputs: int,
        rows: int,
        output_rows: ArrayLike,
    ) -> "Plan":
        """From edges sorted by target row and then source unit, in the order of their weights."""
        inputs, rows = int(inputs), int(rows)
        every_row, starts = np.arange(rows), _starts(targets, rows)
        # A row's edges from inputs come before those from other rows.
        inner = targets[sources >= inputs]
        middles = starts[1:] - np.bincount(inner, minlength=rows)
        # Biases follow as edges from the constant unit; the padding repeats the last of them.
        padding = -(len(sources) + rows) % LANES
        sections = [
            sources,
            np.full(rows + padding, inputs + rows),
            targets,
            every_row,
            np.full(padding, rows - 1),
            starts,
            middles,
            np.arange(max(inputs, rows)),
        ]
        table = torch.from_numpy(np.concatenate(sections, dtype=np.int32, casting="unsafe"))
        deep = len(inner) > 0
        return cls(
            table, index_tensor(output_rows), index_tensor([]), inputs, rows, len(sources), deep
        )


def _starts(targets: np.ndarray, rows: int) -> np.ndarray:
    """Where each row's edges start, and the end. Searching all edges would miss the cache."""
    is_first = np.ones(len(targets) + 1, dtype=bool)
    np.not_equal(targets[1:], targets[:-1], out=is_first[1:-1])
    (firsts,) = is_first.nonzero()
    return firsts[targets[firsts[:-1]].searchsorted(np.arange(rows + 1))]


def index_tensor(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32))
