"""A layer whose edges are a fixed list of slots."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.kernels.resident import is_traced
from kpnn2_pyg.nn.base.named import NamedLayer
from kpnn2_pyg.nn.base.wiring import Wiring


class WiredLayer(NamedLayer):
    """Shows its ``wiring`` as index tensors, and refuses to ignore a change to them."""

    wiring: Wiring
    _shown: Mapping[str, Tensor] = MappingProxyType({})

    @property
    def source_index(self) -> Tensor:
        """Each slot's input column, or key token. It cannot be changed."""
        return self._show("sources")

    @property
    def target_index(self) -> Tensor:
        """Each slot's output column, or query token. It cannot be changed."""
        return self._show("targets")

    def _show(self, end: str) -> Tensor:
        device = next(self.parameters()).device
        if is_traced():
            return torch.tensor(getattr(self.wiring, end), device=device)
        if end not in self._shown or self._shown[end].device != device:
            with torch.inference_mode(False):
                shown = torch.tensor(getattr(self.wiring, end), device=device)
            vars(self)["_shown"] = {**self._shown, end: shown}
        return self._shown[end]

    def _key_by_wiring(self) -> None:
        wiring, slots = self.wiring, self.slots
        if slots is None:
            self._set_wiring_key(wiring.sources, wiring.targets)
        else:
            place = slots.source_axis[0], slots.target_axis[0], slots.transposed
            self._set_wiring_key(slots.spec.fingerprint, place)

    def check_wiring(self) -> None:
        super().check_wiring()
        if self._shown and not is_compiling():
            for end, shown in self._shown.items():
                if _is_changed(shown, getattr(self.wiring, end)):
                    del vars(self)["_shown"]
                    raise Kpnn2Error(
                        f"The layer's `{end[:-1]}_index` was changed in place, but its edges are "
                        "fixed, so the change has no effect. Build a new layer, or change a clone."
                    )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_shown"}


def _is_changed(shown: Tensor, indices: np.ndarray) -> bool:
    """On another device by its count of changes, since reading it would stall the device."""
    if is_traced():
        return False
    return not np.array_equal(shown.numpy(), indices) if shown.is_cpu else shown._version > 0
