"""The CPU kernels for a `Plan` with batch norm, whose rows wait for the whole batch.

Layer ``i`` takes two *steps*. Step ``2 * i`` completes its sums, and threads split the samples.
Step ``2 * i + 1`` normalises and activates them, and threads split the rows. Backward takes the
steps in reverse. ``sums``, ``values``, ``gates`` and the gradients of the first two are buffers
of tiles.
"""

import numba
import numpy as np
from numba.core.types import CPointer, Record

from kpnn2_pyg.kernels.activations import SILU, activate, backpropagate, gated, recall
from kpnn2_pyg.kernels.cpu.launch import behind, record
from kpnn2_pyg.kernels.cpu.stages import pull_rows, push_rows
from kpnn2_pyg.kernels.vectors.lanes import (
    LANES,
    compiled,
    fma,
    inlined,
    keep,
    lane_sum,
    load,
    pointer,
    splat,
    store,
)
from kpnn2_pyg.kernels.vectors.tiles import (
    add_to_units,
    fill_tile,
    read_tile,
    rows_from,
    tiles_of,
    write_tile,
)

_FIELDS = """
    table output_rows inputs rows edges n_outputs activation batch depth
    weight sums values gates statistics for_sums for_values for_affine
    gate gate_stride gate_step  outputs outputs_stride outputs_step
    first_step end_step parts
"""
JOB, pack_job = record(_FIELDS, reals="slope")
# One of these for each layer follows the job. ``momentum`` is negative if nothing is tracked.
NORM, pack_norm = record("low high scale shift mean variance count uses_batch", "eps momentum")


