"""SIMD operations on vectors of 16 floats, for compiled code. Vectors also have + - * and /.

LLVM splits a vector into as many registers as the host needs. It may not reorder or fuse these operations, so rounding
does not depend on the surrounding code. Functions whose names start with `emit_` take LLVM values, for code generators.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import overload

from chairlift.kernels.cpu.codegen.compiler import HOST_HAS_FMA
from chairlift.kernels.cpu.codegen.intrinsics import (
    ANY_TYPE,
    FLOAT,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INTS,
    LANES,
    LLVM_FLOAT16,
    VECTOR,
    broadcast,
    emit_call,
    emit_load,
    emit_store,
    instruction,
)

LARGEST_FLOAT16 = 65504.0
BFLOAT16_NAN = 0x7FC0
MANTISSA_BITS = 23  # Of a float32.
EXPONENT_BIAS = 127
ROUNDING_BIAS = 1.5 * 2**MANTISSA_BITS  # Adding it to a float32 leaves the nearest integer in the low bits.
LOWEST_EXPONENT = -60  # `exp2` gives 0 below this, which keeps later products clear of the slow subnormal numbers.
# A polynomial that is within 1e-7 of 2^x on [-0.5, 0.5], from interpolation at Chebyshev nodes. The constant is first.
EXP2_SERIES = (1.00000008, 0.69314719, 0.24022107, 0.05550357, 0.00967603, 0.00133909)
MINUS_INFINITY = FLOATS(-math.inf)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once. Without FMA it is rounded twice, or else each lane would call the C library."""
    if not HOST_HAS_FMA:
        return builder.fadd(builder.fmul(a, b), c)
    return emit_call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger of each pair, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    """The smaller of each pair, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def emit_unpack_bfloat16(builder: Any, pairs: Any, index: int) -> Any:
    """Widen the first or second bfloat16 of each 32-bit lane to float32. A bfloat16 is a float32's high half."""
    wide = builder.shl(pairs, pairs.type(16)) if index == 0 else builder.and_(pairs, pairs.type(~0xFFFF))
    return builder.bitcast(wide, ir.VectorType(FLOAT, pairs.type.count))


