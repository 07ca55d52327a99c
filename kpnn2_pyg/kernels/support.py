"""Which tensors the kernels can take. For all others, the layers use plain PyTorch."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from kpnn2_pyg.kernels.cpu.backend import SWEEPS
from kpnn2_pyg.kernels.cuda.triton_trial import triton_works
from kpnn2_pyg.pyg_private import has_storage, is_forward_mode, is_tracing, is_transformed

PLAIN = frozenset([Tensor, torch.nn.Parameter])
_DTYPES = (torch.float32, torch.float64)


def has_kernel(x: Tensor) -> bool:
    """Whether `run_plan` can take ``x``."""
    if x.is_cuda:
        return x.dtype == torch.float32 and is_ordinary(x) and triton_works(x.device)
    return is_cpu_float(x) and _sweeps_work(x.dtype)


def is_cpu_float(x: Tensor) -> bool:
    """Whether a CPU kernel could read ``x`` from its memory."""
    return x.is_cpu and x.dtype in _DTYPES and is_ordinary(x)


def is_ordinary(x: Tensor) -> bool:
    """Whether ``x`` is in memory, or will be, and outside of other transforms."""
    if is_transformed():
        return False
    if is_compiling():
        return not _is_exporting()
    return is_plain(x) and not is_forward_mode() and not is_tracing()


def is_plain(tensor: Tensor | None) -> bool:
    """False for tensors whose values are not in their memory, such as those of ``vmap``."""
    return tensor is None or (type(tensor) in PLAIN and has_storage(tensor) and not tensor.is_neg())


@torch.compiler.assume_constant_result
def _sweeps_work(dtype: torch.dtype) -> bool:
    return SWEEPS.work(dtype)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the trace, where torch 2.11 would always say yes."""
    return is_exporting()
