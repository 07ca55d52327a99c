"""The Triton kernel for a fixed point: one program iterates one sample until it settles."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kpnn2_pyg.kernels.cuda.triton_activations import activate


@triton.jit
def _run_on(row: tensor, total: tensor, next_row: tensor, term: tensor) -> tuple[tensor, tensor]:
    """A running sum that starts anew with each row."""
    return next_row, tl.where(row == next_row, total + term, term)


@triton.jit
def _sum_rows(
    sources: tensor, targets: tensor, weight: tensor, edges: tensor, state: tensor, sums: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Blocks of edges cross the rows' bounds, so hubs cost no more than other rows."""
    place = tl.arange(0, BLOCK)
    start, carried = 0, 0.0
    while start < edges:
        edge = start + place
        live = edge < edges
        row = tl.load(targets + edge, live, -1)
        read = tl.load(state + tl.load(sources + edge, live, 0), live, 0.0)
        _, total = tl.associative_scan((row, read * tl.load(weight + edge, live, 0.0)), 0, _run_on)
        total += tl.where(row == tl.load(targets + start - 1, start > 0, -1), carried, 0.0)
        is_last = row != tl.load(targets + edge + 1, edge + 1 < edges, -1)
        tl.store(sums + row, total, live & is_last)
        carried = tl.sum(tl.where(place == BLOCK - 1, total, 0.0))
        start += BLOCK


_VARYING = "targets weight bias offset scale scale_stride rows edges sweeps"


@triton.jit(do_not_specialize=_VARYING.split())
def settle(
    sources: tensor, targets: tensor, weight: tensor, bias: tensor, offset: tensor, scale: tensor,
    scale_stride: tensor, values: tensor, scratch: tensor, outcomes: tensor, rows: tensor,
    edges: tensor, sweeps: tensor, tol: tensor, slope: tensor,
    ACTIVATION: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """``values`` and ``scratch`` start as zeros. ``outcomes`` gets the sweeps and the residual."""
    sample = tl.program_id(0).to(tl.int64)
    offset += sample * rows
    values += sample * rows
    scale += sample * scale_stride
    state = scratch + 2 * sample * rows
    sums = state + rows
    taken, residual = -1, 0.0
    # The round before the first sweep only sends the zeros on.
    while (taken < sweeps) & ((taken < 2) | (residual > tol)):
        if taken >= 0:
            _sum_rows(sources, targets, weight, edges, state, sums, BLOCK)
        tl.debug_barrier()
        zeros = tl.zeros((BLOCK,), tl.float32)
        change, size, unless_finite = zeros, zeros, zeros
        start = 0
        while start < rows:
            row = start + tl.arange(0, BLOCK)
            live = row < rows
            total = tl.load(sums + row, live, 0.0) + tl.load(bias + row, live, 0.0)
            value = tl.where(live & (taken >= 0), activate(ACTIVATION, slope, total), 0.0)
            change = tl.maximum(change, tl.abs(value - tl.load(values + row, live, 0.0)))
            size = tl.maximum(size, tl.abs(value))
            unless_finite += total * 0.0
            sent = tl.load(offset + row, live, 0.0) + tl.load(scale + row, live, 0.0) * value
            tl.debug_barrier()
            tl.store(values + row, value, live)
            tl.store(state + row, sent, live)
            start += BLOCK
        tl.debug_barrier()
        largest = tl.max(change)
        residual = tl.where(largest == 0.0, 0.0, largest / tl.max(size)) + tl.sum(unless_finite)
        taken += 1
    tl.store(outcomes + 2 * sample, taken * 1.0)
    tl.store(outcomes + 2 * sample + 1, residual)
