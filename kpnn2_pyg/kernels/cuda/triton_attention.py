"""The Triton kernels for the steps of `attention`, without atomics and with 64-bit offsets.

A *group* is one head of one sample. Edge values are contiguous, ``[edges, groups]``. Tokens come
with their strides between nodes and between samples. Nothing is specialised on.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor


def _for_any_size(kernel: Callable[..., None]) -> Any:
    names = [name for name in signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=names)


@triton.jit
def _place(ptr: tensor, rows: tensor, COLUMNS: constexpr) -> tuple[tensor, ...]:
    """This program's row, where that row's edges start and stop, and its columns."""
    program = tl.program_id(0)
    row = (program % rows).to(tl.int64)
    columns = program // rows * COLUMNS + tl.arange(0, COLUMNS)
    return row, tl.load(ptr + row), tl.load(ptr + row + 1), columns


@_for_any_size
def dots(
    sources: tensor, targets: tensor, edges: tensor, groups: tensor, heads: tensor,
    channels: tensor, query: tensor, query_stride: tensor, query_step: tensor,
    key: tensor, key_stride: tensor, key_step: tensor, out: tensor,
    VALUES: constexpr, CHANNELS: constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * VALUES
    ahead = (first % groups).to(tl.int32) + tl.arange(0, VALUES)
    edge, group = first // groups + ahead // groups, ahead % groups
    sample, head, live = (group // heads).to(tl.int64), group % heads, edge < edges
    query += tl.load(targets + edge, live, 0) * query_stride + sample * query_step + head * channels
    key += tl.load(sources + edge, live, 0) * key_stride + sample * key_step + head * channels
    total, start = tl.zeros((VALUES, CHANNELS), tl.float32), 0
    while start < channels:
        channel = start + tl.arange(0, CHANNELS)[None, :]
        held = live[:, None] & (channel < channels)
        product = tl.load(query[:, None] + channel, held, 0.0)
        total += product * tl.load(key[:, None] + channel, held, 0.0)
        start += CHANNELS
    tl.store(out + first + tl.arange(0, VALUES), tl.sum(total, 1), live)


@_for_any_size
def mix(
    ptr: tensor, rows: tensor, reads: tensor, order: tensor, groups: tensor, heads: tensor,
    channels: tensor, weight: tensor, x: tensor, x_stride: tensor, x_step: tensor,
    out: tensor, out_stride: tensor, out_step: tensor, EDGES: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """If there is an ``order``, ``ptr`` counts in it."""
    row, start, stop, column = _place(ptr, rows, COLUMNS)
    width, group = heads * channels, column // channels
    sample, within = (column // width).to(tl.int64), column % width
    total = tl.zeros((EDGES, COLUMNS), tl.float32)
    while start < stop:
        edge = start + tl.arange(0, EDGES)
        live = edge < stop
        if order is not None:
            edge = tl.load(order + edge, live, 0)
        token = tl.load(reads + edge, live, 0)[:, None] * x_stride
        held = live[:, None] & (group < groups)[None, :]
        factor = tl.load(weight + edge[:, None] * groups + group[None, :], held, 0.0)
        total += factor * tl.load(x + token + (sample * x_step + within)[None, :], held, 0.0)
        start += EDGES
    tl.store(out + row * out_stride + sample * out_step + within, tl.sum(total, 0), group < groups)


@triton.jit
def _block(
    start: tensor, stop: tensor, group: tensor, groups: tensor, EDGES: constexpr
) -> tuple[tensor, tensor]:
    """The offsets of some edges' values, and which of them exist."""
    edge = (start + tl.arange(0, EDGES))[:, None]
    return edge * groups + group[None, :], (edge < stop) & (group < groups)[None, :]


@_for_any_size
def softmax(
    ptr: tensor, rows: tensor, groups: tensor, scores: tensor, out: tensor,
    EDGES: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    _, first, stop, group = _place(ptr, rows, COLUMNS)
    largest, start = tl.full((EDGES, COLUMNS), -3.4e38, tl.float32), first
    while start < stop:
        here, held = _block(start, stop, group, groups, EDGES)
        largest = tl.maximum(largest, tl.load(scores + here, held, -3.4e38))
        start += EDGES
    shift = tl.max(largest, 0)[None, :]
    terms, start = tl.zeros((EDGES, COLUMNS), tl.float32), first
    while start < stop:
        here, held = _block(start, stop, group, groups, EDGES)
        terms += tl.where(held, tl.exp(tl.load(scores + here, held, 0.0) - shift), 0.0)
        start += EDGES
    total = tl.sum(terms, 0)[None, :]
    total, start = tl.where(total == 0.0, 1.0, total), first
    while start < stop:
        here, held = _block(start, stop, group, groups, EDGES)
        tl.store(out + here, tl.exp(tl.load(scores + here, held, 0.0) - shift) / total, held)
        start += EDGES


@_for_any_size
def softmax_gradient(
    ptr: tensor, rows: tensor, groups: tensor, weight: tensor, gradient: tensor, out: tensor,
    EDGES: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    _, first, stop, group = _place(ptr, rows, COLUMNS)
    terms, start = tl.zeros((EDGES, COLUMNS), tl.float32), first
    while start < stop:
        here, held = _block(start, stop, group, groups, EDGES)
        terms += tl.load(weight + here, held, 0.0) * tl.load(gradient + here, held, 0.0)
        start += EDGES
    mean, start = tl.sum(terms, 0)[None, :], first
    while start < stop:
        here, held = _block(start, stop, group, groups, EDGES)
        centred = tl.load(gradient + here, held, 0.0) - mean
        tl.store(out + here, tl.load(weight + here, held, 0.0) * centred, held)
        start += EDGES
