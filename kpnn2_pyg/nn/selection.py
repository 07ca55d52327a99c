"""The node names in a call, as unit positions."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.arguments import name_collection, name_list
from kpnn2_pyg.kernels.plan import index_tensor
from kpnn2_pyg.kernels.resident import recent
from kpnn2_pyg.registry import NameRegistry

_REMEMBERED = 16


class Selections:
    """Remembers recent selections, since a training loop repeats them."""

    # A tuple cannot change, so the very same one need not be read again.
    _latest: tuple[object, Tensor] | None = None

    def __init__(self, registry: NameRegistry) -> None:
        self.registry, self.fingerprint = registry, registry.fingerprint
        self.size = registry.num_units
        self._none, self._all = index_tensor([]), index_tensor(np.arange(self.size))
        self._recent: dict[tuple[str, ...], Tensor] = {}

    def reported_units(self, names: bool | Iterable[object]) -> Tensor:
        """The units for ``return_activations``."""
        if isinstance(names, bool):
            return self._all if names else self._none
        listed = type(names) in (list, tuple)
        return self._units(names if listed else name_list(names, "return_activations"))

    def closed(self, names: Iterable[object] | None) -> Tensor | None:
        """A flag per unit for ``knockout``."""
        if names is None:
            return None
        units = self._units(
            names if type(names) in (list, tuple) else name_collection(names, "knockout")
        )
        return torch.zeros(self.size, dtype=torch.bool, device="cpu").index_fill(0, units.long(), 1)

    def _units(self, names: Iterable[object]) -> Tensor:
        if is_compiling():
            return torch.tensor(
                _constant_units(self.fingerprint, *names), dtype=torch.int32, device="cpu"
            )
        if self._latest is not None and names is self._latest[0]:
            return self._latest[1]
        key = tuple(map(str, names))
        units = self._recent.get(key)
        if units is None:
            if len(self._recent) >= _REMEMBERED:
                self._recent = {}
            with torch.inference_mode(False):
                units = self._recent[key] = index_tensor(_constant_units(self.fingerprint, *key))
        if type(names) is tuple:
            self._latest = names, units
        return units


@torch.compiler.assume_constant_result
def _constant_units(fingerprint: str, *names: object) -> list[int]:
    """By fingerprint, so that compiled code serves every model of one prior."""
    registry = NameRegistry.in_use(fingerprint)
    return registry.units(registry.positions(names)).tolist()


def silence(x: Tensor, gate: Tensor | None, closed: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The inputs, and the gate on the units after them, with the closed units at 0."""
    if closed is None:
        return x, gate
    inputs = x.shape[1]
    if is_compiling() or closed[:inputs].any():
        x = x.masked_fill(recent(closed[:inputs], x.device), 0)
    open_rows = recent(~closed[inputs:], x.device).to(x.dtype)
    return x, open_rows.expand(x.shape[0], -1) if gate is None else gate * open_rows
