"""Move values to distinct places in a longer buffer, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.kernels.cpu.launch import Kernel, record
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.kernels.vectors.lanes import compiled, pointer

# With no copies to collect, the job spreads.
_JOB, _pack_job = record("places placed plain count parts copies length")
# From this many values the kernel beats PyTorch's indexing, and from this many threads help.
_KERNEL_FROM, _PARALLEL = 2**11, 2**17


def picked(values: Tensor, order: Tensor) -> Tensor:
    """``values[order]`` outside of autograd, for a vector and a 32-bit ``order`` within it."""
    count = order.shape[0]
    if not values.is_cpu:
        return values.index_select(0, resident(order, values.device))
    if count < _KERNEL_FROM:
        return values.index_select(0, order)
    found = values.new_empty(count)
    collect(values.contiguous(), order, found, 1 if count < _PARALLEL else torch.get_num_threads())
    return found


def spread(plain: Tensor, places: Tensor, placed: Tensor, parts: int) -> None:
    """``placed[places] = plain``, for contiguous tensors and 32-bit places."""
    addresses = places.data_ptr(), placed.data_ptr(), plain.data_ptr()
    _REORDER.run(plain.element_size(), parts, _pack_job(*addresses, plain.numel(), parts, 0, 0))


def collect(
    placed: Tensor, places: Tensor, plain: Tensor, parts: int, copies: int = 1, length: int = 0
) -> None:
    """The reverse of `spread`, summed over ``copies`` buffers that are ``length`` apart."""
    addresses = places.data_ptr(), placed.data_ptr(), plain.data_ptr()
    job = _pack_job(*addresses, plain.numel(), parts, copies, length)
    _REORDER.run(plain.element_size(), parts, job)


@compiled
def _reorder(job: Any, part: int, zero: Any) -> None:
    places, plain = pointer(job.places, np.uint32(0)), pointer(job.plain, zero)
    placed, copies, length = pointer(job.placed, zero), job.copies, job.length
    entries = range(job.count * part // job.parts, job.count * (part + 1) // job.parts)
    if not copies:
        for entry in entries:
            placed[places[entry]] = plain[entry]
        return
    for entry in entries:
        plain[entry] = placed[places[entry]]
    for copy in range(1, copies):
        for entry in entries:
            plain[entry] += placed[copy * length + places[entry]]


_REORDER = Kernel(_reorder, _JOB)
