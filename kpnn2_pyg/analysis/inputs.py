"""The values of a prior's inputs, held for repeated reading."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kpnn2_pyg.data.dataset import PriorDataset
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, preview
from kpnn2_pyg.registry import Indices, expand_ranges

Floats = NDArray[np.float64]

# PriorDataset hands out finite values only, so this one stands for those that are missing.
MISSING = float(np.finfo(np.float32).min)

_VALUES_PER_READ = 2**22
_DENSE_VALUES = 2**25
_ROWS_IN_CACHE = 64


class Inputs:
    """``[samples, inputs]`` in the order of ``spec.input_nodes``, with NaN where missing.

    A large table of mostly zeros is held as a sparse matrix.
    """

    def __init__(self, dataset: PriorDataset) -> None:
        if absent := dataset.missing[dataset.channels[0]]:
            raise AlignmentError(
                f"The data lack {len(absent):,} of the prior's inputs: {preview(absent)}. Cut the "
                "prior with prune(edges, inputs=names) before training. For a trained model, add "
                "them as columns of NaN, which it reads as their training mean.",
                absent,
            )
        if len(dataset) == 0:
            raise Kpnn2Error("The data have no samples. Give at least one row.")
        from scipy import sparse

        self.samples = dataset.samples
        self._step = max(1, _VALUES_PER_READ // dataset.registry.num_nodes)
        columns = dataset.registry.inputs
        packed = len(dataset) * len(columns) > _DENSE_VALUES
        blocks: list[Any] = []
        for rows in self.parts(np.arange(len(dataset))):
            block = dataset.read(rows).x.numpy()[:, :, 0].take(columns, axis=1)
            block[block == MISSING] = np.nan
            if not blocks and np.count_nonzero(block) > block.size / 3:
                packed = False
            blocks.append(sparse.csr_array(block) if packed else block)
        self._matrix: Any = (
            sparse.vstack(blocks, format="csr") if packed else np.concatenate(blocks)
        )
        self.width = len(columns)
        self.nbytes = self._matrix.size * (8 if packed else 4)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: Indices) -> Tensor:
        block = self._matrix[rows]
        return torch.from_numpy(block if isinstance(block, np.ndarray) else block.toarray())

    def column_blocks(self, rows: Indices) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        """These samples, a few inputs at a time."""
        is_dense = isinstance(self._matrix, np.ndarray)
        matrix: Any = self._matrix if is_dense else self._matrix[rows].tocsc()
        step = max(1, _VALUES_PER_READ // len(rows))
        for first in range(0, self.width, step):
            block: Any = matrix[:, first : first + step]
            yield slice(first, first + step), block[rows] if is_dense else block.toarray()

    def clip(self, low: NDArray[Any], high: NDArray[Any], rows: Indices | None = None) -> None:
        """Limit each input, in all samples or in some. A sparse matrix keeps its zeros."""
        matrix = self._matrix
        for part in self.parts(np.arange(len(self)) if rows is None else rows):
            if isinstance(matrix, np.ndarray):
                matrix[part] = matrix[part].clip(low, high)
                continue
            stored = expand_ranges(matrix.indptr[part], np.diff(matrix.indptr)[part])
            columns = matrix.indices[stored]
            matrix.data[stored] = matrix.data[stored].clip(low[columns], high[columns])

    def parts(self, rows: Indices) -> Iterator[Indices]:
        """``rows``, in runs that are small enough to read at once."""
        return (rows[first : first + self._step] for first in range(0, len(rows), self._step))

    def scaling(self, rows: Indices) -> tuple[Tensor, Tensor]:
        """Each input's mean over its known values, and 1 / sd, or 0 if it does not vary."""
        count, mean, squares = torch.from_numpy(np.zeros((3, self.width)))
        for first in range(0, len(rows), _ROWS_IN_CACHE):
            block = self[rows[first : first + _ROWS_IN_CACHE]].double()
            known = torch.nansum(block * 0 + 1, dim=0)
            own = block.nansum(dim=0) / known.clamp(min=1)
            count += known
            shift, share = own - mean, known / count.clamp(min=1)
            squares += block.sub_(own).square_().nansum(dim=0) + shift**2 * (count - known) * share
            mean += shift * share
        return mean.float(), torch.where(squares > 0, (count / squares).sqrt(), 0).float()
