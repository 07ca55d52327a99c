"""Vectors of 16 samples for Numba, on LLVM's generic vector type, so portable to any CPU.

A *tile* is a pointer to consecutive vectors, one per unit. Nothing here checks bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
NEARBY = 2 * LANES

# Decorators for the parts of a kernel. Wrappers to call them from Python would slow compiling.
compiled = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)

_PREFETCH_COLUMNS = 128
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def _shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_I32, LANES), picks))


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(kind), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, kind.dtype), _I32(0))
    return _shuffle(builder, first, empty, [0] * LANES)


def _vector_at(builder: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    element = builder.gep(pointer, [offset])
    return builder.bitcast(element, vector.as_pointer())


def _unit(builder: Any, tile: Any, unit: Any, vector: Any) -> Any:
    return _vector_at(builder, tile, builder.mul(unit, _I64(LANES)), vector)


def _call(builder: Any, name: str, *operands: Any) -> Any:
    vector = operands[0].type
    bits = 32 if isinstance(vector.element, ir.FloatType) else 64
    declared = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * len(operands)), f"llvm.{name}.v16f{bits}"
    )
    return builder.call(declared, operands)


def _prefetch(builder: Any, address: Any) -> None:
    """A hint to read ahead, harmless past the end of memory."""
    byte_pointer = ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [byte_pointer, _I32, _I32, _I32])
    declared = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(declared, [builder.bitcast(address, byte_pointer), _I32(0), _I32(3), _I32(1)])


def _elementwise(emit: Callable[..., Any], *given: Any) -> Any:
    """Signature and code of an operation on vectors; scalars are broadcast."""
    kind = next(k for k in given if isinstance(k, Lanes))

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs = zip(values, given, strict=True)
        return emit(builder, *(_as_lanes(context, builder, v, k, kind) for v, k in pairs))

    return kind(*given), codegen


def _define_operator(function: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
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
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``."""
    return _elementwise(lambda builder, *v: _call(builder, "fmuladd", *v), a, b, c)


@intrinsic
def copysign(_: Any, size: Any, sign: Any) -> Any:
    return _elementwise(lambda builder, *v: _call(builder, "copysign", *v), size, sign)


