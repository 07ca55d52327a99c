"""Reading rows of a matrix that stays in an h5ad file."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from kpnn2_pyg.errors import AlignmentError, Kpnn2Error
from kpnn2_pyg.registry import Indices

if TYPE_CHECKING:
    import h5py
    from anndata import AnnData
    from scipy.sparse import csr_array


class Backed:
    """``X`` or ``raw.X`` of a backed AnnData.

    It keeps a path and no open file, so any process can read through it.
    """

    def __init__(self, adata: "AnnData", use_raw: bool) -> None:
        self.path = os.path.abspath(adata.filename)
        self.stamp = None
        with self._open() as file:
            keys = ("raw/X", "raw.X") if use_raw else ("X",)
            if not (present := [key for key in keys if key in file]):
                raise Kpnn2Error(f"{self.path} holds no {keys[0]}. Choose a `layer`.")
            self.key = present[0]
            stored = file[self.key]
            attributes = stored.attrs
            if hasattr(stored, "shape"):
                self.format, shape = "dense", stored.shape
            else:
                self.format = attributes.get("encoding-type", attributes.get("h5sparse_format"))[:3]
                shape = attributes.get("shape", attributes.get("h5sparse_shape"))
                self.starts = stored["indptr"][:]
            self.shape = int(shape[0]), int(shape[1])
            # Merely closing a writable file changes its time.
            self.stamp = self._stamp() if file.mode == "r" else None
        self.rows, self.columns = map(np.arange, self.shape)
        if adata.is_view:
            # AnnData has no public way to a view's positions that leaves the matrix unread.
            self.rows = np.atleast_1d(self.rows[adata._oidx]).ravel()
            if not use_raw:
                self.columns = np.atleast_1d(self.columns[adata._vidx]).ravel()

    def select(self, columns: Indices) -> "Backed | csr_array":
        """These columns only. CSC cannot be read by row, so they are then loaded, still sparse."""
        if self.format == "csc":
            return self._load_columns(self.columns[columns])[self.rows]
        selected = copy.copy(self)
        selected.columns = self.columns[columns]
        return selected

    def read(self, rows: Indices) -> np.ndarray:
        """These rows, dense. They may repeat and come in any order."""
        distinct, copies = np.unique(self.rows[rows], return_inverse=True)
        with self._open() as file:
            stored = file[self.key]
            if self.format == "dense":
                lines = [stored[row][self.columns] for row in distinct]
            else:
                values, places = stored["data"], stored["indices"]
                lines = [
                    np.bincount(places[span], values[span], self.shape[1])[self.columns]
                    for span in self._spans(distinct)
                ]
        return np.stack(lines)[copies]

    def _load_columns(self, columns: Indices) -> "csr_array":
        from scipy.sparse import csc_array

        spans = self._spans(columns)
        with self._open() as file:
            stored = file[self.key]
            values, places = (
                np.concatenate([part[span] for span in spans])
                for part in (stored["data"], stored["indices"])
            )
        starts = np.cumsum([0, *(span.stop - span.start for span in spans)])
        return csc_array((values, places, starts), shape=(self.shape[0], len(columns))).tocsr()

    def _spans(self, lines: Indices) -> list[slice]:
        return [slice(int(self.starts[line]), int(self.starts[line + 1])) for line in lines]

    def _stamp(self) -> tuple[int, int]:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _open(self) -> Iterator["h5py.File"]:
        import h5py

        if self.stamp is not None and self.stamp != self._stamp():
            raise AlignmentError(
                f"{self.path} has changed since the dataset was made, so its rows and columns may "
                "have other names now. Read it again and make a new PriorDataset."
            )
        try:
            file = h5py.File(self.path, "r")
        except BlockingIOError:  # A worker, whose parent has the file open as "r+".
            file = h5py.File(self.path, "r", locking=False)
        with file:
            yield file
