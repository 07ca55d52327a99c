"""Whether the Triton kernels work on a device, found out by trying them once.

An installed Triton may still lack a C compiler, or support for the device or its driver.
"""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from kpnn2_pyg.kernels.activations import TANH
from kpnn2_pyg.kernels.cuda import backend as cuda
from kpnn2_pyg.kernels.cuda.schedule import PIECE
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.resident import is_capturing


@torch.compiler.assume_constant_result
def triton_works(device: torch.device) -> bool:
    return _passes(device)


@cache
def _passes(device: torch.device) -> bool:
    if find_spec("triton") is None:
        return False
    try:
        _compare(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if is_capturing(device):
            raise RuntimeError("Run one step before capturing it in a CUDA graph.") from error
        warnings.warn(
            f"The Triton kernels failed a trial on {device}, so the layers use plain PyTorch "
            "there, which is slower. Triton needs a C compiler, Python's headers and the version "
            f"that your PyTorch asks for. {type(error).__name__}: {str(error)[-500:]}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _compare(device: torch.device) -> None:
    """A hub, and a row that reads it and two inputs, on more samples than one block has."""
    inputs, batch = PIECE + 20, 70
    sources, targets = np.r_[:inputs, 0, 1, inputs], np.repeat([0, 1], [inputs, 3])
    plan = Plan.build(sources, targets, inputs, 2, output_rows=[1])._replace(activation=TANH)
    random = np.random.default_rng(0)
    shapes = (batch, inputs), (plan.edges,), (2,), (batch, 1)
    arrays: list[Any] = [random.uniform(-0.3, 0.3, shape) for shape in shapes]
    x, weight, bias, given = arrays

    hub = np.tanh(x @ weight[:inputs] + bias[0])[:, None]
    read = np.hstack([x[:, :2], hub])
    for_hub = given * weight[-1] * (1 - hub**2)
    for_parameters = for_hub.T @ x, given.T @ read, [[for_hub.sum(), given.sum()]]
    expected = read @ weight[inputs:] + bias[1], np.hstack(for_parameters)[0]

    x, weight, bias, given = (torch.from_numpy(array).float().to(device) for array in arrays)
    outputs, _, saved = cuda.forward(plan, x, weight, bias, None, True)
    gradient: Any
    assert saved is not None
    _, gradient, _ = cuda.backward(plan, x, weight, None, saved, given, None, (False, True, False))
    for found, values in zip((outputs, gradient), expected, strict=True):
        if not np.allclose(found.flatten()[: len(values)].tolist(), values, 1e-3, 1e-5):
            raise ArithmeticError("wrong results")
