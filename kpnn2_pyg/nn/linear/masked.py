"""The dense stand-in for `PackedLinear`, for small priors."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.kernels.dense import confined_linear, edge_sums, linear
from kpnn2_pyg.kernels.support import has_kernel, is_cpu_float
from kpnn2_pyg.kernels.thresholds import SPARSE_MASK_FROM_ENTRIES, SPARSE_MASK_SHARE
from kpnn2_pyg.nn.base.guard import digest
from kpnn2_pyg.nn.base.overrides import overrides, with_stock_methods
from kpnn2_pyg.nn.base.version1 import mask_digest
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.nn.linear.sparse import SparseLinear, check_input
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.prior.hop import Hop
from kpnn2_pyg.prior.slots import refuse_lost_signs, slots_of_mask


@with_stock_methods
class MaskedLinear(SparseLinear):
    """A dense ``weight`` ``[out_features, in_features]`` times a 0/1 buffer ``mask``.

    On CPU, a large, sparse mask is multiplied sparsely.

    Parameters
    ----------
    mask
        1 for each edge. A mask straight from ``to_mask()`` brings its prior's names and signs
        along.
    bias
        Whether each output unit has a bias.
    identity
        Text that a checkpoint must match. By default the fingerprint of the prior.
    constraint
        A shape-preserving module that maps ``weight`` to the weights that act.
    generator
        Draws the initial values, in place of the global generator.

    Examples
    --------
    >>> kp.MaskedLinear(torch.eye(3))(torch.ones(5, 3)).shape
    torch.Size([5, 3])
    """

    digest_key = "mask_digest"
    fixed_buffers = ("wiring_key", "mask")
    mask: Tensor
    # The ones that the mask had in the last call, and their places in it.
    _ones: tuple[Wiring, Tensor] | None = None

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
        own = mask.detach().to(
            "cpu", torch.float32, copy=True, memory_format=torch.contiguous_format
        )
        self.register_buffer("mask", own, persistent=False)
        self.out_features, self.in_features = mask.shape
        self._signs = None
        if (slots := self.slots) is not None and slots.signs.any():
            self._signs = torch.zeros_like(self.mask, dtype=torch.int8)
            self._signs.numpy()[slots.targets, slots.sources] = slots.signs
        if slots is None:
            refuse_lost_signs(*self.slot_columns(), (self.in_features, self.out_features))
        self._set_wiring_key(*self._signed_slots())
        self._create_parameters(tuple(mask.shape), bias, identity, constraint)
        if not self.weight.is_meta:
            self.to(mask.device)
        self.reset_parameters(generator)

    @classmethod
    def from_hop(cls, hop: Hop, bias: bool = True, **options: Any) -> Self:
        """The layer from ``gather_hop_inputs(saved, hop)`` to the hop's target layer.

        Parameters
        ----------
        hop
            One of ``spec.hops``. It brings its names and signs along.
        bias
            Whether each output unit has a bias.
        **options
            The constructor's keyword arguments.

        Returns
        -------
        MaskedLinear
            ``[..., hop.in_features] -> [..., hop.out_features]``.

        Examples
        --------
        >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
        >>> kp.MaskedLinear.from_hop(spec.hops[0]).in_features
        2
        """
        return cls(require(hop, Hop, "hop").to_mask(), bias, **options)

    @classmethod
    def from_adjacency(cls, spec: AdjacencySpec, bias: bool = True, **options: Any) -> Self:
        """The square layer over a spec's whole state.

        Parameters
        ----------
        spec
            From `parse_adjacency`. It brings its names and signs along.
        bias
            Whether each output unit has a bias.
        **options
            The constructor's keyword arguments.

        Returns
        -------
        MaskedLinear
            ``[..., spec.state_dim] -> [..., spec.state_dim]``.

        Examples
        --------
        >>> spec = kp.parse_adjacency(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
        >>> kp.MaskedLinear.from_adjacency(spec).in_features
        3
        """
        return cls(require(spec, AdjacencySpec, "spec").to_mask(), bias, **options)

    def _signed_slots(self) -> list[np.ndarray]:
        """The signs with their columns, if there are any."""
        slots = self.slots
        return (
            []
            if slots is None or self._signs is None
            else [slots.sources, slots.targets, slots.signs]
        )

    def slot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        live = np.flatnonzero(self.mask.numpy(force=True) != 0)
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
        """Each output unit's bias plus its weighted sources.

        Parameters
        ----------
        x
            ``[..., in_features]``.

        Returns
        -------
        Tensor
            ``[..., out_features]``.
        """
        check_input(x, self.in_features, "MaskedLinear")
        self.check_wiring()
        size = self.in_features * self.out_features
        if size >= SPARSE_MASK_FROM_ENTRIES and (out := self._sparse_product(x)) is not None:
            return out
        weight, bias = self.effective_weight(), self.effective_bias()
        if x.dtype != weight.dtype:
            x = x.to(weight.dtype)
        if (ones := self.mask).requires_grad:
            out = linear(x, weight, bias)
        else:  # An overridden `effective_weight` may have weights outside of the mask.
            out = confined_linear(
                x, weight, bias, lambda: (ones != 0) | (weight.nan_to_num(0) != 0)
            )
        if self.prior_mask is not None and (mask := self.mask_for(x, None)) is not None:
            sources, targets = (torch.from_numpy(c).to(x.device) for c in self.slot_columns())
            withheld = self.slot_values(weight) * (1 - mask.to(x))
            out = out - edge_sums(x, withheld, sources, targets, self.out_features)
        return out

    def _sparse_product(self, x: Tensor) -> Tensor | None:
        """Only on CPU, where the mask can be read on each call without waiting for a device."""
        if is_compiling() or self.is_masked() or overrides(self, "effective_weight"):
            return None
        mask = self.mask
        is_plain = is_cpu_float(mask) and not mask.requires_grad and x.is_cpu and has_kernel(x)
        if not is_plain or x.dtype != self.weight.dtype or mask.shape != self.weight.shape:
            return None
        if (ones := self._sparse_ones()) is None:
            return None
        return ones[0].apply(x, super().effective_weight().take(ones[1]), self.effective_bias())

    def _sparse_ones(self) -> tuple[Wiring, Tensor] | None:
        """None unless the mask is a few ones among zeros. No counter shows each change to it."""
        values, known = self.mask.numpy().ravel(), self._ones
        count = np.count_nonzero(values.view(f"i{values.itemsize}"))  # Far quicker than floats.
        if not 0 < count <= SPARSE_MASK_SHARE * len(values):
            return None
        if known and count == len(known[1]) and (values[known[1].numpy()] == 1).all():
            return known
        if np.count_nonzero(values == 1) != count:
            return None
        sources, targets = self.slot_columns()
        with torch.inference_mode(False):
            wiring = Wiring(sources, targets, (self.in_features, self.out_features), None)
            self._ones = wiring, torch.from_numpy(targets * self.in_features + sources)
        return self._ones

    def edges_digest(self) -> str:
        return digest(*self.slot_columns(), tuple(self.mask.shape), *self._signed_slots())

    def is_version1(self, saved: str) -> bool:
        slots, shape = self.slots, tuple(self.mask.shape)
        return slots is not None and saved == mask_digest(self.slot_columns(), shape, slots)


def _check_mask(mask: Tensor) -> Tensor:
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
