"""Compile a Numba kernel and run its parts on PyTorch's own threads.

Sharing that pool means no second OpenMP runtime, no idle threads competing for the cores, and
one setting, ``torch.set_num_threads``.
"""

import ctypes
import hashlib
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

_torch = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
# Part of PyTorch's stable C interface. ctypes releases the GIL around the call.
_parallel_for = _torch.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]

_SIGNATURE = numba.void(numba.int64, numba.int64, numba.types.voidptr)
_CACHE_LINE = 64
_KEPT_SIZES = range(2**20, 2**27)
_unused: deque[np.ndarray] = deque(maxlen=3)
_local = threading.local()


@cache
def revision() -> str:
    """A digest of the kernels' source, since Numba's cache notices changes to one file only."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def compile_parts(function: Callable[[int, int, Any], None]) -> Any:
    """Compile ``function(first_part, end_part, job)``, cached on disk if that is writable."""
    try:
        return numba.cfunc(_SIGNATURE, cache=True)(function)
    except RuntimeError:
        return numba.cfunc(_SIGNATURE)(function)


def run_parts(kernel: Any, parts: int, job: bytes) -> None:
    if _parallel_for(0, parts, 1, kernel.address, job):
        raise RuntimeError("PyTorch's thread pool failed to run a kernel.")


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
    is_kept = size in _KEPT_SIZES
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
