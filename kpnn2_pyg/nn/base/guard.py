"""Layers whose ``state_dict`` says what they were built from, and refuses anything else."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kpnn2_pyg.errors import CheckpointError
from kpnn2_pyg.prior.slots import Slots

_MEANINGS = {
    "identity": "comes from another prior, or was given another `identity`",
    "index_digest": "has other edges, signs or sizes",
    "mask_digest": "has another mask",
    "constraint_kind": "has another constraint",
    "complex_digest": "comes from another complex, or another rank",
    "settings": "has other settings",
}


class Guarded(nn.Module):
    """Saves `guards` as text beside the weights, and compares them before any weight loads."""

    slots: Slots | None

    def guards(self) -> dict[str, str]:
        """What must match, by ``state_dict`` key. Empty text is not written."""
        raise NotImplementedError

    def tied_to(self) -> Any:
        """The spec or complex that names this layer's weights, if any."""
        return None if self.slots is None else self.slots.spec

    def tolerates(self, key: str, saved: dict[str, str]) -> bool:
        """Whether the guard ``key`` of a checkpoint fits, although its text is another."""
        return False

    def translate(self, state: dict[str, Any], prefix: str, saved: dict[str, str]) -> None:
        """Change the tensors of a checkpoint that fits into what this layer holds."""

    def _saved_guards(
        self, state: Mapping[str, Any], prefix: str, keys: Iterable[str]
    ) -> dict[str, str]:
        return {k: tensor_text(state[prefix + k]) if prefix + k in state else "" for k in keys}

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Raise unless this layer's part of ``state`` was saved by a layer like it."""
        guards = self.guards()
        saved = self._saved_guards(state, prefix, guards)
        for key, expected in guards.items():
            if (found := saved[key]) == expected or self.tolerates(key, saved):
                continue
            if not found and not any(name.startswith(prefix) for name in state):
                return  # The layer is absent altogether, which is for `strict` to judge.
            layer = f"layer '{prefix[:-1]}'" if prefix else f"this {type(self).__name__}"
            limit = 200 if key in ("constraint_kind", "settings") else 16
            raise CheckpointError(
                f"The checkpoint does not fit {layer}: it {_MEANINGS[key]} (its {key} is "
                f"{_quote(found, limit)}, the layer's is {_quote(expected, limit)}). Build the "
                "model as it was saved, with the spec from load_spec(path). To move weights onto "
                "a revised model, use transfer_weights(old_model, new_model).",
                [prefix[:-1]],
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, text in self.guards().items():
            if text:
                destination[prefix + key] = text_tensor(text)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        self.check_state(state, prefix)
        saved = self._saved_guards(state, prefix, self.guards())
        for key in saved:
            state.pop(prefix + key, None)
        self.translate(state, prefix, saved)
        if metadata.get("assign_to_params_buffers"):
            self._assign_in_place(state, prefix)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _assign_in_place(self, state: dict[str, Any], prefix: str) -> None:
        """Keep the weight's Parameter object, which a tied layer may share."""
        weight, saved = self._parameters.get("weight"), state.get(prefix + "weight")
        if weight is None or not isinstance(saved, Tensor) or saved.shape != weight.shape:
            return
        if weight.is_meta:
            torch.utils.swap_tensors(weight, nn.Parameter(saved.detach(), weight.requires_grad))
        else:
            weight.data = saved.detach()
        state[prefix + "weight"] = weight


def check_guards(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> None:
    """Check every guarded layer of ``model`` without changing anything."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Guarded):
            module.check_state(state, f"{prefix}{name}." if name else prefix)


def guard_keys(model: nn.Module) -> set[str]:
    """The ``state_dict`` keys that `check_guards` judges."""
    return {
        f"{name}.{key}".lstrip(".")
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Guarded)
        for key in module.guards()
    }


def digest(*parts: ArrayLike) -> str:
    """SHA-256 of integer arrays, the same on every platform."""
    total = hashlib.sha256()
    for part in parts:
        values = np.asarray(part, dtype="<i8")
        total.update(values.size.to_bytes(8, "little") + values.tobytes())
    return total.hexdigest()


def text_tensor(text: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(text.encode(), dtype=np.uint8).copy())


def tensor_text(tensor: Tensor) -> str:
    return tensor.to("cpu", torch.uint8).numpy().tobytes().decode(errors="replace")


def _quote(text: str, limit: int) -> str:
    return repr(text if len(text) <= limit else text[:limit] + "...") if text else "missing"
