"""What lets an explainer reach into a layer that was built from a spec."""

from typing import Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.graph import locate_edges
from kpnn2_pyg.nn import distributed  # noqa: F401 (it registers its check)
from kpnn2_pyg.nn.guard import Guarded
from kpnn2_pyg.pyg_private import Explainable, edge_mask, has_edge_mask
from kpnn2_pyg.registry import Indices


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

    identity: str | None
    prior_mask: Tensor | None = None
    probe: Probe | None = None

    def _set_identity(self, identity: str | None) -> None:
        """The given text, or else the fingerprint of the prior, if there is one."""
        default = None if self.slots is None else self.slots.spec.fingerprint
        vars(self)["identity"] = default if identity is None else require(identity, str, "identity")

    def slot_edges(self) -> Indices:
        """The registry's edge for each slot; -1 for a slot that is not in the prior."""
        assert self.slots is not None
        return self.slots.edges

    def is_masked(self) -> bool:
        return self.prior_mask is not None or has_edge_mask(self)

    def slot_mask(self, edge_index: Tensor | None, num_graphs: int) -> Tensor | None:
        """An explainer's factor per slot, ``[num_graphs or 1, slots]``, or None.

        A given ``edge_index``, of ``num_graphs`` samples, must hold this layer's edges.
        """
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
        if mask is None:
            return None
        edges = torch.tensor(self.slot_edges(), device=mask.device)
        return mask.index_select(1, edges.clamp(min=0)).masked_fill(edges < 0, 1)
