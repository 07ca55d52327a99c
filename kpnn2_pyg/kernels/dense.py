"""Sparse layers as matrix products, and the sum along edges that defines them all."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels import thresholds
from kpnn2_pyg.kernels.support import is_ordinary, is_plain

Gradients = tuple[Tensor | None, ...]

_NOTHING = nullcontext()


def edge_sums(x: Tensor, weight: Tensor, sources: Tensor, targets: Tensor, size: int) -> Tensor:
    """``[..., size]``: per target, the sum of weight times source, in plain PyTorch."""
    messages = x.index_select(-1, sources) * weight
    return messages.new_zeros(*messages.shape[:-1], size).index_add(-1, targets, messages)


def is_dense_faster(edges: int, size: tuple[int, int], x: Tensor) -> bool:
    """For a layer from ``size[0]`` to ``size[1]`` units, and ``x`` ``[samples, size[0]]``."""
    possible = size[0] * size[1]
    if edges == possible:
        return True
    if edges < thresholds.DENSE_SHARE * possible or is_compiling() or not x.is_cpu:
        return False
    return x.shape[0] >= thresholds.DENSE_FROM_SAMPLES


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A dense linear map in the weight's own precision."""
    if not _is_autocasting(x):
        return nn.functional.linear(x, weight, bias)
    with autocast_off(x):
        return nn.functional.linear(x, weight, bias)


def confined_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_edge: Callable[[], Tensor]
) -> Tensor:
    """`linear`, where the zeros outside of ``is_edge()`` pass nothing on, although 0 * inf is NaN.

    That takes a look at the results, so it holds for ordinary tensors on CPU.
    """
    if is_compiling() or not (x.is_cpu and is_ordinary(x) and is_plain(weight)):
        return linear(x, weight, bias)
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    out = linear(rows, weight, bias)
    if math.isnan(out.detach().sum()):
        out = _along_edges(rows, weight, is_edge())
        out = out if bias is None else out + bias
    elif out.grad_fn is not None:
        out.grad_fn.register_hook(partial(_confine, int(bias is not None), weight, is_edge))
    return out if x.dim() == 2 else out.view(*x.shape[:-1], len(weight))


def _along_edges(x: Tensor, weight: Tensor, is_edge: Tensor) -> Tensor:
    targets, sources = is_edge.nonzero().unbind(1)
    return edge_sums(x, weight[targets, sources], sources, targets, len(weight))


def _confine(
    place: int, weight: Tensor, is_edge: Callable[[], Tensor], found: Gradients, given: Gradients
) -> Gradients | None:
    """A product's gradients of x, at ``place``, and of the weights, without the absent edges."""
    (gradient,), (for_x, for_matrix) = given, found[place:]
    if gradient is None or not is_plain(gradient) or math.isfinite(gradient.detach().sum()):
        return None
    edges = is_edge().t()
    return (
        *found[:place],
        None if for_x is None else _along_edges(gradient, weight.t(), edges),
        None if for_matrix is None else for_matrix.where(edges, 0),
    )


def _is_autocasting(x: Tensor) -> bool:
    device = "cpu" if x.is_cpu else x.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def autocast_off(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocasting(x) else _NOTHING
