"""A `Plan` on CPU, one layer at a time, for steps between the layers that no kernel has.

The first stage adds the inputs into the sums of all rows. Each later one takes a layer's values
and completes the sums of the next. They share a *carry*, two buffers of tiles. Going forward,
the first holds unfinished sums, which the values replace. Going backward, it holds the gradients
of values, which those of the sums replace, and the second collects the values again. From these
two the first stage gets the gradients of all weights.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.dispatcher import Dispatcher
from numba.core.types import CPointer, Record
from torch import Tensor

from kpnn2_pyg.kernels.autograd import differentiate, direct_apply, split_gradients
from kpnn2_pyg.kernels.cpu import backend as cpu
from kpnn2_pyg.kernels.cpu.launch import Kernels, record
from kpnn2_pyg.kernels.cpu.sweeps import pull, push, sections
from kpnn2_pyg.kernels.plan import Plan, index_tensor
from kpnn2_pyg.kernels.support import is_plain
from kpnn2_pyg.kernels.vectors.lanes import (
    LANES,
    advance,
    compiled,
    inlined,
    load,
    pointer,
    splat,
)
from kpnn2_pyg.kernels.vectors.tiles import fill_tile, read_tile, rows_from, tiles_of, write_tile

_FIELDS = """
    table inputs rows edges low middle high batch parts weight carry second fresh
    values values_stride values_step  given given_stride given_step  found
