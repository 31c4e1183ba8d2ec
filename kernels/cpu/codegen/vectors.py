"""Vectors of 16 floats, and pointer arithmetic, for compiled code.

LLVM splits a vector into as many registers as the host needs. Nothing here may be reassociated or contracted, so a
result depends on its inputs alone.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
FLOAT, HALF_FLOAT = ir.FloatType(), ir.HalfType()
INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
LARGEST_HALF = 65504.0
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.


class VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = VectorType("Vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from compiled code. A parameter of None takes any type."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                given = zip(cgutils.unpack_tuple(builder, packed[0]), arguments, parameters, strict=True)
                return emit(builder, *(convert(context, builder, *each) for each in given)) or context.get_dummy_value()

            return result(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(resolve)

    return define


def convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted is VECTOR and given is not VECTOR:
        return broadcast(builder, context.cast(builder, value, given, types.float32), LANES)
    return value if wanted is None else context.cast(builder, value, given, wanted)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(INT32, lanes)([0] * lanes))


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def emit_unpack_bfloat16(builder: Any, pairs: Any, index: int) -> Any:
    """A bfloat16 is the high half of a float32, so a shift or a mask widens either half of a 32-bit lane."""
    lanes = pairs.type.count
    wide = (
        builder.and_(pairs, pairs.type([-(1 << 16)] * lanes)) if index else builder.shl(pairs, pairs.type([16] * lanes))
    )
    return builder.bitcast(wide, ir.VectorType(FLOAT, lanes))


def emit_prefetch(builder: Any, address: Any) -> None:
    for_reading, to_keep, as_data = INT32(0), INT32(3), INT32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, to_keep, as_data)


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger of each pair, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_fold(builder: Any, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
    lanes = LANES
    while lanes > 1:
        lanes //= 2
        low, high = (ir.VectorType(INT32, lanes)(list(range(start, start + lanes))) for start in (0, lanes))
        vector = combine(builder.shuffle_vector(vector, vector, low), builder.shuffle_vector(vector, vector, high))
    return builder.extract_element(vector, INT32(0))


def pointer_to(element: Any) -> Any:
    """Converts an address, or another pointer."""
    kind = FLOAT if element == types.float32 else ir.IntType(element.bitwidth)
    return instruction(types.CPointer(element), None)(
        lambda builder, value: (builder.inttoptr if value.type == INT64 else builder.bitcast)(value, kind.as_pointer())
    )


def constant(value: float) -> Any:
    return FLOATS([value] * LANES)


splat = instruction(VECTOR, VECTOR)(lambda builder, value: value)
load = instruction(VECTOR, None)(lambda builder, pointer: emit_load(builder, pointer, FLOATS))
store = instruction(types.void, None, VECTOR)(emit_store)
fma = instruction(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
maximum = instruction(VECTOR, VECTOR, VECTOR)(emit_maximum)
minimum = instruction(VECTOR, VECTOR, VECTOR)(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
lane_sum = instruction(types.float32, VECTOR)(lambda builder, v: emit_fold(builder, builder.fadd, v))
lane_max = instruction(types.float32, VECTOR)(
    lambda builder, v: emit_fold(builder, lambda a, b: emit_maximum(builder, a, b), v)
)
float_of_bits = instruction(types.float32, types.int32)(lambda builder, bits: builder.bitcast(bits, FLOAT))
float_of_half = instruction(types.float32, types.uint16)(
    lambda builder, bits: builder.fpext(builder.bitcast(bits, HALF_FLOAT), FLOAT)
)
bits_of_float = instruction(types.int32, types.float32)(lambda builder, value: builder.bitcast(value, INT32))
half_of_float = instruction(types.uint16, types.float32)(
    lambda builder, value: builder.bitcast(builder.fptrunc(value, HALF_FLOAT), INT16)
)
nearest_integer = instruction(VECTOR, VECTOR)(
    lambda builder, vector: builder.fsub(builder.fadd(vector, constant(ROUNDER)), constant(ROUNDER))
)
as_bytes, as_halves, as_ints, as_floats = map(pointer_to, (types.int8, types.uint16, types.int32, types.float32))
as_words = pointer_to(types.int64)
copy_bytes = instruction(types.void, None, None, types.int64)(
    lambda builder, target, source, count: cgutils.raw_memcpy(builder, target, source, count, 1)
)
zero_bytes = instruction(types.void, None, types.int64)(
    lambda builder, target, count: cgutils.memset(builder, target, count, 0)
)
is_null = instruction(types.boolean, None)(cgutils.is_null)


@instruction(types.void, None, VECTOR)
def store_halves(builder: Any, pointer: Any, vector: Any) -> None:
    """Round to float16. Values beyond its range saturate."""
    vector = emit_maximum(builder, constant(-LARGEST_HALF), vector)
    vector = builder.select(builder.fcmp_ordered(">", vector, constant(LARGEST_HALF)), constant(LARGEST_HALF), vector)
    emit_store(builder, pointer, builder.fptrunc(vector, ir.VectorType(HALF_FLOAT, LANES)))


@instruction(types.void, None, VECTOR)
def store_bfloat16(builder: Any, pointer: Any, vector: Any) -> None:
    """Round to the nearest bfloat16, and a tie to the even one. NaN stays NaN."""
    bits, sixteen = builder.bitcast(vector, INTS), INTS([16] * LANES)
    odd = builder.and_(builder.lshr(bits, sixteen), INTS([1] * LANES))
    rounded = builder.lshr(builder.add(builder.add(bits, INTS([0x7FFF] * LANES)), odd), sixteen)
    rounded = builder.select(builder.fcmp_unordered("uno", vector, vector), INTS([0x7FC0] * LANES), rounded)
    emit_store(builder, pointer, builder.trunc(rounded, ir.VectorType(INT16, LANES)))


def integer_store(element: Any) -> Any:
    """Round to the nearest integer of this type, which must exist."""

    def emit(builder: Any, pointer: Any, vector: Any) -> None:
        rounded = builder.bitcast(builder.fadd(vector, constant(ROUNDER)), INTS)
        emit_store(builder, pointer, builder.trunc(rounded, ir.VectorType(element, LANES)))

    return instruction(types.void, None, VECTOR)(emit)


store_int8, store_int16 = integer_store(INT8), integer_store(INT16)


@instruction(VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_least(builder: Any, vector: Any, floor: Any, value: Any) -> Any:
    """`value` in the lanes where `vector` reaches `floor`, and zero in the others."""
    return builder.select(builder.fcmp_ordered(">=", vector, floor), value, constant(0))


@instruction(VECTOR, VECTOR, types.int32, types.int32)
def mask_outside(builder: Any, vector: Any, begin: Any, end: Any) -> Any:
    """Put -infinity in the lanes outside [begin, end)."""
    lane = INTS(list(range(LANES)))
    after = builder.icmp_signed(">=", lane, broadcast(builder, begin, LANES))
    before = builder.icmp_signed("<", lane, broadcast(builder, end, LANES))
    return builder.select(builder.and_(after, before), vector, constant(-math.inf))


@instruction(VECTOR, VECTOR, types.int32)
def mask_by_bits(builder: Any, vector: Any, bits: Any) -> Any:
    """Put -infinity in the lanes whose bit is clear."""
    own = builder.and_(broadcast(builder, bits, LANES), INTS([1 << lane for lane in range(LANES)]))
    return builder.select(builder.icmp_signed("!=", own, INTS([0] * LANES)), vector, constant(-math.inf))


@instruction(VECTOR, VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """e^x for x below 88, to a few units in the last place. It is exactly 1 at 0, and 0 below -60.

    The cut at -60 keeps later products clear of subnormal numbers, which are slow.
    """
    rounder = constant(ROUNDER)
    shifted = emit_fma(builder, x, constant(1 / math.log(2)), rounder)
    power = builder.fsub(shifted, rounder)
    coarse_ln2 = 355 / 512  # Few bits, so that its product with `power` is exact.
    rest = emit_fma(builder, power, constant(-coarse_ln2), x)
    rest = emit_fma(builder, power, constant(coarse_ln2 - math.log(2)), rest)
    series = constant(1 / math.factorial(6))
    for term in reversed(range(6)):
        series = emit_fma(builder, series, rest, constant(1 / math.factorial(term)))
    exponent = builder.shl(builder.bitcast(shifted, INTS), INTS([23] * LANES))
    scale = builder.bitcast(builder.add(exponent, builder.bitcast(constant(1), INTS)), FLOATS)
    return builder.select(builder.fcmp_ordered("<", x, constant(-60)), constant(0), builder.fmul(series, scale))


def define_arithmetic(operators: list[Any], name: str) -> None:
    apply = instruction(VECTOR, VECTOR, VECTOR)(lambda builder, a, b: getattr(builder, name)(a, b))
    for symbol in operators:
        overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None)


define_arithmetic([operator.add, operator.iadd], "fadd")
define_arithmetic([operator.sub], "fsub")
define_arithmetic([operator.mul], "fmul")
define_arithmetic([operator.truediv], "fdiv")


def resolve_offset(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, values: builder.gep(values[0], [values[1]])


offset = intrinsic(resolve_offset)
overload(operator.add)(lambda a, b: (lambda a, b: offset(a, b)) if isinstance(a, types.CPointer) else None)
