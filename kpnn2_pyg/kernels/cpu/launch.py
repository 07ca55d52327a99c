"""Compile a Numba kernel on first use, and run its parts on PyTorch's own threads.

Sharing that pool means no second OpenMP runtime, no idle threads competing for the cores, and
one setting, ``torch.set_num_threads``.
"""

import ctypes
import hashlib
import struct
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from kpnn2_pyg.collector import collector_paused

_torch = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
# Part of PyTorch's stable C interface. ctypes releases the GIL around the call.
_parallel_for = _torch.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]

_SIGNATURE = numba.void(numba.int64, numba.int64, types.voidptr)


def record(integers: str, reals: str = "") -> tuple[np.dtype, Callable[..., bytes]]:
    """A kernel's type for these named fields, the reals first, and a function that packs them."""
    fields = [(name, "d") for name in reals.split()] + [(name, "q") for name in integers.split()]
    return np.dtype(fields), struct.Struct("".join(code for _, code in fields)).pack


@intrinsic
def behind(_: Any, job: Any) -> Any:
    """The address of the bytes that follow a job's record, for ``numba.carray``."""

    def codegen(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return cgutils.pointer_add(builder, values[0], job.size, cgutils.voidptr_t)

    return types.voidptr(job), codegen


class Kernel:
    """A compiled ``function(job, part, zero)``, where ``zero`` has the type of the tensors."""

    def __init__(self, function: Any, job: np.dtype) -> None:
        self.function, self.job = function, job
        self.compiled: dict[int, Any] = {}

    def run(self, itemsize: int, parts: int, job: bytes) -> None:
        compiled = self.compiled.get(itemsize) or self._compile(itemsize)
        if _parallel_for(0, parts, 1, compiled.address, job):
            raise RuntimeError("PyTorch's thread pool failed to run a kernel.")

    @collector_paused()
    def _compile(self, itemsize: int) -> Any:
        """Cached on disk. A cache that is unwritable or damaged only costs the time to compile."""
        entry = _entry_point(self.function, self.job, np.dtype(f"f{itemsize}").type(0))
        try:
            compiled = numba.cfunc(_SIGNATURE, cache=True)(entry)
        except Exception:  # A fault of the kernel itself is raised again here.
            compiled = numba.cfunc(_SIGNATURE)(entry)
        return self.compiled.setdefault(itemsize, compiled)


def _entry_point(function: Any, job: np.dtype, zero: np.floating) -> FunctionType:
    """Numba's cache finds a function by its name and closure, so ``function`` is a global."""

    def run_parts(first: int, end: int, address: Any) -> None:
        for part in range(first, end):
            run(numba.carray(address, 1, job)[0], part, zero)  # type: ignore[name-defined]  # noqa: F821

    scope = {**globals(), "run": function}
    entry = FunctionType(run_parts.__code__, scope, closure=run_parts.__closure__)
    module = function.__module__.split(".")[-1]
    entry.__qualname__ = f"{module}_{function.__name__}_{zero.dtype}_{_revision()}"
    return entry


@cache
def _revision() -> str:
    """A digest of the kernels' source, the compiler and the processor, for the cache's file names.

    Numba writes its index before the code. If it numbered the files of several revisions under
    one name, a failed write would leave the index pointing to an older kernel.
    """
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    target = numba.__version__, cpu_target.target_context.codegen().magic_tuple()
    return hashlib.sha256(b"".join([*sources, repr(target).encode()])).hexdigest()[:16]
