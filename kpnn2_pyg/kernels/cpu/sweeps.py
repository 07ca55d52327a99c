"""The CPU kernels: one sweep over the rows of a `Plan` for every 16 samples.

The *state* holds the inputs, then the rows, then one constant unit, the source of all biases.

With ``job.sums``, a buffer of tiles, the edges between rows are left to another kernel. Forward
fills it with the biases and weighted inputs. Backward finds the gradient of every sum in it, and
what the rows sent in ``job.saved``.
"""

import numpy as np
from numba.core.types import CPointer, Record

from kpnn2_pyg.kernels.activations import SILU, activate, backpropagate, gated, recall
from kpnn2_pyg.kernels.cpu.blocks import block_sections
from kpnn2_pyg.kernels.cpu.launch import record
from kpnn2_pyg.kernels.thresholds import PREFETCH_FROM_UNITS
from kpnn2_pyg.kernels.vectors.lanes import (
    LANES,
    Lanes,
    advance,
    compiled,
    fma,
    inlined,
    keep,
    load,
    pointer,
    prefetch,
    splat,
    store,
)
from kpnn2_pyg.kernels.vectors.shuffles import dots, dots_with
from kpnn2_pyg.kernels.vectors.tiles import (
    add_to_units,
    fill_tile,
    read_tile,
    rows_from,
    tiles_of,
    write_tile,
)

# Tensors are passed as addresses, 0 if absent. Those that are read come with two strides.
_FIELDS = """
    table output_rows reported_units inputs rows edges n_outputs n_reported activation sends
    weight bias saved sums batch parts scratch scratch_size
    blocks n_blocks width length blocked_weight
    x x_stride x_step  gate gate_stride gate_step
    outputs outputs_stride outputs_step  reported reported_stride reported_step
    x_gradient gate_gradient gradients
"""
JOB, pack_job = record(_FIELDS, reals="slope")

# How many edges ahead the sources of a large state are fetched.
_AHEAD = 48


def scratch_units(inputs: int, rows: int, n_outputs: int, n_reported: int) -> int:
    """The vectors that one thread works in."""
    return 2 * (inputs + rows + 1) + 2 * rows + max(n_outputs, n_reported)


@inlined
def _scratch(job: Record, part: int, zero: float) -> tuple[CPointer, ...]:
    units = (job.inputs + job.rows + 1) * LANES
    state = advance(pointer(job.scratch, zero), part * job.scratch_size)
    sums = advance(state, units)
    gates = advance(sums, job.rows * LANES)
    gradient = advance(gates, job.rows * LANES)
    return state, sums, gates, gradient, advance(gradient, units)


@inlined
def sections(job: Record) -> tuple[int, CPointer, CPointer, CPointer, CPointer, CPointer]:
    """The sections of `Plan.table`."""
    length = (job.edges + job.rows + LANES - 1) // LANES * LANES
    sources = pointer(job.table, np.uint32(0))
    targets = advance(sources, length)
    starts = advance(targets, length)
    inner_starts = advance(starts, job.rows + 1)
    return length, sources, targets, starts, inner_starts, advance(inner_starts, job.rows)


@compiled
def pull(
    state: CPointer,
    sums: CPointer,
    edges: tuple[CPointer, ...],
    low: int,
    high: int,
    known: int,
    fetches: bool,
) -> int:
    """Add weighted sources to rows' sums, up to the first row that reads more than ``known`` units.

    ``edges`` has the sources, the weights, and each row's first and end edge.
    """
    sources, weight, begins, ends = edges
    for row in range(low, high):
        edge, end = np.int64(begins[row]), np.int64(ends[row])
        if edge == end:
            continue
        if sources[end - 1] >= known:
            return row
        # Two running sums, so that consecutive edges do not wait for each other.
        even = load(sums, row)
        odd = keep(even, 0)
        while edge + 1 < end:
            if fetches:
                prefetch(state, sources[edge + _AHEAD])
                prefetch(state, sources[edge + _AHEAD + 1])
            even = fma(load(state, sources[edge]), weight[edge], even)
            odd = fma(load(state, sources[edge + 1]), weight[edge + 1], odd)
            edge += 2
        if edge < end:
            even = fma(load(state, sources[edge]), weight[edge], even)
        store(sums, row, even + odd)
    return high


