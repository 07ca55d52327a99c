"""Reading and writing a parameter under torch's prune, parametrize, weight or spectral norm."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from kpnn2_pyg.pyg_private import recomputed, recomputing_hook


def current(module: nn.Module, name: str) -> Any:
    """The attribute as the next call will see it. The older wrappers refresh it only in a call."""
    hook = recomputing_hook(module, name)
    return getattr(module, name) if hook is None else recomputed(module, hook)


def stored(module: nn.Module, name: str) -> list[Tensor]:
    """The parameters or buffers behind an attribute."""
    if (steps := _parametrizations(module, name)) is not None:
        return [*steps.parameters(recurse=False), *steps.buffers(recurse=False)]
    if (hook := recomputing_hook(module, name)) is None:
        return [getattr(module, name)]
    suffixes = ("g", "v") if isinstance(hook, WeightNorm) else ("orig",)
    return [getattr(module, f"{name}_{suffix}") for suffix in suffixes]


def assignable(module: nn.Module, name: str) -> Tensor:
    """The value for which `assign` would change nothing."""
    if (plain := module._parameters.get(name)) is not None:
        return plain
    parts, steps = stored(module, name), _parametrizations(module, name)
    if steps is None:
        return parts[0] if len(parts) == 1 else current(module, name)
    value = parts
    for step in _invertible(steps):
        value = [step(*value)]
    return value[0]


def assign(module: nn.Module, name: str, value: Tensor) -> None:
    """Write to an attribute in place, through as many of its wrappers as can be inverted."""
    if (plain := module._parameters.get(name)) is not None:
        plain.detach().copy_(value)
    else:
        _assign_wrapped(module, name, value)


@torch.no_grad()
def _assign_wrapped(module: nn.Module, name: str, value: Any) -> None:
    hook = recomputing_hook(module, name)
    if (steps := _parametrizations(module, name)) is not None:
        for step in reversed(_invertible(steps)):
            value = step.right_inverse(value)
    elif isinstance(hook, WeightNorm):
        value = torch.norm_except_dim(value, 2, hook.dim), value
    values = [value] if isinstance(value, Tensor) else value
    for part, new in zip(stored(module, name), [v.clone() for v in values], strict=True):
        part.copy_(new)
    if hook is not None:
        setattr(module, name, recomputed(module, hook))


def _parametrizations(module: nn.Module, name: str) -> Any:
    is_wrapped = parametrize.is_parametrized(module, name)
    return module.get_submodule(f"parametrizations.{name}") if is_wrapped else None


def _invertible(steps: Any) -> list[Any]:
    """The first steps, up to one that has no ``right_inverse``."""
    count = next((i for i, s in enumerate(steps) if not hasattr(s, "right_inverse")), len(steps))
    return list(steps)[:count]
