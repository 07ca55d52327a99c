"""Run a `Plan` forward and backward on CPU tensors."""

import math
from functools import reduce

import torch
from numba.core.dispatcher import Dispatcher
from torch import Tensor

from kpnn2_pyg.kernels import thresholds
from kpnn2_pyg.kernels.cpu import pool, single, sweeps
from kpnn2_pyg.kernels.cpu.blocks import Blocks, blocks_of
from kpnn2_pyg.kernels.cpu.launch import Kernels
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.vectors.lanes import LANES

SWEEPS = Kernels(sweeps.JOB, sweeps.forward, sweeps.backward)
_SINGLE = Kernels(sweeps.JOB, single.forward, single.backward)
_ABSENT = (0, 0, 0)


def forward(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    save: bool,
    sums: int = 0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The outputs, the reported values if any, and what `backward` needs if ``save``.

    ``sums`` is the address of a buffer of tiles, as `sweeps` explains.
    """
    outputs, reported, saved = allocate(plan, x, save)
    if saved is not None and saved.nbytes >= thresholds.HUGE_BYTES:
        saved = new_tensor(x, *saved.shape)
    results = (outputs.data_ptr(), 0, 0, address(reported), 0, 0, 0, 0, 0)
    parts = count_parts(plan, x.shape[0])
    blocks = None if (is_single := _is_single(plan, x, sums)) else blocks_of(plan, x.dtype, True)
    kernel = single.forward if is_single else sweeps.forward
    _launch(kernel, plan, blocks, x, weight, bias, gate, saved, sums, parts, results)
    return outputs, reported, saved


def allocate(plan: Plan, x: Tensor, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    batch, n_reported = x.shape[0], plan.reported_units.numel()
    padded = (batch + LANES - 1) // LANES * LANES
    return (
        x.new_empty(batch, plan.output_rows.numel()),
        x.new_empty(batch, n_reported) if n_reported else None,
        x.new_empty(padded, plan.rows) if save and (plan.deep or n_reported) else None,
    )


def backward(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    saved: Tensor | None,
    outputs: Tensor | None,
    reported: Tensor | None,
    wanted: tuple[bool, bool, bool],
    sums: int = 0,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """From gradients of the results, those ``wanted`` of x, weights and biases, and the gate."""
    batch = x.shape[0]
    parts = count_parts(plan, batch)
    for_x = new_tensor(x, batch, plan.inputs) if wanted[0] else None
    is_single = _is_single(plan, x, sums)
    kernel = single.backward if is_single else sweeps.backward
    blocks = blocks_of(plan, x.dtype, False) if wanted[1] and not is_single else None
    per_part = None
    if blocks is not None:
        per_part = pool.scratch(parts * blocks.length * x.element_size(), "parameters")
    elif wanted[1]:
        per_part = new_tensor(x, parts * plan.parameters)
    for_gate = x.new_empty(batch, plan.rows) if wanted[2] else None
    results = (
        *matrix(outputs),
        *matrix(reported),
        address(for_x),
        address(for_gate),
        address(per_part),
    )
    _launch(kernel, plan, blocks, x, weight, None, gate, saved, sums, parts, results)
    if for_gate is not None and saved is None:
        for_gate.zero_()
    if per_part is None:
        return for_x, None, for_gate
    if blocks is None:
        return for_x, reduce(torch.add, per_part.chunk(parts)) if parts > 1 else per_part, for_gate
    blocks.collect(per_part, for_parameters := new_tensor(x, plan.parameters), parts)
    return for_x, for_parameters, for_gate


def _is_single(plan: Plan, x: Tensor, sums: int) -> bool:
    is_large = plan.edges >= thresholds.SINGLE_FROM_EDGES
    return x.shape[0] == 1 and is_large and not sums and _SINGLE.work(x.dtype)


def count_parts(plan: Plan, batch: int) -> int:
    return share_tiles(plan.edges + plan.inputs + plan.rows, batch)


def share_tiles(work: int, batch: int) -> int:
    """Among how many threads, given the edges and units that each tile visits."""
    tiles = (batch + LANES - 1) // LANES
    is_worth_it = tiles * work >= thresholds.SERIAL_EDGE_VISITS
    return min(tiles, torch.get_num_threads()) if is_worth_it else 1


def new_tiles(x: Tensor, planes: int, rows: int) -> Tensor:
    """Uninitialised buffers, each with a tile of ``rows`` units for every 16 samples of ``x``."""
    return new_tensor(x, planes, (x.shape[0] + LANES - 1) // LANES * LANES, rows)


def new_tensor(x: Tensor, *shape: int) -> Tensor:
    """``x.new_empty(shape)``, with few page faults. It is no view, so a caller may change it."""
    size = math.prod(shape) * x.element_size()
    if size < thresholds.HUGE_BYTES:
        return x.new_empty(shape)
    return pool.huge_bytes(size).view(x.dtype).view(shape).detach()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def matrix(tensor: Tensor | None) -> tuple[int, ...]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), *tensor.stride())


def _launch(
    kernel: Dispatcher,
    plan: Plan,
    blocks: Blocks | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    saved: Tensor | None,
    sums: int,
    parts: int,
    results: tuple[int, ...],
) -> None:
    table, output_rows, reported_units, inputs, rows, edges, deep, activation, slope = plan
    n_outputs, n_reported, itemsize = output_rows.numel(), reported_units.numel(), x.element_size()
    size = sweeps.scratch_units(inputs, rows, n_outputs, n_reported) * LANES
    scratch = pool.scratch(parts * size * itemsize)
    weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    if blocks is None:
        blocked = 0, 0, inputs, plan.parameters, 0
    else:
        spread = blocks.spread(weight, parts).data_ptr() if kernel is sweeps.forward else 0
        blocked = blocks.table.data_ptr(), blocks.n_blocks, blocks.width, blocks.length, spread
    job = sweeps.pack_job(
        slope, table.data_ptr(), output_rows.data_ptr(), reported_units.data_ptr(),
        inputs, rows, edges, n_outputs, n_reported, activation,
        not sums and (deep or n_reported > 0), weight.data_ptr(), address(bias), address(saved),
        sums, x.shape[0], parts, scratch.data_ptr(), size, *blocked,
        *matrix(x), *matrix(gate), *results,
    )  # fmt: skip
    (SWEEPS if kernel in SWEEPS.functions else _SINGLE).run(kernel, x.dtype, parts, job)
