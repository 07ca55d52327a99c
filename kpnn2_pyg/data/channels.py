"""One value per sample and input of a prior, read from a table a batch at a time."""

from typing import NoReturn

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kpnn2_pyg.data.align import align_inputs
from kpnn2_pyg.data.backed import Backed
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief, preview
from kpnn2_pyg.io.labels.joining import join_samples
from kpnn2_pyg.io.tables.redundancy import Matrix
from kpnn2_pyg.registry import Indices, NameRegistry

_REAL = "biuf"


class Channel:
    """A table's columns in the order of ``registry.inputs``.

    Dense data are checked and copied at once. Sparse data are too, and stay sparse. Backed data
    are checked as they are read.
    """

    def __init__(
        self, table: Table, registry: NameRegistry, fill: float | None, order: Indices | None
    ) -> None:
        inputs = registry.names_at(registry.inputs)
        columns = _find_inputs(table, registry, fill is not None)
        self.present = np.flatnonzero(columns >= 0)
        self.missing = tuple(inputs[columns < 0])
        self.features, self.samples = inputs[self.present], table.samples
        self.width, self.fill, self.order = len(inputs), fill, order
        matrix = _select(table.matrix, columns[self.present])
        if isinstance(matrix, np.ndarray):
            matrix = self._complete(matrix, np.arange(len(matrix)))
        elif not isinstance(matrix, Backed) and fill is None:
            bad = np.flatnonzero(~np.isfinite(matrix.data))
            if len(bad):
                self._refuse(np.searchsorted(matrix.indptr, bad, "right") - 1, matrix.indices[bad])
        self.matrix = matrix

    def read(self, rows: Indices, out: Tensor) -> None:
        """Write these samples to ``out`` ``[rows, inputs]``."""
        rows = rows if self.order is None else self.order[rows]
        matrix = self.matrix
        if isinstance(matrix, np.ndarray):
            torch.index_select(torch.from_numpy(matrix), 0, torch.from_numpy(rows), out=out)
        else:
            block = matrix.read(rows) if isinstance(matrix, Backed) else matrix[rows].toarray()
            out.copy_(torch.from_numpy(self._complete(_floats(block), rows)))

    def _complete(self, block: NDArray[np.float32], rows: Indices) -> NDArray[np.float32]:
        if not (finite := np.isfinite(block)).all():
            if self.fill is None:
                places, columns = np.nonzero(~finite)
                self._refuse(rows[places], columns)
            block[~finite] = self.fill
        if not self.missing:
            return block
        full = np.full((len(block), self.width), self.fill, dtype=np.float32)
        full[:, self.present] = block
        return full

    def _refuse(self, rows: Indices, columns: Indices) -> NoReturn:
        features = self.features[np.unique(columns)].tolist()
        samples = [self.samples[row] for row in np.unique(rows)]
        raise AlignmentError(
            f"The data are NaN or infinite (as float32) for {preview(features)}, in sample "
            f"{preview(samples)}. Impute those values, or choose a stand-in such as fill=0.0.",
            features,
        )


def align_channels(
    tables: dict[str, Table], registry: NameRegistry, fill: float | None
) -> dict[str, Channel]:
    """Each table as a channel, with the samples in the first one's order."""
    leader, first = next(iter(tables.items()))
    channels = {}
    for name, table in tables.items():
        order = None
        # The channels of one DataArray share their list of samples, and need no join.
        if table.samples is not first.samples:
            fix = "Cut all tables to the samples that they share."
            order = join_samples(first.samples, table.samples, f"table {brief(name)}", fix)
            join_samples(table.samples, first.samples, f"table {brief(leader)}", fix)
        try:
            channels[name] = Channel(table, registry, fill, order)
        except Kpnn2Error as error:
            if len(tables) == 1:
                raise
            raise type(error)(f"Channel {brief(name)}: " + error.message, error.offenders) from None
    return channels


def _find_inputs(table: Table, registry: NameRegistry, may_lack: bool) -> Indices:
    """The column of each input, or -1."""
    inputs, known = registry.names_at(registry.inputs).tolist(), set(table.features)
    missing = [name for name in inputs if name not in known]
    # A table with no input at all has the wrong names, which no fill should hide.
    some_found = len(missing) < len(inputs)
    try:
        columns = align_inputs(
            table.features + (missing if may_lack and some_found else []), registry
        )
    except AlignmentError as error:
        fix = ""
        if missing and some_found and not may_lack:
            fix = " To go on without them, choose a stand-in such as fill=0.0."
        elif not some_found and not set(inputs).isdisjoint(table.samples):
            fix = " The rows have such names: transpose the table, so that samples are rows."
        raise AlignmentError(error.message + fix, error.offenders) from None
    return np.where(columns < len(table.features), columns, -1)


def _select(matrix: "Matrix | pd.DataFrame | Backed", columns: Indices) -> Matrix:
    """A float32 copy of these columns, dense or CSR; or a `Backed` that reads them."""
    if isinstance(matrix, pd.DataFrame):
        matrix = _frame_values(matrix.iloc[:, columns])
    elif isinstance(matrix, Backed):
        matrix = matrix.select(columns)
    elif isinstance(matrix, np.ndarray):
        matrix = matrix.take(columns, axis=1)
    else:
        matrix = matrix.tocsr()[:, columns]
    if isinstance(matrix, np.ndarray | Backed):
        return matrix if isinstance(matrix, Backed) else _floats(matrix)
    matrix = matrix.tocsr()
    matrix.data = _floats(matrix.data)
    return matrix


def _frame_values(frame: pd.DataFrame) -> Matrix:
    frame = frame.infer_objects()
    dtypes = set(frame.dtypes)
    if odd := {dtype for dtype in dtypes if dtype.kind not in _REAL}:
        names = [str(name) for name, dtype in frame.dtypes.items() if dtype in odd]
        raise AlignmentError(
            f"Column {preview(names)} does not hold numbers. Convert it with pd.to_numeric.", names
        )
    if all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes):
        return frame.sparse.to_coo()
    with np.errstate(over="ignore"):
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return np.array(frame.to_numpy(), dtype=np.float32, order="C")
        return np.array(frame.to_numpy(np.float32, na_value=np.nan), order="C")


def _floats(values: np.ndarray) -> NDArray[np.float32]:
    if values.dtype.kind not in _REAL:
        raise AlignmentError(
            f"The data must be real numbers, not {values.dtype}. Convert them with .astype(float)."
        )
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(np.ma.filled(values.astype(np.float32, copy=False), np.nan))
