"""Join chosen columns of several tensors in one pass, and spread them out again."""

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

from kpnn2_pyg.kernels import pool
from kpnn2_pyg.kernels.autograd import direct_apply, has_kernel, is_plain
from kpnn2_pyg.kernels.lanes import advance, pointer
from kpnn2_pyg.kernels.resident import resident

# Per tensor: distinct int64 columns, or None for all.
Columns = Sequence[Tensor | None]

_HEADER = _ENTRY = 7
_SERIAL_SIZE = 32768
_BLOCK = 16
# Below this many values, PyTorch's own operations cost less than a kernel call.
_TINY = 2048


def join_columns(tensors: Sequence[Tensor], columns: Columns) -> Tensor:
    """Tensors alike in all but their last axis, cut to ``columns`` and concatenated."""
    first = tensors[0]
    if len(tensors) == 1 and columns[0] is None:
        return first
    if not is_compiling() and has_torch_function(tensors):
        return handle_torch_function(join_columns, tensors, tensors, columns)
    is_tiny = not is_compiling() and sum(tensor.numel() for tensor in tensors) < _TINY
    if is_tiny or is_compiling() or not has_kernel(first) or not all(map(is_plain, tensors)):
        pieces = [
            tensor if chosen is None else tensor.gather(-1, _index(chosen, tensor))
            for tensor, chosen in zip(tensors, columns, strict=True)
        ]
        return torch.cat(pieces, dim=-1)
    if first.dim() == 2:
        return _apply_join(columns, *tensors)
    joined = _apply_join(columns, *(tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors))
    return joined.view(*first.shape[:-1], joined.shape[-1])


def spread_columns(piece: Tensor, chosen: Tensor | None, width: int) -> Tensor:
    """``piece`` in the chosen columns of a tensor of zeros."""
    if chosen is None:
        return piece
    return piece.new_zeros((*piece.shape[:-1], width)).scatter(-1, _index(chosen, piece), piece)


def _index(chosen: Tensor, like: Tensor) -> Tensor:
    return resident(chosen, like.device).expand(*like.shape[:-1], -1)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, columns: Columns, *tensors: Tensor) -> Tensor:
        entries: list[int] = []
        ctx.pieces, total = [], 0
        for tensor, chosen in zip(tensors, columns, strict=True):
            width = tensor.shape[1]
            size, address = (width, 0) if chosen is None else (chosen.numel(), chosen.data_ptr())
            entries += (tensor.data_ptr(), *tensor.stride(), width, address, size, total)
            ctx.pieces.append((chosen, width, size, total))
            total += size
        joined = tensor.new_empty(tensor.shape[0], total)
        _launch(joined, entries, spread=False)
        return joined

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        (joined,) = given
        batch = joined.shape[0]
        use_kernel = is_plain(joined) and not torch.is_grad_enabled()
        entries: list[int] = []
        gradients: list[Tensor | None] = [None]
        for needed, piece in zip(ctx.needs_input_grad[1:], ctx.pieces, strict=True):
            chosen, width, size, offset = piece
            if not needed:
                gradients.append(None)
            elif chosen is not None and use_kernel:
                gradients.append(gradient := joined.new_empty(batch, width))
                entries += (gradient.data_ptr(), width, 1, width, chosen.data_ptr(), size, offset)
            else:
                gradients.append(spread_columns(joined.narrow(1, offset, size), chosen, width))
        if entries:
            _launch(joined, entries, spread=True)
        return tuple(gradients)


_apply_join = direct_apply(_Join)


def _launch(joined: Tensor, entries: list[int], spread: bool) -> None:
    batch = joined.shape[0]
    # Wide tensors cost a cache line or a row of zeros per sample, however few columns are chosen.
    work = joined.numel() + batch * sum(entries[3::_ENTRY]) // _BLOCK
    parts = 1 if work < _SERIAL_SIZE else min(batch, torch.get_num_threads())
    header = [batch, parts, joined.data_ptr(), *joined.stride(), len(entries) // _ENTRY, spread]
    pool.run_parts(_kernel(joined.element_size()), parts, array("q", header + entries).tobytes())


@numba.njit(error_model="numpy")
def _copy(job: Any, part: int, zero: Any) -> None:
    batch, parts, joined_stride, joined_step, spread = job[0], job[1], job[3], job[4], job[6]
    first, end = batch * part // parts, batch * (part + 1) // parts
    for number in range(job[5]):
        entry = advance(job, _HEADER + number * _ENTRY)
        tensor, stride, step, width = pointer(entry[0], zero), entry[1], entry[2], entry[3]
        whole, chosen, size = entry[4] == 0, pointer(entry[4], np.int64(0)), entry[5]
        joined = advance(pointer(job[2], zero), entry[6] * joined_step)
        if step != 1:
            for block in range(first, end, _BLOCK):
                for i in range(size):
                    column = advance(tensor, (i if whole else chosen[i]) * step)
                    for sample in range(block, min(block + _BLOCK, end)):
                        joined[sample * joined_stride + i] = column[sample * stride]
            continue
        for sample in range(first, end):
            row, piece = advance(tensor, sample * stride), advance(joined, sample * joined_stride)
            if spread:
                for i in range(width):
                    row[i] = zero
                for i in range(size):
                    row[chosen[i]] = piece[i * joined_step]
            elif whole:
                for i in range(size):
                    piece[i] = row[i]
            else:
                for i in range(size):
                    piece[i] = row[chosen[i]]


@cache
def _kernel(itemsize: int) -> Any:
    zero = np.float32(0) if itemsize == 4 else np.float64(0)
    revision = pool.revision()

    def copy_parts(first: int, end: int, job: Any) -> None:
        _ = revision
        for part in range(first, end):
            _copy(pointer(numba.carray(job, 1, np.int64).ctypes.data, np.int64(0)), part, zero)

    return pool.compile_parts(copy_parts)
