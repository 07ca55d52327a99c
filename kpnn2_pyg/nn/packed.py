"""The sparse linear layer: one weight per edge."""

import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch_geometric.typing import OptTensor

from kpnn2_pyg.arguments import optional, positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.kernels.autograd import has_walk_kernel
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.linear import SparseLinear, check_input
from kpnn2_pyg.nn.wiring import Wiring
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.prior.hop import Hop
from kpnn2_pyg.prior.slots import Slots
from kpnn2_pyg.pyg_private import Explainable, are_messages_hooked

_OPTIONS = {"identity", "constraint", "generator"}


class PackedLinear(SparseLinear, Explainable):
    """A linear layer ``[..., in_features] -> [..., out_features]`` with one weight per slot.

    Output ``i`` is its bias plus the sum of weight times source over the slots into ``i``.
    Input is cast to the weight's dtype; half precision is summed in float32.

    Parameters
    ----------
    source_index, target_index
        The input and output column of each slot. `from_hop` and `from_adjacency` fill them in.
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

    SUPPORTS_FUSED_EDGE_INDEX = True
    wiring: Wiring
    nnz: int

    def __init__(
        self,
        source_index: Any,
        target_index: Any,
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
        self._build(Wiring.of_indices(source_index, target_index, size), bias, identity, constraint)
        self.reset_parameters(generator)

    def _build(self, wiring: Wiring, bias: Any, identity: Any, constraint: Any) -> None:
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
        self._create_parameters((self.nnz,), bias, identity, constraint)

    @classmethod
    def from_hop(cls, hop: Hop, bias: bool = True, **options: Any) -> Self:
        """The layer from ``gather_hop_inputs(saved, hop)`` to the hop's target layer."""
        return cls._of(require(hop, Hop, "hop").slots, bias, options)

    @classmethod
    def from_adjacency(cls, spec: AdjacencySpec, bias: bool = True, **options: Any) -> Self:
        """The square layer over a spec's whole state."""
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

        It shares this layer's weight and constraint if ``tie``, and copies them otherwise.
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

    @property
    def source_index(self) -> Tensor:
        """A copy of each slot's input column."""
        return torch.tensor(self.wiring.sources, device=self.weight.device)

    @property
    def target_index(self) -> Tensor:
        """A copy of each slot's output column."""
        return torch.tensor(self.wiring.targets, device=self.weight.device)

    def slot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        return self.wiring.sources, self.wiring.targets

    def forward(self, x: Tensor, edge_index: Tensor | None = None) -> Tensor:
        """``edge_index`` is needed only for PyG's own explainers, to read their mask by."""
        check_input(x, self.in_features, "PackedLinear")
        mask = self.mask_for(x, edge_index) if edge_index is not None or self.is_masked() else None
        return self._masked_linear(x, mask)

    def _masked_linear(self, x: Tensor, mask: Tensor | None) -> Tensor:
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
        wiring = self.wiring
        if wiring.order is not None:
            weight = weight.index_select(-1, resident(wiring.order, weight.device))
        if not (self.fuse and weight.dim() == 1 and has_walk_kernel(x)):
            return self._pass_messages(x, weight, bias)
        if (type(self) is PackedLinear and not self.has_had_hooks) or is_compiling():
            return self.message_and_aggregate(None, x, weight, bias)
        if are_messages_hooked(self):
            return self._pass_messages(x, weight, bias)
        # propagate_type: (x: Tensor, weight: Tensor, bias: OptTensor)
        return self.propagate(wiring.sorted_edge_index, x=x, weight=weight, bias=bias)

    def _pass_messages(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        edge_index = self.wiring.edge_index(x.device)
        return self.propagate(edge_index, x=x, weight=weight, bias=bias, size=self.wiring.size)

    def message(self, x_j: Tensor, weight: Tensor) -> Tensor:
        return x_j * weight

    def aggregate(self, inputs: Tensor, index: Tensor, bias: OptTensor) -> Tensor:
        return self.wiring.sum_messages(inputs, index, bias)

    def message_and_aggregate(
        self, edge_index: OptTensor, x: Tensor, weight: Tensor, bias: OptTensor
    ) -> Tensor:
        if x.dim() == 2:
            return self.wiring.apply(x, weight, bias)
        out = self.wiring.apply(x.reshape(-1, self.in_features), weight, bias)
        return out.view(*x.shape[:-1], self.out_features)

    def guards(self) -> dict[str, str]:
        return {**super().guards(), "index_digest": self.wiring.digest}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, nnz={self.nnz}"

    __repr__ = nn.Module.__repr__
