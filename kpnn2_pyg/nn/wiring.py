"""A layer's edges: validated once, and never part of its state."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter

from kpnn2_pyg.arguments import is_integer, is_ordered
from kpnn2_pyg.errors import Kpnn2Error, preview
from kpnn2_pyg.kernels.autograd import run_walk
from kpnn2_pyg.kernels.dense import dense_places, dense_product, is_dense_faster
from kpnn2_pyg.kernels.walk import Walk
from kpnn2_pyg.nn.guard import digest
from kpnn2_pyg.prior.slots import MAX_SLOTS, Slots, slots_of_indices
from kpnn2_pyg.registry import Immutable, Indices

_CPU = torch.device("cpu")


class Wiring(Immutable):
    """``sources`` and ``targets`` in slot order, and the same edges sorted by target.

    ``spread`` is for `dense_product`, if that may ever be faster. A wiring is no buffer, so
    checkpoints, casts and ``to_empty`` cannot alter it.
    """

    sources: Indices
    targets: Indices
    size: tuple[int, int]
    slots: Slots | None
    order: Tensor | None
    spread: Tensor | None
    walk: Walk

    def __init__(
        self, sources: Indices, targets: Indices, size: tuple[int, int], slots: Slots | None
    ) -> None:
        is_sorted = slots is not None and not slots.transposed
        order = None if is_sorted else _sorting(sources, targets, size[0])
        edges = (sources, targets) if order is None else (sources[order], targets[order])
        self._freeze(
            sources=sources,
            targets=targets,
            size=size,
            slots=slots,
            order=None if order is None else torch.from_numpy(order),
            spread=dense_places(*edges, size),
            walk=Walk.build(*edges, *size, emit=np.arange(size[1])),
        )

    @classmethod
    def of_slots(cls, slots: Slots) -> "Wiring":
        size = len(slots.source_axis), len(slots.target_axis)
        return cls(slots.sources, slots.targets, size, slots)

    @classmethod
    def of_indices(cls, source_index: Any, target_index: Any, size: tuple[int, int]) -> "Wiring":
        """From a caller's indices. Those taken from a spec keep their names."""
        if max(size) > MAX_SLOTS:
            raise Kpnn2Error(f"A layer has at most {MAX_SLOTS:,} features, not {max(size):,}.")
        slots = slots_of_indices(source_index, target_index)
        if slots is not None and size == (len(slots.source_axis), len(slots.target_axis)):
            return cls.of_slots(slots)
        sources = _indices(source_index, size[0], "source_index")
        targets = _indices(target_index, size[1], "target_index")
        if len(sources) != len(targets):
            raise Kpnn2Error(
                f"`source_index` has {len(sources)} entries and `target_index` {len(targets)}; "
                "give one of each per edge."
            )
        return cls(sources, targets, size, None)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The sums for ``x`` ``[samples, sources]``, if `has_walk_kernel`; weights sorted."""
        if is_dense_faster(self.walk.edges, self.size, x):
            out = dense_product(x, weight, bias, self.spread, self.size)
            if out is not None:
                return out
        return run_walk(self.walk, x, weight, bias, None, self._definition)[0]

    def edge_index(self, device: torch.device = _CPU) -> Tensor:
        """A new tensor ``[2, slots]`` of the sorted edges."""
        return self.walk.ends(device)[:, : self.walk.edges].long()

    def sum_messages(self, messages: Tensor, targets: Tensor, bias: Tensor | None) -> Tensor:
        """From ``[..., slots]`` to ``[..., targets]``."""
        sums = scatter(messages, targets, dim=-1, dim_size=self.size[1])
        return sums if bias is None else sums + bias

    def _definition(self, x: Tensor, weight: Tensor, bias: Any, gate: None) -> tuple[Tensor]:
        sources, targets = self.edge_index(x.device)
        return (self.sum_messages(x[:, sources] * weight, targets, bias),)

    def transpose(self) -> "Wiring":
        slots = None if self.slots is None else self.slots.transpose()
        return Wiring(self.targets, self.sources, (self.size[1], self.size[0]), slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return Wiring, (self.sources, self.targets, self.size, self.slots)

    @cached_property
    def sorted_edge_index(self) -> EdgeIndex:
        """What makes PyG's ``propagate`` take its fused path."""
        return EdgeIndex(self.edge_index(), sparse_size=self.size, sort_order="col")

    @cached_property
    def digest(self) -> str:
        slots = self.slots
        named = () if slots is None else (slots.source_axis, slots.target_axis, slots.signs)
        return digest(self.sources, self.targets, self.size, *named)


def _sorting(sources: Indices, targets: Indices, width: int) -> Indices | None:
    """The order by target and then source; None if the edges are in it."""
    keys = targets * width + sources
    if (keys[1:] > keys[:-1]).all():
        return None
    order = np.argsort(keys, kind="stable")
    again = order[1:][np.diff(keys[order]) == 0]
    if twice := list(zip(sources[again].tolist(), targets[again].tolist(), strict=True)):
        raise Kpnn2Error(
            f"The indices repeat the (source, target) pair {preview(twice)}. List each pair once.",
            twice,
        )
    return order


def _indices(values: Any, size: int, argument: str) -> Indices:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double().numpy() if values.is_floating_point() else values.numpy()
    valid = is_ordered(values)
    if valid and getattr(values, "dtype", np.dtype(object)).kind not in "iu":
        values = list(values)
        valid = set(map(type, values)) <= {int} or all(map(is_integer, values))
    if not valid or len(values) == 0:
        raise Kpnn2Error(f"`{argument}` must be a non-empty, one-dimensional list of integers.")
    array = np.asarray(values)
    if outside := array[(array < 0) | (array >= size)].tolist():
        raise Kpnn2Error(
            f"`{argument}` must lie from 0 to {size - 1}, but holds {preview(outside)}. Check the "
            "order of the sizes: the target side comes first.",
            outside,
        )
    return array.astype(np.int64)
