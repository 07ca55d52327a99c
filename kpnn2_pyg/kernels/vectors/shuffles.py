"""Operations that move values between lanes: transposing, gathering and dot products.

They work on pieces of one register each, as LLVM would take wider ones through memory.
"""

from collections.abc import Iterable
from functools import partial
from itertools import product

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.extending import intrinsic

from kpnn2_pyg.kernels.vectors.instructions import (
    I64,
    Typed,
    Values,
    call,
    fetch_ahead,
    load_at,
    register_bits,
    shuffle,
    vector_at,
)
from kpnn2_pyg.kernels.vectors.lanes import LANES, Lanes

_PREFETCH_COLUMNS = 128


def _register(context: BaseContext, dtype: Type) -> ir.VectorType:
    return ir.VectorType(context.get_value_type(dtype), register_bits(context) // dtype.bitwidth)


def _joined(builder: IRBuilder, pieces: list[Value]) -> Value:
    while len(pieces) > 1:
        left, right, *pieces = pieces
        pieces.append(shuffle(builder, left, right, list(range(2 * left.type.count))))
    return pieces[0]


def _transpose(builder: IRBuilder, square: list[Value]) -> list[Value]:
    size, step = len(square), 1
    while step < size:
        # Swap the off-diagonal blocks of this size between two vectors.
        low = [i + size - step if i & step else i for i in range(size)]
        for i in (i for i in range(size) if not i & step):
            pair = square[i], square[i + step]
            square[i] = shuffle(builder, *pair, low)
            square[i + step] = shuffle(builder, *pair, [pick + step for pick in low])
        step *= 2
    return square


def _listed_units(builder: IRBuilder, tile: Value, units: Value) -> list[Value]:
    """Pointers to 16 listed units."""
    listed = [builder.zext(builder.load(builder.gep(units, [I64(i)])), I64) for i in range(LANES)]
    return [builder.gep(tile, [builder.mul(unit, I64(LANES))]) for unit in listed]


def _matrix_rows(builder: IRBuilder, block: Value, stride: Value, count: Value) -> list[Value]:
    """Pointers to 16 rows, each fetched ahead. Those past ``count`` repeat the last one."""
    last, rows = builder.sub(count, I64(1)), []
    for i in map(I64, range(LANES)):
        row = builder.select(builder.icmp_signed("<", i, last), i, last)
        rows.append(builder.gep(block, [builder.mul(row, stride)]))
        fetch_ahead(builder, builder.gep(rows[-1], [I64(_PREFETCH_COLUMNS)]))
    return rows


@intrinsic
def read_block(_: object, block: Type, stride: Type, count: Type, tile: Type) -> Typed:
    """Transpose 16 columns of ``count`` matrix rows into a tile. Spare lanes repeat the last."""

    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> None:
        block, stride, count, tile = values
        vector, rows = _register(context, dtype), _matrix_rows(builder, block, stride, count)
        size = vector.count
        for first, column in product(range(0, LANES, size), repeat=2):
            square = [load_at(builder, row, column, vector) for row in rows[first:][:size]]
            for unit, value in enumerate(_transpose(builder, square), column):
                place = vector_at(builder, tile, I64(unit * LANES + first), vector)
                builder.store(value, place, align=1)

    dtype = tile.dtype
    return types.void(block, types.int64, types.int64, tile), codegen


@intrinsic
def write_block(
    _: object, tile: Type, units: Type, block: Type, stride: Type, count: Type
) -> Typed:
    """Transpose 16 listed units of a tile into 16 columns of ``count`` matrix rows."""

    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> None:
        tile, units, block, stride, count = values
        vector, rows = _register(context, dtype), _matrix_rows(builder, block, stride, count)
        size, listed = vector.count, _listed_units(builder, tile, units)
        # Backwards, so that the last real sample overwrites the spare lanes.
        for first, column in product(range(LANES - size, -1, -size), range(0, LANES, size)):
            square = [load_at(builder, unit, first, vector) for unit in listed[column:][:size]]
            for row, value in reversed(list(enumerate(_transpose(builder, square), first))):
                builder.store(value, vector_at(builder, rows[row], I64(column), vector), align=1)

    dtype = tile.dtype
    return types.void(tile, units, block, types.int64, types.int64), codegen


def _lane_sums(builder: IRBuilder, square: list[Value]) -> Value:
    """The sum of each vector, as one vector. Shuffles within 128 bits are the cheapest."""
    size, group = len(square), min(len(square), 4)
    singles = [i - i % group + i % group // 2 + i % 2 * size for i in range(size)]
    pairs = [i // 4 * 4 + i % 2 + i % 4 // 2 * size for i in range(size)]
    quarters = [i // 4 * 8 + i % 4 for i in range(size)]
    steps = [(singles, group // 2), (pairs, 2), (quarters, 4), (quarters, 4)]
    for low, step in steps[: size.bit_length() - 1]:
        high = [i + step for i in low]
        square = [
            builder.fadd(shuffle(builder, a, b, low), shuffle(builder, a, b, high))
            for a, b in zip(square[::2], square[1::2], strict=True)
        ]
    return square[0]


def _pieces(builder: IRBuilder, unit: Value, vector: ir.VectorType) -> list[Value]:
    return [load_at(builder, unit, first, vector) for first in range(0, LANES, vector.count)]


def _dots(builder: IRBuilder, lefts: Iterable[list[Value]], rights: Iterable[list[Value]]) -> Value:
    """From 16 pairs of vectors in pieces."""
    sums, square = [], []
    for left, right in zip(lefts, rights, strict=True):
        total = builder.fmul(left[0], right[0])
        for pair in zip(left[1:], right[1:], strict=True):
            total = call(builder, "fmuladd", *pair, total)
        square.append(total)
        if len(square) == total.type.count:
            sums.append(_lane_sums(builder, square))
            square = []
    return _joined(builder, sums)


@intrinsic
def dots(_: object, left: Type, left_units: Type, right: Type, right_units: Type) -> Typed:
    """Sixteen dot products over the lanes, of listed units of two tiles, as one vector."""

    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> Value:
        read = partial(_pieces, builder, vector=_register(context, kind.dtype))
        sides = [map(read, _listed_units(builder, values[i], values[i + 1])) for i in (0, 2)]
        return _dots(builder, *sides)

    kind = Lanes(left.dtype)
    return kind(left, left_units, right, right_units), codegen


@intrinsic
def dots_with(_: object, left: Type, left_units: Type, right: Type) -> Typed:
    """As `dots`, with the first unit of the right tile in every product."""

    def codegen(context: BaseContext, builder: IRBuilder, _: object, values: Values) -> Value:
        read = partial(_pieces, builder, vector=_register(context, kind.dtype))
        lefts = map(read, _listed_units(builder, values[0], values[1]))
        return _dots(builder, lefts, [read(values[2])] * LANES)

    kind = Lanes(left.dtype)
    return kind(left, left_units, right), codegen
