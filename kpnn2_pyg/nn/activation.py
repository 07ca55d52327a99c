"""An activation, however it was given, as a module of its own."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.parameter import is_lazy
from torch_geometric.nn.resolver import activation_resolver

from kpnn2_pyg.arguments import probability
from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.kernels.activations import MODULES, formula_of
from kpnn2_pyg.nn.base.constraints import note_settings
from kpnn2_pyg.pyg_private import is_every_module_hooked, is_hooked, stateless_copy

Activation = str | Callable[[Tensor], Tensor] | None

_AS_MODULES = {function: kind for kind, entry in MODULES.items() for function in entry[2]}


class MichaelisMenten(nn.Module):
    """The saturating response of a signalling protein, after Nilsson et al. 2022 (LEMBAS).

    ``leak * x`` below 0, ``x`` up to 0.5, and ``1 - 0.25 / x`` above.

    Parameters
    ----------
    leak
        The slope below 0.

    Examples
    --------
    >>> MichaelisMenten(leak=0.5)(torch.tensor([-1.0, 0.25, 1.0])).tolist()
    [-0.5, 0.25, 0.75]
    """

    def __init__(self, leak: float = 0.01) -> None:
        super().__init__()
        self.leak = probability(leak, "leak")

    def forward(self, x: Tensor) -> Tensor:
        is_high = x > 0.5
        high = 1 - 0.25 / torch.where(is_high, x, 1)
        return torch.where(is_high, high, nn.functional.leaky_relu(x, self.leak))

    def extra_repr(self) -> str:
        return f"leak={self.leak}"


class _Function(nn.Module):
    """A plain function as a module, so that hooks can reach it."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


@cache
def _named(name: str) -> nn.Module:
    return activation_resolver(name)


def make_activation(act: Activation) -> nn.Module:
    module = _as_module(act)
    note_settings(module, is_new=True)
    return module


def _as_module(act: Any) -> nn.Module:
    if isinstance(act, str) and act.lower().replace("_", "") == "michaelismenten":
        return MichaelisMenten()
    if isinstance(act, str):
        try:
            act = None if act.lower() in ("identity", "linear") else _named(act)
        except (ValueError, TypeError):
            act = act.lower()
    if isinstance(act, type):
        act = act()
    if isinstance(act, nn.Module):
        # PyTorch can copy a lazy parameter, but not a lazy buffer.
        buffers: list[Any] = [buffer for buffer in act.buffers() if is_lazy(buffer)]
        lazy = {id(b): type(b)(device=b.device, dtype=b.dtype) for b in buffers}
        return copy.deepcopy(act, lazy)
    if act is not None and not callable(act):
        raise Kpnn2Error(
            f"`act` is {brief(act)}. Give the name of a torch.nn activation such as 'tanh' or "
            "'leaky_relu', 'michaelis_menten', a module, a function, or None."
        )
    return _AS_MODULES[act]() if act in _AS_MODULES else _Function(act)


def make_activations(act: Activation, count: int) -> list[nn.Module]:
    """One module for each place where ``act`` is used."""
    first = make_activation(act)
    if formula_of(first) is None:
        return [first, *(make_activation(act) for _ in range(count - 1))]
    return [first, *(stateless_copy(first) for _ in range(count - 1))]


def reset_modules(*modules: nn.Module | None) -> None:
    """Reset the parameters of these modules and their parts."""
    for part in (part for module in modules if module is not None for part in module.modules()):
        getattr(part, "reset_parameters", lambda: None)()


def activate(act: nn.Module, sums: Tensor) -> Tensor:
    """``act(sums)``, which leaves ``sums`` and their gradient as they are.

    A user's module or hook may work in place, and DeepLift overwrites the gradient of what it gets.
    """
    is_stock = type(act).__module__ == nn.ReLU.__module__ and not getattr(act, "inplace", False)
    return act(sums if is_stock and is_unobserved(act) else sums.clone())


def is_unobserved(act: nn.Module) -> bool:
    """Whether no hook sees a call of ``act``, or of a part of it."""
    return not (is_compiling() or act._modules or is_hooked(act) or is_every_module_hooked())


def gated(values: Tensor, gate: Tensor) -> Tensor:
    """``values * gate``, but a closed gate gives 0 even for NaN."""
    return values.masked_fill((gate == 0) & ~values.isfinite(), 0) * gate
