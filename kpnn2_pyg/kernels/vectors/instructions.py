"""The LLVM instructions that `lanes` and `shuffles` are built from."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

# What an intrinsic returns: its signature, and the function that writes its code.
Typed = tuple[Signature, Callable[..., Value]]
Values = Sequence[Value]

I32 = ir.IntType(32)
I64 = ir.IntType(64)


def register_bits(context: BaseContext) -> int:
    """The width of the vector registers of the processor that Numba compiles for."""
    features = context.codegen().magic_tuple()[2].split(",")
    return 512 if "+avx512f" in features else 256 if "+avx" in features else 128


def shuffle(builder: IRBuilder, left: Value, right: Value, picks: list[int]) -> Value:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def vector_at(builder: IRBuilder, pointer: Value, offset: Value, vector: ir.VectorType) -> Value:
    element = builder.gep(pointer, [offset])
    return builder.bitcast(element, vector.as_pointer())


def load_at(builder: IRBuilder, start: Value, offset: int, vector: ir.VectorType) -> Value:
    return builder.load(vector_at(builder, start, I64(offset), vector), align=1)


def fetch_ahead(builder: IRBuilder, address: Value) -> None:
    """A hint to read ahead, harmless past the end of memory."""
    byte_pointer = ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [byte_pointer, I32, I32, I32])
    declared = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(declared, [builder.bitcast(address, byte_pointer), I32(0), I32(3), I32(1)])


def call(builder: IRBuilder, name: str, *operands: Value) -> Value:
    """One of LLVM's functions of vectors of real numbers."""
    vector = operands[0].type
    bits = 32 if isinstance(vector.element, ir.FloatType) else 64
    signature = ir.FunctionType(vector, [vector] * len(operands))
    full_name = f"llvm.{name}.v{vector.count}f{bits}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), operands
    )
