"""Rounds a row of activations to int8, with a scale for each sum group. `layouts.py` defines the terms.

A stretch is 128 inputs, which hold one to eight whole sum groups. A stretch is treated as one long vector, so that all
its groups share the instructions that find their peaks, scales and totals. LLVM splits the vector into registers.

An integer cannot be NaN or infinite, so a group that holds such a number gets a scale that is NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import (
    ANY_TYPE,
    FLOAT,
    INT8,
    INT16,
    INT32,
    INT64,
    as_floats,
    emit_call,
    emit_load,
    emit_store,
    instruction,
)
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats
from chairlift.kernels.cpu.codegen.vectors import MANTISSA_BITS, ROUNDING_BIAS, emit_maximum
from chairlift.kernels.cpu.layouts import (
    K_ALIGNMENT,
    K_BLOCK,
    SUM_SHIFT,
    SUM_START,
    TOTALS_EMPTY_SUM,
    TOTALS_HIGH_BYTES,
    TOTALS_LOW_BYTES,
    TOTALS_SUM_START,
    X_SCALE,
    X_TOTAL,
    Layout,
)
from chairlift.kernels.cpu.minimums import SECTION_GROUPS
from chairlift.kernels.weight_format import LARGEST_INT8, LONGEST_GROUP, SUPER_GROUP

STRETCH = LONGEST_GROUP
SMALLEST_SCALE = 1e-15  # The product of two scales must not be a subnormal number, which would be slow.
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
ALL_BUT_SIGN = 0x7FFFFFFF
# The magnitudes of a section's totals add up to at most this. Each total then fits in two int8s, and the sum of the
# totals' products with six-bit minimums fits in a float's mantissa.
LARGEST_SECTION_TOTAL = 32_000


def like(vector: Any, element: Any) -> Any:
    """The type of a vector with as many lanes, of another element."""
    return ir.VectorType(element, vector.type.count)


def emit_pick(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(lanes))(list(lanes)))


def emit_fold(builder: Any, combine: Callable[[Any, Any], Any], vector: Any, group: int, to: int = 1) -> Any:
    """Combine the two halves of each `group` lanes, again and again, until each group has `to` lanes left."""
    while group > to:
        group //= 2
        first_halves = [lane for lane in range(vector.type.count) if lane // group % 2 == 0]
        second_halves = [lane + group for lane in first_halves]
        vector = combine(emit_pick(builder, vector, first_halves), emit_pick(builder, vector, second_halves))
    return vector


def emit_magnitude_bits(builder: Any, floats: Any) -> Any:
    """The bits of each magnitude. As integers they have the magnitudes' order, with NaN above infinity."""
    bits = builder.bitcast(floats, like(floats, INT32))
    return builder.and_(bits, bits.type(ALL_BUT_SIGN))


def emit_scales(builder: Any, magnitudes: Any, largest_integer: int, power_of_two: bool) -> Any:
    """The smallest scales that bring these magnitudes within `largest_integer`."""
    floats = magnitudes.type
    scales = emit_maximum(builder, builder.fmul(magnitudes, floats(1 / largest_integer)), floats(SMALLEST_SCALE))
    if not power_of_two:
        return scales
    ints = like(scales, INT32)
    rounded_up = builder.and_(builder.add(builder.bitcast(scales, ints), ints(MANTISSA_MASK)), ints(~MANTISSA_MASK))
    return builder.bitcast(rounded_up, floats)