"""
_JOB, _pack_job = record(_FIELDS)


class Stage(NamedTuple):
    """From the values of rows ``low`` to ``middle``, the sums of rows ``middle`` to ``high``.

    ``plan`` outputs the first layer. ``work`` counts the rows and the edges from
    rows. ``is_read`` says whether any of the new rows has an edge to a later one.
    """

    plan: Plan
    number: int
    low: int
    middle: int
    high: int
    work: int
    is_read: bool


def make_stages(plan: Plan, widths: Sequence[int]) -> list[Stage]:
    """For layers of these widths, which hold the rows in order."""
    bounds = np.cumsum([0, 0, *widths]).tolist()
    sources, targets = plan.ends()[:, : plan.edges].numpy()
    is_inner = sources >= plan.inputs
    edges = np.diff(targets[is_inner].searchsorted(bounds[1:])).tolist()
    read = set(
        np.unique(np.searchsorted(bounds, sources[is_inner] - plan.inputs, "right")).tolist()
    )
    first = plan._replace(output_rows=index_tensor(np.arange(widths[0])))
    return [
        Stage(first, i, low, middle, high, edges[i] + high - low, i + 2 in read)
        for i, (low, middle, high) in enumerate(zip(bounds, bounds[1:], bounds[2:], strict=False))
    ]


def run_stage(
    stage: Stage,
    definition: Callable[..., Tensor],
    carry: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    layers: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """The carry and the sums. The caller checks the operands, and uses each carry once.

    ``layers`` are the values of the layer beneath, then of the others that the stage reads.
    Second derivatives are those of ``definition(stage.number, weight, bias, *layers)``.
    """
    if torch.is_grad_enabled():
        return _apply_stage(stage, definition, carry, weight, bias, *layers)
    return _advance(stage, carry, weight, bias, layers[0])


def _advance(
    stage: Stage, carry: Tensor | None, weight: Tensor, bias: Tensor | None, values: Tensor
) -> Any:
    if carry is None:
        carry = cpu.new_tiles(values, 2, stage.plan.rows)
        sums, _, _ = cpu.forward(stage.plan, values, weight, bias, None, False, carry.data_ptr())
        return carry, sums
    sums = values.new_empty(values.shape[0], stage.high - stage.middle)
    _launch(_forward, stage, weight, carry, False, values, None, sums)
    return carry if stage.high < stage.plan.rows else None, sums


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stage: Stage, definition: Any, carry: Tensor | None, *operands: Any
    ) -> Any:
        ctx.save_for_backward(*operands)
        ctx.stage, ctx.definition = stage, definition
        ctx.set_materialize_grads(False)
        return _advance(stage, carry, *operands[:3])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        stage, operands, needed = ctx.stage, ctx.saved_tensors, ctx.needs_input_grad[3:]
        carry, given = gradients
        found: list[Any] = [None] * len(operands)
        defined = None
        if given is not None and (torch.is_grad_enabled() or not is_plain(given)):
            defined = differentiate(
                lambda *views: [ctx.definition(stage.number, *views)], operands, needed, [given]
            )
            given = None
        if carry is not None or given is not None:
            carry, *found[:3] = _retreat(stage, carry, operands[0], operands[2], given, needed)
        if defined is not None:
            pairs = zip(found, defined, strict=True)
            found = [b if a is None else a if b is None else a + b for a, b in pairs]
        return None, None, carry, *found


_apply_stage = direct_apply(_Stage)


def _retreat(
    stage: Stage,
    carry: Tensor | None,
    weight: Tensor,
    values: Tensor,
    given: Any,
    needed: Sequence[bool],
) -> tuple[Any, ...]:
    """The gradients of the carry, weights, biases and values."""
    plan, fresh = stage.plan, carry is None
    if carry is None:
        carry = cpu.new_tiles(values, 2, plan.rows)
    if stage.number:
        found = values.new_empty(values.shape) if needed[2] else None
        _launch(_backward, stage, weight, carry, fresh, values, given, found)
        return carry, None, None, found
    if fresh:
        carry.zero_()
    wanted = needed[2], needed[0] or needed[1], False
    results = cpu.backward(
        plan, values, weight, None, carry[1], given, None, wanted, carry.data_ptr()
    )
    for_x, for_weight, for_bias, _ = split_gradients(plan, results, (needed[2], *needed[:2], False))
    return None, for_weight, for_bias, for_x


def _launch(
    kernel: Dispatcher,
    stage: Stage,
    weight: Tensor,
    carry: Tensor,
    fresh: bool,
    values: Tensor,
    given: Tensor | None,
    found: Tensor | None,
) -> None:
    plan, _, low, middle, high, work, _ = stage
    batch, first = values.shape[0], carry.data_ptr()
    parts = cpu.share_tiles(work + fresh * plan.rows, batch)
    job = _pack_job(
        plan.table.data_ptr(), plan.inputs, plan.rows, plan.edges, low, middle, high, batch, parts,
        weight.data_ptr(), first, first + carry.nbytes // 2, fresh,
        *cpu.matrix(values), *cpu.matrix(given), cpu.address(found),
    )  # fmt: skip
    KERNELS.run(kernel, values.dtype, parts, job)


@compiled
def pull_rows(
    job: Record, values: CPointer, sums: CPointer, low: int, high: int, zero: float
) -> None:
    """Add to the sums of some rows what earlier rows send them, within one tile."""
    _, sources, _, starts, inner_starts, _ = sections(job)
    edges = sources, pointer(job.weight, zero), inner_starts, advance(starts, 1)
    state = advance(values, -job.inputs * LANES)
    pull(state, sums, edges, low, high, job.inputs + low, np.bool_(False))


@compiled
def push_rows(
    job: Record, for_values: CPointer, for_sums: CPointer, low: int, high: int, zero: float
) -> None:
    """The gradient of `pull_rows`."""
    _, sources, _, starts, inner_starts, _ = sections(job)
    gradient, weight = advance(for_values, -job.inputs * LANES), pointer(job.weight, zero)
    for row in range(low, high):
        push(gradient, sources, weight, load(for_sums, row), inner_starts[row], starts[row + 1])


@inlined
def _read_values(job: Record, first: int, count: int, tile: CPointer, zero: float) -> None:
    values, width = rows_from(job.values, first, job.values_stride, zero), job.middle - job.low
    read_tile(
        values, job.values_stride, job.values_step, count, width, advance(tile, job.low * LANES)
    )


@compiled
def _forward(job: Record, part: int, zero: float) -> None:
    units, width = advance(sections(job)[5], job.middle), job.high - job.middle
    for tile in tiles_of(job, part):
        first = tile * LANES
        count = min(LANES, job.batch - first)
        carry = rows_from(job.carry, first, job.rows, zero)
        _read_values(job, first, count, carry, zero)
        pull_rows(job, carry, carry, job.middle, job.high, zero)
        write_tile(carry, units, width, rows_from(job.found, first, width, zero), count)


@compiled
def _backward(job: Record, part: int, zero: float) -> None:
    low, middle, high = job.low, job.middle, job.high
    for tile in tiles_of(job, part):
        first = tile * LANES
        count = min(LANES, job.batch - first)
        carry = rows_from(job.carry, first, job.rows, zero)
        second = rows_from(job.second, first, job.rows, zero)
        if job.fresh:
            fill_tile(carry, job.rows, splat(zero))
            fill_tile(second, job.rows, splat(zero))
        if job.given:
            given = rows_from(job.given, first, job.given_stride, zero)
            above = advance(carry, middle * LANES)
            read_tile(given, job.given_stride, job.given_step, count, high - middle, above)
            push_rows(job, carry, carry, middle, high, zero)
        if job.found:
            found = rows_from(job.found, first, middle - low, zero)
            write_tile(carry, advance(sections(job)[5], low), middle - low, found, count)
        fill_tile(advance(carry, low * LANES), middle - low, splat(zero))
        _read_values(job, first, count, second, zero)


KERNELS = Kernels(_JOB, _forward, _backward)
