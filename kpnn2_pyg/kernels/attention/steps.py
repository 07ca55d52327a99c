"""Sparse attention as three differentiable steps: score, normalise, mix.

Tokens are ``[nodes, samples, heads, channels]`` and edge values ``[edges, samples, heads]``, in
the order of a `Csr`. The gradient of each step is made of the others, so no kernel's derivative
holds a token per edge. Where no kernel applies, a step falls back to plain PyTorch.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.attention import cpu as attention_cpu
from kpnn2_pyg.kernels.attention import cuda as attention_cuda
from kpnn2_pyg.kernels.attention.cpu import KERNELS
from kpnn2_pyg.kernels.attention.segments import Csr, pair_dots, segment_softmax, segment_sum
from kpnn2_pyg.kernels.autograd import direct_apply
from kpnn2_pyg.kernels.support import has_kernel, is_cpu_float, is_plain


def has_attention_kernel(x: Tensor, *others: Tensor) -> bool:
    if is_compiling() or not (_has_cpu_kernel(x) if x.is_cpu else has_kernel(x)):
        return False
    for other in others:
        if other.dtype != x.dtype or other.device != x.device or not is_plain(other):
            return False
    return True


def _has_cpu_kernel(x: Tensor) -> bool:
    return is_cpu_float(x) and KERNELS.work(x.dtype)


def edge_dots(query: Tensor, key: Tensor, csr: Csr) -> Tensor:
    """Per edge, sample and head: its target's query times its source's key."""
    if not has_attention_kernel(query, key):
        return pair_dots(query, key, csr.targets, csr.sources)
    (sources, targets), (_, *sizes) = csr.size, key.shape
    _expect(csr, query, (targets, *sizes), 4)
    _expect(csr, key, (sources, *sizes), 4)
    return (_apply_dots if torch.is_grad_enabled() else _kernels(key).dots)(query, key, csr)


def edge_softmax(scores: Tensor, csr: Csr) -> Tensor:
    """The softmax over the edges into each target. A score of -inf deletes its edge."""
    if not has_attention_kernel(scores):
        return segment_softmax(scores, csr)
    _expect(csr, scores, (csr.sources.numel(), *scores.shape[1:]), 3)
    return (_apply_softmax if torch.is_grad_enabled() else _kernels(scores).softmax)(scores, csr)


def edge_mix(weight: Tensor, x: Tensor, csr: Csr, reverse: bool = False) -> Tensor:
    """Per target, the weighted sum of its sources' tokens; if ``reverse``, the other way round."""
    reads, writes = (csr.targets, csr.sources) if reverse else (csr.sources, csr.targets)
    given, made = csr.size[::-1] if reverse else csr.size
    if not has_attention_kernel(weight, x):
        return segment_sum(weight.unsqueeze(-1) * x.index_select(0, reads), writes, None, made)
    _, *sizes = x.shape
    _expect(csr, x, (given, *sizes), 4)
    _expect(csr, weight, (reads.numel(), *sizes[:2]), 3)
    return (_apply_mix if torch.is_grad_enabled() else _kernels(x).mix)(weight, x, csr, reverse)


def _kernels(x: Tensor) -> ModuleType:
    return attention_cpu if x.is_cpu else attention_cuda


def _expect(csr: Csr, x: Tensor, shape: tuple[int, ...], axes: int) -> None:
    """The kernels read raw memory, so a mismatch must stop here."""
    if x.shape != shape or x.dim() != axes or csr.ptr.device != x.device:
        raise RuntimeError(
            f"Expected a tensor of {axes} axes and shape {shape} on {csr.ptr.device}, but got "
            f"shape {tuple(x.shape)} on {x.device}."
        )


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, csr: Csr) -> Tensor:
        ctx.save_for_backward(query, key)
        ctx.csr = csr
        return _kernels(query).dots(query, key, csr)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (query, key), needed = ctx.saved_tensors, ctx.needs_input_grad
        for_query = edge_mix(given[0], key, ctx.csr) if needed[0] else None
        for_key = edge_mix(given[0], query, ctx.csr, reverse=True) if needed[1] else None
        return for_query, for_key, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, csr: Csr) -> Tensor:
        weight = _kernels(scores).softmax(scores, csr)
        ctx.save_for_backward(weight)
        ctx.csr = csr
        return weight

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), (gradient,), csr = ctx.saved_tensors, given, ctx.csr
        if has_attention_kernel(weight, gradient) and not torch.is_grad_enabled():
            return _kernels(weight).softmax_gradient(weight, gradient, csr), None
        means = segment_sum(weight * gradient, csr.targets, csr.ptr, csr.size[1])
        return weight * (gradient - means.index_select(0, csr.targets)), None


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, csr: Csr, reverse: bool) -> Tensor:
        ctx.save_for_backward(weight, x)
        ctx.csr, ctx.reverse = csr, reverse
        return _kernels(x).mix(weight, x, csr, reverse)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (weight, x), (gradient,), needed = ctx.saved_tensors, given, ctx.needs_input_grad
        query, key = (x, gradient) if ctx.reverse else (gradient, x)
        for_weight = edge_dots(query, key, ctx.csr) if needed[0] else None
        for_x = edge_mix(weight, gradient, ctx.csr, not ctx.reverse) if needed[1] else None
        return for_weight, for_x, None, None


_apply_dots, _apply_softmax, _apply_mix = map(direct_apply, (_Dots, _Softmax, _Mix))
