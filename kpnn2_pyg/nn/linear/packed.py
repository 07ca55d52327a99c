"""The sparse linear layer: one weight per edge."""

import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch_geometric.typing import OptTensor
from torch_geometric.utils import scatter

from kpnn2_pyg.arguments import optional, positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.kernels.support import has_kernel
from kpnn2_pyg.nn.base import version1
from kpnn2_pyg.nn.base.constraints import describe
from kpnn2_pyg.nn.base.overrides import (
    has_own_fused_step,
    has_own_messages,
    has_own_steps,
    with_stock_methods,
)
from kpnn2_pyg.nn.base.wired import WiredLayer
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.nn.linear.sparse import SparseLinear, check_input
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.prior.hop import Hop
from kpnn2_pyg.prior.slots import Slots, refuse_lost_signs
from kpnn2_pyg.pyg_private import Explainable, propagate_fused

_OPTIONS = {"identity", "constraint", "generator"}


@with_stock_methods
class PackedLinear(SparseLinear, WiredLayer, Explainable):
    """A linear layer ``[..., in_features] -> [..., out_features]`` with one weight per slot.

    Output ``i`` is its bias plus the sum of weight times source over the slots into ``i``.
    Input is cast to the weight's dtype; half precision is summed in float32.

    Parameters
    ----------
    source_index, target_index
        The input and output column of each slot. `from_hop` and `from_adjacency` fill them in.
    out_features, in_features
        The number of output and of input columns.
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
    >>> layer = kp.PackedLinear([0, 1, 2], [0, 0, 1], out_features=2, in_features=3)
    >>> layer(torch.ones(5, 3)).shape
    torch.Size([5, 2])
    """

    nnz: int

    def __init__(
        self,
        source_index: ArrayLike,
        target_index: ArrayLike,
        out_features: int,
        in_features: int,
        bias: bool = True,
        *,
        identity: str | None = None,
        constraint: nn.Module | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        size = (
            positive_integer(in_features, "in_features"),
            positive_integer(out_features, "out_features"),
        )
        wiring = Wiring.of_indices(source_index, target_index, size)
        if wiring.slots is None:
            refuse_lost_signs(wiring.sources, wiring.targets, size)
        self._build(wiring, bias, identity, constraint)
        self.reset_parameters(generator)

    def _build(
        self, wiring: Wiring, bias: bool, identity: str | None, constraint: nn.Module | None
    ) -> None:
        super().__init__(aggr=None, node_dim=-1)  # `aggregate` sums.
        slots, signs = wiring.slots, None
        if slots is not None and np.count_nonzero(slots.signs):
            signs = torch.from_numpy(slots.signs.astype(np.int8))
        self.__dict__.update(
            wiring=wiring,
            slots=slots,
            in_features=wiring.size[0],
            out_features=wiring.size[1],
            nnz=len(wiring.sources),
            _signs=signs,
        )
        self._key_by_wiring()
        self._create_parameters((self.nnz,), bias, identity, constraint)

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
        PackedLinear
            ``[..., hop.in_features] -> [..., hop.out_features]``.

        Examples
        --------
        >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
        >>> kp.PackedLinear.from_hop(spec.hops[0]).in_features
        2
        """
        return cls._of(require(hop, Hop, "hop").slots, bias, options)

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
        PackedLinear
            ``[..., spec.state_dim] -> [..., spec.state_dim]``.

        Examples
        --------
        >>> spec = kp.parse_adjacency(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
        >>> kp.PackedLinear.from_adjacency(spec).in_features
        3
        """
        return cls._of(require(spec, AdjacencySpec, "spec").slots, bias, options)

    @classmethod
    def _of(cls, slots: Slots, bias: bool, options: dict[str, Any]) -> Self:
        """Only a subclass's own constructor needs the indices as tuples, which are slow to make."""
        if cls.__init__ is not PackedLinear.__init__ or not options.keys() <= _OPTIONS:
            sizes = len(slots.target_axis), len(slots.source_axis)
            return cls(slots.source_index, slots.target_index, *sizes, bias, **options)
        layer = cls.__new__(cls)
        layer._build(
            Wiring.of_slots(slots), bias, options.get("identity"), options.get("constraint")
        )
        layer.reset_parameters(options.get("generator"))
        return layer

    def transpose(
        self,
        bias: bool = True,
        *,
        tie: bool = True,
        identity: str | None = None,
        generator: torch.Generator | None = None,
    ) -> "PackedLinear":
        """The layer in the opposite direction, with the same slots and a new bias.

        Parameters
        ----------
        bias
            Whether each output unit has a bias.
        tie
            Share this layer's weight and constraint, instead of copying them.
        identity
            Text that a checkpoint must match. By default the fingerprint of the prior.
        generator
            Draws the initial values, in place of the global generator.

        Returns
        -------
        PackedLinear
            ``[..., out_features] -> [..., in_features]``.

        Examples
        --------
        >>> kp.PackedLinear([0, 1], [0, 0], 1, 2).transpose()(torch.ones(1)).shape
        torch.Size([2])
        """
        if "weight" not in self._parameters:
            raise Kpnn2Error(
                "A layer under torch's prune or parametrize cannot be transposed. Use "
                "`constraint=`, which a transposed layer shares."
            )
        weight, constraint = self.weight, self.constraint
        if not require(tie, bool, "tie"):
            weight, constraint = copy.deepcopy((weight, constraint))
        layer = PackedLinear.__new__(PackedLinear)
        layer._build(self.wiring.transpose(), bias, identity, None)
        layer.to(weight.device, weight.dtype).train(self.training)
        layer.weight, layer.constraint = weight, constraint
        layer._reset_bias(layer._unit_bounds(), optional(generator, torch.Generator, "generator"))
        return layer

    def slot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        return self.wiring.sources, self.wiring.targets

    def _draw(self, bounds: Tensor, generator: torch.Generator | None) -> Tensor:
        """A prior's weights are drawn unit by unit."""
        if self.slots is None:
            return super()._draw(bounds, generator)
        order = torch.tensor(self.slots.by_target, device=bounds.device)
        return bounds.index_copy(0, order, super()._draw(bounds.index_select(0, order), generator))

    def forward(
        self, x: Tensor, edge_index: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Each output unit's bias plus its weighted sources.

        Parameters
        ----------
        x
            ``[..., in_features]``.
        edge_index
            Needed only to read ``edge_weight`` or a PyG explainer's mask by.
        edge_weight
            A factor on the message along each edge of ``edge_index``.

        Returns
        -------
        Tensor
            ``[..., out_features]``.
        """
        check_input(x, self.in_features, "PackedLinear")
        is_scaled = edge_index is not None or edge_weight is not None or self.is_masked()
        mask = self.mask_for(x, edge_index, edge_weight) if is_scaled else None
        return self._masked_linear(x, mask)

    def _masked_linear(self, x: Tensor, mask: Tensor | None) -> Tensor:
        self.check_wiring()
        weight = self.effective_weight()
        bias, dtype = self.effective_bias(), weight.dtype
        if mask is not None:
            weight = weight * mask.to(dtype)
        if x.dtype != dtype:
            x = x.to(dtype)
        if dtype.itemsize < 4:
            bias = None if bias is None else bias.float()
            return self.linear(x.float(), weight.float(), bias).to(dtype)
        return self.linear(x, weight, bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The map with other effective weights: ``[slots]``, or ``[..., slots]`` like ``x``."""
        is_stock, wiring = not has_own_steps(self), self.wiring
        if is_stock and self.fuse and weight.dim() == 1 and has_kernel(x):
            return self.wiring.apply(x, weight, bias)
        edge_index = wiring.edge_index(x.device)
        if not is_stock and self.fuse and has_own_fused_step(self) and not has_own_messages(self):
            return propagate_fused(self, edge_index, wiring.size, x=x, weight=weight, bias=bias)
        # propagate_type: (x: Tensor, weight: Tensor, bias: OptTensor)
        return self.propagate(edge_index, x=x, weight=weight, bias=bias, size=wiring.size)

    def message(self, x_j: Tensor, weight: Tensor) -> Tensor:
        return x_j * weight

    def aggregate(self, inputs: Tensor, index: Tensor, bias: OptTensor) -> Tensor:
        sums = scatter(inputs, index, dim=-1, dim_size=self.out_features)
        return sums if bias is None else sums + bias

    def message_and_aggregate(
        self, edge_index: OptTensor, x: Tensor, weight: Tensor, bias: OptTensor
    ) -> Tensor:
        if weight.dim() == 1 and has_kernel(x):
            return self.wiring.apply(x, weight, bias)
        return self.wiring.sums(x, weight, bias)

    def edges_digest(self) -> str:
        return self.wiring.digest

    def is_version1(self, saved: str) -> bool:
        return self._version1_order(saved) is not None

    def _version1_order(self, saved: str) -> np.ndarray | None:
        if not saved or saved.startswith(self.wiring.digest):
            return None
        return version1.saved_order(saved, self.wiring, self.wiring.size, self.slots, True)

    def tolerates(self, key: str, saved: dict[str, str]) -> bool:
        order = self._version1_order(saved[self.digest_key]) if key == "constraint_kind" else None
        if order is not None and describe(self.constraint, order) == saved[key]:
            return True
        return super().tolerates(key, saved)

    def translate(self, state: dict[str, Any], prefix: str, saved: dict[str, str]) -> None:
        order = self._version1_order(saved[self.digest_key])
        if order is not None and (np.diff(order) < 0).any():
            version1.reorder(state, prefix, order, self.wiring.size)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, nnz={self.nnz}"

    __repr__ = nn.Module.__repr__