def emit_round(builder: Any, values: Any, scales: Any) -> Any:
    """The nearest int32s to values / scale. Consecutive values share a scale, if there are fewer scales than values."""
    group = values.type.count // scales.type.count
    inverses = builder.fdiv(scales.type(1), scales)
    scaled = builder.fmul(values, emit_pick(builder, inverses, [lane // group for lane in range(values.type.count)]))
    bias = values.type(ROUNDING_BIAS)
    ints = like(values, INT32)
    return builder.sub(builder.bitcast(builder.fadd(scaled, bias), ints), builder.bitcast(bias, ints))


def emit_read_stretch(builder: Any, x: Any, inputs_left: Any) -> Any:
    """Load a stretch. If the row ends sooner, the rest are zeros, and no memory past the row's end is read."""
    piece_type = ir.VectorType(FLOAT, K_ALIGNMENT)
    pieces = []
    for start in range(0, STRETCH, K_ALIGNMENT):
        is_in_row = builder.icmp_signed("<", INT64(start), inputs_left)
        piece = emit_load(builder, builder.gep(x, [builder.select(is_in_row, INT64(start), INT64(0))]), piece_type)
        pieces.append(builder.select(is_in_row, piece, piece_type(None)))
    while len(pieces) > 1:
        count = 2 * pieces[0].type.count
        joined = ir.VectorType(INT32, count)(list(range(count)))
        pieces = [builder.shuffle_vector(a, b, joined) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def emit_quantize_stretch(layout: Layout, builder: Any, x: Any, inputs_left: Any, out: Any, metadata: Any) -> None:
    """`metadata` points to the first group's entry in the `X_SCALE` array."""

    def write(array: int, vector: Any) -> None:
        emit_store(builder, builder.gep(metadata, [INT64(array * K_BLOCK // layout.sum_group)]), vector)

    def larger(a: Any, b: Any) -> Any:
        return emit_call(builder, f"llvm.smax.v{a.type.count}i32", a.type, a, b)

    values = emit_read_stretch(builder, x, inputs_left)
    peak_bits = emit_fold(builder, larger, emit_magnitude_bits(builder, values), layout.sum_group)
    floats = like(peak_bits, FLOAT)
    peaks = builder.bitcast(peak_bits, floats)
    scales = emit_scales(builder, peaks, LARGEST_INT8, power_of_two=layout.sums_in_mantissa)
    rounded = emit_round(builder, values, scales)
    emit_store(builder, out, builder.trunc(rounded, like(rounded, INT8)))

    # A 32-bit lane of the instruction takes four inputs, so keep a total for each of those four places at first.
    place_totals = emit_fold(builder, builder.add, rounded, layout.sum_group, to=4)
    totals = emit_fold(builder, builder.add, place_totals, 4)
    sum_starts = builder.mul(totals, totals.type(-layout.centre))
    zero_or_nan = builder.fmul(peaks, floats(0))
    if layout.sums_in_mantissa:
        empty_sums = builder.fmul(scales, floats(ROUNDING_BIAS))
        write(X_SCALE, builder.fadd(empty_sums, zero_or_nan))
        write(SUM_START, builder.add(builder.bitcast(empty_sums, totals.type), sum_starts))
    else:
        write(X_SCALE, builder.fadd(scales, zero_or_nan))
        if layout.arithmetic.sum_bits == 16:  # A lane has two sums, for its first two and its last two places.
            pair_totals = emit_fold(builder, builder.add, place_totals, 2)
            pair_starts = builder.mul(pair_totals, pair_totals.type(-layout.centre))
            sum_starts = builder.trunc(pair_starts, like(pair_starts, INT16))
        if layout.centre:
            write(SUM_START, sum_starts)
    scaled_totals = builder.fmul(builder.sitofp(totals, floats), scales)
    if layout.centre != layout.weight_offset:
        write(SUM_SHIFT, builder.fmul(scaled_totals, floats(layout.centre - layout.weight_offset)))
    if layout.format.offset != "none":
        write(X_TOTAL, scaled_totals)


@instruction(types.void, ANY_TYPE)
def totals_to_int16(builder: Any, address: Any) -> None:
    """Replace a section's eight totals by the words that `layouts.py` lists from `TOTALS_HIGH_BYTES` on.

    The common scale is a power of two, as the groups' scales are. It is usually the smallest, and then nothing is lost.
    """

    def write(word: int, vector: Any) -> None:
        emit_store(builder, builder.gep(address, [INT64(word)]), vector)

    totals = emit_load(builder, address, ir.VectorType(FLOAT, SECTION_GROUPS))
    magnitudes = builder.bitcast(emit_magnitude_bits(builder, totals), totals.type)
    magnitude_sum = emit_fold(builder, builder.fadd, magnitudes, SECTION_GROUPS)
    scale = emit_scales(builder, magnitude_sum, LARGEST_SECTION_TOTAL, power_of_two=True)
    rounded = emit_round(builder, totals, scale)
    high = builder.ashr(builder.add(rounded, rounded.type(0x80)), rounded.type(8))  # The low byte is signed too.
    write(TOTALS_HIGH_BYTES, builder.trunc(high, like(high, INT8)))
    write(TOTALS_LOW_BYTES, builder.trunc(rounded, like(rounded, INT8)))
    empty_sum = builder.bitcast(builder.fmul(scale, scale.type(ROUNDING_BIAS)), like(scale, INT32))
    write(TOTALS_EMPTY_SUM, empty_sum)
    write(TOTALS_SUM_START, builder.lshr(empty_sum, empty_sum.type(8)))


def int8_row_writer(layout: Layout) -> Callable[..., None]:
    define = instruction(types.void, ANY_TYPE, types.int64, ANY_TYPE, ANY_TYPE)
    quantize_stretch = define(functools.partial(emit_quantize_stretch, layout))
    group = layout.sum_group
    metadata_offset = layout.metadata_offset(X_SCALE)
    totals_offset = layout.metadata_offset(X_TOTAL)
    # Six-bit minimums are applied a whole section at a time, so a short last section needs all its totals.
    multiple = SUPER_GROUP if layout.format.has_six_bit_coefficients else STRETCH
    multiplies_minimums_by_dot = layout.multiplies_minimums_by_dot

    def write_int8_row(x: Floats, width: int, packed: Bytes, k_block_bytes: int) -> None:
        for start in range(0, width + -width % multiple, STRETCH):
            packed_row = packed + start // K_BLOCK * k_block_bytes
            metadata = as_floats(packed_row + metadata_offset) + start % K_BLOCK // group
            quantize_stretch(x + (start if start < width else 0), width - start, packed_row + start % K_BLOCK, metadata)
        for start in range(0, width if multiplies_minimums_by_dot else 0, SUPER_GROUP):
            packed_row = packed + start // K_BLOCK * k_block_bytes
            totals_to_int16(as_floats(packed_row + totals_offset) + start % K_BLOCK // group)

    return subroutine(named_for(layout.name, write_int8_row))
