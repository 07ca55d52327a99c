"""Layers with so many of their possible edges that a matrix product beats the sparse kernels."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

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


def dense_places(edges: np.ndarray, size: tuple[int, int]) -> Tensor | None:
    """Where sorted ``edges`` ``[2, edges]`` go in a matrix, if they may have to be spread out."""
    possible = size[0] * size[1]
    if possible <= _TINY and edges.shape[1] < possible:
        return torch.from_numpy(edges[0] * size[1] + edges[1])
    if _DENSE_SHARE * possible <= edges.shape[1] < possible:
        return torch.from_numpy(edges[1] * size[0] + edges[0])
    return None


def dense_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, places: Tensor | None, size: tuple[int, int]
) -> Tensor | None:
    """None if the result is not finite: a NaN times an absent edge's 0 would spread."""
    if places is None:
        return linear(x, weight.view(size[1], size[0]), bias)
    if size[0] * size[1] > _TINY:
        matrix = weight.new_zeros(size[0] * size[1]).index_copy_(0, places, weight)
        out = linear(x, matrix.view(size[1], size[0]), bias)
    else:
        # Each operation counts here, so this matrix is made ready to multiply by.
        matrix = weight.new_zeros(size).put_(places, weight, accumulate=True)
        with autocast_off(x):
            out = x.mm(matrix) if bias is None else bias.addmm(x, matrix)
    return out if math.isfinite(out.detach().sum()) else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A dense linear map in the weight's own precision."""
    if x.is_cpu and not torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    with autocast_off(x):
        return nn.functional.linear(x, weight, bias)


def autocast_off(x: Tensor) -> AbstractContextManager[Any]:
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return _NOTHING
