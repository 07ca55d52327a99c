"""The loops of sparse attention. Each result has one writer, so threads never change a sum.

Nothing here checks bounds or shapes; `steps` does.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.types import CPointer, Record, Type
from numba.extending import intrinsic
from torch import Tensor

from kpnn2_pyg.kernels.attention.segments import Csr
from kpnn2_pyg.kernels.cpu.launch import Kernels, record
from kpnn2_pyg.kernels.thresholds import NARROW_SOFTMAX_COLUMNS, SERIAL_ATTENTION_PRODUCTS
from kpnn2_pyg.kernels.vectors.instructions import Typed, Values, shuffle
from kpnn2_pyg.kernels.vectors.lanes import (
    LANES,
    advance,
    compiled,
    exp,
    fma,
    if_at_most,
    inlined,
    load,
    pointer,
    splat,
    store,
)

_DOTS, _MIX, _SOFTMAX, _SOFTMAX_GRADIENT = range(4)
# Samples walked together: few enough that their tokens stay in cache.
_SAMPLES = 8
# Channels per vector. Heads are often narrower than LANES.
_RUN = 8
_JOB, _pack_job = record("""
    step parts rows ptr ends others order samples heads channels
    a a_row a_sample b b_row b_sample out out_row out_sample
""")


def dots(query: Tensor, key: Tensor, csr: Csr) -> Tensor:
    _, *sizes = query.shape
    out = query.new_empty(csr.sources.numel(), sizes[0], sizes[1])
    indices = csr.ptr, csr.sources, csr.targets, None
    return _launch(_DOTS, indices, sizes, _packed(query), _packed(key), out)


def mix(weight: Tensor, x: Tensor, csr: Csr, reverse: bool) -> Tensor:
    _, *sizes = x.shape
    shape = csr.size[0 if reverse else 1], *sizes
    # Sample by sample in memory, as the projections on either side have it.
    out = torch.empty_permuted(shape, (1, 0, 2, 3), dtype=x.dtype, device="cpu")
    indices: tuple[Any, ...] = csr.ptr, csr.sources, None, None
    if reverse:
        indices = csr.source_ptr, csr.targets, None, csr.by_source
    return _launch(_MIX, indices, sizes, weight.contiguous(), _packed(x), out)


def softmax(scores: Tensor, csr: Csr) -> Tensor:
    return _launch_by_column(_SOFTMAX, csr, scores)


def softmax_gradient(weight: Tensor, gradient: Tensor, csr: Csr) -> Tensor:
    return _launch_by_column(_SOFTMAX_GRADIENT, csr, weight, gradient)


def _packed(x: Tensor) -> Tensor:
    """``x``, with the heads and channels of each token adjacent."""
    return x if x.stride()[2:] == (x.shape[3], 1) else x.contiguous()


def _launch_by_column(step: int, csr: Csr, *tensors: Tensor) -> Tensor:
    shape = tensors[0].shape
    flat = [tensor.flatten(1).contiguous() for tensor in tensors]
    width = flat[0].shape[1]
    padded = not 0 < width <= NARROW_SOFTMAX_COLUMNS and width < LANES
    if padded:
        flat = [torch.nn.functional.pad(tensor, (0, LANES - width)) for tensor in flat]
    sizes = 1, 1, flat[0].shape[1]
    out = flat[0].new_empty(flat[0].shape if padded else shape)
    _launch(step, (csr.ptr, csr.sources, None, None), sizes, flat[0], flat[-1], out)
    return out[:, :width].reshape(shape).clone() if padded else out


def _launch(
    step: int, indices: Sequence[Any], sizes: Sequence[int], a: Tensor, b: Tensor, out: Tensor
) -> Tensor:
    rows, edges = indices[0].numel() - 1, indices[1].numel()
    work = (rows + edges) * sizes[0] * sizes[1] * sizes[2]
    parts = 1 if work < SERIAL_ATTENTION_PRODUCTS else torch.get_num_threads()
    job = [step, parts, rows, *[0 if i is None else i.data_ptr() for i in indices], *sizes]
    for tensor in (a, b, out):
        job += (tensor.data_ptr(), *tensor.stride()[:2])
    KERNELS.run(_attend, out.dtype, parts, _pack_job(*job))
    return out


def _load_run(
    context: BaseContext, builder: IRBuilder, address: Value, dtype: Type
) -> tuple[Value, Value]:
    vector = ir.VectorType(context.get_value_type(dtype), _RUN)
    address = builder.bitcast(address, vector.as_pointer())
    return address, builder.load(address, align=1)


@intrinsic
def _dot_run(_: object, a: Type, b: Type) -> Typed:
    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> Value:
        terms = builder.fmul(*(_load_run(context, builder, v, a.dtype)[1] for v in values))
        while (count := terms.type.count) > 1:
            halves = range(count // 2), range(count // 2, count)
            terms = builder.fadd(*(shuffle(builder, terms, terms, list(half)) for half in halves))
        return builder.extract_element(terms, ir.IntType(32)(0))

    return a.dtype(a, b), codegen


@intrinsic
def _add_run(_: object, out: Type, x: Type, factor: Type) -> Typed:
    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> None:
        (address, total), (_, run) = (_load_run(context, builder, v, x.dtype) for v in values[:2])
        first = builder.insert_element(run, values[2], ir.IntType(32)(0))
        scaled = builder.fmul(run, shuffle(builder, first, first, [0] * _RUN))
        builder.store(builder.fadd(total, scaled), address, align=1)

    return types.void(out, x, x.dtype), codegen


@inlined
def _integers(address: int) -> CPointer:
    return pointer(address, np.int64(0))


@compiled
def _first_row(job: Record, part: int) -> int:
    """Where a part starts, so that each has as many rows plus edges."""
    ptr, low, high = _integers(job.ptr), 0, job.rows
    wanted = (ptr[high] + high) * part // job.parts
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ptr[middle] + middle < wanted else (low, middle)
    return low


@compiled
def _dots(job: Record, first: int, end: int, zero: float) -> None:
    ptr, sources, targets = _integers(job.ptr), _integers(job.ends), _integers(job.others)
    samples, heads, channels = job.samples, job.heads, job.channels
    query_step, key_step, whole = job.a_sample, job.b_sample, channels // _RUN * _RUN
    for block in range(0, samples, _SAMPLES):
        for edge in range(ptr[first], ptr[end]):
            query = advance(pointer(job.a, zero), targets[edge] * job.a_row)
            key = advance(pointer(job.b, zero), sources[edge] * job.b_row)
            out = advance(pointer(job.out, zero), edge * samples * heads)
            for sample in range(block, min(block + _SAMPLES, samples)):
                a, b = advance(query, sample * query_step), advance(key, sample * key_step)
                for head in range(heads):
                    total, i = zero, 0
                    while i < whole:
                        total += _dot_run(advance(a, i), advance(b, i))
                        i += _RUN
                    while i < channels:
                        total += a[i] * b[i]
                        i += 1
                    out[sample * heads + head] = total
                    a, b = advance(a, channels), advance(b, channels)


@compiled
def _mix(job: Record, first: int, end: int, zero: float) -> None:
    ptr, ends, order = _integers(job.ptr), _integers(job.ends), _integers(job.order)
    samples, heads, channels = job.samples, job.heads, job.channels
    x_step, out_step, whole = job.b_sample, job.out_sample, channels // _RUN * _RUN
    for block in range(0, samples, _SAMPLES):
        block_end = min(block + _SAMPLES, samples)
        for row in range(first, end):
            sums = advance(pointer(job.out, zero), row * job.out_row)
            for sample in range(block, block_end):
                for i in range(heads * channels):
                    sums[sample * out_step + i] = zero
            for entry in range(ptr[row], ptr[row + 1]):
                edge = entry if job.order == 0 else order[entry]
                weights = advance(pointer(job.a, zero), edge * samples * heads)
                token = advance(pointer(job.b, zero), ends[edge] * job.b_row)
                for sample in range(block, block_end):
                    out, x = advance(sums, sample * out_step), advance(token, sample * x_step)
                    for head in range(heads):
                        weight, i = weights[sample * heads + head], 0
                        while i < whole:
                            _add_run(advance(out, i), advance(x, i), weight)
                            i += _RUN
                        while i < channels:
                            out[i] += weight * x[i]
                            i += 1
                        out, x = advance(out, channels), advance(x, channels)


@compiled
def _mix_one_sample(job: Record, first: int, end: int, zero: float) -> None:
    """Sums stay in registers: a vector at a time, or in a narrow head a channel at a time."""
    ptr, ends, order = _integers(job.ptr), _integers(job.ends), _integers(job.order)
    heads, channels, x_row, in_order = job.heads, job.channels, job.b_row, job.order == 0
    width = LANES if channels >= LANES else 1
    for row in range(first, end):
        for head in range(heads):
            weights = advance(pointer(job.a, zero), head)
            for column in range(0, channels, width):
                start = head * channels + min(column, channels - width)
                x = advance(pointer(job.b, zero), start)
                out = advance(pointer(job.out, zero), row * job.out_row + start)
                total, totals = zero, splat(zero)
                for entry in range(ptr[row], ptr[row + 1]):
                    edge = entry if in_order else order[entry]
                    token, weight = advance(x, ends[edge] * x_row), weights[edge * heads]
                    if width == 1:
                        total += token[0] * weight
                    else:
                        totals = fma(load(token, 0), weight, totals)
                if width == 1:
                    out[0] = total
                else:
                    store(out, 0, totals)


@inlined
def _normalise(scores: CPointer, out: CPointer, size: int, width: int, lowest: float) -> None:
    top, total = splat(lowest), splat(lowest - lowest)
    for at in range(0, size, width):
        score = load(advance(scores, at), 0)
        top = if_at_most(score, top, top, score)
    for at in range(0, size, width):
        term = exp(load(advance(scores, at), 0) - top)
        store(advance(out, at), 0, term)
        total = total + term
    scale = if_at_most(total, 0, 0, 1 / total)
    for at in range(0, size, width):
        store(advance(out, at), 0, load(advance(out, at), 0) * scale)


@inlined
def _centre(
    weights: CPointer, given: CPointer, out: CPointer, size: int, width: int, zero: float
) -> None:
    mean = splat(zero)
    for at in range(0, size, width):
        mean = fma(load(advance(weights, at), 0), load(advance(given, at), 0), mean)
    for at in range(0, size, width):
        centred = load(advance(given, at), 0) - mean
        store(advance(out, at), 0, load(advance(weights, at), 0) * centred)


@compiled
def _softmax(job: Record, first: int, end: int, zero: float, lowest: float) -> None:
    ptr, width = _integers(job.ptr), job.channels
    for row in range(first, end):
        size = (ptr[row + 1] - ptr[row]) * width
        for column in range(0, width, LANES):
            # The last vector overlaps the one before it, and writes the same values again.
            start = ptr[row] * width + min(column, width - LANES)
            a, out = advance(pointer(job.a, zero), start), advance(pointer(job.out, zero), start)
            if job.step == _SOFTMAX:
                _normalise(a, out, size, width, lowest)
            else:
                _centre(a, advance(pointer(job.b, zero), start), out, size, width, zero)


@compiled
def _narrow_softmax(job: Record, first: int, end: int, zero: float, lowest: float) -> None:
    ptr, width = _integers(job.ptr), job.channels
    a, b, out = pointer(job.a, zero), pointer(job.b, zero), pointer(job.out, zero)
    for row in range(first, end):
        for column in range(width):
            entries = range(ptr[row] * width + column, ptr[row + 1] * width, width)
            top, total = lowest, zero
            if job.step == _SOFTMAX:
                for at in entries:
                    top = max(top, a[at])
                for at in entries:
                    out[at] = math.exp(a[at] - top)
                    total += out[at]
                for at in entries:
                    out[at] = zero if total == 0 else out[at] / total
            else:
                for at in entries:
                    total += a[at] * b[at]
                for at in entries:
                    out[at] = a[at] * (b[at] - total)


@compiled
def _attend(job: Record, part: int, zero: float) -> None:
    first, end, lowest = _first_row(job, part), _first_row(job, part + 1), np.finfo(zero).min
    if job.step == _DOTS:
        _dots(job, first, end, zero)
    elif job.step == _MIX and job.samples == 1 and not _RUN <= job.channels < LANES:
        _mix_one_sample(job, first, end, zero)
    elif job.step == _MIX:
        _mix(job, first, end, zero)
    elif job.channels <= NARROW_SOFTMAX_COLUMNS:
        _narrow_softmax(job, first, end, zero, lowest)
    else:
        _softmax(job, first, end, zero, lowest)


KERNELS = Kernels(_JOB, _attend)