def emit_reduce(builder: Any, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
    """Combine the vector's two halves, again and again, until one number is left."""
    lanes = LANES
    while lanes > 1:
        lanes //= 2
        indices = ir.VectorType(INT32, lanes)
        low = builder.shuffle_vector(vector, vector, indices(list(range(lanes))))
        high = builder.shuffle_vector(vector, vector, indices(list(range(lanes, 2 * lanes))))
        vector = combine(low, high)
    return builder.extract_element(vector, INT32(0))


splat = instruction(VECTOR, VECTOR)(lambda builder, value: value)  # A number in every lane.
load = instruction(VECTOR, ANY_TYPE)(lambda builder, pointer: emit_load(builder, pointer, FLOATS))
store = instruction(types.void, ANY_TYPE, VECTOR)(emit_store)
fma = instruction(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
maximum = instruction(VECTOR, VECTOR, VECTOR)(emit_maximum)
minimum = instruction(VECTOR, VECTOR, VECTOR)(emit_minimum)


@instruction(types.float32, VECTOR)
def lane_sum(builder: Any, vector: Any) -> Any:
    return emit_reduce(builder, builder.fadd, vector)


@instruction(types.float32, VECTOR)
def lane_max(builder: Any, vector: Any) -> Any:
    return emit_reduce(builder, functools.partial(emit_maximum, builder), vector)


@instruction(VECTOR, VECTOR)
def nearest_integer(builder: Any, vector: Any) -> Any:
    return builder.fsub(builder.fadd(vector, FLOATS(ROUNDING_BIAS)), FLOATS(ROUNDING_BIAS))


@instruction(types.void, ANY_TYPE, VECTOR)
def store_float16(builder: Any, pointer: Any, vector: Any) -> None:
    """Round to float16. Values beyond its range saturate, and NaN stays NaN."""
    vector = emit_maximum(builder, FLOATS(-LARGEST_FLOAT16), vector)
    vector = emit_minimum(builder, FLOATS(LARGEST_FLOAT16), vector)
    emit_store(builder, pointer, builder.fptrunc(vector, ir.VectorType(LLVM_FLOAT16, LANES)))


@instruction(types.void, ANY_TYPE, VECTOR)
def store_bfloat16(builder: Any, pointer: Any, vector: Any) -> None:
    """Round to the nearest bfloat16, and a tie to the even one. NaN stays NaN."""
    bits = builder.bitcast(vector, INTS)
    odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    biased = builder.add(builder.add(bits, INTS(0x7FFF)), odd)
    rounded = builder.lshr(biased, INTS(16))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    rounded = builder.select(is_nan, INTS(BFLOAT16_NAN), rounded)
    emit_store(builder, pointer, builder.trunc(rounded, ir.VectorType(INT16, LANES)))


def integer_store(element: Any) -> Any:
    """Makes a store that rounds to the nearest integer. The values must fit the LLVM integer type `element`."""

    @instruction(types.void, ANY_TYPE, VECTOR)
    def store_integers(builder: Any, pointer: Any, vector: Any) -> None:
        rounded = builder.bitcast(builder.fadd(vector, FLOATS(ROUNDING_BIAS)), INTS)
        emit_store(builder, pointer, builder.trunc(rounded, ir.VectorType(element, LANES)))

    return store_integers


store_int8 = integer_store(INT8)
store_int16 = integer_store(INT16)


@instruction(types.void, ANY_TYPE, VECTOR, VECTOR, VECTOR)
def store_uint16_pairs(builder: Any, pointer: Any, first: Any, second: Any, factor: Any) -> None:
    """Multiply two vectors by `factor`, round them to integers that must fit a uint16, and store them interleaved."""
    low, high = (
        builder.bitcast(emit_fma(builder, each, factor, FLOATS(ROUNDING_BIAS)), INTS) for each in (first, second)
    )
    emit_store(builder, pointer, builder.or_(builder.and_(low, INTS(0xFFFF)), builder.shl(high, INTS(16))))


@instruction(VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_least(builder: Any, vector: Any, threshold: Any, value: Any) -> Any:
    """`value` in the lanes where `vector` reaches `threshold`, and zero in the others."""
    return builder.select(builder.fcmp_ordered(">=", vector, threshold), value, FLOATS(0))


def emit_fill_outside(builder: Any, vector: Any, begin: Any, end: Any, fill: Any = MINUS_INFINITY) -> Any:
    """Put `fill` in the lanes outside [begin, end)."""
    lane = INTS(list(range(LANES)))
    from_begin = builder.icmp_signed(">=", lane, broadcast(builder, begin, LANES))
    before_end = builder.icmp_signed("<", lane, broadcast(builder, end, LANES))
    return builder.select(builder.and_(from_begin, before_end), vector, fill)


fill_outside = instruction(VECTOR, VECTOR, types.int32, types.int32, VECTOR)(emit_fill_outside)
mask_outside = instruction(VECTOR, VECTOR, types.int32, types.int32)(emit_fill_outside)  # Fills with -infinity.


@instruction(VECTOR, VECTOR, types.int32)
def mask_by_bits(builder: Any, vector: Any, bits: Any) -> Any:
    """Put -infinity in the lanes whose bit is clear."""
    own_bit = builder.and_(broadcast(builder, bits, LANES), INTS([1 << lane for lane in range(LANES)]))
    return builder.select(builder.icmp_signed("!=", own_bit, INTS(0)), vector, FLOATS(-math.inf))


@instruction(VECTOR, VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """e^x for x below 88, to a few units in the last place. It is exactly 1 at 0, and 0 below -60.

    The result is 2^power * e^remainder, whose second factor comes from a Taylor series.
    Giving 0 below -60 keeps later products clear of subnormal numbers, which are slow.
    """
    shifted = emit_fma(builder, x, FLOATS(1 / math.log(2)), FLOATS(ROUNDING_BIAS))
    power = builder.fsub(shifted, FLOATS(ROUNDING_BIAS))
    coarse_ln2 = 355 / 512  # Few bits, so that its product with `power` is exact.
    remainder = emit_fma(builder, power, FLOATS(-coarse_ln2), x)
    remainder = emit_fma(builder, power, FLOATS(coarse_ln2 - math.log(2)), remainder)
    series = FLOATS(1 / math.factorial(6))
    for term in reversed(range(6)):
        series = emit_fma(builder, series, remainder, FLOATS(1 / math.factorial(term)))
    exponent = builder.shl(builder.bitcast(shifted, INTS), INTS(MANTISSA_BITS))
    scale = builder.bitcast(builder.add(exponent, builder.bitcast(FLOATS(1), INTS)), FLOATS)
    return builder.select(builder.fcmp_ordered("<", x, FLOATS(-60)), FLOATS(0), builder.fmul(series, scale))


@instruction(VECTOR, VECTOR)
def exp2(builder: Any, x: Any) -> Any:
    """2^x for x below 127, to a few units in the last place. It takes fewer instructions than `exp`."""
    bias = FLOATS(ROUNDING_BIAS + EXPONENT_BIAS)
    shifted = builder.fadd(x, bias)  # The low bits are now the exponent field of 2^round(x).
    remainder = builder.fsub(x, builder.fsub(shifted, bias))
    series = FLOATS(EXP2_SERIES[-1])
    for coefficient in reversed(EXP2_SERIES[:-1]):
        series = emit_fma(builder, series, remainder, FLOATS(coefficient))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS(MANTISSA_BITS)), FLOATS)
    is_negligible = builder.fcmp_ordered("<", x, FLOATS(LOWEST_EXPONENT))
    return builder.select(is_negligible, FLOATS(0), builder.fmul(series, power))


def define_arithmetic(operators: list[Any], llvm_name: str) -> None:
    """Make the Python operators emit the given LLVM instruction wherever either operand is a vector."""
    apply = instruction(VECTOR, VECTOR, VECTOR)(lambda builder, a, b: getattr(builder, llvm_name)(a, b))
    for symbol in operators:
        overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None)


define_arithmetic([operator.add, operator.iadd], "fadd")
define_arithmetic([operator.sub], "fsub")
define_arithmetic([operator.mul], "fmul")
define_arithmetic([operator.truediv], "fdiv")
