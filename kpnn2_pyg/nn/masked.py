"""The dense stand-in for `PackedLinear`, for small priors."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.kernels.autograd import has_walk_kernel
from kpnn2_pyg.kernels.dense import linear, pick
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.guard import digest
from kpnn2_pyg.nn.linear import SparseLinear, check_input
from kpnn2_pyg.nn.wiring import Wiring
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.prior.hop import Hop
from kpnn2_pyg.prior.slots import slots_of_mask

# A mask of this many entries, with at most this share of ones, goes through the sparse kernels.
_LARGE, _SPARSE_SHARE = 2**15, 0.25


class MaskedLinear(SparseLinear):
    """A dense ``weight`` ``[out_features, in_features]`` times a fixed 0/1 ``mask``.

    The other arguments are those of `PackedLinear`. A mask straight from ``to_mask()`` brings its
    prior's names and signs along. A large, sparse mask is multiplied sparsely; otherwise, as in any
    dense product, one NaN input reaches every output.

    Examples
    --------
    >>> kp.MaskedLinear(torch.eye(3))(torch.ones(5, 3)).shape
    torch.Size([5, 3])
    """

    mask: Tensor
    _compiled: tuple[Tensor, int, tuple[Wiring, Tensor] | None] | None = None

    def __init__(
        self,
        mask: Tensor,
        bias: bool = True,
        *,
        identity: str | None = None,
        constraint: nn.Module | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.slots = slots_of_mask(_check_mask(mask))
        self.mask = mask.detach().to("cpu", torch.float32, copy=True)
        self.out_features, self.in_features = mask.shape
        self._signs = None
        if (slots := self.slots) is not None and slots.signs.any():
            self._signs = torch.zeros_like(self.mask, dtype=torch.int8)
            self._signs.numpy()[slots.targets, slots.sources] = slots.signs
        self._create_parameters(tuple(mask.shape), bias, identity, constraint)
        if not self.weight.is_meta:
            self.to(mask.device)
        self.reset_parameters(generator)

    @classmethod
    def from_hop(cls, hop: Hop, bias: bool = True, **options: Any) -> Self:
        return cls(require(hop, Hop, "hop").to_mask(), bias, **options)

    @classmethod
    def from_adjacency(cls, spec: AdjacencySpec, bias: bool = True, **options: Any) -> Self:
        return cls(require(spec, AdjacencySpec, "spec").to_mask(), bias, **options)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """The mask follows the weight's device, but no cast or ``to_empty`` touches it."""
        super()._apply(fn, recurse)
        if not self.weight.is_meta:
            self.mask = self.mask.to(self.weight.device)
        return self

    def slot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        live = np.flatnonzero(self.mask.cpu().numpy() != 0)
        targets, sources = np.divmod(live, self.in_features)
        return sources, targets

    def slot_edges(self) -> np.ndarray:
        assert self.slots is not None
        return self.slots.edges_of(*self.slot_columns())

    def slot_values(self, weight: Tensor) -> Tensor:
        sources, targets = map(torch.from_numpy, self.slot_columns())
        return weight[targets, sources]

    def from_slot_values(self, values: Tensor, others: Tensor | None = None) -> Tensor:
        sources, targets = map(torch.from_numpy, self.slot_columns())
        dense = values.new_zeros(self.mask.shape) if others is None else others.clone()
        dense[targets, sources] = values
        return dense

    def effective_weight(self) -> Tensor:
        """The weights that act: 0 where the mask is."""
        weight = super().effective_weight()
        mask = self.mask
        is_alike = mask.dtype == weight.dtype and mask.is_cpu and weight.is_cpu
        return weight * (mask if is_alike else mask.to(weight))

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self.in_features, "MaskedLinear")
        size = self.in_features * self.out_features
        if size >= _LARGE and (out := self._sparse_product(x)) is not None:
            return out
        weight = self.effective_weight()
        if x.dtype != weight.dtype:
            x = x.to(weight.dtype)
        out = linear(x, weight, self.effective_bias())
        if self.prior_mask is not None and (mask := self.mask_for(x, None)) is not None:
            sources, targets = (torch.from_numpy(c).to(x.device) for c in self.slot_columns())
            withheld = x.index_select(-1, sources) * self.slot_values(weight) * (1 - mask.to(x))
            out = out.index_add(-1, targets, -withheld)
        return out

    def _sparse_product(self, x: Tensor) -> Tensor | None:
        mask = self.mask
        if is_compiling() or self.is_masked() or mask.is_inference() or not has_walk_kernel(x):
            return None
        known = self._compiled
        if known is None or known[0] is not mask or known[1] != mask._version:
            known = self._compiled = mask, mask._version, self._sparse_wiring()
        if known[2] is None or x.dtype != self.weight.dtype:
            return None
        (wiring, places), weight = known[2], super().effective_weight()
        live = pick(weight, resident(places, weight.device))
        out = wiring.apply(x.reshape(-1, self.in_features), live, self.bias)
        return out.view(*x.shape[:-1], self.out_features)

    @torch.inference_mode(False)
    def _sparse_wiring(self) -> tuple[Wiring, Tensor] | None:
        """The ones of the mask, and their places in it."""
        sources, targets = self.slot_columns()
        are_ones = bool((self.slot_values(self.mask) == 1).all())
        if not (are_ones and 0 < len(sources) <= _SPARSE_SHARE * self.mask.numel()):
            return None
        wiring = Wiring(sources, targets, (self.in_features, self.out_features), None)
        return wiring, torch.from_numpy(targets * self.in_features + sources)

    def guards(self) -> dict[str, str]:
        slots = self.slots
        named = () if slots is None else (slots.source_axis, slots.target_axis, slots.signs)
        mask_digest = digest(*self.slot_columns(), tuple(self.mask.shape), *named)
        return {**super().guards(), "mask_digest": mask_digest}


def _check_mask(mask: Any) -> Tensor:
    require(mask, Tensor, "mask")
    if mask.dim() != 2 or mask.is_complex() or mask.layout != torch.strided:
        raise Kpnn2Error(
            "`mask` must be a dense, real matrix [out_features, in_features], as from "
            f"hop.to_mask(); this one is {mask.dtype} with shape {list(mask.shape)}."
        )
    ones = int((mask == 1).count_nonzero())
    if ones == 0 or ones != int(mask.count_nonzero()):
        raise Kpnn2Error("`mask` must hold only 0 and 1, and at least one 1.")
    return mask