@inlined
def _rows_of(job: Record, norm: Record, part: int) -> range:
    width = norm.high - norm.low
    return range(width * part // job.parts, width * (part + 1) // job.parts)


@inlined
def _at(buffer: int, first: int, job: Record, zero: float) -> CPointer:
    return rows_from(buffer, first, job.rows, zero)


@inlined
def _affine(norm: Record, unit: int, inverse: float, zero: float) -> tuple[float, float]:
    """What a unit's centred sum is multiplied by, and what is added."""
    factor = inverse * pointer(norm.scale, zero)[unit] if norm.scale else inverse
    return factor, pointer(norm.shift, zero)[unit] if norm.shift else zero


@compiled
def _measure(job: Record, norm: Record, part: int, zero: float) -> None:
    """Note each row's mean and inverse deviation, and move the running statistics."""
    batch, statistics = job.batch, pointer(job.statistics, zero)
    means, variances = pointer(norm.mean, zero), pointer(norm.variance, zero)
    for unit in _rows_of(job, norm, part):
        row = norm.low + unit
        if norm.uses_batch:
            # Around the first sample, so that a large common offset costs no precision.
            origin, total = _at(job.sums, 0, job, zero)[row * LANES], splat(zero)
            for first in range(0, batch, LANES):
                sums = load(_at(job.sums, first, job, zero), row)
                total = total + keep(sums - origin, batch - first)
            mean, total = origin + lane_sum(total) / batch, splat(zero)
            for first in range(0, batch, LANES):
                centred = keep(load(_at(job.sums, first, job, zero), row) - mean, batch - first)
                total = fma(centred, centred, total)
            variance = lane_sum(total) / batch
            if norm.momentum >= 0:
                kept, unbiased = 1 - norm.momentum, variance * batch / (batch - 1)
                means[unit] = kept * means[unit] + norm.momentum * mean
                variances[unit] = kept * variances[unit] + norm.momentum * unbiased
        else:
            mean, variance = means[unit], variances[unit]
        statistics[2 * row], statistics[2 * row + 1] = mean, 1 / np.sqrt(variance + norm.eps)
    if norm.count and part == 0:
        pointer(norm.count, np.int64(0))[0] += 1


@compiled
def _normalise(job: Record, norm: Record, part: int, zero: float) -> None:
    statistics, code, slope = pointer(job.statistics, zero), job.activation, job.slope
    for first in range(0, job.batch, LANES):
        sums, values = _at(job.sums, first, job, zero), _at(job.values, first, job, zero)
        gates, has_gate, count = _at(job.gates, first, job, zero), job.gates != 0, job.batch - first
        for unit in _rows_of(job, norm, part):
            row = norm.low + unit
            factor, shift = _affine(norm, unit, statistics[2 * row + 1], zero)
            value = activate(code, slope, fma(load(sums, row) - statistics[2 * row], factor, shift))
            store(values, row, keep(gated(value, load(gates, row)) if has_gate else value, count))


@compiled
def forward(job: Record, part: int, zero: float) -> None:
    norms = numba.carray(behind(job), job.depth, NORM)
    for step in range(job.first_step, job.end_step):
        norm = norms[step // 2]
        if step % 2:
            _measure(job, norm, part, zero)
            _normalise(job, norm, part, zero)
            continue
        for tile in tiles_of(job, part):
            first = tile * LANES
            count, sums = min(LANES, job.batch - first), _at(job.sums, first, job, zero)
            if step:
                pull_rows(job, _at(job.values, first, job, zero), sums, norm.low, norm.high, zero)
            elif job.gate:
                gate = rows_from(job.gate, first, job.gate_stride, zero)
                gates = _at(job.gates, first, job, zero)
                read_tile(gate, job.gate_stride, job.gate_step, count, job.rows, gates)
            if step // 2 == job.depth - 1:
                outputs = rows_from(job.outputs, first, job.n_outputs, zero)
                write_tile(
                    sums, pointer(job.output_rows, np.uint32(0)), job.n_outputs, outputs, count
                )


@compiled
def _normalise_back(job: Record, norm: Record, part: int, zero: float) -> None:
    batch, code, slope, has_gate = job.batch, job.activation, job.slope, job.gates != 0
    statistics, for_affine = pointer(job.statistics, zero), pointer(job.for_affine, zero)
    for unit in _rows_of(job, norm, part):
        row = norm.low + unit
        mean, inverse = statistics[2 * row], statistics[2 * row + 1]
        factor, shift = _affine(norm, unit, inverse, zero)
        total = weighted = splat(zero)
        for first in range(0, batch, LANES):
            for_values = _at(job.for_values, first, job, zero)
            centred = keep(load(_at(job.sums, first, job, zero), row) - mean, batch - first)
            after = load(for_values, row)
            kept = fma(centred, factor, shift)
            if has_gate:
                after = gated(after, load(_at(job.gates, first, job, zero), row))
            if code < SILU:
                sent = load(_at(job.values, first, job, zero), row)
                kept = activate(code, slope, kept) if has_gate else sent
            passed = keep(backpropagate(code, slope, recall(code, kept)[1], after), batch - first)
            store(for_values, row, passed)
            total, weighted = total + passed, fma(passed, centred, weighted)
        for_shift, for_scale = lane_sum(total), lane_sum(weighted) * inverse
        for_affine[row], for_affine[job.rows + row] = for_scale, for_shift
        for first in range(0, batch, LANES):
            passed = load(_at(job.for_values, first, job, zero), row)
            if norm.uses_batch:
                centred = load(_at(job.sums, first, job, zero), row) - mean
                passed = passed - fma(centred, for_scale * inverse / batch, for_shift / batch)
            for_sums = _at(job.for_sums, first, job, zero)
            store(for_sums, row, load(for_sums, row) + keep(passed * factor, batch - first))


@compiled
def backward(job: Record, part: int, zero: float) -> None:
    """``outputs`` now holds a gradient."""
    norms = numba.carray(behind(job), job.depth, NORM)
    for step in range(job.end_step - 1, job.first_step - 1, -1):
        norm, is_top = norms[step // 2], step // 2 == job.depth - 1
        if step % 2:
            if not is_top:
                _normalise_back(job, norm, part, zero)
            continue
        for tile in tiles_of(job, part):
            first = tile * LANES
            for_sums = _at(job.for_sums, first, job, zero)
            for_values = _at(job.for_values, first, job, zero)
            if is_top:
                count = min(LANES, job.batch - first)
                given = rows_from(job.outputs, first, job.outputs_stride, zero)
                read_tile(
                    given, job.outputs_stride, job.outputs_step, count, job.n_outputs, for_values
                )
                fill_tile(for_sums, job.rows, splat(zero))
                add_to_units(
                    for_values, job.n_outputs, for_sums, pointer(job.output_rows, np.uint32(0))
                )
                fill_tile(for_values, job.rows, splat(zero))
            if step:
                push_rows(job, for_values, for_sums, norm.low, norm.high, zero)
