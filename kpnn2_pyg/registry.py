"""The one mapping between names and tensor positions."""

import hashlib
import json
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kpnn2_pyg.arguments import name_list
from kpnn2_pyg.errors import CheckpointError, PriorError, preview

Indices = NDArray[np.int64]

MAX_SLOTS = 200_000_000

_FORMAT = 1
_ARRAYS = ("widths", "layers", "inputs", "outputs", "sources", "targets", "signs")
_interned: "weakref.WeakValueDictionary[str, NameRegistry]" = weakref.WeakValueDictionary()


class Immutable:
    """Set once and then shared: a copy is the object itself."""

    def _freeze(self, **attributes: object) -> None:
        for value in attributes.values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
        vars(self).update(attributes)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable; parse the prior again instead.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


class NameRegistry(Immutable):
    """The names of a prior, their positions, and the fingerprint of the whole.

    Get one from ``spec.registry``. It is neither a sequence nor a mapping, so PyG carries it
    through ``Data`` objects untouched. Equal priors share one registry, also after pickling.

    Attributes
    ----------
    fingerprint : str
        SHA-256 of everything below.
    layout : str
        ``"layered"`` (nodes by layer, then name), ``"adjacency"`` (nodes by name) or
        ``"simplicial"`` (the simplices of one rank of a complex, all of them inputs).
    names : tuple of str
        The node at each position.
    widths, layers : ndarray
        Per node: how many adjacent units it owns, and its layer (0 in the adjacency layout).
    inputs, outputs : ndarray
        Node positions, in the order of a model's input and output columns.
    sources, targets, signs : ndarray
        Per edge, ordered by target and then source: its ends, and +1, -1 or 0 for free.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["a", "b", "H"], "target": ["H", "H", "Y"]})
    >>> registry = kp.parse_layered(edges).registry
    >>> registry.names, registry.positions(["H", "a"]).tolist()
    (('a', 'b', 'H', 'Y'), [2, 0])
    """

    fingerprint: str
    layout: str
    names: tuple[str, ...]
    widths: Indices
    layers: Indices
    inputs: Indices
    outputs: Indices
    sources: Indices
    targets: Indices
    signs: Indices
    offsets: Indices
    _encoded: tuple[str, bytes]

    def __init__(self) -> None:
        raise TypeError("A NameRegistry comes from a parsed prior: use spec.registry.")

    @staticmethod
    def build(layout: str, names: Sequence[str], /, **arrays: ArrayLike) -> "NameRegistry":
        """The registry of an already validated prior. Arrays that are not given are empty."""
        columns = [np.asarray(arrays.get(name, ()), dtype="<i4") for name in _ARRAYS]
        header = json.dumps([_FORMAT, layout, list(names), [len(c) for c in columns]])
        body = b"".join(column.tobytes() for column in columns)
        return _restore_registry(_fingerprint(header, body), header, body)

    def replace(self, **arrays: ArrayLike) -> "NameRegistry":
        """The registry with the same names and these other arrays."""
        return self.build(self.layout, self.names, **{**vars(self), **arrays})

    @staticmethod
    def in_use(fingerprint: str) -> "NameRegistry":
        """The registry with this fingerprint, which something must still hold."""
        return _interned[fingerprint]

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_registry, (self.fingerprint, *self._encoded)

    def __repr__(self) -> str:
        return (
            f"NameRegistry(nodes={self.num_nodes}, edges={self.num_edges}, "
            f"fingerprint='{self.fingerprint[:12]}...')"
        )

    @property
    def num_nodes(self) -> int:
        return len(self.names)

    @property
    def num_edges(self) -> int:
        return len(self.sources)

    @property
    def hidden(self) -> Indices:
        """The positions of the nodes that are neither inputs nor outputs."""
        roles = np.concatenate([self.inputs, self.outputs])
        return np.flatnonzero(np.bincount(roles, minlength=self.num_nodes) == 0)

    @cached_property
    def num_units(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @cached_property
    def _name_array(self) -> NDArray[np.object_]:
        return np.array(self.names, dtype=object)

    @cached_property
    def name_ranks(self) -> Indices:
        """Each node's place among the sorted names."""
        return np.argsort(sorted(range(self.num_nodes), key=self.names.__getitem__))

    @cached_property
    def _edge_keys(self) -> Indices:
        return self.targets * self.num_nodes + self.sources

    def find(self, names: Sequence[str]) -> Indices:
        """The position of each name, or -1 where the prior lacks it."""
        return np.fromiter(map(self._positions.get, names, repeat(-1)), np.int64, len(names))

    def positions(self, names: Iterable[object]) -> Indices:
        """The position of each name. Unknown names raise."""
        listed = name_list(names, "names")
        found = self.find(listed)
        if unknown := [listed[i] for i in np.flatnonzero(found < 0)]:
            raise PriorError(
                f"The prior has no node named {preview(unknown)}. Names are matched exactly; "
                "spec.node_table() lists them.",
                unknown,
            )
        return found

    def names_at(self, positions: ArrayLike) -> NDArray[np.object_]:
        return self._name_array[np.asarray(positions, dtype=np.int64)]

    def edge_names(self, edges: Indices) -> list[tuple[str, str]]:
        """The source and the target of these edges."""
        return list(zip(*self.names_at([self.sources[edges], self.targets[edges]]), strict=True))

    def find_edges(self, sources: Indices, targets: Indices) -> Indices:
        """The position of each edge between node positions, or -1 where there is none."""
        return find_sorted(self._edge_keys, targets * self.num_nodes + sources)

    def units(self, positions: Indices) -> Indices:
        """The units of these nodes, one node after another."""
        if self.num_units == self.num_nodes:
            return np.array(positions, dtype=np.int64)
        return expand_ranges(self.offsets[positions], self.widths[positions])

    def owners(self, units: Indices) -> tuple[Indices, Indices]:
        """For each unit: its node's position, and its number within that node."""
        nodes = np.searchsorted(self.offsets, units, side="right") - 1
        return nodes, units - self.offsets[nodes]

    def layer_positions(self, layer: int) -> Indices:
        return np.arange(*self.layers.searchsorted((layer, layer + 1)).tolist())


def expand_ranges(starts: Indices, lengths: Indices) -> Indices:
    """``range(start, start + length)`` for each pair, concatenated."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def find_sorted(keys: Indices, wanted: Indices) -> Indices:
    """The position of each wanted value in ascending ``keys``, or -1."""
    found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[found] == wanted, found, -1)


def _fingerprint(header: str, body: bytes) -> str:
    return hashlib.sha256(header.encode() + body).hexdigest()


def _restore_registry(fingerprint: str, header: str, body: bytes) -> NameRegistry:
    """Stored registries call this function by name: it cannot move."""
    known = _interned.get(fingerprint)
    if known is not None and known._encoded == (header, body):
        return known
    if _fingerprint(header, body) != fingerprint:
        raise CheckpointError(
            "A stored NameRegistry does not match its fingerprint, so the file is damaged. "
            "Restore it from a copy, or parse the prior again."
        )
    version, *contents = json.loads(header)
    if version != _FORMAT:
        raise CheckpointError(
            f"A stored NameRegistry has format {version}; this release reads format {_FORMAT}. "
            "Upgrade kpnn2_pyg."
        )
    layout, names, lengths = contents
    columns = np.split(np.frombuffer(body, "<i4").astype(np.int64), np.cumsum(lengths)[:-1])
    arrays = dict(zip(_ARRAYS, columns, strict=True))
    registry = object.__new__(NameRegistry)
    registry._freeze(
        fingerprint=fingerprint,
        layout=layout,
        names=tuple(names),
        offsets=np.concatenate([[0], np.cumsum(arrays["widths"])]),
        _encoded=(header, body),
        **arrays,
    )
    return _interned.setdefault(fingerprint, registry)
