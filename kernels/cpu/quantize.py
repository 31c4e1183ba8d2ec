"""Rounds a matrix product's operands to the type that its instruction takes: activations at every step, weights once.

A group's sum of 16-bit products must fit in 32 bits. It is at most the product of the two vectors' lengths, so those
lengths are what the scales limit. Partial sums may wrap, since they wrap back. A typical activation then keeps about 13
bits, where bfloat16 keeps 8.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from numpy import float32, int32

from chairlift.kernels.cpu.codegen.compiler import Bytes, Floats, named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import BFLOAT16_DOT, INT8_DOT
from chairlift.kernels.cpu.codegen.vectors import (
    LANES,
    as_floats,
    as_halves,
    as_ints,
    bits_of_float,
    float_of_bits,
    float_of_half,
    fma,
    half_of_float,
    lane_max,
    lane_sum,
    load,
    maximum,
    minimum,
    nearest_integer,
    splat,
    store,
    store_bfloat16,
    store_int8,
    store_int16,
)
from chairlift.kernels.cpu.layouts import CHUNK, FIELD_BYTES, INPUT_ALIGNMENT, Layout

# Rounding adds at most 8 to the length of 256 numbers, and the product of the two then stays below 2**31.
LONGEST_WEIGHTS = 2**15 - 16
LONGEST_ACTIVATIONS = 2**16 - 16
LARGEST_INT8, LARGEST_INT16 = 127, 32767
SMALLEST_SCALE = 1e-15  # Its square is no subnormal number, which would be slow.
MANTISSA = (1 << 23) - 1


@subroutine
def measure(x: Floats, count: int) -> tuple[float32, float32]:
    """The largest magnitude, and the sum of squares. That sum is not finite if any number is not."""
    peaks, squares = splat(0), splat(0)
    for k in range(0, count, LANES):
        values = load(x + k)
        peaks = maximum(maximum(values, splat(0) - values), peaks)
        squares = fma(values, values, squares)
    return lane_max(peaks), lane_sum(squares)


@subroutine
def activations_to_int16(x: Floats, count: int, out: Any, fields: Floats) -> None:
    peak, squares = measure(x, count)
    scale = max(peak * float32(1 / LARGEST_INT16), math.sqrt(squares) * float32(1 / LONGEST_ACTIVATIONS))
    scale = max(scale, float32(SMALLEST_SCALE))
    for k in range(0, count, LANES):
        store_int16(as_halves(out) + k, load(x + k) * (float32(1) / scale))
    fields[0] = scale + squares * float32(0)


@subroutine
def activations_to_int8(x: Floats, count: int, out: Any, fields: Floats, weight_offset: int) -> None:
    """The group's sums start from what the weights' offset will add to them, negated."""
    peak, squares = measure(x, count)
    scale = max(peak * float32(1 / LARGEST_INT8), float32(SMALLEST_SCALE))
    totals = splat(0)
    for k in range(0, count, LANES):
        rounded = nearest_integer(load(x + k) * (float32(1) / scale))
        store_int8(out + k, rounded)
        totals += rounded
    fields[0] = scale + squares * float32(0)
    as_ints(fields)[1] = -weight_offset * int32(lane_sum(totals))


@subroutine
def weights_to_int16(x: Floats, count: int, out: Any, scale_at: Any) -> None:
    """The scale is a power of two, so all but the smallest twentieth or so of bfloat16 weights stay exact."""
    _, squares = measure(x, count)
    least = max(math.sqrt(squares) * float32(1 / LONGEST_WEIGHTS), float32(SMALLEST_SCALE))
    scale = float_of_bits((bits_of_float(least) + MANTISSA) & ~MANTISSA)
    for k in range(0, count, LANES):
        store_int16(as_halves(out) + k, load(x + k) * (float32(1) / scale))
    as_floats(scale_at)[0] = scale + squares * float32(0)


@subroutine
def weights_to_int8(x: Floats, count: int, out: Any, scale_at: Any) -> None:
    """Gives what `formats.round_to_int8` gives, many times faster."""
    highs, lows, poison = splat(0), splat(0), splat(0)
    for k in range(0, count, LANES):
        values = load(x + k)
        highs = maximum(values, highs)
        lows = maximum(splat(0) - values, lows)
        poison = fma(values, 0, poison)
    high, low = lane_max(highs), lane_max(lows)
    scale = half_of_float((-high if high > low else low) * float32(1 / 128) + lane_sum(poison))
    as_halves(scale_at)[0] = scale
    divisor = float_of_half(scale) or float32(1)
    for k in range(0, count, LANES):
        store_int8(out + k, minimum(maximum(load(x + k) / divisor, -128), LARGEST_INT8))


@functools.cache
def row_rounder(layout: Layout) -> Callable[..., None]:
    arithmetic = layout.arithmetic
    to_int8, to_bfloat16, integer = arithmetic == INT8_DOT, arithmetic == BFLOAT16_DOT, arithmetic.integer
    group = layout.format.group if integer else CHUNK
    input_bytes, fields_at = arithmetic.bits // 8, layout.fields_at
    weight_offset = layout.dot.weight_offset

    def round_row(x: Floats, width: int, first_record: Any, chunk_bytes: int) -> None:
        padded = width + -width % INPUT_ALIGNMENT
        for k in range(width, padded):  # What an earlier row left there must not move a scale.
            x[k] = 0
        for start in range(0, padded, group):
            source, count = x + start, min(group, padded - start)
            record = first_record + start // CHUNK * chunk_bytes
            target = record + start % CHUNK * input_bytes
            fields = as_floats(record + (fields_at + start % CHUNK // group * FIELD_BYTES))
            if to_int8:
                activations_to_int8(source, count, target, fields, weight_offset)
            elif integer:
                activations_to_int16(source, count, target, fields)
            elif to_bfloat16:
                for k in range(0, count, LANES):
                    store_bfloat16(as_halves(target) + k, load(source + k))
            else:
                for k in range(0, count, LANES):
                    store(as_floats(target) + k, load(source + k))

    return subroutine(named_for(layout.name, round_row))


@functools.cache
def round_kernel(layout: Layout) -> Callable[..., None]:
    round_row, record_bytes = row_rounder(layout), layout.record_bytes

    def round_rows(
        begin: int, end: int, part: int, scratch: Floats,
        x: Floats, x_stride: int, width: int, repeats: int, records: Bytes, chunk_bytes: int,
    ) -> None:  # fmt: skip
        """Write rows as records. `x` has `repeats` rows for each live one."""
        for row in range(begin * repeats, end * repeats):
            round_row(x + row * x_stride, width, records + row * record_bytes, chunk_bytes)

    return named_for(layout.name, round_rows)
