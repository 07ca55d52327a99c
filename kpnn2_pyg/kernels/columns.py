"""Join chosen columns of several tensors in one pass, and spread them out again."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

from kpnn2_pyg.kernels.autograd import direct_apply, has_kernel, is_plain
from kpnn2_pyg.kernels.cpu.backend import new_tensor
from kpnn2_pyg.kernels.cpu.launch import Kernel, behind, record
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.kernels.vectors.lanes import advance, compiled, pointer

# Per tensor: distinct int64 columns, or None for all.
Columns = Sequence[Tensor | None]

_JOB, _pack_job = record("batch parts joined stride step count spreads")
# One of these for each tensor follows the job.
_ENTRY, _pack_entry = record("tensor stride step width chosen size offset")
_SERIAL_SIZE = 32768
_BLOCK = 16
# Below this many values in the tensors, PyTorch's own operations beat a kernel call.
_SMALL = 2**15


def join_columns(tensors: Sequence[Tensor], columns: Columns) -> Tensor:
    """Tensors alike in all but their last axis, cut to ``columns`` and concatenated."""
    first = tensors[0]
    if len(tensors) == 1 and columns[0] is None:
        return first
    if is_compiling():
        return _join_in_torch(tensors, columns)
    if has_torch_function(tensors):
        return handle_torch_function(join_columns, tensors, tensors, columns)
    is_small = sum(map(Tensor.numel, tensors)) < _SMALL
    if is_small or not has_kernel(first) or not all(map(is_plain, tensors)):
        return _join_in_torch(tensors, columns, is_small and first.is_cpu)
    if first.dim() == 2:
        return _apply_join(columns, *tensors)
    joined = _apply_join(columns, *(tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors))
    return joined.view(*first.shape[:-1], joined.shape[-1])


def _join_in_torch(tensors: Sequence[Tensor], columns: Columns, is_small: bool = False) -> Tensor:
    pieces = list(tensors)
    for i, chosen in enumerate(columns):
        if chosen is not None and is_small:
            pieces[i] = pieces[i].index_select(-1, chosen)
        elif chosen is not None:
            pieces[i] = pieces[i].gather(-1, _index(chosen, pieces[i]))
    return torch.cat(pieces, -1)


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
        ctx.pieces, entries, total = [], [], 0
        for tensor, chosen in zip(tensors, columns, strict=True):
            width = tensor.shape[1]
            size, address = (width, 0) if chosen is None else (chosen.numel(), chosen.data_ptr())
            entries.append((tensor.data_ptr(), *tensor.stride(), width, address, size, total))
            ctx.pieces.append((chosen, width, size, total))
            total += size
        joined = new_tensor(tensor, tensor.shape[0], total)
        _launch(joined, entries, spread=False)
        return joined

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        (joined,) = given
        batch = joined.shape[0]
        use_kernel = is_plain(joined) and not torch.is_grad_enabled()
        entries = []
        gradients: list[Tensor | None] = [None]
        for needed, piece in zip(ctx.needs_input_grad[1:], ctx.pieces, strict=True):
            chosen, width, size, offset = piece
            if not needed:
                gradients.append(None)
            elif chosen is not None and use_kernel:
                gradients.append(found := joined.new_empty(batch, width))
                entries.append((found.data_ptr(), width, 1, width, chosen.data_ptr(), size, offset))
            else:
                gradients.append(spread_columns(joined.narrow(1, offset, size), chosen, width))
        if entries:
            _launch(joined, entries, spread=True)
        return tuple(gradients)


_apply_join = direct_apply(_Join)


def _launch(joined: Tensor, entries: Sequence[tuple[int, ...]], spread: bool) -> None:
    batch = joined.shape[0]
    # Wide tensors cost a cache line or a row of zeros per sample, however few columns are chosen.
    work = joined.numel() + batch * sum(entry[3] for entry in entries) // _BLOCK
    parts = 1 if work < _SERIAL_SIZE else min(batch, torch.get_num_threads())
    job = _pack_job(batch, parts, joined.data_ptr(), *joined.stride(), len(entries), spread)
    _COPY.run(joined.element_size(), parts, b"".join([job, *starmap(_pack_entry, entries)]))


@compiled
def _copy(job: Any, part: int, zero: Any) -> None:
    joined_stride, joined_step, spread = job.stride, job.step, job.spreads
    first, end = job.batch * part // job.parts, job.batch * (part + 1) // job.parts
    for entry in numba.carray(behind(job), job.count, _ENTRY):
        tensor, width = pointer(entry.tensor, zero), entry.width
        stride, step = entry.stride, entry.step
        whole, chosen, size = entry.chosen == 0, pointer(entry.chosen, np.int64(0)), entry.size
        joined = advance(pointer(job.joined, zero), entry.offset * joined_step)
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


_COPY = Kernel(_copy, _JOB)
