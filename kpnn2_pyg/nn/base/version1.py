"""Reading the state of a layer that release 0.1.0 saved, whose slots were ordered by target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.errors import CheckpointError
from kpnn2_pyg.nn.base.guard import digest
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.prior.slots import Slots, inverse
from kpnn2_pyg.registry import Indices

_PER_SLOT = ("weight", "parametrizations.weight.", "constraint.")
_NOT_PER_SLOT = ("bias", "parametrizations.bias.", "mix", "act.")


def saved_order(
    saved: str, wiring: Wiring, sizes: tuple[int, ...], slots: Slots | None, with_signs: bool
) -> Indices | None:
    """The slots in the order that has the ``saved`` digest; None if the edges are others."""
    sources, targets = wiring.sources, wiring.targets
    named: list[Indices] = []
    if slots is None:
        orders = [np.lexsort((sources, targets)), np.lexsort((targets, sources))]
    else:
        orders = [np.r_[slots.by_target, len(slots.by_target) : len(sources)]]
        named = [slots.source_axis, slots.target_axis]
        named += [slots.signs[slots.by_target]] if with_signs else []
    return next((o for o in orders if digest(sources[o], targets[o], sizes, *named) == saved), None)


def mask_digest(columns: tuple[Indices, Indices], shape: tuple[int, ...], slots: Slots) -> str:
    signs = slots.signs[slots.by_target]
    return digest(*columns, shape, slots.source_axis, slots.target_axis, signs)


def reorder(state: dict[str, Any], prefix: str, order: Indices, size: tuple[int, int]) -> None:
    """Put each of a layer's tensors that has a value per slot into today's order."""
    places = torch.from_numpy(inverse(order))
    for key, value in list(state.items()):
        name = key.removeprefix(prefix)
        is_own = key.startswith(prefix) and not name.startswith(_NOT_PER_SLOT)
        if not (is_own and isinstance(value, Tensor) and len(order) in value.shape):
            continue
        is_known = name.startswith(_PER_SLOT) or len(order) not in size
        if not is_known or value.shape.count(len(order)) > 1:
            raise CheckpointError(
                f"The checkpoint has its slots in the order of release 0.1.0, and '{key}' may or "
                "may not have a value per slot. Take it out of the state, load the rest with "
                "strict=False, and set it by name.",
                [key],
            )
        state[key] = value.index_select(value.shape.index(len(order)), places.to(value.device))
