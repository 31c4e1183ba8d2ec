"""Converts activations, at every step, to the type that the CPU's dot product instruction takes.

A group, or sum group, is the inputs that share one scale. A K block is 1024 inputs. A packed row is one K block of one
converted row, followed by metadata such as its groups' scales. `layouts.py` has the details. 8-bit activations have a
file of their own, `quantize_int8.py`.

A group's sum of 16-bit products must fit in 32 bits. That sum is at most the product of the two vectors' Euclidean
norms, so the scales are chosen to limit those norms. Partial sums may wrap around, which does no harm. A typical
activation then keeps about 13 bits, where bfloat16 keeps 8.

An integer cannot be NaN or infinite, so a group that holds such a number gets a scale that is not finite.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from numpy import float32
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import inlined, named_for, subroutine
from chairlift.kernels.cpu.codegen.instructions import BFLOAT16_DOT, INT16_DOT
from chairlift.kernels.cpu.codegen.intrinsics import (
    LANES,
    as_floats,
    as_shorts,
    bits_of_float,
    float_of_bits,
)
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats, Ints, Stride
from chairlift.kernels.cpu.codegen.vectors import (
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_bfloat16,
    store_int16,
)
from chairlift.kernels.cpu.layouts import (
    K_ALIGNMENT,
    K_BLOCK,
    LARGEST_INT16,
    WORD_BYTES,
    X_SCALE,
    X_TOTAL,
    Layout,
)
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.quantize_int8 import MANTISSA_MASK, SMALLEST_SCALE, int8_row_writer
from chairlift.kernels.cpu.recorder import ROWS_IN_A_TASK, Recorder
from chairlift.kernels.interface import Linear, Rows
from chairlift.kernels.weight_format import SUPER_GROUP, ceil_div

# Rounding adds at most 8 to a `FIXED_POINT` group's norm. A margin of 16 keeps the product of two norms below 2**31.
LARGEST_WEIGHT_NORM = 2**15 - 16
LARGEST_ACTIVATION_NORM = 2**16 - 16


@inlined
def power_of_two_above(minimum: float32) -> float32:
    power: float32 = float_of_bits((bits_of_float(minimum) + MANTISSA_MASK) & ~MANTISSA_MASK)
    return power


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
        store_int16(as_shorts(out) + k, load(x + k) * (float32(1) / scale))
    zero_or_nan = squares * float32(0)
    metadata[0] = scale + zero_or_nan


@subroutine
def sum_of(x: Floats, count: int) -> float32:
    totals = splat(0)
    for k in range(0, count, LANES):
        totals += load(x + k)
    return float32(lane_sum(totals))


def group_quantizer(layout: Layout) -> Callable[..., None]:
    """A function that converts one sum group. Its `metadata` points to that group's entry in the `X_SCALE` array."""
    to_int16 = layout.arithmetic == INT16_DOT
    to_bfloat16 = layout.arithmetic == BFLOAT16_DOT
    has_minimums = layout.format.offset != "none"
    total_index = (layout.metadata_offset(X_TOTAL) - layout.metadata_offset(X_SCALE)) // WORD_BYTES

    @inlined
    def convert_activations(x: Floats, count: int, out: Any, metadata: Floats) -> None:
        if to_int16:
            activations_to_int16(x, count, out, metadata)
        elif to_bfloat16:
            for k in range(0, count, LANES):
                store_bfloat16(as_shorts(out) + k, load(x + k))
        else:
            for k in range(0, count, LANES):
                store(as_floats(out) + k, load(x + k))
        if has_minimums:
            metadata[total_index] = sum_of(x, count)

    return convert_activations


def wide_row_writer(layout: Layout) -> Callable[..., None]:
    """`int8_row_writer` for activations of 16 or 32 bits."""
    quantize_group = group_quantizer(layout)
    group = layout.sum_group if layout.format.is_integer else K_BLOCK
    may_be_short = group > K_ALIGNMENT
    input_bytes = layout.arithmetic.bits // 8
    metadata_offset = layout.metadata_offset(X_SCALE)
    # Six-bit minimums are applied a whole section at a time, so a short last section needs all its totals.
    multiple = SUPER_GROUP if layout.format.has_six_bit_coefficients else 1
    totals_offset = layout.metadata_offset(X_TOTAL)

    @inlined
    def write_wide_row(x: Floats, width: int, packed: Bytes, k_block_bytes: int) -> None:
        for start in range(0, width, group):
            count = min(group, width - start) if may_be_short else group
            packed_row = packed + start // K_BLOCK * k_block_bytes
            metadata = as_floats(packed_row + metadata_offset) + start % K_BLOCK // group
            quantize_group(x + start, count, packed_row + start % K_BLOCK * input_bytes, metadata)
        for start in range(width, width + -width % multiple, group):
            as_floats(packed + (start // K_BLOCK * k_block_bytes + totals_offset))[start % K_BLOCK // group] = 0

    return write_wide_row


@functools.cache
def row_quantizer(layout: Layout) -> Callable[..., None]:
    write_row = int8_row_writer(layout) if layout.arithmetic.bits == 8 else wide_row_writer(layout)

    def quantize_row(x: Floats, width: int, packed: Bytes, k_block_bytes: int) -> None:
        """Write a packed row for each K block, the first at `packed`. For float32 arithmetic it is only a copy."""
        padded = width + -width % K_ALIGNMENT
        for k in range(width, padded):  # Whatever was left in the padding must not change a scale.
            x[k] = 0
        write_row(x, padded, packed, k_block_bytes)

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
    """Returns [K blocks, packed rows end to end]. `x` has `repeats` rows (one per expert) for each token."""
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


def reorder(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    repeats: int,
    order: Ints,
    out: Floats,
    out_stride: Stride,
) -> None:
    for row in range(begin * repeats, end * repeats):
        for k in range(width):
            out[row * out_stride + k] = x[row * x_stride + order[k]]


def record_reorder(recorder: Recorder, x: Rows, linear: Linear, repeats: int = 1) -> Rows:
    """Returns the activations, permuted to the order of the weight's inputs if the weight has GPTQ's act-order."""
    if linear.order is None:
        return x
    out = recorder.temporary("reordered", len(x.data), linear.inputs)
    grid = Grid(x.live, ROWS_IN_A_TASK)
    recorder.add(reorder, grid, x=x.data, width=linear.inputs, repeats=repeats, order=linear.order, out=out)
    return Rows(out, x.live)
