"""Slots: the (source unit, target unit) pairs of a set of edges, one weight each."""

import gc
import weakref
from functools import cache, cached_property
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from kpnn2_pyg.errors import CheckpointError, Kpnn2Error
from kpnn2_pyg.prior.spec import Spec
from kpnn2_pyg.registry import Immutable, Indices, NameRegistry, expand_ranges

if TYPE_CHECKING:
    from torch import Tensor

MAX_MASK_ENTRIES = 2**31

# The slots whose bare mask or indices were taken, the latest last.
_exported: "weakref.WeakKeyDictionary[Slots, None]" = weakref.WeakKeyDictionary()


class Slots(Immutable):
    """The named wiring of one layer.

    ``source_axis`` and ``target_axis`` hold the registry's unit for each column of the layer's
    input and output. ``sources``, ``targets`` (columns) and ``signs`` have one entry per slot.
    ``by_target`` lists the slots by the prior's target unit and then its source unit.
    """

    spec: Spec
    source_axis: Indices
    target_axis: Indices
    sources: Indices
    targets: Indices
    signs: Indices
    by_target: Indices
    transposed: bool

    def __init__(self, **attributes: object) -> None:
        self._freeze(**attributes)

    def __setstate__(self, state: dict[str, object]) -> None:
        if "by_target" not in state:
            raise CheckpointError(
                "This layer or hop was pickled whole by release 0.1.0, whose slots had another "
                "order. Load it there and save it with save_checkpoint, or save its state_dict."
            )
        self._freeze(**state)

    @classmethod
    def of_edges(
        cls, spec: Spec, edges: slice, source_axis: Indices, target_axis: Indices
    ) -> "Slots":
        """The slots of a run of the registry's edges, in the order of ``to_edgelist()``.

        ``target_axis`` is a range of units, in which the names are sorted.
        """
        registry = spec.registry
        order = registry.name_ranks[registry.sources[edges]].argsort(kind="stable")
        by_name = order + (edges.start or 0)
        sources, targets, sizes = unit_pairs(registry, by_name)
        if len(sources) == len(order):
            by_target = inverse(order)
        else:
            by_target = np.argsort(targets * registry.num_units + sources)
        return cls(
            spec=spec,
            source_axis=source_axis,
            target_axis=target_axis,
            sources=source_axis.searchsorted(sources),
            targets=targets - target_axis[0],
            signs=registry.signs[by_name].repeat(sizes),
            by_target=by_target,
            transposed=False,
        )

    def __getstate__(self) -> dict[str, object]:
        """Without what is cached: pickled indices would forget their slots."""
        return {name: value for name, value in vars(self).items() if not hasattr(Slots, name)}

    def transpose(self) -> "Slots":
        axes = {"source_axis": self.target_axis, "target_axis": self.source_axis}
        ends = {"sources": self.targets, "targets": self.sources, "transposed": not self.transposed}
        return Slots(**self.__getstate__() | axes | ends)

    @cached_property
    def _keys(self) -> Indices:
        units = self.spec.registry.num_units
        keys = self.target_axis[self.targets] * units + self.source_axis[self.sources]
        return keys[self.by_target]

    def locate(self, edges: Indices) -> tuple[int, ...]:
        """The slots of these edges; within an edge the source unit varies fastest."""
        registry = self.spec.registry
        source_units, target_units, _ = unit_pairs(registry, edges)
        wanted = target_units * registry.num_units + source_units
        return tuple(self.by_target[self._keys.searchsorted(wanted)].tolist())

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
        ends = self._nodes(sources, targets)
        return self.spec.registry.find_edges(*(ends[::-1] if self.transposed else ends))

    def names(self) -> dict[str, np.ndarray]:
        """The source and target name of each slot."""
        sources, targets = map(self.spec.registry.names_at, self._nodes(self.sources, self.targets))
        return {"source": sources, "target": targets}

    def _nodes(self, sources: Indices, targets: Indices) -> tuple[Indices, Indices]:
        owners = self.spec.registry.owners
        return owners(self.source_axis)[0][sources], owners(self.target_axis)[0][targets]

    @cached_property
    def source_index(self) -> "SlotIndex":
        return self._index(self.sources)

    @cached_property
    def target_index(self) -> "SlotIndex":
        return self._index(self.targets)

    def _index(self, columns: Indices) -> "SlotIndex":
        index = SlotIndex(columns.tolist())
        index.slots = self
        return index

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
        _note_export(self)
        return mask


class Wired(Immutable):
    """A hop or an adjacency spec: something that one layer can be built from."""

    slots: Slots

    @property
    def source_index(self) -> tuple[int, ...]:
        """Per slot, the input column that it reads."""
        _note_export(self.slots)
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

    def __reduce__(self) -> tuple[object, ...]:
        return _as_tuple, (list(self),)


def _as_tuple(values: list[int]) -> tuple[int, ...]:
    """Stored indices call this function by name: it cannot move."""
    return tuple(values)


def slots_of_indices(source_index: object, target_index: object) -> Slots | None:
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


def _note_export(slots: Slots) -> None:
    _exported.pop(slots, None)
    _exported[slots] = None


def refuse_lost_signs(sources: Indices, targets: Indices, size: tuple[int, int]) -> None:
    """Raise if these bare edges are a copy of a signed prior's, in either direction.

    A copy does not say where it came from, so signs are never guessed. Of several priors with
    those edges, the one that gave them out last counts.
    """

    def is_copy_of(slots: Slots) -> bool:
        shape = len(slots.source_axis), len(slots.target_axis), len(slots.sources)
        return shape == (*size, len(sources)) and np.array_equal(
            np.sort(targets * size[0] + sources), np.sort(slots.targets * size[0] + slots.sources)
        )

    def is_copy() -> bool:
        latest_first = list(_exported)[::-1]
        if not any(len(s.sources) == len(sources) and s.signs.any() for s in latest_first):
            return False
        origins = (s for s in latest_first if is_copy_of(s) or is_copy_of(s.transpose()))
        return any(origin.signs.any() for origin in islice(origins, 1))

    if not is_copy():
        return
    gc.collect()  # A prior that is no longer in use does not count.
    if is_copy():
        raise Kpnn2Error(
            "These are the edges of a prior with signs, which a copy of its mask or indices does "
            "not hold. Build the layer with from_hop or from_adjacency, and then cast, move or "
            "transpose it. For free weights, build it so from a prior parsed without `sign=`."
        )


def inverse(order: Indices) -> Indices:
    """The place of each position in a permutation."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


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