@intrinsic
def if_at_most(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """``then`` where ``left <= right``; ``otherwise`` elsewhere, NaN included."""

    def emit(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", a, b), yes, no)

    return _elementwise(emit, left, right, then, otherwise)


@intrinsic
def keep(_: Any, value: Any, count: Any) -> Any:
    """The first ``count`` lanes, and 0 in the others."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        limit = _as_lanes(context, builder, values[1], types.int64, Lanes(types.int32))
        kept = builder.icmp_signed("<", ir.Constant(limit.type, list(range(LANES))), limit)
        return builder.select(kept, values[0], values[0].type(None))

    return value(value, types.int64), codegen


@intrinsic
def lane_sum(_: Any, value: Any) -> Any:
    def codegen(_: Any, builder: Any, __: Any, values: Any) -> Any:
        total = values[0]
        for step in (8, 4, 2, 1):
            swapped = _shuffle(builder, total, total, [i ^ step for i in range(LANES)])
            total = builder.fadd(total, swapped)
        return builder.extract_element(total, _I32(0))

    return value.dtype(value), codegen


@intrinsic
def first_lane(_: Any, value: Any) -> Any:
    return value.dtype(value), lambda _, builder, __, v: builder.extract_element(v[0], _I32(0))


@intrinsic
def exp_minus(_: Any, x: Any, offset: Any) -> Any:
    """``exp(x) - offset`` for ``x <= 0``. An offset of 1 loses no precision near zero."""
    bits = x.dtype.bitwidth
    mantissa, bias, terms = (23, 127, 7) if bits == 32 else (52, 1023, 13)
    ln2_high, ln2_low = 0.693145751953125, 1.42860682030941723212e-6

    def emit(builder: Any, x: Any, offset: Any) -> Any:
        integers = ir.VectorType(ir.IntType(bits), LANES)

        def constant(value: float, kind: Any = x.type) -> Any:
            return ir.Constant(kind, [value] * LANES)

        # At this floor the power of two below has an exponent field of zero, so is exactly 0.
        floor = constant(-bias * math.log(2))
        x = builder.select(builder.fcmp_ordered("<", x, floor), floor, x)
        # x = n ln 2 + r; adding the large constant rounds n into the lowest bits.
        large = constant(1.5 * 2**mantissa + bias)
        shifted = _call(builder, "fmuladd", x, constant(1 / math.log(2)), large)
        n = builder.fsub(shifted, large)
        r = _call(builder, "fmuladd", n, constant(-ln2_high), x)
        r = _call(builder, "fmuladd", n, constant(-ln2_low), r)
        series = constant(1 / math.factorial(terms))
        for term in range(terms - 1, 0, -1):
            series = _call(builder, "fmuladd", series, r, constant(1 / math.factorial(term)))
        exponent = builder.shl(builder.bitcast(shifted, integers), constant(mantissa, integers))
        power = builder.bitcast(exponent, x.type)
        return _call(
            builder, "fmuladd", power, builder.fmul(series, r), builder.fsub(power, offset)
        )

    return _elementwise(emit, x, offset)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An integer address as a pointer to values of the type of ``like``."""
    kind = types.CPointer(like)
    return kind(types.int64, like), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(kind)
    )


@intrinsic
def advance(_: Any, start: Any, count: Any) -> Any:
    """A pointer ``count`` values further on."""
    return start(start, types.int64), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@intrinsic
def splat(_: Any, value: Any) -> Any:
    kind = Lanes(value)
    return kind(value), lambda context, builder, _, v: _as_lanes(
        context, builder, v[0], value, kind
    )


@intrinsic
def load(_: Any, tile: Any, unit: Any) -> Any:
    kind = Lanes(tile.dtype)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(
            _unit(builder, values[0], values[1], context.get_value_type(kind)), align=1
        )

    return kind(tile, types.int64), codegen


@intrinsic
def load_nearby(_: Any, values: Any, places: Any) -> Any:
    """The values at 16 ascending 32-bit places. It reads `NEARBY` values, which must span them."""
    kind = Lanes(values.dtype)

    def codegen(context: Any, builder: Any, _: Any, given: Any) -> Any:
        vector, integers = context.get_value_type(kind), ir.VectorType(_I32, LANES)
        listed = builder.load(builder.bitcast(given[1], integers.as_pointer()), align=1)
        start = builder.gep(given[0], [builder.zext(builder.load(given[1]), _I64)])
        offsets = builder.sub(listed, _shuffle(builder, listed, listed, [0] * LANES))
        lanes, halves = builder.and_(offsets, integers([LANES - 1] * LANES)), []
        # LLVM makes one permutation of each half, where the processor has such an instruction.
        for half in range(2):
            window = builder.load(_unit(builder, start, _I64(half), vector), align=1)
            picked = vector(None)
            for i in map(_I32, range(LANES)):
                value = builder.extract_element(window, builder.extract_element(lanes, i))
                picked = builder.insert_element(picked, value, i)
            halves.append(picked)
        return builder.select(builder.icmp_unsigned("==", offsets, lanes), *halves)

    return kind(values, places), codegen


@intrinsic
def prefetch(_: Any, tile: Any, unit: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector = context.get_value_type(Lanes(tile.dtype))
        _prefetch(builder, _unit(builder, values[0], values[1], vector))
        return context.get_dummy_value()

    return types.void(tile, types.int64), codegen


@intrinsic
def store(_: Any, tile: Any, unit: Any, value: Any) -> Any:
    def codegen(_: Any, builder: Any, __: Any, values: Any) -> None:
        tile, unit, value = values
        builder.store(value, _unit(builder, tile, unit, value.type), align=1)

    return types.void(tile, types.int64, Lanes(tile.dtype)), codegen


def _interleave(builder: Any, left: Any, right: Any, step: int) -> tuple[Any, Any]:
    """Swap the off-diagonal blocks of size ``step`` between two vectors."""
    low = [i + LANES - step if i & step else i for i in range(LANES)]
    return (
        _shuffle(builder, left, right, low),
        _shuffle(builder, left, right, [i + step for i in low]),
    )


def _transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    for step in (1, 2, 4, 8):
        for i in range(LANES):
            if not i & step:
                vectors[i], vectors[i + step] = _interleave(
                    builder, vectors[i], vectors[i + step], step
                )
    return vectors


def _listed_units(builder: Any, tile: Any, units: Any, vector: Any) -> list[Any]:
    listed = [builder.load(builder.gep(units, [_I64(i)])) for i in range(LANES)]
    return [
        builder.load(_unit(builder, tile, builder.zext(unit, _I64), vector), align=1)
        for unit in listed
    ]


def _matrix_rows(builder: Any, block: Any, stride: Any, count: Any, vector: Any) -> list[Any]:
    """Pointers to 16 rows; those past ``count`` repeat the last one."""
    last = builder.sub(count, _I64(1))
    rows = [
        builder.select(builder.icmp_signed("<", _I64(i), last), _I64(i), last) for i in range(LANES)
    ]
    return [_vector_at(builder, block, builder.mul(row, stride), vector) for row in rows]


def _prefetch_block(builder: Any, block: Any, stride: Any, count: Any, vector: Any) -> None:
    ahead = builder.gep(block, [_I64(_PREFETCH_COLUMNS)])
    for row in _matrix_rows(builder, ahead, stride, count, vector):
        _prefetch(builder, row)


@intrinsic
def read_block(_: Any, block: Any, stride: Any, count: Any, tile: Any) -> Any:
    """Transpose 16 columns of ``count`` matrix rows into a tile. Spare lanes become 0."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        block, stride, count, tile = values
        vector = context.get_value_type(kind)
        rows = [
            builder.select(
                builder.icmp_signed("<", _I64(i), count), builder.load(row, align=1), vector(None)
            )
            for i, row in enumerate(_matrix_rows(builder, block, stride, count, vector))
        ]
        _prefetch_block(builder, block, stride, count, vector)
        for unit, value in enumerate(_transpose(builder, rows)):
            builder.store(value, _unit(builder, tile, _I64(unit), vector), align=1)

    kind = Lanes(tile.dtype)
    return types.void(block, types.int64, types.int64, tile), codegen


@intrinsic
def write_block(_: Any, tile: Any, units: Any, block: Any, stride: Any, count: Any) -> Any:
    """Transpose 16 listed units of a tile into 16 columns of ``count`` matrix rows."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        tile, units, block, stride, count = values
        vector = context.get_value_type(kind)
        samples = _transpose(builder, _listed_units(builder, tile, units, vector))
        rows = _matrix_rows(builder, block, stride, count, vector)
        _prefetch_block(builder, block, stride, count, vector)
        # Backwards, so that the last real sample overwrites the spare lanes.
        for value, row in reversed(list(zip(samples, rows, strict=True))):
            builder.store(value, row, align=1)

    kind = Lanes(tile.dtype)
    return types.void(tile, units, block, types.int64, types.int64), codegen


def _lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """The sum of each of 16 vectors, as one vector. Shuffles within 128 bits are the cheapest."""
    lanes = range(LANES)
    singles = [i // 4 * 4 + (0, 16, 1, 17)[i % 4] for i in lanes]
    pairs = [i // 4 * 4 + (0, 1, 16, 17)[i % 4] for i in lanes]
    quarters = [i // 4 * 8 + i % 4 for i in lanes]
    for low, step in ((singles, 2), (pairs, 2), (quarters, 4), (quarters, 4)):
        high = [i + step for i in low]
        vectors = [
            builder.fadd(_shuffle(builder, a, b, low), _shuffle(builder, a, b, high))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@intrinsic
def dots(_: Any, left: Any, left_units: Any, right: Any, right_units: Any) -> Any:
    """Sixteen dot products over the lanes, of listed units of two tiles, as one vector."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector = context.get_value_type(kind)
        sides = [_listed_units(builder, values[i], values[i + 1], vector) for i in (0, 2)]
        return _lane_sums(builder, list(map(builder.fmul, *sides)))

    kind = Lanes(left.dtype)
    return kind(left, left_units, right, right_units), codegen


@intrinsic
def dots_with(_: Any, tile: Any, units: Any, right: Any) -> Any:
    """As `dots`, with one vector on the right."""

    def codegen(_: Any, builder: Any, __: Any, values: Any) -> Any:
        listed = _listed_units(builder, values[0], values[1], values[2].type)
        return _lane_sums(builder, [builder.fmul(left, values[2]) for left in listed])

    return right(tile, units, right), codegen
