"""The activations of `activations`, in Triton's language and in float32."""

import triton
import triton.language as tl

from kpnn2_pyg.kernels import activations

TANH = tl.constexpr(activations.TANH)
RELU = tl.constexpr(activations.RELU)
SIGMOID = tl.constexpr(activations.SIGMOID)
LEAKY_RELU = tl.constexpr(activations.LEAKY_RELU)
ELU = tl.constexpr(activations.ELU)
MICHAELIS_MENTEN = tl.constexpr(activations.MICHAELIS_MENTEN)
SILU = tl.constexpr(activations.SILU)
MISH = tl.constexpr(activations.MISH)
GELU = tl.constexpr(activations.GELU)


@triton.jit
def _expm1(z: tl.tensor) -> tl.tensor:
    """For ``z`` of at most 0. Near 0, ``exp(z) - 1`` would lose its digits."""
    series = 1.0 + z * 0.125
    for term in tl.static_range(7, 1, -1):
        series = 1.0 + series * z * (1.0 / term)
    return tl.where(z > -0.5, series * z, tl.exp(z) - 1.0)


@triton.jit
def _share(code: tl.constexpr, z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For an activation ``z * share(z)``: the share and its slope."""
    small = tl.exp(-tl.abs(z))
    up, down = tl.where(z <= 0.0, small, 1.0), tl.where(z <= 0.0, 1.0, small)
    if code == GELU:
        share, rise = 0.5 + 0.5 * tl.erf(z * 0.70710678), 0.39894228 * tl.exp(z * z * -0.5)
    elif code == SILU:
        share = up / (up + down)
        rise = share * down / (up + down)
    else:
        above = up * (up + 2.0 * down)
        whole = above + 2.0 * down * down
        share, rise = above / whole, 4.0 * up * (up + down) * (down / whole) * (down / whole)
    return share, rise


@triton.jit
def activate(code: tl.constexpr, slope: tl.tensor, z: tl.tensor) -> tl.tensor:
    value = z
    if code == TANH:
        t = _expm1(tl.abs(z) * -2.0)
        value = tl.where(z < 0.0, t, -t) / (t + 2.0)
    elif code == SIGMOID:
        t = tl.exp(-tl.abs(z))
        value = tl.where(z <= 0.0, t, 1.0) / (t + 1.0)
    elif code == RELU:
        value = tl.where(z <= 0.0, 0.0, z)
    elif code == LEAKY_RELU:
        value = tl.where(z <= 0.0, z * slope, z)
    elif code == ELU:
        value = tl.where(z <= 0.0, _expm1(-tl.abs(z)) * slope, z)
    elif code == MICHAELIS_MENTEN:
        value = tl.where(z <= 0.5, tl.where(z <= 0.0, z * slope, z), 1.0 - 0.25 / z)
    elif code >= SILU:
        share, _ = _share(code, z)
        value = z * share
    return value


@triton.jit
def backpropagate(
    code: tl.constexpr, slope: tl.tensor, z: tl.tensor, a: tl.tensor, after: tl.tensor
) -> tl.tensor:
    """The gradient before the activation that made ``a`` of ``z``."""
    before = after
    if code == TANH:
        before = after * (1.0 - a * a)
    elif code == SIGMOID:
        before = after * a * (1.0 - a)
    elif code == RELU:
        before = tl.where(a <= 0.0, 0.0, after)
    elif code == LEAKY_RELU:
        before = tl.where(a <= 0.0, after * slope, after)
    elif code == ELU:
        before = tl.where(a <= 0.0, after * (a + slope), after)
    elif code >= SILU:
        share, rise = _share(code, z)
        before = after * (share + z * rise)
    return before
