"""Large blocks of memory, reused so that they need no fresh pages."""

import threading
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch

from kpnn2_pyg.kernels import thresholds

_CACHE_LINE = 64
_unused: deque[np.ndarray] = deque(maxlen=3)
_local = threading.local()


def scratch(size: int, purpose: str = "state") -> torch.Tensor:
    """At least ``size`` bytes, reused between calls from one Python thread."""
    held = getattr(_local, purpose, None)
    if held is None or held.numel() < size:
        with torch.inference_mode(False):
            held = huge_bytes(size)
        setattr(_local, purpose, held)
    return held


def huge_bytes(size: int) -> torch.Tensor:
    """Uninitialised memory that spares page faults.

    Unlike PyTorch, NumPy asks for huge pages. And a block that no tensor uses any more serves the
    next call, where the allocator might have handed it back to the system.
    """
    is_kept = size in thresholds.REUSED_BYTES
    memory = _take_unused(size + _CACHE_LINE) if is_kept else None
    if memory is None:
        memory = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    if is_kept:
        weakref.finalize(aligned, _unused.append, memory)
    return torch.from_numpy(aligned)


def _take_unused(size: int) -> np.ndarray | None:
    """Each step is atomic, since any thread may take or return a block."""
    with suppress(IndexError):
        for _ in range(len(_unused)):
            if len(memory := _unused.pop()) == size:
                return memory
            _unused.appendleft(memory)
    return None
