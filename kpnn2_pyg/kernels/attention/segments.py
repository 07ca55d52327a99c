"""Reductions over the edges into each target, in plain PyTorch: the definition of attention.

Edges or nodes are on the first axis of every tensor.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch_geometric.utils import segment

from kpnn2_pyg.kernels.support import is_cpu_float, is_plain

# These two keep the gradient of a mask within float32.
_SMALLEST_FACTOR = 1e-18
_LARGEST_EXPONENT = 30.0
_ORDINARY = torch.empty(0, dtype=torch.float32, device="cpu")


class Csr(NamedTuple):
    """Edges sorted by target. ``by_source`` lists the same edges in the order of their sources."""

    sources: Tensor
    targets: Tensor
    ptr: Tensor
    by_source: Tensor
    source_ptr: Tensor

    @classmethod
    def build(cls, sources: np.ndarray, targets: np.ndarray, size: tuple[int, int]) -> "Csr":
        """From edges already sorted by target, within ``size = (sources, targets)``."""
        order = np.argsort(sources, kind="stable")
        ptr = np.searchsorted(targets, np.arange(size[1] + 1))
        source_ptr = np.searchsorted(sources[order], np.arange(size[0] + 1))
        arrays = sources, targets, ptr, order, source_ptr
        return cls(*(torch.from_numpy(np.array(array, dtype=np.int64)) for array in arrays))

    @property
    def size(self) -> tuple[int, int]:
        return self.source_ptr.numel() - 1, self.ptr.numel() - 1

    def to(self, device: torch.device) -> "Csr":
        return Csr(*(tensor.to(device) for tensor in self))


def pair_dots(query: Tensor, key: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
    """Per edge, the dot product over the last axis of its target's query and its source's key."""
    return (query.index_select(0, targets) * key.index_select(0, sources)).sum(-1)


def segment_sum(values: Tensor, index: Tensor, ptr: Tensor | None, size: int) -> Tensor:
    """``values`` summed by ``index``. If that is sorted, ``ptr`` says where each run starts."""
    if ptr is not None and _suits_segment(values):
        return _SegmentSum.apply(values, index, ptr)
    return values.new_zeros(size, *values.shape[1:]).index_add(0, index, values)


def segment_softmax(scores: Tensor, csr: Csr, factor: Tensor | None = None) -> Tensor:
    """``factor * exp(scores)``, normalised per target. A target with nothing left gets zeros."""
    if factor is None:
        terms = (scores - _row_max(scores.detach(), csr)).exp()
    else:
        # A deleted edge must not set the shift, but its factor still has a gradient.
        deleted = factor < _SMALLEST_FACTOR
        shift = _row_max(scores.detach().masked_fill(deleted, -torch.inf), csr)
        factor = torch.where(deleted, factor - factor.detach(), factor)
        terms = (scores - shift).clamp(max=_LARGEST_EXPONENT).exp() * factor
    totals = segment_sum(terms, csr.targets, csr.ptr, csr.size[1])
    return terms / totals.masked_fill(totals == 0, torch.inf).index_select(0, csr.targets)


def _row_max(scores: Tensor, csr: Csr) -> Tensor:
    """Per edge, the largest score into its target; never -inf."""
    if _suits_segment(scores):
        largest = segment(scores, csr.ptr, reduce="max")
    else:
        index = csr.targets.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
        largest = scores.new_full((csr.size[1], *scores.shape[1:]), -torch.inf)
        largest = largest.scatter_reduce(0, index, scores, "amax")
    return largest.nan_to_num(neginf=0.0).index_select(0, csr.targets)


def _suits_segment(x: Tensor) -> bool:
    """Neither backend of PyG's `segment` serves other devices, ``torch.func`` or forward mode."""
    return (
        not is_compiling() and (x.is_cpu or x.is_cuda) and is_cpu_float(_ORDINARY) and is_plain(x)
    )


class _SegmentSum(torch.autograd.Function):
    """PyTorch's segment sum has no second derivative, and torch_scatter's is silently zero."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, ptr: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        return segment(values, ptr, reduce="sum")

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        return given[0].index_select(0, *ctx.saved_tensors), None, None
