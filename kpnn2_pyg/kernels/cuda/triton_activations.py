"""The formulas of `activations`, compiled by Triton on top of its own float32 functions."""

from types import FunctionType

import triton
import triton.language as tl
from numba.core.dispatcher import Dispatcher
from triton.language import tensor

from kpnn2_pyg.kernels import activations


@triton.jit
def _if_at_most(left: tensor, right: tensor, then: tensor, otherwise: tensor) -> tensor:
    return tl.where(left <= right, then, otherwise)


@triton.jit
def _expm1(z: tensor) -> tensor:
    """For ``z`` of at most 0. Near 0, ``exp(z) - 1`` would lose its digits."""
    series = 1.0 + z * 0.125
    for term in tl.static_range(7, 1, -1):
        series = 1.0 + series * z * (1.0 / term)
    return tl.where(z > -0.5, series * z, tl.exp(z) - 1.0)


@triton.jit
def _exp(z: tensor) -> tensor:
    return tl.exp(z)


@triton.jit
def _magnitude(z: tensor) -> tensor:
    return tl.abs(z)


@triton.jit
def _normal_cdf(z: tensor) -> tuple[tensor, tensor]:
    return 0.5 + 0.5 * tl.erf(z * 0.70710678), 0.39894228 * tl.exp(z * z * -0.5)


# What each name in the formulas means to Triton.
_scope = {"__name__": __name__, "tl": tl, "Lanes": tensor, "if_at_most": _if_at_most}
_scope |= {"exp": _exp, "expm1": _expm1, "magnitude": _magnitude, "normal_cdf": _normal_cdf}
for _name, _value in vars(activations).items():
    if isinstance(_value, int):
        _scope[_name] = tl.constexpr(_value)
    elif isinstance(_value, Dispatcher) and _value.__module__ == activations.__name__:
        _scope[_name] = triton.jit(FunctionType(_value.py_func.__code__, _scope))

SILU, activate, backpropagate = _scope["SILU"], _scope["activate"], _scope["backpropagate"]
recall, gated = _scope["recall"], _scope["gated"]
