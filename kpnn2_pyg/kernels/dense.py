"""Layers with so many of their possible edges that a matrix product beats the sparse kernels."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.autograd import direct_apply, has_kernel, is_ordinary, is_plain
from kpnn2_pyg.kernels.cpu import reorder
from kpnn2_pyg.kernels.plan import index_tensor

# From this share of the possible edges, and this many samples, spreading the weights out pays.
_DENSE_SHARE = 0.7
_SAMPLES = 128
# Up to this many possible edges, calling a kernel costs more than the whole product.
_TINY = 128
# Up to this many values, comparing them is quicker than summing them.
_FEW = 1024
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
    """Each weight's place in a matrix of ``size``, if `partial_product` may ever be faster."""
    edges, possible = len(sources), size[0] * size[1]
    if edges < possible <= _TINY:
        return torch.from_numpy(sources * size[1] + targets)
    if _DENSE_SHARE * possible <= edges < possible:
        return index_tensor(sources * size[1] + targets)
    return None


def partial_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    places: Tensor,
    size: tuple[int, int],
    transposed: Callable[[Tensor, Tensor], Tensor],
) -> Tensor | None:
    """A product with zeros for the absent edges, which must pass nothing on: 0 * inf is NaN.

    None for unfit weights, or a result with a NaN. ``transposed(gradient, weight)`` is the
    gradient of ``x`` over the edges alone.
    """
    if is_tiny(size):
        matrix = weight.new_zeros(size).put_(places, weight, True)
    elif weight.shape == places.shape and has_kernel(weight):
        matrix = _apply_spread(weight, places, size)
    else:
        return None
    out = product(x, matrix, bias)
    if _has_nan(out):
        return None
    if x.requires_grad and out.grad_fn is not None:
        out.grad_fn.register_hook(partial(_confine, int(bias is not None), transposed, weight))
    return out


def masked_product(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    """`linear`, where the zeros that ``mask`` has put into ``weight`` pass no NaN on.

    That takes a look at the results, so it holds for ordinary tensors on CPU.
    """
    if is_compiling() or not (x.is_cpu and is_ordinary(x) and is_plain(weight)):
        return linear(x, weight, bias)
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    out = product(rows, weight.t(), bias)
    if _has_nan(out) and not mask.requires_grad:
        out = _along_edges(rows, weight, mask)
        out = out if bias is None else out + bias
    elif out.grad_fn is not None and not mask.requires_grad:
        out.grad_fn.register_hook(partial(_confine_to_mask, int(bias is not None), weight, mask))
    return out if x.dim() == 2 else out.view(*x.shape[:-1], len(weight))


def _along_edges(x: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    targets, sources = _is_edge(weight, mask).nonzero().unbind(1)
    messages = x.index_select(1, sources) * weight[targets, sources]
    return messages.new_zeros(len(x), len(weight)).index_add(1, targets, messages)


def _is_edge(weight: Tensor, mask: Tensor) -> Tensor:
    """An overridden ``effective_weight`` may have weights outside of the mask."""
    return (mask != 0) | (weight.nan_to_num(0) != 0)


def _confine_to_mask(place: int, weight: Tensor, mask: Tensor, found: Any, given: Any) -> Any:
    """A product's gradients of x, at ``place``, and of the weights, without the absent edges."""
    (gradient,), (for_x, for_matrix) = given, found[place:]
    if gradient is None or not is_plain(gradient) or math.isfinite(gradient.detach().sum()):
        return None
    return (
        *found[:place],
        None if for_x is None else _along_edges(gradient, weight.t(), mask.t()),
        None if for_matrix is None else for_matrix.where(_is_edge(weight, mask).t(), 0),
    )


def _has_nan(values: Tensor) -> bool:
    if values.numel() <= _FEW:
        return not values.equal(values)
    return math.isnan(values.detach().sum())


def _confine(place: int, transposed: Any, weight: Tensor, found: Any, given: Any) -> Any:
    """A product's gradients, where the one at ``place`` has not crossed an absent edge."""
    for_x = found[place]
    if for_x is None or (is_plain(for_x) and not torch.is_grad_enabled() and not _has_nan(for_x)):
        return None
    return *found[:place], transposed(given[0], weight), *found[place + 1 :]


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


def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """``x @ matrix + bias`` as one operation, in the matrix's own precision."""
    if is_autocasting(x):
        with autocast_off(x):
            return product(x, matrix, bias)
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
