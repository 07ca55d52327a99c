"""The CPU kernel for a fixed point: 16 samples stay in cache while they are iterated."""

import numpy as np
import torch
from numba.core.types import Record
from torch import Tensor

from kpnn2_pyg.kernels.activations import activate
from kpnn2_pyg.kernels.cpu import pool
from kpnn2_pyg.kernels.cpu.backend import count_parts
from kpnn2_pyg.kernels.cpu.launch import Kernels, record
from kpnn2_pyg.kernels.cpu.sweeps import pull, sections
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.vectors.lanes import (
    LANES,
    Lanes,
    advance,
    compiled,
    fma,
    if_at_most,
    inlined,
    load,
    magnitude,
    pointer,
    splat,
    store,
)
from kpnn2_pyg.kernels.vectors.tiles import fill_tile, read_tile, rows_from, tiles_of, write_tile

_FIELDS = """
    table rows edges activation sweeps batch parts scratch
    weight bias offset scale scale_stride values outcomes
"""
_JOB, _pack_job = record(_FIELDS, reals="slope tol")
# Per thread: five vectors for each unit, and one to read single lanes from.
_BUFFERS = 5


def settle(
    plan: Plan,
    weight: Tensor,
    bias: Tensor | None,
    offset: Tensor,
    scale: Tensor,
    tol: float,
    sweeps: int,
) -> tuple[Tensor, int, float]:
    """Repeat ``values = act(linear(offset + scale * values))`` from 0, at least twice.

    ``plan`` is one square layer, ``offset`` is ``[batch, rows]`` and ``scale`` broadcasts to it.
    Returns the values, the sweeps taken, and the last change relative to its sample's largest
    value: at most ``tol`` unless the sweeps ran out, and NaN if a value was not finite.
    """
    batch, rows = len(offset), plan.rows
    weight, bias, offset, scale = laid_out(plan, weight, bias, offset, scale)
    values, parts = torch.empty_like(offset), count_parts(plan, batch)
    outcomes = np.zeros((parts, 2))
    scratch = pool.scratch(parts * (_BUFFERS * rows + 1) * LANES * offset.element_size())
    job = _pack_job(
        plan.slope, tol, plan.table.data_ptr(), rows, plan.edges, plan.activation, sweeps,
        batch, parts, scratch.data_ptr(), weight.data_ptr(), bias.data_ptr(), offset.data_ptr(),
        scale.data_ptr(), scale.stride(0), values.data_ptr(), outcomes.ctypes.data,
    )  # fmt: skip
    KERNELS.run(_settle_part, offset.dtype, parts, job)
    taken, residual = outcomes.max(axis=0).tolist()
    return values, int(taken), residual


def laid_out(
    plan: Plan, weight: Tensor, bias: Tensor | None, offset: Tensor, scale: Tensor
) -> tuple[Tensor, ...]:
    """The operands as a kernel reads them from raw memory. The conversions also check each size."""
    rows = plan.rows
    weight, offset = weight.to(offset).view(plan.edges).contiguous(), offset.contiguous()
    bias = offset.new_zeros(rows) if bias is None else bias.to(offset).view(rows).contiguous()
    scale = scale.to(offset).expand(*scale.shape[:-1], rows).contiguous().expand_as(offset)
    return weight, bias, offset, scale


@inlined
def _larger(largest: Lanes, value: Lanes) -> Lanes:
    size = magnitude(value)
    return if_at_most(size, largest, largest, size)


@compiled
def _settle_part(job: Record, part: int, zero: float) -> None:
    rows, code, slope = job.rows, job.activation, job.slope
    _, sources, _, starts, _, counting = sections(job)
    weight, bias = pointer(job.weight, zero), pointer(job.bias, zero)
    offset = rows_from(job.scratch, part, (_BUFFERS * rows + 1) * LANES, zero)
    scale = advance(offset, rows * LANES)
    values = advance(scale, rows * LANES)
    state = advance(values, rows * LANES)
    sums = advance(state, rows * LANES)
    residuals = advance(sums, rows * LANES)
    edges = sources, weight, starts, advance(starts, 1)
    outcome = rows_from(job.outcomes, part, 2, 0.0)
    for tile in tiles_of(job, part):
        first = tile * LANES
        count = min(LANES, job.batch - first)
        read_tile(rows_from(job.offset, first, rows, zero), rows, 1, count, rows, offset)
        stride = job.scale_stride
        read_tile(rows_from(job.scale, first, stride, zero), stride, 1, count, rows, scale)
        fill_tile(values, rows, splat(zero))
        taken, residual = 0, np.inf
        while taken < job.sweeps and (taken < 2 or residual > job.tol):
            for row in range(rows):
                store(state, row, fma(load(scale, row), load(values, row), load(offset, row)))
                store(sums, row, splat(bias[row]))
            pull(state, sums, edges, np.int64(0), rows, rows, np.bool_(False))
            change = size = unless_finite = splat(zero)
            for row in range(rows):
                total = load(sums, row)
                value = activate(code, slope, total)
                change, size = _larger(change, value - load(values, row)), _larger(size, value)
                unless_finite = fma(total, 0.0, unless_finite)
                store(values, row, value)
            store(residuals, 0, if_at_most(change, 0.0, 0.0, change / size) + unless_finite)
            taken, residual = taken + 1, 0.0
            for lane in range(count):
                residual = np.maximum(residual, residuals[lane])
        write_tile(values, counting, rows, rows_from(job.values, first, rows, zero), count)
        outcome[0], outcome[1] = max(outcome[0], taken), np.maximum(outcome[1], residual)


KERNELS = Kernels(_JOB, _settle_part)
