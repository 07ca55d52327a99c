"""Run a `Walk` forward and backward on CPU tensors."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kpnn2_pyg.kernels.cpu import pool, single, sweeps
from kpnn2_pyg.kernels.cpu.blocks import Blocks, backward_blocks, forward_blocks
from kpnn2_pyg.kernels.cpu.launch import Kernel
from kpnn2_pyg.kernels.plan import Walk
from kpnn2_pyg.kernels.vectors.lanes import LANES

# Below this many edge visits, waking a second thread costs more than it saves.
_SERIAL_WORK = 8192
# From this many bytes, faulting in fresh pages would cost as much as the kernel.
_HUGE = 2**22
# From this many edges, one sample has kernels of its own.
_SINGLE_FROM = 8192
_FORWARD = Kernel(sweeps.forward, sweeps.JOB)
_BACKWARD = Kernel(sweeps.backward, sweeps.JOB)
_SINGLE_FORWARD = Kernel(single.forward, sweeps.JOB)
_SINGLE_BACKWARD = Kernel(single.backward, sweeps.JOB)
_ABSENT = (0, 0, 0)


def forward(
    walk: Walk,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    save: bool,
    sums: int = 0,
) -> tuple[Tensor, Any, Any]:
    """The emitted sums, the tapped values if any, and what `backward` needs if ``save``.

    ``sums`` is the address of a buffer of tiles, as `sweeps` explains.
    """
    emitted, tapped, saved = allocate(walk, x, save)
    if saved is not None and saved.nbytes >= _HUGE:
        saved = new_tensor(x, *saved.shape)
    results = (emitted.data_ptr(), 0, 0, address(tapped), 0, 0, 0, 0, 0)
    parts = count_parts(walk, x.shape[0])
    if _is_single(walk, x, sums):
        kernel, blocks = _SINGLE_FORWARD, None
    else:
        kernel, blocks = _FORWARD, forward_blocks(walk)
    _launch(kernel, walk, blocks, x, weight, bias, gate, saved, sums, parts, results)
    return emitted, tapped, saved


def allocate(walk: Walk, x: Tensor, save: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    batch, n_taps = x.shape[0], walk.taps.numel()
    padded = (batch + LANES - 1) // LANES * LANES
    return (
        x.new_empty(batch, walk.emit.numel()),
        x.new_empty(batch, n_taps) if n_taps else None,
        x.new_empty(padded, walk.rows) if save and (walk.deep or n_taps) else None,
    )


def backward(
    walk: Walk,
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    saved: Tensor | None,
    emitted: Tensor | None,
    tapped: Tensor | None,
    wanted: tuple[bool, bool, bool],
    sums: int = 0,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """From gradients of the results, those ``wanted`` of x, weights and biases, and the gate."""
    batch = x.shape[0]
    parts = count_parts(walk, batch)
    for_x = new_tensor(x, batch, walk.inputs) if wanted[0] else None
    if _is_single(walk, x, sums):
        kernel, blocks = _SINGLE_BACKWARD, None
    else:
        kernel, blocks = _BACKWARD, backward_blocks(walk, batch // parts) if wanted[1] else None
    per_part = None
    if blocks is not None:
        per_part = pool.scratch(parts * blocks.length * x.element_size(), "parameters")
    elif wanted[1]:
        per_part = new_tensor(x, parts * walk.parameters)
    for_gate = x.new_empty(batch, walk.rows) if wanted[2] else None
    results = (
        *matrix(emitted),
        *matrix(tapped),
        address(for_x),
        address(for_gate),
        address(per_part),
    )
    _launch(kernel, walk, blocks, x, weight, None, gate, saved, sums, parts, results)
    if for_gate is not None and saved is None:
        for_gate.zero_()
    if per_part is None:
        return for_x, None, for_gate
    if blocks is None:
        return for_x, reduce(torch.add, per_part.chunk(parts)) if parts > 1 else per_part, for_gate
    blocks.collect(per_part, for_parameters := new_tensor(x, walk.parameters), parts)
    return for_x, for_parameters, for_gate


def _is_single(walk: Walk, x: Tensor, sums: int) -> bool:
    return x.shape[0] == 1 and walk.edges >= _SINGLE_FROM and not sums


def count_parts(walk: Walk, batch: int) -> int:
    return share_tiles(walk.edges + walk.inputs + walk.rows, batch)


def share_tiles(work: int, batch: int) -> int:
    """Among how many threads, given the edges and units that each tile visits."""
    tiles = (batch + LANES - 1) // LANES
    return 1 if tiles * work < _SERIAL_WORK else min(tiles, torch.get_num_threads())


def new_tiles(x: Tensor, planes: int, rows: int) -> Tensor:
    """Uninitialised buffers, each with a tile of ``rows`` units for every 16 samples of ``x``."""
    return new_tensor(x, planes, (x.shape[0] + LANES - 1) // LANES * LANES, rows)


def new_tensor(x: Tensor, *shape: int) -> Tensor:
    """``x.new_empty(shape)``, with few page faults. It is no view, so a caller may change it."""
    size = math.prod(shape) * x.element_size()
    if size < _HUGE:
        return x.new_empty(shape)
    return pool.huge_bytes(size).view(x.dtype).view(shape).detach()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def matrix(tensor: Tensor | None) -> tuple[int, ...]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), *tensor.stride())


def _launch(
    kernel: Kernel,
    walk: Walk,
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
    table, emit, taps, inputs, rows, edges, deep, activation, slope = walk
    n_emit, n_taps, itemsize = emit.numel(), taps.numel(), x.element_size()
    size = sweeps.scratch_units(inputs, rows, n_emit, n_taps) * LANES
    scratch = pool.scratch(parts * size * itemsize)
    weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    if blocks is None:
        blocked = 0, 0, inputs, walk.parameters, 0
    else:
        spread = blocks.spread(weight, parts).data_ptr() if kernel is _FORWARD else 0
        blocked = blocks.table.data_ptr(), blocks.n_blocks, blocks.width, blocks.length, spread
    job = sweeps.pack_job(
        slope, table.data_ptr(), emit.data_ptr(), taps.data_ptr(),
        inputs, rows, edges, n_emit, n_taps, activation, not sums and (deep or n_taps > 0),
        weight.data_ptr(), address(bias), address(saved), sums,
        x.shape[0], parts, scratch.data_ptr(), size, *blocked,
        *matrix(x), *matrix(gate), *results,
    )  # fmt: skip
    kernel.run(itemsize, parts, job)
