"""Weights from the order of their slots into the order of the kernels, and back."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.autograd import direct_apply, has_kernel
from kpnn2_pyg.kernels.cpu.reorder import picked
from kpnn2_pyg.kernels.plan import index_tensor
from kpnn2_pyg.kernels.resident import resident

# From this many values, a step of autograd in Python pays for the quicker kernel.
_LARGE = 2**13


class Permutation(NamedTuple):
    """``order`` lists the old positions in the new order, and ``places`` the reverse."""

    order: Tensor
    places: Tensor

    @classmethod
    def of(cls, order: np.ndarray) -> "Permutation | None":
        """None if nothing moves."""
        if (order[1:] > order[:-1]).all():
            return None
        places = np.empty(len(order), dtype=np.int32)
        places[order] = np.arange(len(order), dtype=np.int32)
        return cls(index_tensor(order), torch.from_numpy(places))


def permuted(values: Tensor, permutation: Permutation | None) -> Tensor:
    """``values`` with their last axis in the new order."""
    return values if permutation is None else _take(values, permutation.order, permutation.places)


def unpermuted(values: Tensor, permutation: Permutation | None) -> Tensor:
    return values if permutation is None else _take(values, permutation.places, permutation.order)


def _take(values: Tensor, order: Tensor, places: Tensor) -> Tensor:
    if values.shape[-1] != order.shape[0]:
        raise RuntimeError(f"Expected {len(order)} weights, but got shape {tuple(values.shape)}.")
    if is_compiling() or values.dim() != 1 or values.numel() < _LARGE or not has_kernel(values):
        return values.index_select(-1, resident(order, values.device))
    if values.requires_grad and torch.is_grad_enabled():
        return _apply_take(values, order, places)
    return picked(values, order)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.reverse = places, order
        return picked(values, order)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        return _take(given[0], *ctx.reverse), None, None


_apply_take = direct_apply(_Take)
