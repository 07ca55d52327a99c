"""The edges of a wide `Walk` by blocks of inputs, so that each block is used while in cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels.cpu import pool, reorder
from kpnn2_pyg.kernels.plan import Walk
from kpnn2_pyg.kernels.resident import derived
from kpnn2_pyg.kernels.vectors.lanes import LANES, advance, inlined, pointer

# Narrow blocks are fetched while the one before is in use, but many make reordering slow.
_LEAST_WIDTH, _MOST_BLOCKS = 128, 256
# From _UNCACHED inputs, both passes use blocks. From _WIDE inputs the backward pass does, given
# enough samples per thread to make up for reordering.
_UNCACHED, _WIDE, _LEAST_SAMPLES = 2**17, 2**13, 128
# Going forward, each edge of a longer run into one row would wait for the one before.
_LONGEST_RUN = 4


class Blocks(NamedTuple):
    """``n_blocks`` blocks of ``width`` inputs, then one for the edges from rows and the biases.

    ``table`` has the sources (inputs counted within their block) and the targets, ``length`` of
    each, then every block's start and end, then where the last block has each row's edges. Blocks
    start at whole vectors. ``places`` says where each of the walk's parameters went.
    """

    table: Tensor
    places: Tensor
    n_blocks: int
    width: int
    length: int

    def spread(self, weight: Tensor, parts: int) -> Tensor:
        """Contiguous weights in the order of the blocks, valid until this thread's next call."""
        blocked = pool.scratch(self.length * weight.element_size(), "parameters")
        reorder.spread(weight, self.places, blocked, parts)
        return blocked

    def collect(self, blocked: Tensor, plain: Tensor, parts: int) -> None:
        """Sum one gradient per part into the walk's order."""
        reorder.collect(blocked, self.places, plain, parts, parts, self.length)


def forward_blocks(walk: Walk) -> Blocks | None:
    """None where the walk's own order is faster, or inputs are tapped: blocks keep none."""
    if walk.inputs < _UNCACHED or walk.edges > _LONGEST_RUN * walk.rows * _MOST_BLOCKS:
        return None
    return None if (walk.taps < walk.inputs).any() else _blocks(walk)


def backward_blocks(walk: Walk, samples_per_part: int) -> Blocks | None:
    least = _WIDE if samples_per_part >= _LEAST_SAMPLES else _UNCACHED
    return _blocks(walk) if walk.inputs >= least else None


def _blocks(walk: Walk) -> Blocks:
    return derived(walk.table, Blocks, lambda: _build(walk))


def _build(walk: Walk) -> Blocks:
    sources, targets = walk.ends().numpy()
    width = max(_LEAST_WIDTH, -(-walk.inputs // (_MOST_BLOCKS * LANES)) * LANES)
    count, is_input = -(-walk.inputs // width), sources < walk.inputs
    numbers = np.where(is_input, sources // width, count).astype(np.uint16)
    sizes = np.bincount(numbers, minlength=count + 1)
    padding = -sizes % LANES
    starts = np.cumsum(sizes + padding) - sizes - padding
    length = int((sizes + padding).sum())
    places = np.empty(len(sources), np.int32)
    places[np.argsort(numbers, kind="stable")] = np.arange(len(sources), dtype=np.int32)
    places += (np.cumsum(padding) - padding).astype(np.int32)[numbers]
    table = np.zeros(2 * (length + count + 1) + walk.rows + 1, np.int32)
    table[:length][places] = np.where(is_input, sources % width, sources)
    table[length:][places] = targets
    inner = targets[: walk.edges][~is_input[: walk.edges]].searchsorted(np.arange(walk.rows + 1))
    table[2 * length :] = np.r_[np.column_stack([starts, starts + sizes]).flat, starts[-1] + inner]
    return Blocks(torch.from_numpy(table), torch.from_numpy(places), count, width, length)


@inlined
def block_sections(job: Any) -> Any:
    """The sections of `Blocks.table`."""
    sources = pointer(job.blocks, np.uint32(0))
    bounds = advance(sources, 2 * job.length)
    return sources, advance(sources, job.length), bounds, advance(bounds, 2 * job.n_blocks + 2)
