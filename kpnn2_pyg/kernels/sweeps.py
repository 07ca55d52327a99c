"""The CPU kernels: one sweep over the rows of a `Walk` for every 16 samples.

The *state* holds the inputs, then the rows, then one constant unit, the source of all biases.
"""

from typing import Any

import numpy as np
from numba import njit

from kpnn2_pyg.kernels.activations import activate, backpropagate
from kpnn2_pyg.kernels.lanes import (
    LANES,
    advance,
    copysign,
    dots,
    fma,
    if_at_most,
    load,
    pointer,
    prefetch,
    splat,
    store,
)
from kpnn2_pyg.kernels.tiles import (
    add_to_units,
    fill_tile,
    read_tile,
    rows_from,
    tiles_of,
    write_tile,
)

# Tensors are passed as addresses, 0 if absent. Those that are read come with two strides.
_FIELDS = """
    table emit taps inputs rows edges n_emit n_taps activation
    weight bias saved batch parts scratch scratch_size
    x x_stride x_step  gate gate_stride gate_step
    emitted emitted_stride emitted_step  tapped tapped_stride tapped_step
    x_gradient gate_gradient gradients
"""
JOB = np.dtype([("slope", "f8"), *((name, "i8") for name in _FIELDS.split())])

# A state of this many units outgrows the cache, so sources are fetched this many edges ahead.
_UNCACHED, _AHEAD = 2**16, 48


def scratch_units(inputs: int, rows: int, n_emit: int, n_taps: int) -> int:
    """The vectors that one thread works in."""
    return 2 * (inputs + rows + 1) + 2 * rows + max(n_emit, n_taps)


@njit(forceinline=True)
def _scratch(job: Any, part: int, zero: Any) -> Any:
    units = (job.inputs + job.rows + 1) * LANES
    state = advance(pointer(job.scratch, zero), part * job.scratch_size)
    sums = advance(state, units)
    gates = advance(sums, job.rows * LANES)
    gradient = advance(gates, job.rows * LANES)
    return state, sums, gates, gradient, advance(gradient, units)


@njit(forceinline=True)
def sections(job: Any) -> Any:
    """The sections of `Walk.table`."""
    blocks = (job.edges + job.rows + LANES - 1) // LANES
    sources = pointer(job.table, np.uint32(0))
    targets = advance(sources, blocks * LANES)
    starts = advance(targets, blocks * LANES)
    inner_starts = advance(starts, job.rows + 1)
    return blocks, sources, targets, starts, inner_starts, advance(inner_starts, job.rows)


@njit(forceinline=True)
def _gated(value: Any, gate: Any) -> Any:
    """``value * gate``, but a closed gate gives 0 whatever the value."""
    return if_at_most(copysign(gate, 1.0), 0.0, 0.0, value * gate)


@njit(error_model="numpy")
def forward(job: Any, part: int, zero: Any) -> None:
    inputs, rows, code, slope = job.inputs, job.rows, job.activation, job.slope
    has_bias, has_gate, saves = job.bias != 0, job.gate != 0, job.saved != 0
    _, sources, _, starts, _, _ = sections(job)
    state, sums, gates, _, _ = _scratch(job, part, zero)
    weight, bias = pointer(job.weight, zero), pointer(job.bias, zero)
    fetches = inputs + rows >= _UNCACHED
    for tile in tiles_of(job, part):
        first = tile * LANES
        count = min(LANES, job.batch - first)
        saved = rows_from(job.saved, first, rows, zero)
        x = rows_from(job.x, first, job.x_stride, zero)
        read_tile(x, job.x_stride, job.x_step, count, inputs, state)
        if has_gate:
            gate = rows_from(job.gate, first, job.gate_stride, zero)
            read_tile(gate, job.gate_stride, job.gate_step, count, rows, gates)
        for row in range(rows):
            # Two running sums, so that consecutive edges do not wait for each other.
            even, odd = splat(bias[row] if has_bias else zero), splat(zero)
            edge, end = np.int64(starts[row]), np.int64(starts[row + 1])
            while edge + 1 < end:
                if fetches:
                    prefetch(state, sources[edge + _AHEAD])
                    prefetch(state, sources[edge + _AHEAD + 1])
                even = fma(load(state, sources[edge]), weight[edge], even)
                odd = fma(load(state, sources[edge + 1]), weight[edge + 1], odd)
                edge += 2
            if edge < end:
                even = fma(load(state, sources[edge]), weight[edge], even)
            total = even + odd
            store(sums, row, total)
            value = activate(code, slope, total)
            if saves:
                store(saved, row, value)
            store(state, inputs + row, _gated(value, load(gates, row)) if has_gate else value)
        emitted = rows_from(job.emitted, first, job.n_emit, zero)
        write_tile(sums, pointer(job.emit, np.uint32(0)), job.n_emit, emitted, count)
        tapped = rows_from(job.tapped, first, job.n_taps, zero)
        write_tile(state, pointer(job.taps, np.uint32(0)), job.n_taps, tapped, count)


