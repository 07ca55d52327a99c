"""Slots: the (source unit, target unit) pairs of a set of edges, one weight each."""

from functools import cache, cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.registry import Immutable, Indices, NameRegistry, expand_ranges

if TYPE_CHECKING:
    from torch import Tensor

    from kpnn2_pyg.prior.spec import Spec

MAX_SLOTS = 200_000_000
MAX_MASK_ENTRIES = 2**31


class Slots(Immutable):
    """The named wiring of one layer.

    ``source_axis`` and ``target_axis`` hold the registry's unit for each column of the layer's
    input and output. ``sources``, ``targets`` (columns) and ``signs`` have one entry per slot.
    """

    spec: "Spec"
    source_axis: Indices
    target_axis: Indices
    sources: Indices
    targets: Indices
    signs: Indices
    transposed: bool

    def __init__(self, **attributes: Any) -> None:
        self._freeze(**attributes)

    @classmethod
    def of_edges(
        cls, spec: "Spec", edges: slice, source_axis: Indices, target_axis: Indices
    ) -> "Slots":
        """The slots of a run of the registry's edges, ordered by target and then source.

        ``target_axis`` is a range of units.
        """
        registry = spec.registry
        sources, targets = registry.sources[edges], registry.targets[edges]
        signs = registry.signs[edges]
        if registry.num_units != registry.num_nodes:
            sources, targets, sizes = unit_pairs(registry, edges)
            order = targets.argsort(kind="stable")
            sources, targets, signs = sources[order], targets[order], signs.repeat(sizes)[order]
        return cls(
            spec=spec,
            source_axis=source_axis,
            target_axis=target_axis,
            sources=source_axis.searchsorted(sources),
            targets=targets - target_axis[0],
            signs=signs,
            transposed=False,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached: pickled indices would forget their slots."""
        return {name: value for name, value in vars(self).items() if not hasattr(Slots, name)}

    def transpose(self) -> "Slots":
        return Slots(
            spec=self.spec,
            source_axis=self.target_axis,
            target_axis=self.source_axis,
            sources=self.targets,
            targets=self.sources,
            signs=self.signs,
            transposed=not self.transposed,
        )

    @cached_property
    def _keys(self) -> Indices:
        units = self.spec.registry.num_units
        return self.target_axis[self.targets] * units + self.source_axis[self.sources]

    def locate(self, edges: Indices) -> tuple[int, ...]:
        """The slots of these edges; within an edge the source unit varies fastest."""
        registry = self.spec.registry
        source_units, target_units, _ = unit_pairs(registry, edges)
        wanted = target_units * registry.num_units + source_units
        return tuple(np.searchsorted(self._keys, wanted).tolist())

    def locate_each(self, edges: Indices) -> list[tuple[int, ...]]:
        registry, slots = self.spec.registry, self.locate(edges)
        sizes = registry.widths[registry.sources[edges]] * registry.widths[registry.targets[edges]]
        return [slots[start:end] for start, end in pairwise([0, *sizes.cumsum().tolist()])]

    @cached_property
    def edges(self) -> Indices:
        """The registry's edge for each slot."""
        return self.edges_of(self.sources, self.targets)

    def edges_of(self, sources: Indices, targets: Indices) -> Indices:
        """The registry's edge for each pair of columns, or -1."""
        registry = self.spec.registry
        ends = (
            registry.owners(self.source_axis)[0][sources],
            registry.owners(self.target_axis)[0][targets],
        )
        return registry.find_edges(*(ends[::-1] if self.transposed else ends))

    def names(self) -> dict[str, np.ndarray]:
        """The source and target name of each slot."""
        registry = self.spec.registry
        return {
            "source": registry.names_at(registry.owners(self.source_axis)[0][self.sources]),
            "target": registry.names_at(registry.owners(self.target_axis)[0][self.targets]),
        }

    @cached_property
    def source_index(self) -> "SlotIndex":
        return SlotIndex(self.sources.tolist()).from_(self)

    @cached_property
    def target_index(self) -> "SlotIndex":
        return SlotIndex(self.targets.tolist()).from_(self)

    def to_mask(self) -> "Tensor":
        import torch

        shape = len(self.target_axis), len(self.source_axis)
        if shape[0] * shape[1] > MAX_MASK_ENTRIES:
            raise Kpnn2Error(
                f"A dense mask of shape {shape} is past the limit of {MAX_MASK_ENTRIES:,} entries. "
                "Use PackedLinear, which stores the edges only."
            )
        mask = torch.zeros(shape, dtype=torch.float32, device="cpu")
        mask.numpy()[self.targets, self.sources] = 1
        _mask_origins()[mask] = self
        return mask


class Wired(Immutable):
    """A hop or an adjacency spec: something that one layer can be built from."""

    slots: Slots

    @property
    def source_index(self) -> tuple[int, ...]:
        """Per slot, the input column that it reads."""
        return self.slots.source_index

    @property
    def target_index(self) -> tuple[int, ...]:
        """Per slot, the output column that it feeds."""
        return self.slots.target_index

    def to_mask(self) -> "Tensor":
        """A new float32 0/1 tensor; rows are targets, columns sources."""
        return self.slots.to_mask()


class SlotIndex(tuple[int, ...]):
    """A tuple that remembers its slots, so that a layer built from it knows its prior."""

    slots: Slots

    def from_(self, slots: Slots) -> "SlotIndex":
        self.slots = slots
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_tuple, (list(self),)


def _as_tuple(values: list[int]) -> tuple[int, ...]:
    """Stored indices call this function by name: it cannot move."""
    return tuple(values)


def slots_of_indices(source_index: Any, target_index: Any) -> Slots | None:
    """The slots that two index tuples came from, in either direction."""
    if isinstance(source_index, SlotIndex):
        slots = source_index.slots
        if source_index is slots.source_index and target_index is slots.target_index:
            return slots
        if source_index is slots.target_index and target_index is slots.source_index:
            return slots.transpose()
    return None


@cache
def _mask_origins() -> Any:
    from torch.utils.weak import WeakTensorKeyDictionary

    return WeakTensorKeyDictionary()


def slots_of_mask(mask: "Tensor") -> Slots | None:
    """The slots whose `to_mask` returned this very tensor."""
    return _mask_origins().get(mask)


def unit_pairs(registry: NameRegistry, edges: slice | Indices) -> tuple[Indices, Indices, Indices]:
    """Source and target unit of each slot, edge by edge, and the number of slots per edge."""
    sources, targets = registry.sources[edges], registry.targets[edges]
    if registry.num_units == registry.num_nodes:
        return sources, targets, np.ones_like(sources)
    source_widths = registry.widths[sources]
    sizes = source_widths * registry.widths[targets]
    within = expand_ranges(np.zeros_like(sizes), sizes)
    target_steps, source_steps = np.divmod(within, np.repeat(source_widths, sizes))
    return (
        np.repeat(registry.offsets[sources], sizes) + source_steps,
        np.repeat(registry.offsets[targets], sizes) + target_steps,
        sizes,
    )
