"""A hop in graph form, to sit among GNN layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from kpnn2_pyg.arguments import positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.graph import edge_weight_of
from kpnn2_pyg.kernels.rows import update_rows
from kpnn2_pyg.nn.activation import Activation, activate, make_activation
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.nn.rows import node_rows
from kpnn2_pyg.prior.hop import Hop


class HopConv(PackedLinear):
    """One hop over all node rows: ``[samples * nodes, channels]`` in and out.

    The rows of the hop's targets become ``act(bias + sum of weight * source row)``, with one
    weight per edge for all channels. Every other row passes through.

    Parameters
    ----------
    hop
        One of ``spec.hops``. It brings its names and signs along.
    channels
        If given, a learned ``channels x channels`` map mixes the targets' channels before ``act``.
    act
        As for `HopStack`; none by default. It applies to the targets only.
    residual
        Add the targets' incoming rows before ``act``, instead of discarding them.
    bias, identity, constraint, generator
        As for `PackedLinear`.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "Y"}))
    >>> kp.HopConv(spec.hops[0], channels=8, act="relu")(torch.ones(3, 8)).shape
    torch.Size([3, 8])
    """

    def __init__(
        self,
        hop: Hop,
        channels: int | None = None,
        *,
        act: Activation = None,
        residual: bool = False,
        bias: bool = True,
        identity: str | None = None,
        constraint: nn.Module | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        slots, registry = require(hop, Hop, "hop").slots, hop.registry
        sources, targets = (registry.owners(a)[0] for a in (slots.source_axis, slots.target_axis))
        if (registry.widths[sources] > 1).any() or (registry.widths[targets] > 1).any():
            raise Kpnn2Error(
                "HopConv gives every node one row, so it takes no wide nodes. Parse the prior "
                "without `widths`, and use `channels`."
            )
        options: dict[str, Any] = {"identity": identity, "constraint": constraint}
        sizes = hop.out_features, hop.in_features
        super().__init__(
            hop.source_index, hop.target_index, *sizes, bias, generator=generator, **options
        )
        self.registry = registry
        self.residual = require(residual, bool, "residual")
        self.channels = None if channels is None else positive_integer(channels, "channels")
        self.mix = None
        if self.channels is not None:
            self.mix = nn.Parameter(torch.empty(self.channels, self.channels))
            self._reset_mix(generator)
        self.act = make_activation(act)
        self._sources = torch.from_numpy(sources)
        self._targets = int(targets[0]), int(targets[-1]) + 1

    @classmethod
    def from_hop(cls, hop: Hop, bias: bool = True, **options: Any) -> "HopConv":
        """The same as ``HopConv(hop, bias=bias, **options)``.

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
        HopConv
            The hop in graph form.
        """
        return cls(hop, bias=bias, **options)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        super().reset_parameters(generator)
        self._reset_mix(generator)

    def _reset_mix(self, generator: torch.Generator | None) -> None:
        if (mix := self._parameters.get("mix")) is not None:
            nn.init.xavier_uniform_(mix, generator=generator)

    def forward(
        self, x: Tensor | Data, edge_index: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Compute the rows of the hop's targets.

        Parameters
        ----------
        x
            ``[samples * nodes, channels]``, a ``Data``, or ``[samples, nodes, channels]`` over one
            graph.
        edge_index
            The edges of the batch, as PyG's layers take them.
        edge_weight
            A factor on the message along each edge; by default that of the ``Data``.

        Returns
        -------
        Tensor
            Every node's row, in the shape of the features that were given.
        """
        edge_weight = edge_weight_of(x, edge_weight)
        rows, edge_index, graphs = node_rows(x, edge_index, self.registry)
        samples, _, channels = rows.shape
        if self.channels not in (None, channels):
            raise Kpnn2Error(
                f"This HopConv has {self.channels} channels, but `x` has {channels}. Project the "
                f"features first, for instance with nn.Linear({channels}, {self.channels})."
            )
        mask = self.slot_mask(edge_index, graphs, edge_weight)
        if mask is not None:
            mask = mask[0] if len(mask) == 1 else mask[:, None]
        out = update_rows(rows, self._sources, slice(*self._targets), partial(self._update, mask))
        batched = isinstance(x, Tensor) and x.dim() == 3
        return out if batched else out.reshape(samples * rows.shape[1], channels)

    def _update(self, mask: Tensor | None, sources: Tensor, targets: Tensor) -> Tensor:
        values = self._masked_linear(sources, mask).transpose(1, 2)
        if self.mix is not None:
            values = values @ self.mix
        values = activate(self.act, values + targets if self.residual else values)
        if self.probe is None or self.slots is None:
            return values
        return self.probe(values, self.slots.target_axis)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, channels={self.channels}, residual={self.residual}"
