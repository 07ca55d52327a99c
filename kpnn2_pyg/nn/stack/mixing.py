"""Several measurements of each input node, combined into the one value that it sends on."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch_geometric.data import Data

from kpnn2_pyg.arguments import is_integer, name_list, positive_integer, repeated
from kpnn2_pyg.errors import AlignmentError, CheckpointError, Kpnn2Error, preview
from kpnn2_pyg.graph import locate_edges
from kpnn2_pyg.kernels.support import has_kernel
from kpnn2_pyg.kernels.thresholds import MIX_KERNEL_FROM_VALUES
from kpnn2_pyg.nn.base.guard import Guarded, tensor_text
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.nn.base.wrapped import assign, current
from kpnn2_pyg.nn.rows import input_rows, node_rows
from kpnn2_pyg.registry import NameRegistry


def make_mix(registry: NameRegistry, channels: int | Iterable[object]) -> "ChannelMix | None":
    """From a count or names. One channel needs no mixing."""
    if is_integer(channels):
        names = list(map(str, range(positive_integer(channels, "channels"))))
    else:
        names = name_list(channels, "channels")
    if not names or repeated(names):
        raise Kpnn2Error("`channels` must name each channel once, as dataset.channels does.")
    return ChannelMix(registry, tuple(names), not is_integer(channels)) if len(names) > 1 else None


class ChannelMix(Guarded):
    """``[..., inputs, channels] -> [..., inputs]``, with one weight per input node and channel."""

    slots = None

    def __init__(self, registry: NameRegistry, channels: tuple[str, ...], named: bool) -> None:
        super().__init__()
        self.registry, self.channels, self.named = registry, channels, named
        self.weight = nn.Parameter(torch.empty(len(registry.inputs), len(channels)))
        columns = np.arange(self.weight.numel())
        self._wiring = Wiring(
            columns, columns // len(channels), (len(columns), len(self.weight)), None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """All channels count alike, and keep their direction."""
        assign(self, "weight", torch.full_like(self.weight, len(self.channels) ** -0.5))

    def table(self) -> pd.DataFrame:
        """A copy of the weights: input nodes in rows, channels in columns."""
        nodes = pd.Index(self.registry.names_at(self.registry.inputs), name="node")
        values = current(self, "weight").detach().cpu().double().numpy()
        return pd.DataFrame(values, nodes, list(self.channels), copy=True)

    def check_channels(self, x: Tensor | Data) -> None:
        """Refuse a graph whose channels have other names, or another order."""
        given = getattr(x, "channels", None) if isinstance(x, Data) else None
        if self.named and given and not is_compiling():
            for found in dict.fromkeys(map(tuple, [given] if isinstance(given[0], str) else given)):
                if found != self.channels:
                    raise AlignmentError(
                        f"The data's channels are {preview(found)}, the model's "
                        f"{preview(self.channels)}. Give every dataset its tables in the same "
                        "order, and build the model with channels=dataset.channels.",
                        found,
                    )

    def features(self, x: Tensor | Data, edge_index: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """``[samples, inputs, channels]`` from a graph, and its checked ``edge_index``."""
        self.check_channels(x)
        rows, edge_index, graphs = node_rows(x, edge_index, self.registry)
        if edge_index is not None and not is_compiling():
            locate_edges(edge_index, self.registry, graphs)
        return input_rows(rows, self.registry), edge_index

    def forward(self, x: Tensor) -> Tensor:
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        if not is_float or x.shape[-2:] != self.weight.shape:
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise AlignmentError(
                f"The model has channels {preview(self.channels)}, so it takes a float tensor "
                f"[..., {len(self.weight)}, {len(self.channels)}], not {found}. Give it a batch "
                "of a PriorDataset with one table for each."
            )
        if x.dtype == self.weight.dtype and x.numel() >= MIX_KERNEL_FROM_VALUES and has_kernel(x):
            return self._wiring.apply(x.flatten(-2), self.weight.flatten(), None)
        # Several times faster than a sum over so short a last axis.
        first, *others = (x.to(self.weight.dtype) * self.weight).unbind(-1)
        return sum(others, first)

    def guards(self) -> dict[str, str]:
        return {"identity": self.registry.fingerprint, "channel_names": json.dumps(self.channels)}

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        if prefix + "weight" in state:
            saved = state.get(prefix + "channel_names")
            found = "missing" if saved is None else tensor_text(saved)
            if found != self.guards()["channel_names"]:
                raise CheckpointError(
                    f"The checkpoint's channels are {found[:200]}, the model's "
                    f"{preview(self.channels)}. Build the model with the same `channels`.",
                    [prefix[:-1]],
                )
            super().check_state(state, prefix)

    def extra_repr(self) -> str:
        return f"inputs={len(self.weight)}, channels={self.channels}"
