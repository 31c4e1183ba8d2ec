"""Converts a product's operands to the type that its instruction takes: activations at every step, weights once.

A group's sum of 16-bit products must fit in 32 bits. It is at most the product of the two vectors' Euclidean norms, so
those norms are what the scales limit. Partial sums may wrap, since they wrap back. A typical activation then keeps
about 13 bits, where bfloat16 keeps 8.

An integer cannot be NaN, so a group with a number that is not finite gets a scale that is not finite.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from numpy import float32, int32
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import BFLOAT16_DOT, INT8_DOT, INT16_DOT
from chairlift.kernels.cpu.codegen.intrinsics import (
    LANES,
    as_floats,
    as_halves,
    as_ints,
    bits_of_float,
    float_of_bits,
    float_of_half,
    half_of_float,
)
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Stride
from chairlift.kernels.cpu.codegen.vectors import (
    MANTISSA_BITS,
    fma,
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
from chairlift.kernels.cpu.layouts import K_ALIGNMENT, K_BLOCK, METADATA_BYTES, Layout
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import ROWS_IN_A_TASK, Recorder
from chairlift.kernels.formats import LARGEST_INT8, SMALLEST_INT8, ceil_div
from chairlift.kernels.interface import Linear, Rows

# Rounding adds at most 8 to the norm of a `FIXED_POINT` group, and the product of the two then stays below 2**31.
LARGEST_WEIGHT_NORM = 2**15 - 16
LARGEST_ACTIVATION_NORM = 2**16 - 16
LARGEST_INT16 = 32767
SMALLEST_SCALE = 1e-15  # Its square is no subnormal number, which would be slow.
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1


@subroutine
def peak_and_squares(x: Floats, count: int) -> tuple[float32, float32]:
    """The largest magnitude, and the sum of squares. That sum is not finite if any number is not."""
    peaks = splat(0)
    squares = splat(0)
    for k in range(0, count, LANES):
        values = load(x + k)
        peaks = maximum(maximum(values, splat(0) - values), peaks)
        squares = fma(values, values, squares)
    return lane_max(peaks), lane_sum(squares)


@subroutine
def activations_to_int16(x: Floats, count: int, out: Any, metadata: Floats) -> None:
    peak, squares = peak_and_squares(x, count)
    scale = max(peak * float32(1 / LARGEST_INT16), math.sqrt(squares) * float32(1 / LARGEST_ACTIVATION_NORM))
    scale = max(scale, float32(SMALLEST_SCALE))
    for k in range(0, count, LANES):
        store_int16(as_halves(out) + k, load(x + k) * (float32(1) / scale))
    zero_or_nan = squares * float32(0)
    metadata[0] = scale + zero_or_nan


@subroutine
def activations_to_int8(x: Floats, count: int, out: Any, metadata: Floats, weight_offset: int) -> None:
    """The group's sums start from what the weights' offset will add to them, negated."""
    peak, squares = peak_and_squares(x, count)
    scale = max(peak * float32(1 / LARGEST_INT8), float32(SMALLEST_SCALE))
    totals = splat(0)
    for k in range(0, count, LANES):
        rounded = nearest_integer(load(x + k) * (float32(1) / scale))
        store_int8(out + k, rounded)
        totals += rounded
    zero_or_nan = squares * float32(0)
    metadata[0] = scale + zero_or_nan
    as_ints(metadata)[1] = -weight_offset * int32(lane_sum(totals))


@subroutine
def weights_to_int16(x: Floats, count: int, out: Any, scale_at: Any) -> None:
    """The scale is a power of two, so all but the smallest twentieth or so of bfloat16 weights stay exact."""
    _, squares = peak_and_squares(x, count)
    least = max(math.sqrt(squares) * float32(1 / LARGEST_WEIGHT_NORM), float32(SMALLEST_SCALE))
    scale = float_of_bits((bits_of_float(least) + MANTISSA_MASK) & ~MANTISSA_MASK)  # The next power of two.
    for k in range(0, count, LANES):
        store_int16(as_halves(out) + k, load(x + k) * (float32(1) / scale))
    zero_or_nan = squares * float32(0)
    as_floats(scale_at)[0] = scale + zero_or_nan


@subroutine
def weights_to_int8(x: Floats, count: int, out: Any, scale_at: Any) -> None:
    """Gives exactly what `formats.quantize_to_int8` gives, which any device can run, but many times faster."""
    highs = splat(0)
    negated_lows = splat(0)
    zeros_or_nans = splat(0)
    for k in range(0, count, LANES):
        values = load(x + k)
        highs = maximum(values, highs)
        negated_lows = maximum(splat(0) - values, negated_lows)
        zeros_or_nans = fma(values, 0, zeros_or_nans)
    high = lane_max(highs)
    negated_low = lane_max(negated_lows)
    negated_extreme = -high if high > negated_low else negated_low
    scale = half_of_float(negated_extreme * float32(1 / -SMALLEST_INT8) + lane_sum(zeros_or_nans))
    as_halves(scale_at)[0] = scale
    divisor = float_of_half(scale)
    if divisor == 0:
        divisor = float32(1)
    for k in range(0, count, LANES):
        store_int8(out + k, minimum(maximum(load(x + k) / divisor, SMALLEST_INT8), LARGEST_INT8))


@functools.cache
def row_quantizer(layout: Layout) -> Callable[..., None]:
    to_int8 = layout.arithmetic == INT8_DOT
    to_int16 = layout.arithmetic == INT16_DOT
    to_bfloat16 = layout.arithmetic == BFLOAT16_DOT
    group = layout.format.group if layout.arithmetic.integer else K_BLOCK
    input_bytes = layout.arithmetic.bits // 8
    metadata_at = layout.metadata_at
    weight_offset = layout.dot.weight_offset

    def quantize_row(x: Floats, width: int, packed: Bytes, k_block_bytes: int) -> None:
        """Write a packed row for each K block, the first at `packed`. For float32 arithmetic it is only a copy."""
        padded = width + -width % K_ALIGNMENT
        for k in range(width, padded):  # Whatever was left in the padding must not change a scale.
            x[k] = 0
        for start in range(0, padded, group):
            source = x + start
            count = min(group, padded - start)
            packed_row = packed + start // K_BLOCK * k_block_bytes
            target = packed_row + start % K_BLOCK * input_bytes
            metadata = as_floats(packed_row + (metadata_at + start % K_BLOCK // group * METADATA_BYTES))
            if to_int8:
                activations_to_int8(source, count, target, metadata, weight_offset)
            elif to_int16:
                activations_to_int16(source, count, target, metadata)
            elif to_bfloat16:
                for k in range(0, count, LANES):
                    store_bfloat16(as_halves(target) + k, load(source + k))
            else:
                for k in range(0, count, LANES):
                    store(as_floats(target) + k, load(source + k))

    return subroutine(named_for(layout.name, quantize_row))


@functools.cache
def quantize_kernel(layout: Layout) -> Callable[..., None]:
    quantize_row = row_quantizer(layout)
    row_bytes = layout.packed_row_bytes

    def quantize_rows(
        begin: int,
        end: int,
        part: int,
        scratch: Floats,
        x: Floats,
        x_stride: Stride,
        width: int,
        repeats: int,
        packed: Bytes,
        packed_stride: Stride,
    ) -> None:
        for row in range(begin * repeats, end * repeats):
            quantize_row(x + row * x_stride, width, packed + row * row_bytes, packed_stride)

    return named_for(layout.name, quantize_rows)


def record_quantize(
    recorder: Recorder, x: Rows, linear: Linear, layout: Layout, repeats: int = 1, skip_up_to: int = 0
) -> Tensor:
    """Gives the activations as [K blocks, packed rows end to end]. `x` has `repeats` rows for each that it counts."""
    rows, width = x.data.shape
    k_blocks = ceil_div(linear.inputs, K_BLOCK)
    packed = recorder.temporary("packed", k_blocks, rows * layout.packed_row_bytes, torch.int8)
    recorder.add(
        quantize_kernel(layout),
        Grid(x.live, ROWS_IN_A_TASK, skip_up_to=skip_up_to),
        x=x.data,
        width=width,
        repeats=repeats,
        packed=packed,
    )
    return packed
