"""Run a `Walk` forward and backward on float32 CUDA tensors, with the functions of `cpu`.

After the first call with a walk, the host only launches kernels; it never waits for the device.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels import activations
from kpnn2_pyg.kernels.resident import recent, resident
from kpnn2_pyg.kernels.schedule import Level, Lists, schedule
from kpnn2_pyg.kernels.walk import Walk

# Those that `triton_activations` has.
ACTIVATIONS = (
    activations.IDENTITY,
    activations.TANH,
    activations.RELU,
    activations.SIGMOID,
    activations.LEAKY_RELU,
    activations.ELU,
)
# Triton 3.9 warns unless this is stated.
_OPTIONS = {"enable_fp_fusion": True}
# A program is one warp, which holds this many edges of this many samples at a time.
_EDGES, _SAMPLES = 16, 64
_BLOCK = {"EDGES": _EDGES, "SAMPLES": _SAMPLES, "num_warps": 1, **_OPTIONS}


def forward(
    walk: Walk, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, save: bool
) -> tuple[Tensor, Any, Any]:
    """The emitted sums, the tapped values if any, and what `backward` needs if ``save``."""
    batch, inputs = x.shape
    if batch == 0:
        return allocate(walk, x, save)
    incoming, saved = schedule(walk, x.device).incoming, _new_saved(walk, x)
    state, sums = saved[: -walk.rows], saved[-walk.rows :]
    sent = state[inputs:] if _sends(walk) else None
    bias = None if bias is None else bias.contiguous()
    with torch.cuda.device_of(x):
        _transpose(x if x.stride(1) == 1 else x.contiguous(), state[:inputs])
        _sweep(
            _sweeps().forward_rows,
            (incoming, incoming.levels, weight.contiguous(), state),
            (bias, sums, sent, *_row_options(walk, gate, batch)),
        )
    emitted = sums.T[:batch].index_select(1, resident(walk.emit, x.device))
    tapped = None
    if walk.taps.numel():
        tapped = state.T[:batch].index_select(1, recent(walk.taps, x.device))
    return emitted, tapped, saved if save else None


def allocate(walk: Walk, x: Tensor, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    batch, n_taps = x.shape[0], walk.taps.numel()
    tapped = x.new_empty(batch, n_taps) if n_taps else None
    return x.new_empty(batch, walk.emit.numel()), tapped, _new_saved(walk, x) if save else None


def backward(
    walk: Walk,
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    saved: Any,
    emitted: Tensor | None,
    tapped: Tensor | None,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, ...]:
    """From gradients of the results, those ``wanted`` of x, weights and biases, and the gate."""
    (batch, inputs), rows = x.shape, walk.rows
    units, shapes = inputs + rows, [x.shape, (walk.parameters,), (batch, rows)]
    new = x.new_empty if batch else x.new_zeros
    for_x, for_parameters, for_gate = found = tuple(
        new(shape) if want else None for shape, want in zip(shapes, wanted, strict=True)
    )
    if batch == 0:
        return found

    plan, kernels, saved = schedule(walk, x.device), _sweeps(), saved.contiguous()
    outgoing, stride = plan.outgoing, saved.shape[1]
    weight = weight.index_select(0, plan.order)
    for_sums = given = x.new_zeros(rows, stride)
    if emitted is not None:
        given[:, :batch].index_put_((resident(walk.emit, x.device),), emitted.T)
    for_units = None
    if tapped is not None and walk.taps.numel():
        for_units = x.new_zeros(units, stride)
        # Unlike index_add_, this adds a repeated unit's columns in a fixed order.
        repeats = bool(np.bincount(walk.taps.numpy()).max() > 1)
        for_units[:, :batch].index_put_((recent(walk.taps, x.device),), tapped.T, repeats)
    with torch.cuda.device_of(x):
        if _sends(walk) or for_gate is not None:
            for_sums = torch.empty_like(given)
            by_row = None if for_gate is None else torch.empty_like(given)
            sums, options = saved[-rows:], _row_options(walk, gate, batch)
            _sweep(
                kernels.backward_rows,
                (outgoing, outgoing.levels[:0:-1], weight, for_sums),
                (inputs, sums, given, for_units, by_row, *options),
            )
            if by_row is not None and for_gate is not None:
                _transpose(by_row[:, :batch], for_gate)
        if for_x is not None:
            by_input = x.new_empty(inputs, stride)
            work = outgoing, outgoing.levels[:1], weight, for_sums
            _sweep(kernels.sum_lists, work, (by_input, 0))
            if for_units is not None:
                by_input += for_units[:inputs]
            _transpose(by_input[:, :batch], for_x)
        if for_parameters is not None:
            kernels.edge_dots[(_blocks(walk.parameters, _EDGES),)](
                plan.sources, plan.targets, saved, for_sums, stride,
                for_parameters, walk.parameters, units, batch, **_BLOCK,
            )  # fmt: skip
    return found


@cache
def _sweeps() -> Any:
    return import_module("kpnn2_pyg.kernels.triton_sweeps")


def _blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def _sends(walk: Walk) -> bool:
    """Whether anything reads the rows' values."""
    return walk.deep or walk.taps.numel() > 0


def _new_saved(walk: Walk, x: Tensor) -> Tensor:
    """The inputs, the rows' values if anything reads them, and the rows' sums."""
    height = walk.inputs + (2 if _sends(walk) else 1) * walk.rows
    return x.new_empty(height, _blocks(x.shape[0], _SAMPLES) * _SAMPLES)


def _row_options(walk: Walk, gate: Tensor | None, batch: int) -> tuple[Any, ...]:
    strides = (0, 0) if gate is None else gate.stride()
    return gate, *strides, batch, float(walk.slope), walk.activation


def _sweep(
    kernel: Any, work: tuple[Lists, Sequence[Level], Tensor, Tensor], rest: tuple[Any, ...]
) -> None:
    """One launch per level, after one for the pieces of its hubs if it has any."""
    lists, levels, weight, values = work
    stride, n_pieces = values.shape[1], len(lists.spans) - lists.size
    pieces = values.new_empty(n_pieces, stride) if n_pieces else values
    shared = lists.spans, lists.reads, weight, values, pieces, stride

    def launch(kernel: Any, numbers: range, *rest: Any) -> None:
        grid = (len(numbers) * stride // _SAMPLES,)
        kernel[grid](*shared, numbers.start, len(numbers), *rest, **_BLOCK)

    for level in levels:
        if level.pieces:
            launch(_sweeps().sum_lists, level.pieces, pieces, lists.size)
        launch(kernel, level.lists, *rest)


def _transpose(source: Tensor, out: Tensor) -> None:
    """Into a contiguous matrix, which may be wider. PyTorch's own copy is not tiled."""
    (rows, columns), width = source.shape, out.shape[1]
    grid = (_blocks(width, _SAMPLES) * _blocks(columns, _SAMPLES),)
    arguments = source, source.stride(0), rows, columns, out, width, _SAMPLES
    _sweeps().transpose[grid](*arguments, **_OPTIONS)
