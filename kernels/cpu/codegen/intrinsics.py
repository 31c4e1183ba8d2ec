"""What the Numba-compiled kernels need beyond Python: a vector type, pointer arithmetic, and the bits of floats."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16  # The floats in a `VECTOR`, whatever the width of the processor's registers.

FLOAT = ir.FloatType()
LLVM_FLOAT16 = ir.HalfType()
INT8 = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOATS = ir.VectorType(FLOAT, LANES)
INTS = ir.VectorType(INT32, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's counterpart of the LLVM vector type `FLOATS`."""


VECTOR = VectorType("Vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))

ANY_TYPE = None  # Declares a parameter whose argument is passed on unconverted, such as any pointer.


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Decorates `emit(builder, *values)`, which writes LLVM IR, to make a Numba intrinsic with the given types."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(typing_context: Any, *argument_types: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                converted = [
                    cast_argument(context, builder, value, given, wanted)
                    for value, given, wanted in zip(values, argument_types, parameters, strict=True)
                ]
                emitted = emit(builder, *converted)
                return context.get_dummy_value() if emitted is None else emitted

            return result(types.StarArgTuple.from_types(argument_types)), generate

        return intrinsic(resolve)

    return define


def cast_argument(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    """Cast an argument to its parameter's type. A number that is given for a vector fills all the lanes."""
    if wanted is ANY_TYPE:
        return value
    if wanted is VECTOR and given is not VECTOR:
        return broadcast(builder, context.cast(builder, value, given, types.float32), LANES)
    return context.cast(builder, value, given, wanted)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(INT32, lanes)([0] * lanes))


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def pointer_to(element: Any) -> Any:
    """Make a function that casts an address, or any pointer, to a pointer to this Numba type."""
    target = (FLOAT if element == types.float32 else ir.IntType(element.bitwidth)).as_pointer()

    @instruction(types.CPointer(element), ANY_TYPE)
    def cast(builder: Any, value: Any) -> Any:
        return builder.inttoptr(value, target) if value.type == INT64 else builder.bitcast(value, target)

    return cast


as_bytes = pointer_to(types.int8)
as_shorts = pointer_to(types.uint16)
as_ints = pointer_to(types.int32)
as_longs = pointer_to(types.int64)
as_floats = pointer_to(types.float32)
address_of = instruction(types.int64, ANY_TYPE)(lambda builder, pointer: builder.ptrtoint(pointer, INT64))
is_null = instruction(types.boolean, ANY_TYPE)(cgutils.is_null)


def resolve_offset(typing_context: Any, pointer: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, elements = values
        return builder.gep(address, [elements])

    return pointer(pointer, types.int64), generate


offset = intrinsic(resolve_offset)
# As in C, a pointer plus an integer is that many elements further on.
overload(operator.add)(lambda a, b: (lambda a, b: offset(a, b)) if isinstance(a, types.CPointer) else None)


@instruction(types.void, ANY_TYPE, ANY_TYPE, types.int64)
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, target, source, count, 1)


@instruction(types.void, ANY_TYPE, types.int64)
def zero_bytes(builder: Any, target: Any, count: Any) -> None:
    cgutils.memset(builder, target, count, 0)


@instruction(types.float32, types.int32)
def float_of_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, FLOAT)


@instruction(types.int32, types.float32)
def bits_of_float(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, INT32)


@instruction(types.float32, types.uint16)
def from_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, LLVM_FLOAT16), FLOAT)


@instruction(types.uint16, types.float32)
def to_float16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, LLVM_FLOAT16), INT16)
