"""The activations that the kernels apply themselves.

The backward pass keeps one number per unit: the output or, from `SILU` on, the input.
"""

import math
from typing import Any

import numpy as np
from torch import nn

from kpnn2_pyg.kernels.vectors.lanes import compiled, copysign, exp_minus, fma, if_at_most, inlined

IDENTITY, TANH, RELU, SIGMOID, LEAKY_RELU, ELU = range(6)
# Only `settle` is given this one, and needs no derivative of it.
MICHAELIS_MENTEN = 6
SILU, MISH, GELU = range(7, 10)

_CODES = {
    nn.Identity: IDENTITY,
    nn.Tanh: TANH,
    nn.ReLU: RELU,
    nn.Sigmoid: SIGMOID,
    nn.LeakyReLU: LEAKY_RELU,
    nn.ELU: ELU,
    nn.SiLU: SILU,
    nn.Mish: MISH,
    nn.GELU: GELU,
}
WITHOUT_SETTINGS = (nn.Tanh, nn.ReLU, nn.Sigmoid, nn.Identity, nn.SiLU, nn.Mish)
# Beyond this size the normal tail is below 1e-32, and its shape no longer matters.
_FAR = 12.0


def _tail_polynomial() -> tuple[float, ...]:
    """The normal tail at ``z`` over ``exp(-z * z / 2)``, in powers of ``(6 - 2 z) / (6 + z)``."""

    def ratio(t: float) -> float:
        z = 6 * (1 - t) / (2 + t)
        return math.erfc(z / math.sqrt(2)) * math.exp(z * z / 2) / 2

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(ratio), 17)
    return tuple(np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist())


_TAIL = _tail_polynomial()


def fused_form(module: Any) -> tuple[int, float] | None:
    """The code and slope of an activation module, or None if no kernel has it."""
    code = _CODES.get(type(module))
    if code is None or (code == GELU and module.approximate != "none"):
        return None
    if code not in (LEAKY_RELU, ELU):
        return code, 0.0
    slope = module.negative_slope if code == LEAKY_RELU else module.alpha
    return (code, float(slope)) if slope >= 0 else None


@compiled
def _self_gated(code: int, z: Any) -> Any:
    """The value and the slope of ``z * share(z)``."""
    size = copysign(z, 1.0)
    if code == GELU:
        bell, near = exp_minus(z * z * -0.5, 0.0), if_at_most(size, _FAR, size, _FAR)
        t = (6.0 - 2.0 * near) / (6.0 + near)
        tail = t * 0.0
        for coefficient in _TAIL:
            tail = fma(tail, t, coefficient)
        share = if_at_most(z, 0.0, tail * bell, 1.0 - tail * bell)
        return z * share, fma(z * (2 * math.pi) ** -0.5, bell, share)
    small = exp_minus(size * -1.0, 0.0)
    # The sigmoid is `up / (up + down)`.
    up, down = if_at_most(z, 0.0, small, 1.0), if_at_most(z, 0.0, 1.0, small)
    if code == SILU:
        inverse = 1.0 / (up + down)
        return z * up * inverse, up * inverse * fma(z, down * inverse, 1.0)
    above = up * fma(down, 2.0, up)
    inverse = 1.0 / fma(down * down, 2.0, above)
    rise = 4.0 * up * (up + down) * (down * inverse) * (down * inverse)
    return z * (above * inverse), fma(z, rise, above * inverse)


@inlined
def recall(code: int, kept: Any) -> Any:
    """From the number that was kept, the output and what `backpropagate` takes."""
    return _self_gated(code, kept) if code >= SILU else (kept, kept)


@inlined
def activate(code: int, slope: float, z: Any) -> Any:
    if code >= SILU:
        return _self_gated(code, z)[0]
    if code == IDENTITY:
        return z
    if code == RELU:
        return if_at_most(z, 0.0, 0.0, z)
    if code == LEAKY_RELU:
        return if_at_most(z, 0.0, z * slope, z)
    if code == MICHAELIS_MENTEN:
        return if_at_most(z, 0.5, if_at_most(z, 0.0, z * slope, z), 1.0 - 0.25 / z)
    negative = copysign(z, -1.0)
    if code == TANH:
        t = exp_minus(negative * 2.0, 1.0)
        return copysign(t / (t + 2.0), z)
    if code == SIGMOID:
        t = exp_minus(negative, 0.0)
        return if_at_most(z, 0.0, t, 1.0) / (t + 1.0)
    return if_at_most(z, 0.0, exp_minus(negative, 1.0) * slope, z)


@inlined
def backpropagate(code: int, slope: float, a: Any, gradient: Any) -> Any:
    """The gradient before the activation. ``a`` is its output or, from `SILU` on, its slope."""
    if code >= SILU:
        return gradient * a
    if code == IDENTITY:
        return gradient
    if code == TANH:
        return gradient * (1.0 - a * a)
    if code == RELU:
        return if_at_most(a, 0.0, 0.0, gradient)
    if code == SIGMOID:
        return gradient * a * (1.0 - a)
    if code == LEAKY_RELU:
        return if_at_most(a, 0.0, gradient * slope, gradient)
    return if_at_most(a, 0.0, gradient * (a + slope), gradient)
