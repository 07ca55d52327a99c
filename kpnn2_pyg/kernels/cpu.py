"""Run a `Walk` forward and backward on CPU tensors."""

import struct
from functools import cache, reduce
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels import pool, sweeps
from kpnn2_pyg.kernels.lanes import LANES
from kpnn2_pyg.kernels.walk import Walk

# Below this many edge visits, waking a second thread costs more than it saves.
_SERIAL_WORK = 8192
# From this many bytes, faulting in fresh pages would cost as much as the kernel.
_HUGE = 2**23
_pack_job = struct.Struct("d" + "q" * (sweeps.JOB.itemsize // 8 - 1)).pack
_ABSENT = (0, 0, 0)


def forward(
    walk: Walk, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, save: bool
) -> tuple[Tensor, Any, Any]:
    """The emitted sums, the tapped values if any, and what `backward` needs if ``save``."""
    emitted, tapped, saved = allocate(walk, x, save)
    if saved is not None and saved.nbytes >= _HUGE:
        saved = pool.huge_bytes(saved.nbytes).view(x.dtype).view(saved.shape)
    results = (emitted.data_ptr(), 0, 0, _address(tapped), 0, 0, 0, 0, 0)
    _launch(True, walk, x, weight, bias, gate, saved, count_parts(walk, x.shape[0]), results)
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
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """From gradients of the results, those ``wanted`` of x, weights and biases, and the gate."""
    batch = x.shape[0]
    parts = count_parts(walk, batch)
    for_x = x.new_empty(batch, walk.inputs) if wanted[0] else None
    per_part, size = None, walk.parameters * x.element_size()
    if wanted[1] and size >= _HUGE:
        per_part = pool.scratch(parts * size, "gradients")[: parts * size].view(x.dtype)
    elif wanted[1]:
        per_part = x.new_empty(parts * walk.parameters)
    for_gate = x.new_empty(batch, walk.rows) if wanted[2] else None
    results = (
        *_matrix(emitted),
        *_matrix(tapped),
        _address(for_x),
        _address(for_gate),
        _address(per_part),
    )
    _launch(False, walk, x, weight, None, gate, saved, parts, results)
    if for_gate is not None and saved is None:
        for_gate.zero_()
    if per_part is not None and size >= _HUGE:
        per_part = torch.sum(per_part.view(parts, -1), 0, out=pool.huge_bytes(size).view(x.dtype))
    elif per_part is not None and parts > 1:
        per_part = reduce(torch.add, per_part.chunk(parts))
    return for_x, per_part, for_gate


def count_parts(walk: Walk, batch: int) -> int:
    tiles = (batch + LANES - 1) // LANES
    if tiles * (walk.edges + walk.inputs + walk.rows) < _SERIAL_WORK:
        return 1
    return min(tiles, torch.get_num_threads())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: Tensor | None) -> tuple[int, ...]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), *tensor.stride())


def _launch(
    is_forward: bool,
    walk: Walk,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    saved: Tensor | None,
    parts: int,
    results: tuple[int, ...],
) -> None:
    table, emit, taps, inputs, rows, edges, _, activation, slope = walk
    n_emit, n_taps, itemsize = emit.numel(), taps.numel(), x.element_size()
    size = sweeps.scratch_units(inputs, rows, n_emit, n_taps) * LANES
    scratch = pool.scratch(parts * size * itemsize)
    weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    job = _pack_job(
        slope, table.data_ptr(), emit.data_ptr(), taps.data_ptr(),
        inputs, rows, edges, n_emit, n_taps, activation,
        weight.data_ptr(), _address(bias), _address(saved),
        x.shape[0], parts, scratch.data_ptr(), size,
        *_matrix(x), *_matrix(gate), *results,
    )  # fmt: skip
    pool.run_parts(_kernel(is_forward, itemsize), parts, job)


@cache
def _kernel(is_forward: bool, itemsize: int) -> Any:
    zero = np.float32(0) if itemsize == 4 else np.float64(0)
    revision = pool.revision()

    def forward_parts(first: int, end: int, job: Any) -> None:
        _ = revision
        for part in range(first, end):
            sweeps.forward(numba.carray(job, 1, sweeps.JOB)[0], part, zero)

    def backward_parts(first: int, end: int, job: Any) -> None:
        _ = revision
        for part in range(first, end):
            sweeps.backward(numba.carray(job, 1, sweeps.JOB)[0], part, zero)

    return pool.compile_parts(forward_parts if is_forward else backward_parts)
