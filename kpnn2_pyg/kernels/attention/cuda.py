"""The functions of `attention.cpu`, on float32 CUDA tensors."""

import torch
from torch import Tensor

from kpnn2_pyg.kernels.attention.segments import Csr
from kpnn2_pyg.kernels.cuda import backend as cuda

# What a program holds at a time: edge values by channels, and edges by columns.
_DOTS, _MIX, _SOFTMAX = (32, 8), (8, 64), (16, 32)


def dots(query: Tensor, key: Tensor, csr: Csr) -> Tensor:
    out = query.new_empty(csr.sources.shape[0], *query.shape[1:3])
    indices = csr.sources, csr.targets, out.shape[0]
    arguments = *indices, *_sizes(query), *_strided(query), *_strided(key), out, *_DOTS
    return _launch("dots", cuda.blocks(out.numel(), _DOTS[0]), out, arguments)


def mix(weight: Tensor, x: Tensor, csr: Csr, reverse: bool) -> Tensor:
    rows, sizes = csr.size[0 if reverse else 1], _sizes(x)
    # Sample by sample in memory, as the projections on either side have it.
    out = x.new_empty(x.shape[1], rows, *x.shape[2:]).transpose(0, 1)
    indices: tuple[object, ...] = csr.ptr, rows, csr.sources, None
    if reverse:
        indices = csr.source_ptr, rows, csr.targets, csr.by_source
    arguments = *indices, *sizes, weight.contiguous(), *_strided(x), out, *out.stride()[:2], *_MIX
    return _launch("mix", rows * cuda.blocks(sizes[0] * sizes[2], _MIX[1]), out, arguments)


def softmax(scores: Tensor, csr: Csr) -> Tensor:
    return _launch_by_group("softmax", csr, scores)


def softmax_gradient(weight: Tensor, gradient: Tensor, csr: Csr) -> Tensor:
    return _launch_by_group("softmax_gradient", csr, weight, gradient)


def _sizes(x: Tensor) -> tuple[int, int, int]:
    _, samples, heads, channels = x.shape
    return samples * heads, heads, channels


def _strided(x: Tensor) -> tuple[object, ...]:
    """``x`` with the heads and channels of each token adjacent, and its other strides."""
    x = x if x.stride()[2:] == (x.shape[3], 1) else x.contiguous()
    return x, *x.stride()[:2]


def _launch_by_group(name: str, csr: Csr, *tensors: Tensor) -> Tensor:
    out, rows = tensors[0].new_empty(tensors[0].shape), csr.size[1]
    groups = out.shape[1] * out.shape[2]
    arguments = csr.ptr, rows, groups, *map(Tensor.contiguous, tensors), out, *_SOFTMAX
    return _launch(name, rows * cuda.blocks(groups, _SOFTMAX[1]), out, arguments)


def _launch(name: str, programs: int, out: Tensor, arguments: tuple[object, ...]) -> Tensor:
    with torch.cuda.device_of(out):
        getattr(cuda.triton_kernels("attention"), name)[(programs,)](*arguments, **cuda.WARP)
    return out
