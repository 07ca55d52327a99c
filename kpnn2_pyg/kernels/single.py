"""The forward kernel for one sample, where 15 of a tile's 16 lanes would idle.

It takes the job of `sweeps`. The state has one number per unit, and rows are activated 16 at a
time, for which the scratch memory has room to spare.
"""

from typing import Any

import numpy as np
from numba import njit

from kpnn2_pyg.kernels.activations import activate
from kpnn2_pyg.kernels.lanes import LANES, advance, compiled, load, pointer, store
from kpnn2_pyg.kernels.sweeps import sections


@njit(fastmath={"contract"})
def _pull(state: Any, sums: Any, job: Any, low: int, zero: Any) -> int:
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
def forward(job: Any, _: int, zero: Any) -> None:
    inputs, rows, step = job.inputs, job.rows, job.x_step
    state, x, gate = pointer(job.scratch, zero), pointer(job.x, zero), pointer(job.gate, zero)
    values, sums = advance(state, inputs), advance(state, inputs + rows + LANES)
    for unit in range(inputs):
        state[unit] = x[unit * step]
    done = 0
    while done < rows:
        ready = _pull(state, sums, job, done, zero)
        for row in range(done, ready if job.sends else done, LANES):
            value = activate(job.activation, job.slope, load(advance(sums, row), 0))
            store(advance(values, row), 0, value)
        for row in range(done, ready if job.gate else done):
            factor = gate[row * job.gate_step]
            values[row] = values[row] * factor if factor != 0 else zero
        done = ready
    emit, emitted = pointer(job.emit, np.uint32(0)), pointer(job.emitted, zero)
    for column in range(job.n_emit):
        emitted[column] = sums[emit[column]]
    taps, tapped = pointer(job.taps, np.uint32(0)), pointer(job.tapped, zero)
    for column in range(job.n_taps):
        tapped[column] = state[taps[column]]
