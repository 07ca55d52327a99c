"""Run a `Plan` forward and backward on float32 CUDA tensors, with the functions of `cpu`.

After the first call with a plan, `forward` and `backward` never wait for the device.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels.cpu.settling import laid_out
from kpnn2_pyg.kernels.cuda.schedule import Level, Lists, schedule
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.resident import is_capturing, recent, resident

# Triton 3.9 warns unless this is stated.
_OPTIONS = {"enable_fp_fusion": True}
# A program is one warp, which holds this many edges of this many samples at a time.
_EDGES, _SAMPLES = 16, 64
WARP = {"num_warps": 1, **_OPTIONS}
# The samples over which one program sums weight gradients.
_SHARE = 512
# The side of a transposed tile, which divides `_SAMPLES`, and its warps.
_SIDE, _SIDE_WARPS = 64, 4
# The edges that a fixed point's program sums at a time, and its warps.
_SETTLING = 2048, 16


def forward(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, save: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The outputs, the reported values if any, and what `backward` needs if ``save``."""
    batch, inputs = x.shape
    if batch == 0:
        return allocate(plan, x, save)
    incoming, saved = schedule(plan, x.device).incoming, _new_saved(plan, x)
    state, sums = saved[: -plan.rows], saved[-plan.rows :]
    sent = state[inputs:] if _sends(plan) else None
    bias = None if bias is None else bias.contiguous()
    with torch.cuda.device_of(x):
        _to_units(x, state)
        _sweep(
            triton_kernels("sweeps").forward_rows,
            (incoming, incoming.levels, weight.contiguous(), state),
            (bias, sums, sent, *_row_options(plan, gate, sums)),
        )
        outputs, reported = _to_samples(sums, batch, resident(plan.output_rows, x.device)), None
        if plan.reported_units.numel():
            reported = _to_samples(state, batch, recent(plan.reported_units, x.device))
    return outputs, reported, saved if save else None