@njit(forceinline=True)
def _push(gradient: Any, sources: Any, weight: Any, value: Any, start: int, end: int) -> None:
    for edge in range(np.int64(start), np.int64(end)):
        store(gradient, sources[edge], fma(value, weight[edge], load(gradient, sources[edge])))


@njit(error_model="numpy")
def backward(job: Any, part: int, zero: Any) -> None:
    """``emitted`` and ``tapped`` now hold gradients. Each part sums its own ``gradients``."""
    inputs, rows, code, slope = job.inputs, job.rows, job.activation, job.slope
    has_gate, saves, wants_x = job.gate != 0, job.saved != 0, job.x_gradient != 0
    blocks, sources, targets, starts, inner_starts, counting = sections(job)
    state, sums, gates, gradient, incoming = _scratch(job, part, zero)
    weight = pointer(job.weight, zero)
    gradients = rows_from(job.gradients, part, blocks * LANES, zero)
    tiles = tiles_of(job, part)
    if job.gradients and len(tiles) == 0:
        fill_tile(gradients, blocks, splat(zero))
    store(state, inputs + rows, splat(zero) + 1.0)
    skipped = 0 if wants_x else inputs
    pushed = starts if wants_x else inner_starts
    for tile in tiles:
        first = tile * LANES
        count = min(LANES, job.batch - first)
        saved = rows_from(job.saved, first, rows, zero)
        fill_tile(advance(gradient, skipped * LANES), inputs + rows - skipped, splat(zero))
        fill_tile(sums, rows, splat(zero))
        if job.emitted:
            given = rows_from(job.emitted, first, job.emitted_stride, zero)
            read_tile(given, job.emitted_stride, job.emitted_step, count, job.n_emit, incoming)
            add_to_units(incoming, job.n_emit, sums, pointer(job.emit, np.uint32(0)))
        if job.tapped:
            given = rows_from(job.tapped, first, job.tapped_stride, zero)
            read_tile(given, job.tapped_stride, job.tapped_step, count, job.n_taps, incoming)
            add_to_units(incoming, job.n_taps, gradient, pointer(job.taps, np.uint32(0)))
        if has_gate:
            gate = rows_from(job.gate, first, job.gate_stride, zero)
            read_tile(gate, job.gate_stride, job.gate_step, count, rows, gates)

        for row in range(rows - 1, -1, -1):
            total = load(sums, row)
            if saves:
                value, after = load(saved, row), load(gradient, inputs + row)
                sent = value
                if has_gate:
                    gate_value = load(gates, row)
                    store(gates, row, after * value)
                    sent, after = _gated(value, gate_value), _gated(after, gate_value)
                store(state, inputs + row, sent)
                # A value that nothing used passes no gradient, even if it is NaN.
                passed = backpropagate(code, slope, value, after)
                total = total + if_at_most(copysign(after, 1.0), 0.0, 0.0, passed)
                store(sums, row, total)
            _push(gradient, sources, weight, total, pushed[row], starts[row + 1])

        if wants_x:
            write_tile(
                gradient, counting, inputs, rows_from(job.x_gradient, first, inputs, zero), count
            )
        if job.gate_gradient:
            write_tile(
                gates, counting, rows, rows_from(job.gate_gradient, first, rows, zero), count
            )
        if job.gradients:
            x = rows_from(job.x, first, job.x_stride, zero)
            read_tile(x, job.x_stride, job.x_step, count, inputs, state)
            fresh = tile == tiles.start
            for block in range(blocks):
                edge = block * LANES
                if inputs + rows >= _UNCACHED:
                    for ahead in range(edge + _AHEAD, edge + _AHEAD + LANES):
                        prefetch(state, sources[ahead])
                found = dots(state, advance(sources, edge), sums, advance(targets, edge))
                store(gradients, block, found if fresh else load(gradients, block) + found)
