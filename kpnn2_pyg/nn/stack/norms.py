"""A stack's norms: making them, and whether the kernels may stand in for them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.kernels.cpu.norms import KERNELS, Norm
from kpnn2_pyg.kernels.support import PLAIN
from kpnn2_pyg.pyg_private import is_hooked

# Each layer's settings, and the scales and shifts below the top.
FusedNorms = tuple[list[Norm], list[Tensor | None]]


def make_norms(norm: Any, sizes: Iterable[int]) -> nn.ModuleList:
    make = nn.BatchNorm1d if norm == "batch" else norm
    if isinstance(make, nn.Module) or not callable(make):
        raise Kpnn2Error(
            f"`norm` is {brief(norm)}. Give 'batch', or a function from a unit count to a module. "
            "Normalising across a layer, as nn.LayerNorm does, mixes nodes that share no edge."
        )
    return nn.ModuleList(make(size) for size in sizes)


def fused_norms(modules: Sequence[Any], widths: Sequence[int], x: Tensor) -> FusedNorms | None:
    """What the kernels need to stand in for the modules, or None if those must be called."""
    norms, dtype = [], x.dtype
    affine: list[Tensor | None] = []
    if not len(modules) == len(set(map(id, modules))) == len(widths):
        return None
    if any(type(m) is not nn.BatchNorm1d or is_hooked(m) or not m.eps > 0 for m in modules):
        return None
    for module, width in zip(modules, widths, strict=True):
        parameters, buffers, shape = module._parameters, module._buffers, (width,)
        try:
            scale, shift = parameters["weight"], parameters["bias"]
            mean, variance = buffers["running_mean"], buffers["running_var"]
            count = buffers["num_batches_tracked"]
        except KeyError:  # torch's prune has replaced one.
            return None
        for tensor in (scale, shift, mean, variance):
            if tensor is not None and not _is_readable(tensor, dtype, shape):
                return None
        training, momentum = module.training, -1.0
        uses_batch = training or mean is None
        if (mean is None) != (variance is None) or x.shape[0] <= uses_batch:
            return None
        if training and module.track_running_stats:
            if mean is None or not _is_readable(count, torch.int64, ()) or mean.is_inference():
                return None
            momentum = 1 / (int(count) + 1) if module.momentum is None else module.momentum
        count = count if momentum >= 0 else None
        norms.append(Norm(module.eps, momentum, mean, variance, count, uses_batch))
        affine += scale, shift
    return (norms, affine[:-2]) if KERNELS.work(dtype) else None


def _is_readable(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return (
        type(tensor) in PLAIN
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.shape == shape
        and tensor.is_contiguous()
    )


def norm_functions(norms: Sequence[Norm], affine: Sequence[Any]) -> list[Callable[..., Tensor]]:
    """What `fused_norms` describes, in plain PyTorch and without moving running statistics."""
    return [
        partial(
            nn.functional.batch_norm,
            running_mean=None if norm.uses_batch else norm.mean,
            running_var=None if norm.uses_batch else norm.variance,
            weight=scale,
            bias=shift,
            training=norm.uses_batch,
            eps=norm.eps,
        )
        for norm, scale, shift in zip(
            norms, [*affine[::2], None], [*affine[1::2], None], strict=True
        )
    ]
