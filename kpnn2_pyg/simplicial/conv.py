"""The layer of a Simplicial Attention Network (Giusti, Battiloro et al., 2022)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.typing import OptTensor

from kpnn2_pyg.arguments import check_choice, optional_count, positive_integer, probability, require
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief
from kpnn2_pyg.kernels.attention.segments import Csr, segment_sum
from kpnn2_pyg.kernels.attention.steps import (
    edge_dots,
    edge_mix,
    edge_softmax,
    has_attention_kernel,
)
from kpnn2_pyg.kernels.columns import take
from kpnn2_pyg.nn.base.guard import Guarded
from kpnn2_pyg.nn.base.overrides import has_own_fused_step, has_own_messages, with_stock_methods
from kpnn2_pyg.nn.linear.sparse import unless_dense_float
from kpnn2_pyg.pyg_private import Explainable, edge_mask
from kpnn2_pyg.simplicial.pairs import Pairs, prepare

# The edge types that each choice of `branches` has weights for.
_BRANCHES = {"both": (0, 1), "down": (0,), "up": (1,)}


@with_stock_methods
class SANConv(Guarded, Explainable):
    """Attention over the lower and the upper neighbours of each simplex, plus a harmonic term.

    ``Y = sum_p A_down^p X W_down,p + sum_p A_up^p X W_up,p + (I - eps L)^J X W_h``, before any
    activation. No weight is tied to a complex, so one layer serves any complex and rank.

    Parameters
    ----------
    in_channels, out_channels
        Features per simplex that come in, and that each head gives.
    hops
        ``P``. Each branch has one attention matrix, applied up to this many times.
    harmonic_steps
        ``J``. 0 gives a plain skip term and None no term. ``eps`` follows from ``L``.
    harmonic_gain
        Scales the initial ``W_h``. Many steps leave little of a local signal, and this offsets it.
    heads, concat
        Each head has ``out_channels``; they are joined, or else averaged.
    signed
        Score on absolute values and give each weight its pair's sign, so that reorienting a
        simplex only changes the sign of its row. Use it for flows.
    branches
        ``"both"``, ``"down"`` or ``"up"``. Rank 0 has only the upper, the top rank only the lower.
    negative_slope
        Of the leaky ReLU on the attention scores.
    dropout
        Applies to the attention weights in training.

    Examples
    --------
    >>> data = kp.lift([("a", "b", "c"), ("c", "d")]).to_data(rank=1, x=torch.randn(4, 3))
    >>> kp.SANConv(3, 8, heads=2)(data.x, data.edge_index, data.edge_type, data.edge_weight).shape
    torch.Size([4, 16])
    """

    SUPPORTS_FUSED_EDGE_INDEX = True
    slots = None
    # Set by kpnn2_pyg.Explainer for the length of a call: [samples, pairs].
    pair_mask: Tensor | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        hops: int = 2,
        harmonic_steps: int | None = 5,
        harmonic_gain: float = 1.0,
        heads: int = 1,
        concat: bool = True,
        signed: bool = False,
        branches: str = "both",
        negative_slope: float = 0.2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(aggr="sum", node_dim=0)
        is_number = isinstance(harmonic_gain, int | float | np.number)
        if not is_number or not 0 <= float(harmonic_gain) < math.inf:
            raise Kpnn2Error(
                f"`harmonic_gain` must be a number from 0, not {brief(harmonic_gain)}."
            )
        self.in_channels = positive_integer(in_channels, "in_channels")
        self.out_channels = positive_integer(out_channels, "out_channels")
        self.hops, self.heads = positive_integer(hops, "hops"), positive_integer(heads, "heads")
        self.concat, self.signed = require(concat, bool, "concat"), require(signed, bool, "signed")
        self.harmonic_steps = optional_count(harmonic_steps, "harmonic_steps")
        check_choice(branches, "branches", *_BRANCHES)
        self.branches = branches
        self.harmonic_gain = float(harmonic_gain)
        self.negative_slope = probability(negative_slope, "negative_slope")
        self.dropout = probability(dropout, "dropout")

        per_hop = self.hops, len(_BRANCHES[branches]), self.heads, self.out_channels
        self.weight = nn.Parameter(torch.empty(self.in_channels, *per_hop))
        # The first half scores the target and the second the source.
        self.attention = nn.Parameter(torch.empty(2, *per_hop))
        self.harmonic_weight = None
        if harmonic_steps is not None:
            width = self.out_channels * (self.heads if concat else 1)
            self.harmonic_weight = nn.Parameter(torch.empty(self.in_channels, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot's rule, for each matrix and each attention vector on its own."""
        for parameter, fans in (
            (self.weight, self.in_channels + self.out_channels),
            (self.attention, 2 * self.hops * self.out_channels + 1),
        ):
            nn.init.uniform_(parameter, -math.sqrt(6 / fans), math.sqrt(6 / fans))
        if self.harmonic_weight is not None:
            nn.init.xavier_uniform_(self.harmonic_weight, self.harmonic_gain)

    @property
    def reach(self) -> int:
        """How many steps from neighbour to neighbour a signal can travel in this layer."""
        return max(self.hops, self.harmonic_steps or 0)

    def guards(self) -> dict[str, str]:
        names = "signed", "harmonic_steps", "branches", "concat", "negative_slope"
        return {"settings": ", ".join(f"{name}={getattr(self, name)}" for name in names)}

    def forward(
        self,
        x: Tensor | Data,
        edge_index: OptTensor = None,
        edge_type: OptTensor = None,
        edge_weight: OptTensor = None,
        need_weights: bool = False,
    ) -> Any:
        """``x`` is ``[simplices, channels]``, ``[signals, simplices, channels]`` or a ``Data``.

        ``need_weights`` also returns the attention ``[(signals,) pairs, heads]``, without signs or
        dropout, in the order of ``edge_index``.
        """
        x, edge_index, edge_type, weights = unpack(x, edge_index, edge_type, edge_weight)
        found = unless_dense_float(x)
        if found or x.dim() not in (2, 3) or x.shape[-1] != self.in_channels:
            raise Kpnn2Error(
                f"`x` must be a float tensor [simplices, {self.in_channels}] or [signals, "
                f"simplices, {self.in_channels}], not {found or list(x.shape)}."
            )
        signals = x if x.dim() == 3 else x.unsqueeze(0)
        pairs = prepare(edge_index, edge_type, weights, x.shape[-2])
        hops = [signals @ w for w in self._both_branches(self.weight).flatten(2).unbind(1)]
        # Half precision is mixed in float32.
        dtype, mixing = hops[0].dtype, torch.promote_types(hops[0].dtype, torch.float32)
        hops = [hop.to(mixing) for hop in hops]
        entries = take(weights, 0, pairs.order).to(mixing).view(-1, 1, 1)
        mask = self._mask(pairs, len(signals), mixing)

        alpha = self._attend(hops, pairs.branches)
        factor = mask
        if self.signed:
            factor = entries.sign() if mask is None else entries.sign() * mask
        out = self._spread(hops, alpha, factor, pairs)
        out = out.flatten(2) if self.concat else out.mean(dim=2)
        if self.harmonic_weight is not None:
            out = out + self._harmonic(signals, entries if mask is None else entries * mask, pairs)
        out = (out if x.dim() == 3 else out.squeeze(0)).to(dtype)
        if not need_weights:
            return out
        alpha = _unsorted(alpha, pairs).transpose(0, 1)
        return out, alpha if x.dim() == 3 else alpha[0]

    def message(self, x_j: Tensor, alpha: Tensor, factor: OptTensor) -> Tensor:
        return x_j * (alpha if factor is None else alpha * factor).unsqueeze(-1)

    def aggregate(self, inputs: Tensor, index: Tensor, dim_size: int) -> Tensor:
        return segment_sum(inputs, index, None, dim_size)

    def message_and_aggregate(
        self, edge_index: Tensor, x: Tensor, alpha: Tensor, csr: Any
    ) -> Tensor:
        return edge_mix(alpha, x, csr)

    def _both_branches(self, parameter: Tensor) -> Tensor:
        """``[..., 2, heads, channels]``, with zeros for a branch that is off."""
        if self.branches == "both":
            return parameter
        sides = (0, 1) if self.branches == "down" else (1, 0)
        return nn.functional.pad(parameter, (0, 0, 0, 0, *sides))

    def _mask(self, pairs: Pairs, signals: int, dtype: torch.dtype) -> Tensor | None:
        """An explainer's factors ``[pairs, signals or 1, 1]``, if there are any."""
        mask = edge_mask(self) if self.pair_mask is None else self.pair_mask
        count = pairs.edge_index.shape[1]
        if mask is None or count == 0:
            return None
        if mask.numel() not in (count, signals * count):
            raise Kpnn2Error(
                f"The edge mask has {mask.numel():,} entries, but this layer was given {count:,} "
                "pairs. Explain with the layer's own edge_index, or set its `explain` to False."
            )
        return take(mask.reshape(-1, count).T, 0, pairs.order).to(dtype).unsqueeze(2)

    def _attend(self, hops: list[Tensor], csr: Csr) -> Tensor:
        """``[pairs, signals, heads]``: each simplex is scored once, and each pair adds two."""
        # One matrix per hop scores every branch and head; each column reads its own channels.
        vectors = self._both_branches(self.attention).to(hops[0]).flatten(2, 3).permute(1, 2, 3, 0)
        own = torch.eye(2 * self.heads, dtype=vectors.dtype, device=vectors.device)
        matrices = (vectors.unsqueeze(3) * own[:, None, :, None]).flatten(3).flatten(1, 2)
        terms = [(h.abs() if self.signed else h) @ m for h, m in zip(hops, matrices, strict=True)]
        halves = self._by_row(sum(terms[1:], terms[0]).to(own.dtype))
        # (target's half, 1) . (1, source's half)
        first = torch.arange(2, device=own.device) == 0
        query, key = torch.where(first, halves, 1), torch.where(first, 1, halves)
        scores = nn.functional.leaky_relu(edge_dots(query, key, csr), self.negative_slope)
        alpha = edge_softmax(scores, csr)
        if self.branches == "both":
            return alpha
        return alpha * (csr.targets % 2).eq(_BRANCHES[self.branches][0]).view(-1, 1, 1)

    def _by_row(self, x: Tensor) -> Tensor:
        """``[signals, simplices, 2 * heads * k]`` as ``[2 * simplices, signals, heads, k]``."""
        return x.unflatten(2, (2, self.heads, -1)).flatten(1, 2).transpose(0, 1)

    def _spread(self, hops: list[Tensor], alpha: Tensor, factor: OptTensor, pairs: Pairs) -> Tensor:
        """The sum over hops and branches, by Horner's rule: ``A (H_1 + A (H_2 + ...))``."""
        samples, size = hops[0].shape[:2]
        alpha = nn.functional.dropout(alpha, self.dropout, self.training)
        hops = [self._by_row(hop) for hop in hops]
        is_fused = has_attention_kernel(*hops, alpha) or has_own_fused_step(self)
        if self.fuse and is_fused and not has_own_messages(self):
            edges = EdgeIndex(pairs.edge_index, sparse_size=(2 * size,) * 2, sort_order="col")
            alpha, factor = alpha if factor is None else alpha * factor, None
        else:
            # Hooks expect the messages in the order of the caller's edge_index.
            edges = _unsorted(pairs.edge_index.T, pairs).T
            if factor is not None:
                factor = _unsorted(factor, pairs).expand_as(alpha).flatten(1)
            alpha = _unsorted(alpha, pairs).flatten(1)
            hops = [hop.flatten(1, 2) for hop in hops]
        out = None
        for hop in reversed(hops):
            x = hop if out is None else hop + out
            # propagate_type: (x: Tensor, alpha: Tensor, factor: OptTensor, csr: Any)
            out = self.propagate(edges, x=x, alpha=alpha, factor=factor, csr=pairs.branches)
        assert out is not None
        out = out.reshape(size, 2, samples, self.heads, self.out_channels)
        down, up = out.permute(2, 0, 1, 3, 4).unbind(2)
        return down + up

    def _harmonic(self, x: Tensor, entries: Tensor, pairs: Pairs) -> Tensor:
        """``(I - eps L)^J X W``, filtered on whichever side of ``W`` is narrower."""
        weight: Any = self.harmonic_weight
        filter_first = weight.shape[0] <= weight.shape[1]
        rows = (x if filter_first else x @ weight).to(entries.dtype).transpose(0, 1)
        # Signals that share their entries are filtered as the channels of one.
        z = rows.flatten(1)[:, None, None] if entries.shape[1] == 1 else rows.unsqueeze(2)
        step = pairs.bound.to(entries.dtype).reciprocal().view(-1, 1, 1, 1)
        for _ in range(self.harmonic_steps or 0):
            z = torch.addcmul(z, step, edge_mix(entries, z, pairs.simplices), value=-1)
        z = z.reshape(rows.shape).transpose(0, 1)
        return z.to(x.dtype) @ weight if filter_first else z

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, hops={self.hops}, heads={self.heads}"
        return f"SANConv({sizes}, harmonic_steps={self.harmonic_steps}, signed={self.signed})"


def unpack(x: Any, *graph: Any) -> tuple[Any, ...]:
    """``x``, ``edge_index``, ``edge_type`` and ``edge_weight``, however they were passed."""
    if not isinstance(x, Data):
        return x, *graph
    if any(part is not None for part in graph):
        raise Kpnn2Error("Pass either a Data alone, or x, edge_index, edge_type and edge_weight.")
    if isinstance(x.x, Tensor) and x.x.dim() > 1 and x.x.shape[-2] != x.num_nodes:
        raise AlignmentError(
            f"The graph has {x.num_nodes:,} simplices, but its `x` is {list(x.x.shape)}. Give `x` "
            "a row per simplex. Graphs in a batch need one signal each: [simplices, channels]."
        )
    return tuple(getattr(x, key, None) for key in ("x", "edge_index", "edge_type", "edge_weight"))


def _unsorted(values: Tensor, pairs: Pairs) -> Tensor:
    order = pairs.order
    return values if order is None else torch.zeros_like(values).index_copy(0, order, values)
