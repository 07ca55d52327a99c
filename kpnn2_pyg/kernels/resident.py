"""Device copies of a layer's index tensors, made once.

Indices live on the CPU, where no cast or checkpoint can alter them. Copying them for each call
would make the host wait for the device, which a CUDA graph cannot capture.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from kpnn2_pyg.pyg_private import is_faking, is_tracing, is_transformed

T = TypeVar("T")

_derived = WeakIdKeyDictionary()
# A captured graph reads by address for as long as it lives, so these are never freed.
_captured: dict[int, object] = {}


def derived(constant: Tensor, key: Hashable, make: Callable[[], T]) -> T:
    """``make()``, kept for as long as the memory of ``constant``, which must never change."""
    known: dict[Any, T] = _derived.setdefault(constant.untyped_storage(), {})
    key = key, constant.storage_offset(), constant.shape, constant.stride()
    if key not in known:
        with torch.inference_mode(False):
            known[key] = make()
    return known[key]


def resident(constant: Tensor, device: torch.device) -> Tensor:
    """``constant.to(device)``, for a tensor that a layer keeps and never changes."""
    if constant.device == device:
        return constant
    if is_traced():
        return constant.to(device)
    return derived(constant, device, lambda: constant.to(device))


def recent(values: Tensor, device: torch.device) -> Tensor:
    """``values.to(device)``, for a vector that each call makes anew. Do not change the result."""
    if values.device == device or is_traced() or not values.is_cpu or values.numel() == 0:
        return values.to(device)
    return kept_if_captured(_copy_of(values.numpy().tobytes(), values.dtype, device), device)


def kept_if_captured(tensors: T, device: torch.device) -> T:
    """``tensors`` from a cache that may drop them while a CUDA graph still reads them."""
    if is_capturing(device):
        _captured[id(tensors)] = tensors
    return tensors


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@lru_cache(maxsize=128)
def _copy_of(content: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(content), dtype=dtype).to(device)


def is_traced() -> bool:
    """Whether new tensors are stand-ins, which must not be kept."""
    return is_compiling() or is_transformed() or is_tracing() or is_faking()
