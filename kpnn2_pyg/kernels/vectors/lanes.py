"""Vectors of 16 samples for Numba, on LLVM's generic vector type, so portable to any CPU.

A *tile* is a pointer to consecutive vectors, one per unit. Nothing here checks bounds.
"""

import math
import operator
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import njit
from numba.core import types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.types import Type
from numba.extending import intrinsic, models, overload, register_model
from numpy.polynomial.chebyshev import cheb2poly, chebinterpolate

from kpnn2_pyg.kernels.vectors.instructions import (
    I32,
    I64,
    Typed,
    Values,
    call,
    fetch_ahead,
    shuffle,
    vector_at,
)

LANES = 16

# Decorators for the parts of a kernel. Wrappers to call them from Python would slow compiling.
compiled = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)


class Lanes(types.Type):
    def __init__(self, dtype: Type) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def _as_lanes(
    context: BaseContext, builder: IRBuilder, value: Value, given: Type, kind: Lanes
) -> Value:
    if isinstance(given, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(kind), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, kind.dtype), I32(0))
    return shuffle(builder, first, empty, [0] * LANES)


def _unit(builder: IRBuilder, tile: Value, unit: Value, vector: ir.VectorType) -> Value:
    return vector_at(builder, tile, builder.mul(unit, I64(LANES)), vector)


def _elementwise(build: Callable[..., Value], *given: Type) -> Typed:
    """Signature and code of an operation on vectors; scalars are broadcast."""
    kind = next(k for k in given if isinstance(k, Lanes))

    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> Value:
        pairs = zip(values, given, strict=True)
        return build(builder, *(_as_lanes(context, builder, v, k, kind) for v, k in pairs))

    return kind(*given), codegen


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    @intrinsic
    def apply(_: object, left: Type, right: Type) -> Typed:
        return _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b), left, right)

    @overload(function)
    def choose(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        if isinstance(left, Lanes) or isinstance(right, Lanes):
            return lambda left, right: apply(left, right)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def fma(_: object, a: Type, b: Type, c: Type) -> Typed:
    """``a * b + c``."""
    return _elementwise(lambda builder, *v: call(builder, "fmuladd", *v), a, b, c)


@intrinsic
def magnitude(_: object, value: Type) -> Typed:
    return _elementwise(lambda builder, v: call(builder, "fabs", v), value)


@intrinsic
def if_at_most(_: object, left: Type, right: Type, then: Type, otherwise: Type) -> Typed:
    """``then`` where ``left <= right``; ``otherwise`` elsewhere, NaN included."""

    def build(builder: IRBuilder, a: Value, b: Value, yes: Value, no: Value) -> Value:
        return builder.select(builder.fcmp_ordered("<=", a, b), yes, no)

    return _elementwise(build, left, right, then, otherwise)


@intrinsic
def keep(_: object, value: Type, count: Type) -> Typed:
    """The first ``count`` lanes, and 0 in the others."""

    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> Value:
        limit = _as_lanes(context, builder, values[1], types.int64, Lanes(types.int32))
        kept = builder.icmp_signed("<", ir.Constant(limit.type, list(range(LANES))), limit)
        return builder.select(kept, values[0], values[0].type(None))

    return value(value, types.int64), codegen


@intrinsic
def lane_sum(_: object, value: Type) -> Typed:
    def codegen(_: object, builder: IRBuilder, __: object, values: Values) -> Value:
        total = values[0]
        for step in (8, 4, 2, 1):
            swapped = shuffle(builder, total, total, [i ^ step for i in range(LANES)])
            total = builder.fadd(total, swapped)
        return builder.extract_element(total, I32(0))

    return value.dtype(value), codegen


@intrinsic
def first_lane(_: object, value: Type) -> Typed:
    return value.dtype(value), lambda _, builder, __, v: builder.extract_element(v[0], I32(0))


@intrinsic
def _exp_minus(_: object, x: Type, offset: Type) -> Typed:
    """``exp(x) - offset`` for ``x <= 0``. An offset of 1 loses no precision near zero."""
    bits = x.dtype.bitwidth
    mantissa, bias, terms = (23, 127, 7) if bits == 32 else (52, 1023, 13)
    ln2_high, ln2_low = 0.693145751953125, 1.42860682030941723212e-6

    def build(builder: IRBuilder, x: Value, offset: Value) -> Value:
        integers = ir.VectorType(ir.IntType(bits), LANES)

        def constant(value: float, kind: ir.VectorType = x.type) -> Value:
            return ir.Constant(kind, [value] * LANES)

        # At this floor the power of two below has an exponent field of zero, so is exactly 0.
        floor = constant(-bias * math.log(2))
        x = builder.select(builder.fcmp_ordered("<", x, floor), floor, x)
        # x = n ln 2 + r; adding the large constant rounds n into the lowest bits.
        large = constant(1.5 * 2**mantissa + bias)
        shifted = call(builder, "fmuladd", x, constant(1 / math.log(2)), large)
        n = builder.fsub(shifted, large)
        r = call(builder, "fmuladd", n, constant(-ln2_high), x)
        r = call(builder, "fmuladd", n, constant(-ln2_low), r)
        series = constant(1 / math.factorial(terms))
        for term in range(terms - 1, 0, -1):
            series = call(builder, "fmuladd", series, r, constant(1 / math.factorial(term)))
        exponent = builder.shl(builder.bitcast(shifted, integers), constant(mantissa, integers))
        power = builder.bitcast(exponent, x.type)
        return call(builder, "fmuladd", power, builder.fmul(series, r), builder.fsub(power, offset))

    return _elementwise(build, x, offset)


@inlined
def exp(x: Lanes) -> Lanes:
    """For ``x <= 0``."""
    return _exp_minus(x, 0.0)


@inlined
def expm1(x: Lanes) -> Lanes:
    """For ``x <= 0``."""
    return _exp_minus(x, 1.0)


def _tail_ratio(t: float) -> float:
    """The normal tail at ``z`` over ``exp(-z * z / 2)``, where ``t = (6 - 2 z) / (6 + z)``."""
    z = 6 * (1 - t) / (2 + t)
    return math.erfc(z / math.sqrt(2)) * math.exp(z * z / 2) / 2


_TAIL = tuple(cheb2poly(chebinterpolate(np.vectorize(_tail_ratio), 17))[::-1].tolist())


@inlined
def normal_cdf(z: Lanes) -> tuple[Lanes, Lanes]:
    """The normal distribution function and its slope."""
    # Beyond 12 the tail is below 1e-32, and its shape no longer matters.
    bell, near = exp(z * z * -0.5), if_at_most(magnitude(z), 12.0, magnitude(z), 12.0)
    t = (6.0 - 2.0 * near) / (6.0 + near)
    tail = t * 0.0
    for coefficient in _TAIL:
        tail = fma(tail, t, coefficient)
    return if_at_most(z, 0.0, tail * bell, 1.0 - tail * bell), bell * (2 * math.pi) ** -0.5


@intrinsic
def pointer(_: object, address: Type, like: Type) -> Typed:
    """An integer address as a pointer to values of the type of ``like``."""
    kind = types.CPointer(like)
    return kind(types.int64, like), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(kind)
    )


