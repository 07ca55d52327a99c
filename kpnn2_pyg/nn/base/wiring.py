"""A layer's edges: validated once, and never part of its state."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kpnn2_pyg.arguments import is_integer, is_ordered
from kpnn2_pyg.errors import Kpnn2Error, preview
from kpnn2_pyg.kernels.autograd import run_plan
from kpnn2_pyg.kernels.columns import Permutation, permuted
from kpnn2_pyg.kernels.dense import confined_linear, edge_sums, is_dense_faster, linear
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.base.guard import digest
from kpnn2_pyg.prior.slots import Slots, slots_of_indices
from kpnn2_pyg.registry import MAX_SLOTS, Immutable, Indices

_CPU = torch.device("cpu")


class Wiring(Immutable):
    """``sources`` and ``targets`` in slot order, and as a ``plan``, which is sorted by target.

    ``sorting`` leads from the first order to the second. Checkpoints, casts and ``to_empty``
    cannot alter a wiring.
    """

    sources: Indices
    targets: Indices
    size: tuple[int, int]
    slots: Slots | None
    sorting: Permutation | None
    is_matrix: bool
    plan: Plan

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
            # Whether the weights already are a matrix [sources, targets].
            is_matrix=is_full and bool((np.diff(sources * size[1] + targets) == 1).all()),
            plan=Plan.build(sources[order], targets[order], *size, output_rows=np.arange(size[1])),
        )

    @classmethod
    def of_slots(cls, slots: Slots) -> "Wiring":
        size = len(slots.source_axis), len(slots.target_axis)
        return cls(slots.sources, slots.targets, size, slots)

    @classmethod
    def of_indices(
        cls, source_index: ArrayLike, target_index: ArrayLike, size: tuple[int, int]
    ) -> "Wiring":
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
        """The sums for ``x`` ``[..., sources]``, if `has_kernel`."""
        size = self.size
        if x.dim() != 2:
            return self.apply(x.reshape(-1, size[0]), weight, bias).view(*x.shape[:-1], size[1])
        if self.is_matrix:
            return linear(x, weight.view(size).t(), bias)
        if not is_dense_faster(self.plan.edges, size, x):
            return run_plan(self.plan, x, weight, bias, None, self._definition, self.sorting)[0]
        if self.plan.edges == size[0] * size[1]:
            return linear(x, permuted(weight, self.sorting).view(size[1], size[0]), bias)
        return confined_linear(
            x, self._spread(weight), bias, lambda: self._spread(torch.ones_like(weight)) != 0
        )

    def _spread(self, weight: Tensor) -> Tensor:
        """The weights as a matrix ``[targets, sources]``, with zeros for the absent edges."""
        zeros = weight.new_zeros(self.size[0] * self.size[1])
        return zeros.scatter_(0, self._places, weight.view(self._places.shape)).view(self.size).t()

    @cached_property
    def _places(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(self.sources * self.size[1] + self.targets)

    def edge_index(self, device: torch.device = _CPU) -> Tensor:
        """A new tensor ``[2, slots]``, in slot order."""
        edges = self.plan.ends(device)[:, : self.plan.edges].long()
        return edges if self.sorting is None else edges[:, resident(self.sorting.places, device)]

    def _definition(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, gate: None
    ) -> tuple[Tensor]:
        return (self.sums(x, weight, bias),)

    def sums(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As `apply`, in plain PyTorch and for any leading axes."""
        sources, targets = self.edge_index(x.device)
        sums = edge_sums(x, weight, sources, targets, self.size[1])
        return sums if bias is None else sums + bias

    def transpose(self) -> "Wiring":
        slots = None if self.slots is None else self.slots.transpose()
        return Wiring(self.targets, self.sources, (self.size[1], self.size[0]), slots)

    def __reduce__(self) -> tuple[object, ...]:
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
