"""The activations that the kernels apply themselves, written once for CPU and CUDA.

To add one, give it a code, list its module in `MODULES`, and add a branch to `activate` and
`backpropagate`. One of the form ``z * share(z)`` takes a code after `GELU`, and a branch in
`self_gated` alone. Any other activation works too, on the staged path.

Numba compiles these formulas as they stand, and `cuda.triton_activations` hands the same source to
Triton. So they use only arithmetic and the functions of `vectors.lanes` that are imported here,
and have one ``return``.
"""

import torch
from torch import nn

from kpnn2_pyg.kernels.vectors.lanes import (
    Lanes,
    compiled,
    exp,
    expm1,
    if_at_most,
    inlined,
    magnitude,
    normal_cdf,
)

# The backward pass keeps one number per unit: the output or, from SILU on, the input.
# Only `settle` is given MICHAELIS_MENTEN, and it needs no derivative.
IDENTITY, TANH, RELU, SIGMOID, LEAKY_RELU, ELU, MICHAELIS_MENTEN, SILU, MISH, GELU = range(10)

# Each module's code, its setting that the formulas get as ``slope``, and the functions it equals.
MODULES: dict[type[nn.Module], tuple[int, str | None, list[object]]] = {
    nn.Identity: (IDENTITY, None, [None]),
    nn.Tanh: (TANH, None, [torch.tanh]),
    nn.ReLU: (RELU, None, [torch.relu, nn.functional.relu]),
    nn.Sigmoid: (SIGMOID, None, [torch.sigmoid]),
    nn.LeakyReLU: (LEAKY_RELU, "negative_slope", []),
    nn.ELU: (ELU, "alpha", []),
    nn.SiLU: (SILU, None, [nn.functional.silu]),
    nn.Mish: (MISH, None, [nn.functional.mish]),
    nn.GELU: (GELU, None, [nn.functional.gelu]),
}

# A code and a slope.
Formula = tuple[int, float]


def formula_of(module: nn.Module) -> Formula | None:
    """What the kernels compute in place of an activation module, or None if they cannot."""
    if (entry := MODULES.get(type(module))) is None:
        return None
    code, setting, _ = entry
    slope = 0.0 if setting is None else float(getattr(module, setting))
    return (code, slope) if slope >= 0 and (code != GELU or module.approximate == "none") else None


@inlined
def activate(code: int, slope: float, z: Lanes) -> Lanes:
    value = z
    if code >= SILU:
        value, _ = self_gated(code, z)
    elif code == TANH:
        t = expm1(magnitude(z) * -2.0)
        value = if_at_most(z, 0.0, t, 0.0 - t) / (t + 2.0)
    elif code == RELU:
        value = if_at_most(z, 0.0, 0.0, z)
    elif code == SIGMOID:
        t = exp(magnitude(z) * -1.0)
        value = if_at_most(z, 0.0, t, 1.0) / (t + 1.0)
    elif code == LEAKY_RELU:
        value = if_at_most(z, 0.0, z * slope, z)
    elif code == ELU:
        value = if_at_most(z, 0.0, expm1(magnitude(z) * -1.0) * slope, z)
    elif code == MICHAELIS_MENTEN:
        value = if_at_most(z, 0.5, if_at_most(z, 0.0, z * slope, z), 1.0 - 0.25 / z)
    return value


@inlined
def backpropagate(code: int, slope: float, a: Lanes, after: Lanes) -> Lanes:
    """The gradient before the activation. ``a`` is its output or, from `SILU` on, its slope."""
    before = after
    if code >= SILU:
        before = after * a
    elif code == TANH:
        before = after * (1.0 - a * a)
    elif code == RELU:
        before = if_at_most(a, 0.0, 0.0, after)
    elif code == SIGMOID:
        before = after * a * (1.0 - a)
    elif code == LEAKY_RELU:
        before = if_at_most(a, 0.0, after * slope, after)
    elif code == ELU:
        before = if_at_most(a, 0.0, after * (a + slope), after)
    # A value that nothing used passes no gradient, even if it is NaN.
    return if_at_most(magnitude(after), 0.0, 0.0, before)


@compiled
def self_gated(code: int, z: Lanes) -> tuple[Lanes, Lanes]:
    """The value and the slope of ``z * share(z)``, where ``rise`` is the slope of the share."""
    if code == GELU:
        share, rise = normal_cdf(z)
    else:
        # The sigmoid is `up / (up + down)`.
        small = exp(magnitude(z) * -1.0)
        up, down = if_at_most(z, 0.0, small, 1.0), if_at_most(z, 0.0, 1.0, small)
        if code == SILU:
            inverse = 1.0 / (up + down)
            share, rise = up * inverse, up * inverse * down * inverse
        else:
            above = up * (up + 2.0 * down)
            inverse = 1.0 / (above + 2.0 * down * down)
            share = above * inverse
            rise = 4.0 * up * (up + down) * (down * inverse) * (down * inverse)
    return z * share, share + z * rise


@inlined
def recall(code: int, kept: Lanes) -> tuple[Lanes, Lanes]:
    """From the number that was kept, the output and what `backpropagate` takes."""
    value, recalled = kept, kept
    if code >= SILU:
        value, recalled = self_gated(code, kept)
    return value, recalled


@inlined
def gated(value: Lanes, gate: Lanes) -> Lanes:
    """``value * gate``, but a closed gate gives 0 whatever the value."""
    return if_at_most(magnitude(gate), 0.0, 0.0, value * gate)
