"""Dropout masks. On CPU, PyTorch's own take longer to draw than a whole training step."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.support import is_cpu_float

_LEVELS = 2**16


def dropout_gate(x: Tensor, width: int, p: float) -> Tensor:
    """``[len(x), width]``: 0 with probability ``p``, else the factor that keeps the mean at 1."""
    shape = x.shape[0], width
    dropped = round(p * _LEVELS)
    if is_compiling() or not is_cpu_float(x) or not 0 < dropped < _LEVELS:
        return torch.nn.functional.dropout(x.new_ones(shape), p)
    seed = int(torch.randint(2**62, (), device="cpu"))
    size = math.prod(shape)
    levels = np.random.SFC64(seed).random_raw(size // 4 + 1).view(np.uint16)[:size]
    kept = torch.from_numpy((levels >= dropped).view(np.uint8)).view(shape)
    return kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
