"""Layers with so many of their possible edges that a matrix product beats the sparse kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.resident import resident

# From this share of the possible edges, and this many samples, spreading the weights out pays.
DENSE_SHARE = 0.7
_SAMPLES = 192
_NOTHING = nullcontext()


def is_dense_faster(edges: int, size: tuple[int, int], x: Tensor) -> bool:
    """For a layer from ``size[0]`` to ``size[1]`` units, and ``x`` ``[samples, size[0]]``."""
    possible = size[0] * size[1]
    if edges == possible:
        return True
    return (
        edges >= DENSE_SHARE * possible and not is_compiling() and x.is_cpu and len(x) >= _SAMPLES
    )


def dense_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, places: Tensor, size: tuple[int, int]
) -> Tensor | None:
    """None if the result is not finite: a NaN times an absent edge's 0 would spread."""
    is_whole = len(weight) == size[0] * size[1]
    if not is_whole:
        matrix = weight.new_zeros(size[0] * size[1])
        weight = matrix.index_copy_(0, resident(places, weight.device), weight)
    with autocast_off(x):
        out = nn.functional.linear(x, weight.view(size[1], size[0]), bias)
    return out if is_whole or out.detach().sum().isfinite() else None


def autocast_off(x: Tensor) -> AbstractContextManager[Any]:
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return _NOTHING