@inlined
def push(
    gradient: CPointer, sources: CPointer, weight: CPointer, value: Lanes, start: int, end: int
) -> None:
    for edge in range(np.int64(start), np.int64(end)):
        store(gradient, sources[edge], fma(value, weight[edge], load(gradient, sources[edge])))


@compiled
def _read_inputs(
    job: Record, first: int, count: int, block: int, state: CPointer, zero: float
) -> None:
    """Put a block of inputs at the start of the state. Without blocks, there is one of all."""
    column = block * job.width
    x = advance(rows_from(job.x, first, job.x_stride, zero), column * job.x_step)
    read_tile(x, job.x_stride, job.x_step, count, min(job.width, job.inputs - column), state)


@inlined
def _push_inputs(
    job: Record, first: int, count: int, state: CPointer, sums: CPointer, zero: float
) -> tuple[CPointer, ...]:
    """Add the inputs to the sums, block by block. Returns the edges that are left, for `pull`."""
    sources, targets, bounds, begins = block_sections(job)
    weight = pointer(job.blocked_weight, zero)
    for block in range(job.n_blocks):
        _read_inputs(job, first, count, block, state, zero)
        for edge in range(np.int64(bounds[2 * block]), np.int64(bounds[2 * block + 1])):
            row = targets[edge]
            store(sums, row, fma(load(state, sources[edge]), weight[edge], load(sums, row)))
    return sources, weight, begins, begins if job.sums else advance(begins, 1)


@compiled
def forward(job: Record, part: int, zero: float) -> None:
    inputs, rows, code, slope = job.inputs, job.rows, job.activation, job.slope
    has_bias, has_gate, saves = job.bias != 0, job.gate != 0, job.saved != 0
    _, sources, _, starts, inner_starts, _ = sections(job)
    state, sums, gates, _, _ = _scratch(job, part, zero)
    weight, bias = pointer(job.weight, zero), pointer(job.bias, zero)
    edges = sources, weight, starts, inner_starts if job.sums else advance(starts, 1)
    for tile in tiles_of(job, part):
        first = tile * LANES
        count = min(LANES, job.batch - first)
        saved = rows_from(job.saved, first, rows, zero)
        if job.sums:
            sums = rows_from(job.sums, first, rows, zero)
        if not job.blocks:
            _read_inputs(job, first, count, np.int64(0), state, zero)
        for row in range(rows):
            store(sums, row, splat(bias[row] if has_bias else zero))
        if job.blocks:
            edges = _push_inputs(job, first, count, state, sums, zero)
        if has_gate:
            gate = rows_from(job.gate, first, job.gate_stride, zero)
            read_tile(gate, job.gate_stride, job.gate_step, count, rows, gates)
        done = np.int64(0)
        while done < rows:
            ready = pull(
                state, sums, edges, done, rows, inputs + done, inputs + rows >= PREFETCH_FROM_UNITS
            )
            for row in range(done, ready if job.sends else done):
                value = activate(code, slope, load(sums, row))
                if saves:
                    store(saved, row, load(sums, row) if code >= SILU else value)
                store(state, inputs + row, gated(value, load(gates, row)) if has_gate else value)
            done = ready
        outputs = rows_from(job.outputs, first, job.n_outputs, zero)
        write_tile(sums, pointer(job.output_rows, np.uint32(0)), job.n_outputs, outputs, count)
        reported = rows_from(job.reported, first, job.n_reported, zero)
        write_tile(
            state, pointer(job.reported_units, np.uint32(0)), job.n_reported, reported, count
        )


