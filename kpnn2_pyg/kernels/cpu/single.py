"""The kernels for one sample, where 15 of a tile's 16 lanes would idle.

They take the job of `sweeps`. The state has one number per unit, and vectors may reach past its
end, for which the scratch memory has room to spare.
"""

import numpy as np
from numba import njit
from numba.core.types import CPointer, Record

from kpnn2_pyg.kernels.activations import SILU, activate, backpropagate, gated, recall
from kpnn2_pyg.kernels.cpu.sweeps import sections
from kpnn2_pyg.kernels.vectors.lanes import (
    LANES,
    advance,
    compiled,
    first_lane,
    inlined,
    load,
    pointer,
    splat,
    store,
)


@inlined
def _read_sample(job: Record, zero: float) -> CPointer:
    """The state, with the inputs in it."""
    state, x, step = pointer(job.scratch, zero), pointer(job.x, zero), job.x_step
    for unit in range(job.inputs):
        state[unit] = x[unit * step]
    return state


@njit(fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _pull(state: CPointer, sums: CPointer, job: Record, low: int, zero: float) -> int:
    """The sums from row ``low`` up to the first row that reads one of them, which is returned."""
    _, sources, _, starts, _, _ = sections(job)
    weight, bias, has_bias = pointer(job.weight, zero), pointer(job.bias, zero), job.bias != 0
    known, rows = job.inputs + low, job.rows
    for row in range(low, rows):
        edge, end = np.int64(starts[row]), np.int64(starts[row + 1])
        if edge < end and sources[end - 1] >= known:
            return row
        a, b, c, d = bias[row] if has_bias else zero, zero, zero, zero
        while edge + 3 < end:
            a += state[sources[edge]] * weight[edge]
            b += state[sources[edge + 1]] * weight[edge + 1]
            c += state[sources[edge + 2]] * weight[edge + 2]
            d += state[sources[edge + 3]] * weight[edge + 3]
            edge += 4
        while edge < end:
            a += state[sources[edge]] * weight[edge]
            edge += 1
        sums[row] = (a + b) + (c + d)
    return rows


@compiled
def forward(job: Record, _: int, zero: float) -> None:
    inputs, rows, code = job.inputs, job.rows, job.activation
    state, gate, saved = _read_sample(job, zero), pointer(job.gate, zero), pointer(job.saved, zero)
    values, sums = advance(state, inputs), advance(state, inputs + rows + LANES)
    done = 0
    while done < rows:
        ready = _pull(state, sums, job, done, zero)
        for row in range(done, ready if job.sends else done, LANES):
            total = load(advance(sums, row), 0)
            value = activate(code, job.slope, total)
            store(advance(values, row), 0, value)
            if job.saved:
                store(advance(saved, row), 0, total if code >= SILU else value)
        for row in range(done, ready if job.gate else done):
            factor = gate[row * job.gate_step]
            values[row] = values[row] * factor if factor != 0 else zero
        done = ready
    output_rows, outputs = pointer(job.output_rows, np.uint32(0)), pointer(job.outputs, zero)
    for column in range(job.n_outputs):
        outputs[column] = sums[output_rows[column]]
    reported_units, reported = (
        pointer(job.reported_units, np.uint32(0)),
        pointer(job.reported, zero),
    )
    for column in range(job.n_reported):
        reported[column] = state[reported_units[column]]


@inlined
def _add_given(given: int, step: int, units: int, count: int, found: CPointer, zero: float) -> None:
    for column in range(count if given else 0):
        found[pointer(units, np.uint32(0))[column]] += pointer(given, zero)[column * step]


@compiled
def backward(job: Record, _: int, zero: float) -> None:
    """``outputs`` and ``reported`` now hold gradients."""
    inputs, rows, code, wants_x = job.inputs, job.rows, job.activation, job.x_gradient != 0
    length, sources, _, starts, inner_starts, _ = sections(job)
    state, weight = _read_sample(job, zero), pointer(job.weight, zero)
    saved, gate = pointer(job.saved, zero), pointer(job.gate, zero)
    gradient = advance(state, inputs + rows)
    sums = advance(gradient, inputs + rows)
    for unit in range(inputs + 2 * rows):
        gradient[unit] = zero
    _add_given(job.outputs, job.outputs_step, job.output_rows, job.n_outputs, sums, zero)
    _add_given(job.reported, job.reported_step, job.reported_units, job.n_reported, gradient, zero)
    pushed = starts if wants_x else inner_starts
    for row in range(rows - 1, -1, -1):
        if job.saved:
            value, recalled = recall(code, splat(saved[row]))
            after = splat(gradient[inputs + row])
            if job.gate_gradient:
                pointer(job.gate_gradient, zero)[row] = first_lane(after * value)
            if job.gate:
                factor = splat(gate[row * job.gate_step])
                value, after = gated(value, factor), gated(after, factor)
            state[inputs + row] = first_lane(value)
            sums[row] += first_lane(backpropagate(code, job.slope, recalled, after))
        total = sums[row]
        for edge in range(np.int64(pushed[row]), np.int64(starts[row + 1])):
            gradient[sources[edge]] += weight[edge] * total
    for unit in range(inputs if wants_x else 0):
        pointer(job.x_gradient, zero)[unit] = gradient[unit]
    if job.gradients:
        found = pointer(job.gradients, zero)
        for row in range(rows):
            found[job.edges + row] = total = sums[row]
            for edge in range(np.int64(starts[row]), np.int64(starts[row + 1])):
                found[edge] = state[sources[edge]] * total
        for entry in range(job.edges + rows, length):
            found[entry] = zero
