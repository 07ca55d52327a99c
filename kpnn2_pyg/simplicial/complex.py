"""A simplicial complex whose simplices have names."""

import hashlib
import json
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import scipy
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch_geometric.data import Data

from kpnn2_pyg.arguments import is_integer, is_ordered, require
from kpnn2_pyg.errors import CheckpointError, Kpnn2Error, brief, preview
from kpnn2_pyg.kernels.resident import recent
from kpnn2_pyg.nn.base.guard import digest
from kpnn2_pyg.prior.pickling import restore_complex
from kpnn2_pyg.registry import Immutable, Indices, NameRegistry
from kpnn2_pyg.simplicial import features
from kpnn2_pyg.simplicial.homology import betti_numbers
from kpnn2_pyg.simplicial.names import LAYOUT, simplex_names, simplex_registry
from kpnn2_pyg.simplicial.tables import face_positions

MAX_PAIRS = 100_000_000

_FORMAT = 1


class NamedComplex(Immutable):
    """What `lift` returns. Two complexes are equal when their fingerprints are.

    Vertices are ordered by name, integers by value. A simplex is oriented by that order, and each
    rank is listed lexicographically. Matrices are SciPy CSR arrays, made anew for each call.

    Attributes
    ----------
    vertices : tuple of str
    shape : tuple of int
        How many simplices each rank has.

    Examples
    --------
    >>> cx = kp.lift([("a", "b", "c"), ("c", "d")])
    >>> cx.simplices(1)
    [('a', 'b'), ('a', 'c'), ('b', 'c'), ('c', 'd')]
    >>> cx.align({("b", "a"): 2.0}, rank=1, fill=0)[:, 0].tolist()
    [-2.0, 0.0, 0.0, 0.0]
    """

    layout = LAYOUT
    vertices: tuple[str, ...]
    shape: tuple[int, ...]
    _tables: tuple[Indices, ...]
    _built: dict[Hashable, Any]

    def __init__(self) -> None:
        raise TypeError("A NamedComplex comes from lift(graph) or lift(simplices).")

    @classmethod
    def from_tables(cls, vertices: Sequence[str], tables: Sequence[Indices]) -> Self:
        """The complex of already closed and sorted tables of vertex positions."""
        made, shape = object.__new__(cls), tuple(map(len, tables))
        made._freeze(vertices=tuple(vertices), shape=shape, _tables=tuple(tables), _built={})
        return made

    def to_dict(self) -> dict[str, Any]:
        """The whole complex in plain values, fit for JSON."""
        return {
            "kpnn2_complex": _FORMAT,
            "layout": LAYOUT,
            "fingerprint": self.fingerprint,
            "vertices": list(self.vertices),
            "simplices": [table.ravel().tolist() for table in self._tables],
        }

    @classmethod
    def from_dict(cls, payload: dict[str, Any]) -> Self:
        """The complex that `to_dict` described."""
        if (version := require(payload, dict, "payload").get("kpnn2_complex")) != _FORMAT:
            raise CheckpointError(
                f"The stored complex has format {brief(version)}; this release reads format "
                f"{_FORMAT}. Pass what to_dict returned, or upgrade kpnn2_pyg."
            )
        try:
            flat = enumerate(payload["simplices"], start=1)
            tables = [np.array(table, dtype=np.int64).reshape(-1, width) for width, table in flat]
            made = cls.from_tables(payload["vertices"], tables)
            if made.fingerprint == payload["fingerprint"]:
                return made
        except (KeyError, TypeError, ValueError):
            pass
        raise CheckpointError("The stored complex was changed or damaged. Lift the graph again.")

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the names and the simplices of every rank."""
        text = json.dumps([_FORMAT, self.vertices, digest(*self._tables)])
        return hashlib.sha256(text.encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedComplex) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[object, ...]:
        return restore_complex, (self.to_dict(),)

    def __repr__(self) -> str:
        return f"NamedComplex(shape={self.shape})"

    def simplices(self, rank: int) -> list[tuple[str, ...]]:
        """The vertices of each simplex of this rank, in row order."""
        names = np.array(self.vertices, dtype=object)
        return list(map(tuple, names[self._tables[self._checked(rank)]].tolist()))

    def registry(self, rank: int) -> NameRegistry:
        """The names of this rank's rows, such as ``"a|b"``, and their positions."""
        if (key := ("registry", self._checked(rank))) not in self._built:
            self._built[key] = simplex_registry(simplex_names(self.vertices, self._tables[rank]))
        return self._built[key]

    def incidence(self, rank: int, signed: bool = True) -> csr_array:
        """``B``, ``[simplices of rank - 1, simplices of rank]``; it has no rows at rank 0."""
        matrix = self._boundary(self._checked(rank))
        return matrix.copy() if require(signed, bool, "signed") else abs(matrix)

    def down_laplacian(self, rank: int) -> csr_array:
        """``B.T @ B``, which links simplices that share a face."""
        return _gram(self._boundary(self._checked(rank)), rank)

    def up_laplacian(self, rank: int) -> csr_array:
        """``B @ B.T`` of the rank above, which links the faces of one simplex."""
        return _gram(self._boundary(self._checked(rank) + 1).T.tocsr(), rank)

    def hodge_laplacian(self, rank: int) -> csr_array:
        """The sum of the down and the up Laplacian."""
        return self.down_laplacian(rank) + self.up_laplacian(rank)

    def betti_numbers(self) -> tuple[int, ...]:
        """Per rank, the dimension of the Hodge Laplacian's kernel: parts, holes, voids..."""
        return betti_numbers(self.shape, [self._boundary(k) for k in range(1, len(self.shape))])

    def align(
        self,
        values: features.BySimplex,
        rank: int,
        *,
        oriented: bool = True,
        fill: float | None = None,
    ) -> Tensor:
        """Values by simplex as ``[simplices, channels]``, in row order.

        Parameters
        ----------
        values
            A dict, Series, DataFrame or DataArray, keyed by tuples of vertices or by names. A
            DataArray with an ``observation`` axis gives ``[signals, simplices, channels]``.
        oriented
            Whether the values are flows, so that one given on ``(v, u)`` changes sign. Pass False
            for weights, counts and labels.
        fill
            The value of simplices that are not listed. Without it, they are an error.
        """
        keys, rows = features.keys_and_rows(values)
        positions, signs = features.locate(keys, rank, self.registry(0), self.registry(rank))
        if require(oriented, bool, "oriented"):
            rows = rows * signs[:, None]
        return features.place(rows, positions, self.registry(rank), fill)

    def flows(self, walks: Iterable[Sequence[Hashable]]) -> Tensor:
        """``[walks, edges, 1]``: each step adds 1 along its edge's orientation, or -1 against."""
        listed = list(walks) if isinstance(walks, Iterable) else [walks]
        if not all(map(is_ordered, listed)):
            raise Kpnn2Error("`walks` must be a list of walks, each a list of vertices.")
        steps = [list(pairwise(walk)) for walk in listed]
        edges, keys = self.registry(1), [step for walk in steps for step in walk]
        positions, signs = features.locate(keys, 1, self.registry(0), edges)
        rows = np.repeat(np.arange(len(steps)), [len(walk) for walk in steps])
        flows = np.zeros((len(steps), edges.num_nodes, 1))
        np.add.at(flows[..., 0], (rows, positions), signs)
        return torch.from_numpy(flows).to(torch.get_default_dtype())

    def move(self, x: Tensor, rank: int, to: int, *, signed: bool) -> Tensor:
        """Carry a signal ``[..., simplices, channels]`` to another rank, differentiably.

        If ``signed``, by the incidence matrix, to an adjacent rank: gradient and curl upwards,
        divergence downwards. Otherwise each simplex gets the mean over those that it contains or
        lies in, or 0 if there are none.
        """
        x = features.by_position(x, self.shape[self._checked(rank)], rank)
        if require(signed, bool, "signed") and abs(self._checked(to) - rank) != 1:
            raise Kpnn2Error(
                f"A signed move goes to an adjacent rank, not from {rank} to {to}: two in one "
                "direction give 0. For unoriented values, pass signed=False."
            )
        key = "move", rank, self._checked(to), signed
        if key not in self._built:
            self._built[key] = self._mover(rank, to, signed)
        rows, columns, weights = (recent(torch.from_numpy(a), x.device) for a in self._built[key])
        values = x.movedim(-min(x.dim(), 2), -1).index_select(-1, columns) * weights.to(x.dtype)
        moved = values.new_zeros(*values.shape[:-1], self.shape[to]).index_add(-1, rows, values)
        return moved.movedim(-1, -min(x.dim(), 2))

    def to_data(
        self,
        rank: int,
        x: features.BySimplex | Tensor | np.ndarray | None = None,
        *,
        oriented: bool = True,
        fill: float | None = None,
        **attributes: object,
    ) -> Data:
        """One rank as a PyG graph: a row per simplex, and an edge per pair of neighbours.

        ``edge_type`` is 0 for a pair of the down Laplacian and 1 for one of the up Laplacian;
        ``edge_weight`` is its entry. All graphs of one rank share those tensors.

        Parameters
        ----------
        x, oriented, fill
            Values by name, as for `align`; or a tensor in row order, which may be ``[signals,
            simplices, channels]``.
        attributes
            Further attributes of the graph, such as ``y``. They are stored as they are.
        """
        registry = self.registry(rank)
        if named := [
            key for key, value in attributes.items() if isinstance(value, features.BySimplex)
        ]:
            raise Kpnn2Error(
                f"Only `x` is aligned by name, not {preview(named)}. Pass a tensor, such as "
                "cx.align(values, rank, oriented=False).",
                named,
            )
        if isinstance(x, features.BySimplex):
            x = self.align(x, rank, oriented=oriented, fill=fill)
        elif x is not None:
            x = features.by_position(x, registry.num_nodes, rank)
            x = x[:, None] if x.dim() == 1 else x
        shared = self._built.get(("graph", rank))
        if shared is None or any(tensor._version for tensor in shared.values()):
            with torch.inference_mode(False):
                shared = self._built["graph", rank] = self._graph(rank)
        return Data(x=x, num_nodes=registry.num_nodes, registry=registry, **shared, **attributes)

    def _checked(self, rank: object) -> int:
        if not is_integer(rank) or not 0 <= rank < len(self.shape):
            raise Kpnn2Error(
                f"The complex has ranks 0 to {len(self.shape) - 1}, not {brief(rank)}. Its shape "
                f"is {brief(self.shape)}."
            )
        return int(rank)

    def _boundary(self, rank: int) -> csr_array:
        """The signed incidence matrix; empty at rank 0 and above the top rank."""
        shape = (0, *self.shape, 0)[rank : rank + 2]
        if 0 in shape:
            return csr_array(shape)
        if ("boundary", rank) not in self._built:
            faces = face_positions(self._tables, rank).ravel()
            signs = np.tile((-1.0) ** np.arange(rank + 1), shape[1])
            by_simplex = signs, faces, np.arange(shape[1] + 1) * (rank + 1)
            self._built["boundary", rank] = scipy.sparse.csc_array(by_simplex, shape=shape).tocsr()
        return self._built["boundary", rank]

    def _mover(self, rank: int, to: int, signed: bool) -> tuple[np.ndarray, ...]:
        low, high = sorted((rank, to))
        matrix = csr_array(scipy.sparse.identity(self.shape[low]))
        for step in range(low + 1, high + 1):
            matrix = matrix @ self.incidence(step, signed)
        matrix = (matrix.T if to > rank else matrix).tocoo()
        weights = matrix.data if signed else 1 / np.bincount(matrix.row)[matrix.row]
        return matrix.row.astype(np.int64), matrix.col.astype(np.int64), weights

    def _graph(self, rank: int) -> dict[str, Tensor]:
        """Pairs by target, then type, then source: batches of these need no sorting."""
        size = self.shape[rank]
        both = scipy.sparse.vstack([self.down_laplacian(rank), self.up_laplacian(rank)], "csr")
        both = both[np.arange(2 * size).reshape(2, size).T.ravel()]
        targets, types = np.divmod(np.repeat(np.arange(2 * size), np.diff(both.indptr)), 2)
        arrays = {
            "edge_index": np.stack([both.indices, targets]),
            "edge_type": types,
            "edge_weight": both.data.astype(np.float32),
            "n_id": np.arange(size),
        }
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


def _gram(matrix: csr_array, rank: int) -> csr_array:
    """``matrix.T @ matrix``. Two simplices meet in at most one row, which gives its size."""
    counts = np.diff(matrix.indptr).astype(np.int64)
    if (pairs := int(counts @ (counts - 1))) > MAX_PAIRS:
        raise Kpnn2Error(
            f"Rank {rank} has {pairs:,} pairs of neighbours; the limit is {MAX_PAIRS:,}. Up to "
            f"{counts.max():,} simplices meet in one place: drop such hubs, or use another rank."
        )
    # The product is symmetric, and converting it from columns to rows sorts it in linear time.
    return (matrix.T.tocsr() @ matrix).T.tocsr()
