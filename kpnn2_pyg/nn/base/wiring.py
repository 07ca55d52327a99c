"""A layer's edges: validated once, and never part of its state."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import scatter

from kpnn2_pyg.arguments import is_integer, is_ordered
from kpnn2_pyg.errors import Kpnn2Error, preview
from kpnn2_pyg.kernels.autograd import run_walk
from kpnn2_pyg.kernels.dense import dense_places, is_dense_faster, partial_product, product
from kpnn2_pyg.kernels.permutation import Permutation, permuted
from kpnn2_pyg.kernels.plan import Walk
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.base.guard import digest
from kpnn2_pyg.prior.slots import MAX_SLOTS, Slots, slots_of_indices
from kpnn2_pyg.registry import Immutable, Indices

_CPU = torch.device("cpu")


class Wiring(Immutable):
    """``sources`` and ``targets`` in slot order, and as a ``walk``, which is sorted by target.

    ``sorting`` leads from the first order to the second. ``spread`` is for `partial_product`, if
    that may ever be faster. Checkpoints, casts and ``to_empty`` cannot alter a wiring.
    """

    sources: Indices
    targets: Indices
    size: tuple[int, int]
    slots: Slots | None
    sorting: Permutation | None
    spread: Tensor | None
    is_matrix: bool
    walk: Walk

    def __init__(
        self, sources: Indices, targets: Indices, size: tuple[int, int], slots: Slots | None
    ) -> None:
        if slots is None or slots.transposed:
            order = _by_target(sources, targets, size[0])
        else:
            order = slots.by_target
        is_full = len(sources) == size[0] * size[1]
        self._freeze(
            sources=sources,
            targets=targets,
            size=size,
            slots=slots,
            sorting=Permutation.of(order),
            spread=dense_places(sources, targets, size),
            # Whether the weights already are a matrix [sources, targets].
            is_matrix=is_full and bool((np.diff(sources * size[1] + targets) == 1).all()),
            walk=Walk.build(sources[order], targets[order], *size, emit=np.arange(size[1])),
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
        """The sums for ``x`` ``[samples, sources]``, if `has_walk_kernel`."""
        size = self.size
        if self.is_matrix:
            return product(x, weight.view(size), bias)
        if is_dense_faster(self.walk.edges, size, x):
            if self.spread is None:
                return product(x, permuted(weight, self.sorting).view(size[1], size[0]).t(), bias)
            out = partial_product(x, weight, bias, self.spread, size, self.transposed_sums)
            if out is not None:
                return out
        return run_walk(self.walk, x, weight, bias, None, self._definition, self.sorting)[0]

    def edge_index(self, device: torch.device = _CPU) -> Tensor:
        """A new tensor ``[2, slots]``, in slot order."""
        edges = self.walk.ends(device)[:, : self.walk.edges].long()
        return edges if self.sorting is None else edges[:, resident(self.sorting.places, device)]

    def sum_messages(self, messages: Tensor, targets: Tensor, bias: Tensor | None) -> Tensor:
        """From ``[..., slots]`` to ``[..., targets]``."""
        sums = scatter(messages, targets, dim=-1, dim_size=self.size[1])
        return sums if bias is None else sums + bias

    def _definition(self, x: Tensor, weight: Tensor, bias: Any, gate: None) -> tuple[Tensor]:
        return (self.sums(x, weight, bias),)

    def sums(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `apply`, in plain PyTorch and for any leading axes."""
        sources, targets = self.edge_index(x.device)
        return self.sum_messages(x[..., sources] * weight, targets, bias)

    def transposed_sums(self, values: Tensor, weight: Tensor) -> Tensor:
        sources, targets = self.edge_index(values.device)
        return scatter(values[:, targets] * weight, sources, dim=-1, dim_size=self.size[0])

    def transpose(self) -> "Wiring":
        slots = None if self.slots is None else self.slots.transpose()
        return Wiring(self.targets, self.sources, (self.size[1], self.size[0]), slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return Wiring, (self.sources, self.targets, self.size, self.slots)

    @cached_property
    def reverse(self) -> "Wiring":
        """`transpose`, made once."""
        with torch.inference_mode(False):
            return self.transpose()

    @cached_property
    def digest(self) -> str:
        slots = self.slots
        signs = [slots.signs] if slots is not None and slots.signs.any() else []
        return digest(self.sources, self.targets, self.size, *signs)


def _by_target(sources: Indices, targets: Indices, width: int) -> Indices:
    """The order by target and then source."""
    keys = targets * width + sources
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