@compiled
def backward(job: Record, part: int, zero: float) -> None:
    """``outputs`` and ``reported`` now hold gradients. Each part sums its own ``gradients``."""
    inputs, rows, code, slope = job.inputs, job.rows, job.activation, job.slope
    has_gate, saves, wants_x = job.gate != 0, job.saved != 0, job.x_gradient != 0
    _, sources, _, starts, inner_starts, counting = sections(job)
    state, sums, gates, gradient, incoming = _scratch(job, part, zero)
    weight = pointer(job.weight, zero)
    gradients = rows_from(job.gradients, part, job.length, zero)
    tiles = tiles_of(job, part)
    if job.gradients and len(tiles) == 0:
        fill_tile(gradients, job.length // LANES, splat(zero))
    store(state, inputs + rows, splat(zero) + 1.0)
    fetches, activates = inputs + rows >= PREFETCH_FROM_UNITS, saves and not job.sums
    skipped = 0 if wants_x else inputs
    pushed = starts if wants_x else inner_starts
    ends = inner_starts if job.sums else advance(starts, 1)
    # The tiles that the forward pass took last are the likeliest to be in cache.
    for tile in range(tiles.stop - 1, tiles.start - 1, -1):
        first = tile * LANES
        count = min(LANES, job.batch - first)
        saved = rows_from(job.saved, first, rows, zero)
        fill_tile(advance(gradient, skipped * LANES), inputs - skipped, splat(zero))
        if job.sums:
            sums = rows_from(job.sums, first, rows, zero)
        else:
            fill_tile(advance(gradient, inputs * LANES), rows, splat(zero))
            fill_tile(sums, rows, splat(zero))
        if job.outputs:
            given = rows_from(job.outputs, first, job.outputs_stride, zero)
            read_tile(given, job.outputs_stride, job.outputs_step, count, job.n_outputs, incoming)
            add_to_units(incoming, job.n_outputs, sums, pointer(job.output_rows, np.uint32(0)))
        if job.reported:
            given = rows_from(job.reported, first, job.reported_stride, zero)
            read_tile(
                given, job.reported_stride, job.reported_step, count, job.n_reported, incoming
            )
            add_to_units(
                incoming, job.n_reported, gradient, pointer(job.reported_units, np.uint32(0))
            )
        if has_gate:
            gate = rows_from(job.gate, first, job.gate_stride, zero)
            read_tile(gate, job.gate_stride, job.gate_step, count, rows, gates)

        # In a pass of their own, these come from memory faster than row by row.
        for row in range(rows if saves else 0):
            store(state, inputs + row, load(saved, row))
        for row in range(rows - 1 if wants_x or not job.sums else -1, -1, -1):
            if fetches and row >= _AHEAD:
                prefetch(advance(sources, pushed[row - _AHEAD]), 0)
                prefetch(advance(weight, pushed[row - _AHEAD]), 0)
                prefetch(gradient, sources[pushed[row - _AHEAD // 4]])
            total = load(sums, row)
            if activates:
                value, recalled = recall(code, load(state, inputs + row))
                after = load(gradient, inputs + row)
                if has_gate:
                    gate_value = load(gates, row)
                    store(gates, row, after * value)
                    value, after = gated(value, gate_value), gated(after, gate_value)
                store(state, inputs + row, value)
                total = total + backpropagate(code, slope, recalled, after)
                store(sums, row, total)
            push(gradient, sources, weight, total, pushed[row], ends[row])

        if wants_x:
            write_tile(
                gradient, counting, inputs, rows_from(job.x_gradient, first, inputs, zero), count
            )
        if job.gate_gradient:
            write_tile(
                gates, counting, rows, rows_from(job.gate_gradient, first, rows, zero), count
            )
        if job.gradients:
            _add_gradients(job, first, count, state, sums, gradients, tile == tiles.stop - 1, zero)


@compiled
def _add_gradients(
    job: Record,
    first: int,
    count: int,
    state: CPointer,
    sums: CPointer,
    found: CPointer,
    fresh: bool,
    zero: float,
) -> None:
    """Of all weights and biases, in the order of the blocks if there are any."""
    _, sources, targets, _, _, bounds = sections(job)
    if job.blocks:
        sources, targets, bounds, _ = block_sections(job)
    for block in range(job.n_blocks + 1):
        start, end = np.int64(0), job.length
        if job.blocks:
            start, end = np.int64(bounds[2 * block]), np.int64(bounds[2 * block + 1])
        # Targets start over with the biases, and in the padding.
        ascending = end if block < job.n_blocks else 0 if job.blocks else job.edges
        fetches = block == job.n_blocks and job.inputs + job.rows >= PREFETCH_FROM_UNITS
        if block * job.width < job.inputs:
            _read_inputs(job, first, count, block, state, zero)
        for edge in range(start, end, LANES):
            left, right = advance(sources, edge), advance(targets, edge)
            if fetches:
                for ahead in range(_AHEAD, _AHEAD + LANES):
                    prefetch(state, left[ahead])
            if right[0] == right[LANES - 1] and edge + LANES <= ascending:
                products = dots_with(state, left, advance(sums, np.int64(right[0]) * LANES))
            else:
                products = dots(state, left, sums, right)
            place = advance(found, edge)
            store(place, 0, products if fresh else load(place, 0) + products)