@intrinsic
def advance(_: object, start: Type, count: Type) -> Typed:
    """A pointer ``count`` values further on."""
    return start(start, types.int64), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@intrinsic
def splat(_: object, value: Type) -> Typed:
    kind = Lanes(value)
    return kind(value), lambda context, builder, _, v: _as_lanes(
        context, builder, v[0], value, kind
    )


@intrinsic
def load(_: object, tile: Type, unit: Type) -> Typed:
    kind = Lanes(tile.dtype)

    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> Value:
        return builder.load(
            _unit(builder, values[0], values[1], context.get_value_type(kind)), align=1
        )

    return kind(tile, types.int64), codegen


@intrinsic
def prefetch(_: object, tile: Type, unit: Type) -> Typed:
    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> Value:
        vector = context.get_value_type(Lanes(tile.dtype))
        fetch_ahead(builder, _unit(builder, values[0], values[1], vector))
        return context.get_dummy_value()

    return types.void(tile, types.int64), codegen


@intrinsic
def store(_: object, tile: Type, unit: Type, value: Type) -> Typed:
    def codegen(_: object, builder: IRBuilder, __: object, values: Values) -> None:
        tile, unit, value = values
        builder.store(value, _unit(builder, tile, unit, value.type), align=1)

    return types.void(tile, types.int64, Lanes(tile.dtype)), codegen
