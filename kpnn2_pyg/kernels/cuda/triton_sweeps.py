"""The Triton kernels. Their matrices are ``[units, stride]``: samples side by side, then padding.

A program writes only its own elements and reads none that its launch writes elsewhere, so there
are no atomics or barriers. Offsets into matrices are 64-bit. Nothing that varies with the batch,
the level or the prior is specialised on; ``stride`` is always a multiple of ``SAMPLES``.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kpnn2_pyg.kernels.cuda.triton_activations import SILU, activate, backpropagate, gated, recall

_LISTS = ["weight", "first", "count"]


@triton.jit
def _place(first: tensor, count: tensor, SAMPLES: constexpr) -> tuple[tensor, tensor]:
    """This program's list and samples. Neighbours share samples, which keeps those in cache."""
    program = tl.program_id(0)
    samples = (program // count).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    return (first + program % count).to(tl.int64), samples


@triton.jit
def _list_sum(
    spans: tensor, reads: tensor, weight: tensor, values: tensor, pieces: tensor, stride: tensor,
    number: tensor, samples: tensor, EDGES: constexpr, SAMPLES: constexpr,
) -> tensor:  # fmt: skip
    """One list's weighted ``values``, plus its pieces."""
    span = spans + number * 4
    total = tl.zeros((EDGES, SAMPLES), tl.float32)
    start, stop = tl.load(span), tl.load(span + 1)
    while start < stop:
        edges = start + tl.arange(0, EDGES)
        live = edges < stop
        units = tl.load(reads + edges, live, 0).to(tl.int64)
        block = tl.load(values + units[:, None] * stride + samples[None, :], live[:, None], 0.0)
        total += block * tl.load(weight + edges, live, 0.0)[:, None]
        start += EDGES
    start, stop = tl.load(span + 2), tl.load(span + 3)
    while start < stop:
        rows = (start + tl.arange(0, EDGES)).to(tl.int64)[:, None]
        total += tl.load(pieces + rows * stride + samples[None, :], rows < stop, 0.0)
        start += EDGES
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=[*_LISTS, "skipped"])
def sum_lists(
    spans: tensor, reads: tensor, weight: tensor, values: tensor, pieces: tensor, stride: tensor,
    first: tensor, count: tensor, out: tensor, skipped: tensor,
    EDGES: constexpr, SAMPLES: constexpr,
) -> None:  # fmt: skip
    """Plain sums, for pieces and for the inputs' gradient. ``out`` starts at list ``skipped``."""
    number, samples = _place(first, count, SAMPLES)
    total = _list_sum(spans, reads, weight, values, pieces, stride, number, samples, EDGES, SAMPLES)
    tl.store(out + (number - skipped) * stride + samples, total)


@triton.jit(do_not_specialize=[*_LISTS, "bias"])
def forward_rows(
    spans: tensor, reads: tensor, weight: tensor, values: tensor, pieces: tensor, stride: tensor,
    first: tensor, count: tensor, bias: tensor, sums: tensor, sent: tensor, gate: tensor,
    slope: tensor, ACTIVATION: constexpr, EDGES: constexpr, SAMPLES: constexpr,
) -> None:  # fmt: skip
    """Each row's sum and, if ``sent`` (the rows' part of ``values``) is given, its value."""
    row, samples = _place(first, count, SAMPLES)
    total = _list_sum(spans, reads, weight, values, pieces, stride, row, samples, EDGES, SAMPLES)
    if bias is not None:
        total += tl.load(bias + row)
    here = row * stride + samples
    tl.store(sums + here, total)
    if sent is not None:
        value = activate(ACTIVATION, slope, total)
        if gate is not None:
            value = gated(value, tl.load(gate + here))
        tl.store(sent + here, value)


@triton.jit(do_not_specialize=[*_LISTS, "inputs"])
def backward_rows(
    spans: tensor, reads: tensor, weight: tensor, values: tensor, pieces: tensor, stride: tensor,
    first: tensor, count: tensor, inputs: tensor, sums: tensor, reported: tensor,
    for_gate: tensor, gate: tensor, slope: tensor,
    ACTIVATION: constexpr, EDGES: constexpr, SAMPLES: constexpr,
) -> None:  # fmt: skip
    """Add to the gradient of each row's sum, in ``values``, from those of the rows that read it."""
    unit, samples = _place(first, count, SAMPLES)
    after = _list_sum(spans, reads, weight, values, pieces, stride, unit, samples, EDGES, SAMPLES)
    if reported is not None:
        after += tl.load(reported + unit * stride + samples)
    row = unit - inputs
    here = row * stride + samples
    kept = tl.load(sums + here)
    if ACTIVATION < SILU:
        kept = activate(ACTIVATION, slope, kept)
    value, recalled = recall(ACTIVATION, kept)
    if for_gate is not None:
        tl.store(for_gate + here, after * value)
    if gate is not None:
        after = gated(after, tl.load(gate + here))
    passed = backpropagate(ACTIVATION, slope, recalled, after)
    tl.store(values + here, tl.load(values + here) + passed)


@triton.jit(do_not_specialize=["count", "units", "batch"])
def edge_dots(
    sources: tensor, targets: tensor, state: tensor, gradient: tensor, stride: tensor, out: tensor,
    count: tensor, units: tensor, batch: tensor,
    SHARE: constexpr, EDGES: constexpr, SAMPLES: constexpr,
) -> None:  # fmt: skip
    """Per edge, its source's value times its target's gradient, summed over ``SHARE`` samples.

    ``out`` has a row for each share. Neighbours take the same samples, which keeps those in cache.
    """
    program, across = tl.program_id(0), tl.cdiv(count, EDGES)
    edges, share = program % across * EDGES + tl.arange(0, EDGES), (program // across).to(tl.int64)
    live = edges < count
    source = tl.load(sources + edges, live, 0).to(tl.int64)[:, None]
    target = tl.load(targets + edges, live, 0).to(tl.int64)[:, None]
    total = tl.zeros((EDGES, SAMPLES), tl.float32)
    block = share * (SHARE // SAMPLES)
    while block * SAMPLES < tl.minimum((share + 1) * SHARE, batch):
        samples = (block * SAMPLES + tl.arange(0, SAMPLES))[None, :]
        value = tl.load(state + source * stride + samples, source < units, 1.0)
        product = value * tl.load(gradient + target * stride + samples)
        total += tl.where(samples < batch, product, 0.0)
        block += 1
    tl.store(out + share * count + edges, tl.sum(total, 1), live)


@triton.jit(do_not_specialize=["matrix", "matrix_stride", "batch", "width", "units"])
def transpose(
    matrix: tensor, matrix_stride: tensor, batch: tensor, width: tensor,
    state: tensor, stride: tensor, units: tensor, INWARD: constexpr, SIDE: constexpr,
) -> None:  # fmt: skip
    """Between ``matrix`` ``[batch, width]`` and the listed units of ``state``, or its first."""
    program, across = tl.program_id(0), tl.cdiv(width, SIDE)
    sample = ((program // across).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    column = ((program % across).to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    unit = column
    if units is not None:
        unit = tl.load(units + column, column < width, 0).to(tl.int64)
    outer, inner = matrix + sample * matrix_stride + column, state + unit * stride + sample
    live = (sample < batch) & (column < width)
    if INWARD:
        tl.store(inner, tl.load(outer, live, 0.0), column < width)
    else:
        tl.store(outer, tl.load(inner, column < width), live)
