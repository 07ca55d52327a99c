"""Layers with so many of their possible edges that a matrix product beats the sparse kernels."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.resident import resident

# From this share of the possible edges, and this many samples, spreading the weights out pays.
_DENSE_SHARE = 0.7
_SAMPLES = 192
# Up to this many possible edges, calling a kernel costs more than the whole product.
_TINY = 128
_NOTHING = nullcontext()


def is_dense_faster(edges: int, size: tuple[int, int], x: Tensor) -> bool:
    """For a layer from ``size[0]`` to ``size[1]`` units, and ``x`` ``[samples, size[0]]``."""
    possible = size[0] * size[1]
    if edges == possible:
        return True
    if is_compiling() or not x.is_cpu:
        return False
    return possible <= _TINY or (edges >= _DENSE_SHARE * possible and x.shape[0] >= _SAMPLES)


def dense_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, places: Tensor, size: tuple[int, int]
) -> Tensor | None:
    """None if the result is not finite: a NaN times an absent edge's 0 would spread."""
    is_whole = weight.shape[0] == size[0] * size[1]
    if not is_whole:
        matrix = weight.new_zeros(size[0] * size[1])
        weight = matrix.index_copy_(0, resident(places, weight.device), weight)
    with autocast_off(x):
        out = nn.functional.linear(x, weight.view(size[1], size[0]), bias)
    return out if is_whole or math.isfinite(out.detach().sum()) else None


def autocast_off(x: Tensor) -> AbstractContextManager[Any]:
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return _NOTHING
