"""Layers with so many of their possible edges that a matrix product beats the sparse kernels."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels import reorder
from kpnn2_pyg.kernels.autograd import direct_apply, has_kernel, is_plain
from kpnn2_pyg.kernels.walk import index_tensor

# From this share of the possible edges, and this many samples, spreading the weights out pays.
_DENSE_SHARE = 0.7
_SAMPLES = 128
# Up to this many possible edges, calling a kernel costs more than the whole product.
_TINY = 128
# From this many bytes, NumPy asks for huge pages.
_HUGE = 2**22
_NOTHING = nullcontext()


def is_tiny(size: tuple[int, int]) -> bool:
    return size[0] * size[1] <= _TINY


def is_dense_faster(edges: int, size: tuple[int, int], x: Tensor) -> bool:
    """For a layer from ``size[0]`` to ``size[1]`` units, and ``x`` ``[samples, size[0]]``."""
    possible = size[0] * size[1]
    if edges == possible:
        return True
    if is_compiling() or not x.is_cpu:
        return False
    return possible <= _TINY or (edges >= _DENSE_SHARE * possible and x.shape[0] >= _SAMPLES)


def dense_places(sources: np.ndarray, targets: np.ndarray, size: tuple[int, int]) -> Tensor | None:
    """Where `dense_product` puts each weight; None if it would never have to spread them out."""
    edges, possible = len(sources), size[0] * size[1]
    if edges < possible <= _TINY:
        return torch.from_numpy(sources * size[1] + targets)
    if _DENSE_SHARE * possible <= edges < possible:
        return index_tensor(targets * size[0] + sources)
    return None


def dense_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, places: Tensor | None, size: tuple[int, int]
) -> Tensor | None:
    """None for unfit weights, or a result with a NaN: an absent edge's 0 may have spread it."""
    sources, targets = size
    if places is None:
        if 1 in size and sources * targets <= _TINY:
            return _product(x, weight.view(size), bias)
        return linear(x, weight.view(targets, sources), bias)
    if sources * targets <= _TINY:
        # Each operation counts here, so the weights go straight into the transposed matrix.
        out = _product(x, weight.new_zeros(size).put_(places, weight, True), bias)
        return out if out.equal(out) else None
    if weight.shape != places.shape or not has_kernel(weight):
        return None
    out = linear(x, _apply_spread(weight, places, (targets, sources)), bias)
    return None if math.isnan(out.detach().sum()) else out


class _Spread(torch.autograd.Function):
    """A matrix of zeros with a weight at each of ``places``. PyTorch's indexing is much slower."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, places: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.places, matrix = places, weight.new_zeros(shape)
        reorder.spread(weight.contiguous(), places, matrix, torch.get_num_threads())
        return matrix

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        (matrix,) = given
        if torch.is_grad_enabled() or not is_plain(matrix):
            return matrix.reshape(-1).index_select(0, ctx.places), None, None
        found = matrix.new_empty(ctx.places.shape)
        reorder.collect(matrix.contiguous(), ctx.places, found, torch.get_num_threads())
        return found, None, None


_apply_spread = direct_apply(_Spread)


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if is_autocasting(x):
        return linear(x, matrix.t(), bias)
    return x.mm(matrix) if bias is None else bias.addmm(x, matrix)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A dense linear map in the weight's own precision."""
    if not is_autocasting(x):
        return nn.functional.linear(x, weight, bias)
    with autocast_off(x):
        return nn.functional.linear(x, weight, bias)


def pick(matrix: Tensor, places: Tensor) -> Tensor:
    """The entries at distinct flat ``places``, for a matrix that `has_walk_kernel`."""
    is_large = matrix.is_cpu and matrix.nbytes >= _HUGE
    return _apply_pick(matrix, places) if is_large else matrix.reshape(-1).index_select(0, places)


class _Pick(torch.autograd.Function):
    """The gradient is mostly zeros, which NumPy gets from the system in huge pages."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, places: Tensor) -> Tensor:
        ctx.shape, ctx.places = matrix.shape, places
        return matrix.take(places)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        (gradient,) = given
        if not is_plain(gradient):
            return gradient.new_zeros(ctx.shape).put(ctx.places, gradient, True), None
        zeros = torch.from_numpy(np.zeros(ctx.shape, f"f{gradient.element_size()}"))
        return zeros.put_(ctx.places, gradient, True), None


_apply_pick = direct_apply(_Pick)


def is_autocasting(x: Tensor) -> bool:
    device = "cpu" if x.is_cpu else x.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def autocast_off(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else _NOTHING
