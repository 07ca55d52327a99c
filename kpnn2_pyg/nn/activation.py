"""An activation, however it was given, as a module of its own."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn.resolver import activation_resolver

from kpnn2_pyg.errors import Kpnn2Error, brief

Activation = str | Callable[[Tensor], Tensor] | None

_AS_MODULES: dict[Any, type[nn.Module]] = {
    None: nn.Identity,
    torch.tanh: nn.Tanh,
    torch.relu: nn.ReLU,
    torch.sigmoid: nn.Sigmoid,
    nn.functional.relu: nn.ReLU,
}


class _Function(nn.Module):
    """A plain function as a module, so that hooks can reach it."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        # The sums are also read out, and a function may work in place.
        return self.function(x.clone())


def make_activation(act: Any) -> nn.Module:
    if isinstance(act, str):
        try:
            act = None if act.lower() in ("identity", "linear") else activation_resolver(act)
        except (ValueError, TypeError):
            act = act.lower()
    if isinstance(act, type):
        act = act()
    if isinstance(act, nn.Module):
        return copy.deepcopy(act)
    if act is not None and not callable(act):
        raise Kpnn2Error(
            f"`act` is {brief(act)}. Give the name of a torch.nn activation such as 'tanh' or "
            "'leaky_relu', a module, a function, or None."
        )
    return _AS_MODULES[act]() if act in _AS_MODULES else _Function(act)


def activate(act: nn.Module, sums: Tensor) -> Tensor:
    """``act(sums)``, on a tensor of its own: DeepLift overwrites the gradient of what it gets."""
    return act(sums.clone() if getattr(act, "inplace", False) else sums.view_as(sums))


def gated(values: Tensor, gate: Tensor) -> Tensor:
    """``values * gate``, but a closed gate gives 0 even for NaN."""
    return values.masked_fill((gate == 0) & ~values.isfinite(), 0) * gate
