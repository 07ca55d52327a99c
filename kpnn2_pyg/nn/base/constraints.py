"""Constraints map a stored weight to the weight that acts. Signs are applied after them."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.pyg_private import unsaved_buffers

_SEARCH_RANGE = 30.0
_SEARCH_STEPS = 48
_CLASSES = re.compile(r"(\w+)\(")


def hold_signs(weight: Tensor, signs: Tensor) -> Tensor:
    """Mirror the weights that have crossed zero. Unlike clamping, this never stops the gradient."""
    return weight * torch.ones_like(weight).masked_fill_(weight.detach() * signs < 0, -1)


def checked(function: Callable[[Tensor], Any], weight: Tensor, what: str) -> Tensor:
    result = function(weight)
    if not isinstance(result, Tensor) or result.shape != weight.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise Kpnn2Error(
            f"{what} must keep the weight's shape {tuple(weight.shape)}, but returned {found}."
        )
    return result


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, and afterwards every submodule's own mode again."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes:
            part.training = mode


def solve(constraint: Callable[[Tensor], Tensor], wanted: Tensor, fallback: Tensor) -> Tensor:
    """Stored weights that a monotone constraint maps to ``wanted``; ``fallback`` where none do."""
    low, high = (torch.full_like(wanted, end) for end in (-_SEARCH_RANGE, _SEARCH_RANGE))
    rising = constraint(high) >= constraint(low)
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) / 2
        beyond = (constraint(middle) > wanted) == rising
        low, high = torch.where(beyond, low, middle), torch.where(beyond, middle, high)
    tolerance = torch.finfo(wanted.dtype).eps ** 0.5
    return torch.where(torch.isclose(constraint(high), wanted, tolerance, 1e-7), high, fallback)


def revived(constraint: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    """``weight``, moved out of the flat parts of a constraint, where it would never be trained."""
    is_dead = _is_flat(constraint, weight)
    if is_dead.any():
        edge, size = constraint(weight.clone()), weight.abs()
        for candidate in (-weight, edge + size, edge - size):
            is_better = is_dead & ~_is_flat(constraint, candidate)
            weight, is_dead = torch.where(is_better, candidate, weight), is_dead & ~is_better
    return weight


@torch.inference_mode(False)
@torch.enable_grad()
def _is_flat(constraint: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    leaf = weight.clone().requires_grad_()
    out = constraint(leaf.clone())
    if not out.requires_grad:
        return torch.zeros_like(leaf, dtype=torch.bool)
    return torch.autograd.grad(out, leaf, uneven_like(out), materialize_grads=True)[0] == 0


def uneven_like(tensor: Tensor) -> Tensor:
    """Values from 1 to 3 without a pattern, which draw no random numbers."""
    values = torch.arange(tensor.numel(), device=tensor.device).square().float().cos() + 2
    return values.view(tensor.shape).to(tensor.dtype)


def note_settings(module: nn.Module | None, is_new: bool = False) -> str:
    """`describe`, and note whether the settings have moved since the module was new."""
    text = describe(module)
    if module is not None:
        state = vars(module)
        if is_new or "_first_settings" not in state:
            state.update(_first_settings=text, _is_scheduled=False)
        elif text != state["_first_settings"]:
            state["_is_scheduled"] = True
    return text


def could_be(module: nn.Module | None, saved: str) -> bool:
    """Whether ``saved`` describes the module. If its settings follow a schedule, any will do."""
    if (text := note_settings(module)) == saved:
        return True
    is_scheduled = module is not None and module._is_scheduled
    return bool(is_scheduled) and _CLASSES.findall(text) == _CLASSES.findall(saved)


def describe(constraint: nn.Module | None, order: np.ndarray | None = None) -> str:
    """A module's classes and settings: all that its ``state_dict`` leaves out.

    Settings that have a value per slot are read in ``order``.
    """
    if constraint is None:
        return ""
    public = {
        name: value
        for name, value in vars(constraint).items()
        if not name.startswith("_") and name not in ("training", "inplace")
    }
    settings = {**public, **unsaved_buffers(constraint), **constraint._modules}
    texts = ((name, _setting(value, order)) for name, value in sorted(settings.items()))
    listed = ", ".join(f"{name}={text}" for name, text in texts if text)
    return f"{type(constraint).__name__}({listed})"


def _setting(value: Any, order: np.ndarray | None = None) -> str:
    if isinstance(value, nn.Module):
        return describe(value, order)
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim == 1
    if (
        order is not None
        and (is_array or isinstance(value, list | tuple))
        and len(value) == len(order)
    ):
        value = value[order] if is_array else [value[slot] for slot in order]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        value = torch.tensor(value.astype(float)) if value.dtype.kind in "biuf" else value.tolist()
    if isinstance(value, Mapping | Set):
        value = sorted(map(_setting, value.items() if isinstance(value, Mapping) else value))
    if isinstance(value, str | bool):
        return repr(value)
    if isinstance(value, int | float):
        return repr(float(value))
    if isinstance(value, Tensor) and not (value.requires_grad or value.is_meta):
        return hashlib.sha256(value.to("cpu", torch.float32).numpy().tobytes()).hexdigest()[:16]
    if isinstance(value, list | tuple):
        return hashlib.sha256(",".join(map(_setting, value)).encode()).hexdigest()[:16]
    return getattr(value, "__name__", "")
