"""The edges of a wide `Plan` by blocks of inputs, so that each block is used while in cache."""

from typing import NamedTuple

import numpy as np
import torch
from numba.core.types import CPointer, Record
from torch import Tensor

from kpnn2_pyg.kernels import thresholds
from kpnn2_pyg.kernels.cpu import pool
from kpnn2_pyg.kernels.cpu.launch import Kernels, record
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.resident import derived
from kpnn2_pyg.kernels.vectors.lanes import LANES, advance, compiled, inlined, pointer

# Narrow blocks are fetched while the one before is in use, but many make reordering slow.
_LEAST_WIDTH, _MOST_BLOCKS = 128, 256
# With no copies to collect, the job spreads.
_JOB, _pack_job = record("places blocked plain count parts copies length")


class Blocks(NamedTuple):
    """``n_blocks`` blocks of ``width`` inputs, then one for the edges from rows and the biases.

    ``table`` has the sources (inputs counted within their block) and the targets, ``length`` of
    each, then every block's start and end, then where the last block has each row's edges. Blocks
    start at whole vectors. ``places`` says where each of the plan's parameters went.
    """

    table: Tensor
    places: Tensor
    n_blocks: int
    width: int
    length: int

    def spread(self, weight: Tensor, parts: int) -> Tensor:
        """Contiguous weights in the order of the blocks, valid until this thread's next call."""
        blocked = pool.scratch(self.length * weight.element_size(), "parameters")
        self._move(blocked, weight, parts, 0)
        return blocked

    def collect(self, blocked: Tensor, plain: Tensor, parts: int) -> None:
        """Sum one gradient per part into the plan's order."""
        self._move(blocked, plain, parts, parts)

    def _move(self, blocked: Tensor, plain: Tensor, parts: int, copies: int) -> None:
        addresses = self.places.data_ptr(), blocked.data_ptr(), plain.data_ptr()
        job = _pack_job(*addresses, plain.numel(), parts, copies, self.length)
        _REORDER.run(_reorder, plain.dtype, parts, job)


def blocks_of(plan: Plan, dtype: torch.dtype, is_forward: bool) -> Blocks | None:
    """None where the plan's own order is faster, or inputs are reported: blocks keep none."""
    if plan.inputs < thresholds.BLOCKS_FROM_INPUTS or not _REORDER.work(dtype):
        return None
    has_long_runs = plan.edges > thresholds.LONGEST_RUN_IN_BLOCK * plan.rows * _MOST_BLOCKS
    if is_forward and (has_long_runs or (plan.reported_units < plan.inputs).any()):
        return None
    return derived(plan.table, Blocks, lambda: _build(plan))


def _build(plan: Plan) -> Blocks:
    sources, targets = plan.ends().numpy()
    width = max(_LEAST_WIDTH, -(-plan.inputs // (_MOST_BLOCKS * LANES)) * LANES)
    count, is_input = -(-plan.inputs // width), sources < plan.inputs
    numbers = np.where(is_input, sources // width, count).astype(np.uint16)
    sizes = np.bincount(numbers, minlength=count + 1)
    padding = -sizes % LANES
    starts = np.cumsum(sizes + padding) - sizes - padding
    length = int((sizes + padding).sum())
    places = np.empty(len(sources), np.int32)
    places[np.argsort(numbers, kind="stable")] = np.arange(len(sources), dtype=np.int32)
    places += (np.cumsum(padding) - padding).astype(np.int32)[numbers]
    table = np.zeros(2 * (length + count + 1) + plan.rows + 1, np.int32)
    table[:length][places] = np.where(is_input, sources % width, sources)
    table[length:][places] = targets
    inner = targets[: plan.edges][~is_input[: plan.edges]].searchsorted(np.arange(plan.rows + 1))
    table[2 * length :] = np.r_[np.column_stack([starts, starts + sizes]).flat, starts[-1] + inner]
    return Blocks(torch.from_numpy(table), torch.from_numpy(places), count, width, length)


@inlined
def block_sections(job: Record) -> tuple[CPointer, ...]:
    """The sections of `Blocks.table`."""
    sources = pointer(job.blocks, np.uint32(0))
    bounds = advance(sources, 2 * job.length)
    return sources, advance(sources, job.length), bounds, advance(bounds, 2 * job.n_blocks + 2)


@compiled
def _reorder(job: Record, part: int, zero: float) -> None:
    places, plain = pointer(job.places, np.uint32(0)), pointer(job.plain, zero)
    blocked, copies, length = pointer(job.blocked, zero), job.copies, job.length
    entries = range(job.count * part // job.parts, job.count * (part + 1) // job.parts)
    if not copies:
        for entry in entries:
            blocked[places[entry]] = plain[entry]
    for copy in range(copies):
        for entry in entries:
            plain[entry] = blocked[copy * length + places[entry]] + (plain[entry] if copy else zero)


_REORDER = Kernels(_JOB, _reorder)
