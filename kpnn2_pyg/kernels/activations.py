"""The activations that the kernels apply themselves. Each derivative needs the output only."""

from typing import Any

from torch import nn

from kpnn2_pyg.kernels.lanes import copysign, exp_minus, if_at_most, inlined

IDENTITY, TANH, RELU, SIGMOID, LEAKY_RELU, ELU = range(6)
# Only `settle` is given this one, and needs no derivative of it.
MICHAELIS_MENTEN = 6

_CODES = {
    nn.Identity: IDENTITY,
    nn.Tanh: TANH,
    nn.ReLU: RELU,
    nn.Sigmoid: SIGMOID,
    nn.LeakyReLU: LEAKY_RELU,
    nn.ELU: ELU,
}


def fused_form(module: Any) -> tuple[int, float] | None:
    """The code and slope of an activation module, or None if no kernel has it."""
    code = _CODES.get(type(module))
    if code is None:
        return None
    if code < LEAKY_RELU:
        return code, 0.0
    slope = module.negative_slope if code == LEAKY_RELU else module.alpha
    return (code, float(slope)) if slope >= 0 else None


@inlined
def activate(code: int, slope: float, z: Any) -> Any:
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
    """The gradient before the activation whose output was ``a``."""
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
