"""A stack of `SANConv` layers, and a read-out with weights per simplex."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from kpnn2_pyg.arguments import optional, positive_integer, require
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error
from kpnn2_pyg.graph import check_graph
from kpnn2_pyg.nn.activation import Activation, activate, make_activation
from kpnn2_pyg.nn.base.guard import Guarded
from kpnn2_pyg.nn.linear.sparse import unless_dense_float
from kpnn2_pyg.simplicial.complex import NamedComplex
from kpnn2_pyg.simplicial.conv import SANConv, unpack


class SAN(nn.Module):
    """A Simplicial Attention Network: `SANConv` layers with an activation between them.

    Parameters
    ----------
    in_channels
        Features per simplex that come in.
    hidden_channels
        The width of each layer, shared out among the ``heads``.
    num_layers
        How many `SANConv` layers there are.
    out_channels
        If given, the width of the last layer, whose heads are then averaged.
    act
        As for `HopStack`. The default is ReLU; if ``signed`` it is tanh, and must be odd.
    heads, signed
        As for `SANConv`.
    options
        Further arguments of `SANConv`, such as ``hops`` and ``harmonic_steps``.

    Examples
    --------
    >>> data = kp.lift([("a", "b", "c"), ("c", "d")]).to_data(rank=1, x=torch.randn(4, 3))
    >>> kp.SAN(3, 16, num_layers=2, out_channels=5)(data).shape
    torch.Size([4, 5])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int = 1,
        out_channels: int | None = None,
        *,
        act: Activation = "default",
        heads: int = 1,
        signed: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        per_head, left = divmod(
            positive_integer(hidden_channels, "hidden_channels"), positive_integer(heads, "heads")
        )
        if left:
            raise Kpnn2Error(
                f"`hidden_channels` ({hidden_channels}) must be a multiple of `heads` ({heads})."
            )
        widths = [(per_head, True)] * positive_integer(num_layers, "num_layers")
        if out_channels is not None:
            widths[-1] = out_channels, False
        options |= {"heads": heads, "signed": signed}
        self.convs = nn.ModuleList(
            SANConv(hidden_channels if i else in_channels, width, concat=concat, **options)
            for i, (width, concat) in enumerate(widths)
        )
        act = ("tanh" if signed else "relu") if act == "default" else act
        self.acts = nn.ModuleList(make_activation(act) for _ in widths[1:])
        if signed and not _is_odd(make_activation(act), hidden_channels):
            raise Kpnn2Error(
                "With signed=True, `act` must be odd, as 'tanh', 'softsign' and None are. With any "
                "other, the results depend on how the simplices happen to be oriented."
            )

    def reset_parameters(self) -> None:
        for module in (*self.convs, *self.acts):
            getattr(module, "reset_parameters", lambda: None)()

    def forward(
        self,
        x: Tensor | Data,
        edge_index: Tensor | None = None,
        edge_type: Tensor | None = None,
        edge_weight: Tensor | None = None,
        need_weights: bool = False,
    ) -> Any:
        """As `SANConv`, with no activation at the end. The weights are a list, one per layer."""
        x, *graph = unpack(x, edge_index, edge_type, edge_weight)
        weights = []
        for number, conv in enumerate(self.convs):
            x = conv(activate(self.acts[number - 1], x) if number else x, *graph, need_weights)
            if need_weights:
                x, alpha = x
                weights.append(alpha)
        return (x, weights) if need_weights else x


class SimplexReadout(Guarded):
    """A linear map from all simplices of one rank to ``[signals, out_features]``.

    ``weight`` is ``[out_features, simplices, in_channels]``. It is tied to the complex, so a
    checkpoint holds the complex and loads onto no other, and only its graphs are read.

    Parameters
    ----------
    cx, rank
        The complex, and the rank whose simplices are read.
    in_channels, out_features
        Features per simplex that come in, and numbers per signal that go out.
    bias
        Whether each output has a bias.
    body
        A module, such as a `SAN`, that turns the graph into ``in_channels`` per simplex.

    Examples
    --------
    >>> cx = kp.lift([("a", "b", "c"), ("c", "d")])
    >>> model = kp.SimplexReadout(cx, rank=1, in_channels=8, out_features=2, body=kp.SAN(3, 8))
    >>> model(cx.to_data(1, torch.ones(5, 4, 3))).shape
    torch.Size([5, 2])
    """

    slots = None

    def __init__(
        self,
        cx: NamedComplex,
        rank: int,
        in_channels: int,
        out_features: int,
        bias: bool = True,
        *,
        body: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.registry = require(cx, NamedComplex, "cx").registry(rank)
        self.complex, self.rank = cx, rank
        self.body = optional(body, nn.Module, "body")
        outputs = positive_integer(out_features, "out_features")
        shape = outputs, cx.shape[rank], positive_integer(in_channels, "in_channels")
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(outputs)) if require(bias, bool, "bias") else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight[0].numel() ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def guards(self) -> dict[str, str]:
        return {"complex_digest": f"{self.rank}:{self.complex.fingerprint}"}

    def tied_to(self) -> NamedComplex:
        return self.complex

    def forward(self, data: Data, hidden: Tensor | None = None) -> Tensor:
        """Read ``hidden``, which came from ``data``; by default ``body(data)``, or ``data.x``."""
        if not isinstance(data, Data):
            raise AlignmentError(
                "SimplexReadout has weights per simplex, so it needs the graph that names the "
                "rows. Call readout(data, hidden), or, in place of a Sequential, build it with "
                "`body=model` and call readout(data)."
            )
        check_graph(data, self.registry)
        _, size, channels = self.weight.shape
        x = hidden
        if x is None:
            x = data.x if self.body is None else self.body(data)
        found = unless_dense_float(x)
        if found or not (
            x.shape[1:] == (size, channels) or (x.shape[1:] == (channels,) and len(x) % size == 0)
        ):
            raise AlignmentError(
                f"The readout needs floats [signals, {size}, {channels}] or [signals * {size}, "
                f"{channels}], with a row per simplex, not {found or list(x.shape)}."
            )
        return nn.functional.linear(
            x.reshape(-1, size * channels), self.weight.flatten(1), self.bias
        )

    def extra_repr(self) -> str:
        outputs, _, channels = self.weight.shape
        return f"{self.complex}, rank={self.rank}, in_channels={channels}, out_features={outputs}"


@torch.no_grad()
def _is_odd(act: nn.Module, channels: int) -> bool:
    points = torch.logspace(-2, 2, 9, device="cpu")[:, None].repeat(1, channels)
    act = act.eval().to(points)
    return torch.allclose(act(-points), -act(points.clone()), atol=1e-6)
