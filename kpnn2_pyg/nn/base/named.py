"""What a layer that may come from a spec guards, and what lets an explainer reach into it."""

import zlib
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.graph import locate_edges, weights_in_prior_order
from kpnn2_pyg.nn.base import distributed  # noqa: F401 (it registers its check)
from kpnn2_pyg.nn.base.guard import Guarded, digest
from kpnn2_pyg.pyg_private import Explainable, all_values, edge_mask, has_edge_mask
from kpnn2_pyg.registry import Indices

# Ends a digest if the layer's identity is its prior's fingerprint by default.
_BY_DEFAULT = "default"


class Probe(Protocol):
    """Set by `node_attributions` on the modules that compute nodes."""

    def __call__(self, values: Tensor, units: Indices) -> Tensor:
        """The values to go on with: ``[samples, units]``, perhaps with channels after."""

    def gate(self, units: Indices) -> Tensor | None:
        """A factor ``[samples, units]``, if multiplying by it is all that this probe does."""


class NamedLayer(Guarded):
    """A layer whose slots may be named. Explainers set these attributes for the length of a call.

    ``prior_mask`` is ``[samples or 1, edges]``, in the registry's edge order.
    """

    digest_key: ClassVar[str] = "index_digest"
    # Buffers that follow the layer's device, but that no cast or ``to_empty`` touches.
    fixed_buffers: ClassVar[tuple[str, ...]] = ("wiring_key",)
    identity: str | None
    prior_mask: Tensor | None = None
    probe: Probe | None = None
    _own_key: Tensor | None = None
    _key_number: int
    _has_default_identity = False

    def _set_identity(self, identity: str | None) -> None:
        """The given text, or else the fingerprint of the prior, if there is one."""
        default = None if self.slots is None else self.slots.spec.fingerprint
        vars(self).update(
            identity=default if identity is None else require(identity, str, "identity"),
            _has_default_identity=identity is None and default is not None,
        )

    def _set_wiring_key(self, *parts: object) -> None:
        """A buffer that stands for all of the wiring which is no buffer itself.

        ``torch.func`` runs one module with the parameters and buffers of others.
        """
        number = 0
        for part in parts:
            number = zlib.crc32(np.ascontiguousarray(part).tobytes(), number)
        number %= 2**24  # Exact in float32, so that averaging a model's buffers leaves it alone.
        with torch.inference_mode(False):
            key = torch.from_numpy(np.array([number], dtype=np.float32))
        self.register_buffer("wiring_key", key, persistent=False)
        vars(self).update(_own_key=key, _key_number=number)

    def check_wiring(self) -> None:
        """Refuse to run with the state of a layer that is wired otherwise."""
        key = self._buffers.get("wiring_key")
        if is_compiling() or key is None or key is self._own_key:
            return
        if set(all_values(key) or ()) - {self._key_number}:
            raise Kpnn2Error(
                f"This {type(self).__name__} was called with the state of a layer that has other "
                "edges or signs, or another prior. Stack the states of models on one prior only, "
                "and call the others one by one."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before: dict[str, Any] = {n: b for n, b in self._buffers.items() if n in self.fixed_buffers}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            moved: Any = self._buffers[name]
            self._buffers[name] = buffer if moved.is_meta else buffer.to(moved.device)
        vars(self)["_own_key"] = self._buffers.get("wiring_key")
        return self

    def edges_digest(self) -> str:
        """A digest of what acts: the edges' columns and signs, and the layer's sizes."""
        raise NotImplementedError

    def is_version1(self, saved: str) -> bool:
        """Whether release 0.1.0 gave a layer like this one the ``saved`` digest."""
        raise NotImplementedError

    def guards(self) -> dict[str, str]:
        return {"identity": self.identity or "", self.digest_key: ":".join(self._digests())}

    def _digests(self) -> list[str]:
        if (slots := self.slots) is None:
            return [self.edges_digest()]
        axes = digest(slots.source_axis, slots.target_axis)
        return [self.edges_digest(), axes, *[_BY_DEFAULT] * self._has_default_identity]

    def tolerates(self, key: str, saved: dict[str, str]) -> bool:
        """Names are compared only if both layers have them."""
        own, found = self._digests(), saved[self.digest_key].split(":")
        is_alike = all(a == b for a, b in zip(own[:2], found, strict=False))
        if key == self.digest_key:
            return is_alike or self.is_version1(saved[key])
        if key != "identity" or not is_alike:
            return False
        if len(own) == 1:
            return not self.identity and found[-1] == _BY_DEFAULT
        return len(found) == 1 and not saved[key] and self._has_default_identity

    def slot_edges(self) -> Indices:
        """The registry's edge for each slot; -1 for a slot that is not in the prior."""
        assert self.slots is not None
        return self.slots.edges

    def is_masked(self) -> bool:
        return self.prior_mask is not None or has_edge_mask(self)

    def slot_mask(
        self, edge_index: Tensor | None, num_graphs: int, edge_weight: Tensor | None = None
    ) -> Tensor | None:
        """An explainer's mask times ``edge_weight``, ``[num_graphs or 1, slots]``, or None.

        A given ``edge_index``, of ``num_graphs`` samples, must hold this layer's edges.
        """
        if self.slots is None and edge_weight is not None:
            raise Kpnn2Error(
                "This layer was built from bare indices, so it cannot find its edges in "
                "`edge_weight`. Build it with from_hop or from_adjacency."
            )
        if self.slots is None:
            return None
        mask, registry = self.prior_mask, self.slots.spec.registry
        given = edge_mask(self) if mask is None and isinstance(self, Explainable) else None
        if edge_index is not None and not is_compiling():
            positions = locate_edges(edge_index, registry, num_graphs, self.slot_edges())
            if given is not None:
                if given.shape != edge_index.shape[1:]:
                    raise Kpnn2Error(
                        f"The edge mask has {given.numel():,} entries, but this layer was given "
                        f"{edge_index.shape[1]:,} edges. Explain with the layer's own edge_index, "
                        "or use kpnn2_pyg.Explainer, which matches edges by their ends."
                    )
                mask = given.view(num_graphs, -1) if positions is None else given[positions]
        elif given is not None:
            raise Kpnn2Error(
                "An edge mask is set, but the layer has no edge_index to read it by. Call "
                "layer(x, edge_index), use kpnn2_pyg.Explainer, or set layer.explain = False."
            )
        if edge_weight is not None:
            needed = self.slot_edges()
            weights = weights_in_prior_order(edge_weight, edge_index, registry, num_graphs, needed)
            mask = weights if mask is None else mask * weights
        if mask is None:
            return None
        edges = torch.tensor(self.slot_edges(), device=mask.device)
        return mask.index_select(1, edges.clamp(min=0)).masked_fill(edges < 0, 1)