def allocate(plan: Plan, x: Tensor, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    batch, n_reported = x.shape[0], plan.reported_units.numel()
    reported = x.new_empty(batch, n_reported) if n_reported else None
    return (
        x.new_empty(batch, plan.output_rows.numel()),
        reported,
        _new_saved(plan, x) if save else None,
    )


def backward(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    saved: Tensor,
    outputs: Tensor | None,
    reported: Tensor | None,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, ...]:
    """From gradients of the results, those ``wanted`` of x, weights and biases, and the gate."""
    (batch, inputs), rows = x.shape, plan.rows
    if batch == 0:
        shapes = zip([x.shape, (plan.parameters,), (batch, rows)], wanted, strict=True)
        return tuple(x.new_zeros(shape) if want else None for shape, want in shapes)

    scheduled, kernels, saved = (
        schedule(plan, x.device),
        triton_kernels("sweeps"),
        saved.contiguous(),
    )
    outgoing, stride = scheduled.outgoing, saved.shape[1]
    for_x = for_parameters = for_gate = for_units = None
    for_sums, weight = x.new_zeros(rows, stride), weight.index_select(0, scheduled.order)
    with torch.cuda.device_of(x):
        if outputs is not None:
            _to_units(outputs, for_sums, resident(plan.output_rows, x.device))
        if reported is not None and plan.reported_units.numel():
            for_units, reported_units = (
                x.new_zeros(inputs + rows, stride),
                recent(plan.reported_units, x.device),
            )
            if np.bincount(plan.reported_units.numpy()).max() == 1:
                _to_units(reported, for_units, reported_units)
            else:  # Unlike index_add_, this adds a repeated unit's columns in a fixed order.
                for_units[:, :batch].index_put_((reported_units,), reported.T, accumulate=True)
        if _sends(plan) or wanted[2]:
            by_row = torch.empty_like(for_sums) if wanted[2] else None
            _sweep(
                kernels.backward_rows,
                (outgoing, outgoing.levels[:0:-1], weight, for_sums),
                (inputs, saved[-rows:], for_units, by_row, *_row_options(plan, gate, for_sums)),
            )
            for_gate = None if by_row is None else _to_samples(by_row, batch)
        if wanted[0]:
            by_input = x.new_empty(inputs, stride)
            work = outgoing, outgoing.levels[:1], weight, for_sums
            _sweep(kernels.sum_lists, work, (by_input, 0))
            if for_units is not None:
                by_input += for_units[:inputs]
            for_x = _to_samples(by_input, batch)
        if wanted[1]:
            shares, count = blocks(batch, _SHARE), plan.parameters
            by_share = x.new_empty(shares, count)
            kernels.edge_dots[(shares * blocks(count, _EDGES),)](
                scheduled.sources, scheduled.targets, saved, for_sums, stride, by_share,
                count, inputs + rows, batch, _SHARE, _EDGES, _SAMPLES, **WARP,
            )  # fmt: skip
            for_parameters = by_share.sum(0) if shares > 1 else by_share[0]
    return for_x, for_parameters, for_gate


def settle(
    plan: Plan,
    weight: Tensor,
    bias: Tensor | None,
    offset: Tensor,
    scale: Tensor,
    tol: float,
    sweeps: int,
) -> tuple[Tensor, int, float | None]:
    """As `settling.settle`. It waits for the device once, to learn the outcome.

    While a CUDA graph is captured it cannot: the residual is None and unsettled samples are NaN.
    """
    (batch, rows), scheduled = offset.shape, schedule(plan, offset.device)
    weight, bias, offset, scale = laid_out(plan, weight, bias, offset, scale)
    values, outcomes = torch.zeros_like(offset), offset.new_empty(batch, 2)
    with torch.cuda.device_of(offset):
        triton_kernels("settling").settle[(batch,)](
            scheduled.sources, scheduled.targets, weight, bias, offset, scale, scale.stride(0),
            values, offset.new_zeros(batch, 2, rows), outcomes, rows, plan.edges, sweeps,
            float(tol), float(plan.slope), plan.activation, _SETTLING[0],
            num_warps=_SETTLING[1], **_OPTIONS,
        )  # fmt: skip
    if is_capturing(offset.device):
        return values.where(outcomes[:, 1:] <= tol, torch.nan), sweeps, None
    taken, residual = outcomes.amax(0).tolist()
    return values, int(taken), residual


@cache
def triton_kernels(family: str) -> ModuleType:
    return import_module(f"kpnn2_pyg.kernels.cuda.triton_{family}")


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def _sends(plan: Plan) -> bool:
    """Whether anything reads the rows' values."""
    return plan.deep or plan.reported_units.numel() > 0


def _new_saved(plan: Plan, x: Tensor) -> Tensor:
    """The inputs, the rows' values if anything reads them, and the rows' sums."""
    height = plan.inputs + (2 if _sends(plan) else 1) * plan.rows
    return x.new_empty(height, blocks(x.shape[0], _SAMPLES) * _SAMPLES)


def _row_options(plan: Plan, gate: Tensor | None, sums: Tensor) -> tuple[object, ...]:
    """The gate, laid out like ``sums`` so that a row's samples are adjacent, and the activation."""
    by_row = None
    if gate is not None:
        _to_units(gate, by_row := torch.empty_like(sums))
    return by_row, float(plan.slope), plan.activation


def _sweep(
    kernel: Any, work: tuple[Lists, Sequence[Level], Tensor, Tensor], rest: tuple[object, ...]
) -> None:
    """One launch per level, after one for the pieces of its hubs if it has any."""
    lists, levels, weight, values = work
    stride, n_pieces = values.shape[1], len(lists.spans) - lists.size
    pieces = values.new_empty(n_pieces, stride) if n_pieces else values
    shared = lists.spans, lists.reads, weight, values, pieces, stride
    across, compiled = stride // _SAMPLES, None
    for level in levels:
        if numbers := level.pieces:
            triton_kernels("sweeps").sum_lists[(len(numbers) * across,)](
                *shared, numbers.start, len(numbers), pieces, lists.size, _EDGES, _SAMPLES, **WARP
            )
        numbers = level.lists
        arguments = *shared, numbers.start, len(numbers), *rest, _EDGES, _SAMPLES
        # Choosing a variant is most of a launch's cost, and every level needs the same.
        if compiled is None:
            compiled = kernel[(len(numbers) * across,)](*arguments, **WARP)
        else:
            compiled[len(numbers) * across, 1, 1](*arguments)


def _to_units(matrix: Tensor, state: Tensor, units: Tensor | None = None) -> None:
    """Write the columns of ``matrix`` to the listed, or else the first, units of ``state``."""
    _transpose(matrix if matrix.stride(1) == 1 else matrix.contiguous(), state, units, True)


def _to_samples(state: Tensor, batch: int, units: Tensor | None = None) -> Tensor:
    """The listed units of ``state``, or else all, as the columns of a new matrix."""
    matrix = state.new_empty(batch, (state if units is None else units).shape[0])
    _transpose(matrix, state, units, False)
    return matrix


def _transpose(matrix: Tensor, state: Tensor, units: Tensor | None, inward: bool) -> None:
    """PyTorch's own copy is not tiled."""
    (batch, width), stride = matrix.shape, state.stride(0)
    triton_kernels("sweeps").transpose[(stride // _SIDE * blocks(width, _SIDE),)](
        matrix, matrix.stride(0), batch, width, state, stride, units, inward, _SIDE,
        num_warps=_SIDE_WARPS, **_OPTIONS,
    )  # fmt: skip
