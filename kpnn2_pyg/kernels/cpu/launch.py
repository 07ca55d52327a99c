"""Compile a Numba kernel on first use, and run its parts on PyTorch's own threads.

Sharing that pool means no second OpenMP runtime, no idle threads competing for the cores, and
one setting, ``torch.set_num_threads``.
"""

import ctypes
import hashlib
import os
import struct
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import ClassVar

import numba
import numpy as np
import torch
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.types import Type
from numba.extending import intrinsic

from kpnn2_pyg.kernels.vectors.instructions import Typed, Values

_SIGNATURE = numba.void(numba.int64, numba.int64, types.voidptr)
_LIBTORCH = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__

# GNU OpenMP hangs in a forked child unless its threads are released first; they restart on use.
with suppress(OSError, AttributeError):
    os.register_at_fork(before=partial(ctypes.CDLL(_LIBTORCH).omp_pause_resource_all, 1))


def record(integers: str, reals: str = "") -> tuple[np.dtype, Callable[..., bytes]]:
    """A kernel's type for these named fields, the reals first, and a function that packs them."""
    fields = [(name, "d") for name in reals.split()] + [(name, "q") for name in integers.split()]
    return np.dtype(fields), struct.Struct("".join(code for _, code in fields)).pack


@intrinsic
def behind(_: object, job: Type) -> Typed:
    """The address of the bytes that follow a job's record, for ``numba.carray``."""

    def codegen(_: object, builder: IRBuilder, __: object, values: Values) -> Value:
        return cgutils.pointer_add(builder, values[0], job.size, cgutils.voidptr_t)

    return types.voidptr(job), codegen


class Kernels:
    """Functions ``(job, part, zero)`` that are used together. ``zero`` has the tensors' type."""

    has_failed: ClassVar[bool] = False

    def __init__(self, job: np.dtype, *functions: Dispatcher) -> None:
        self.job, self.functions = job, functions
        self.compiled: dict[torch.dtype, dict[Dispatcher, CFunc]] = {}

    def work(self, dtype: torch.dtype) -> bool:
        """Compile them if that is still to do. The first failure is told, and ends all tries."""
        if dtype not in self.compiled and not Kernels.has_failed:
            try:
                _parallel_for()
                self.compiled[dtype] = {f: _compile(f, self.job, dtype) for f in self.functions}
            except Exception as error:
                Kernels.has_failed = True
                warnings.warn(
                    "The CPU kernels cannot be compiled or started here, so the layers use plain "
                    f"PyTorch, which is slower. {type(error).__name__}: {str(error)[:500]}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return dtype in self.compiled

    def run(self, function: Dispatcher, dtype: torch.dtype, parts: int, job: bytes) -> None:
        """Only if they `work`."""
        if not self.work(dtype) or _parallel_for()(
            0, parts, 1, self.compiled[dtype][function].address, job
        ):
            raise RuntimeError("PyTorch's thread pool failed to run a kernel.")


@cache
def _parallel_for() -> Callable[[int, int, int, int, bytes], int]:
    """Part of PyTorch's stable C interface. ctypes releases the GIL around the call."""
    function = ctypes.CDLL(_LIBTORCH).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function


def _compile(function: Dispatcher, job: np.dtype, dtype: torch.dtype) -> CFunc:
    """Cached on disk. A cache that is unwritable or damaged only costs the time to compile."""
    entry = _entry_point(function, job, np.dtype(f"f{dtype.itemsize}").type(0))
    try:
        return numba.cfunc(_SIGNATURE, cache=True)(entry)
    except Exception:  # A fault of the kernel itself is raised again here.
        return numba.cfunc(_SIGNATURE)(entry)


def _entry_point(function: Dispatcher, job: np.dtype, zero: np.floating) -> FunctionType:
    """Numba's cache finds a function by its name and closure, so ``function`` is a global."""

    def run_parts(first: int, end: int, address: int) -> None:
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
