"""Rounds 16- and 32-bit float weights to integers (levels) while packing them. Each group of weights shares a scale.

An integer cannot be NaN or infinite, so a group that holds such a number gets a scale that is not finite.
"""

import math
from collections.abc import Callable

from numpy import float32

from chairlift.kernels.cpu.codegen.compiler import inlined, named_for, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, as_floats, as_shorts, from_float16, to_float16
from chairlift.kernels.cpu.codegen.signature import Bytes, Floats
from chairlift.kernels.cpu.codegen.vectors import (
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    minimum,
    nearest_integer,
    splat,
    store_int8,
    store_int16,
)
from chairlift.kernels.cpu.layouts import PANEL, Layout
from chairlift.kernels.cpu.quantize import LARGEST_WEIGHT_NORM, peak_and_squares, power_of_two_above
from chairlift.kernels.cpu.quantize_int8 import SMALLEST_SCALE
from chairlift.kernels.weight_format import FIXED_POINT, FIXED_POINT_GROUP


@inlined
def negated_extreme(x: Floats, count: int) -> float32:
    """The number with the largest magnitude, negated. The result is NaN if any number is not finite."""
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
    return float32((-high if high > negated_low else negated_low) + lane_sum(zeros_or_nans))


def weight_quantizer(layout: Layout) -> Callable[..., None]:
    """Returns a function that rounds the `count` weights of one output feature. `scales` points to its first scale."""
    if layout.format == FIXED_POINT:
        return subroutine(weights_to_fixed_point)
    group = layout.format.group
    section_bytes = layout.section_bytes
    lowest_level = layout.format.levels[0]
    highest_level = layout.format.levels[-1]
    lowest_stored = 0 if layout.format.is_coded else lowest_level

    def round_weights(x: Floats, count: int, out: Bytes, scales: Bytes) -> None:
        """Gives exactly the result of `quantize` in `kernels/weight.py`, but many times faster.

        Scales and levels have separate loops, so that the processor need not wait for each group's scale in turn.
        """
        for index in range(count // group):
            scale = negated_extreme(x + index * group, group) * float32(1 / -lowest_level)
            as_shorts(scales + index * section_bytes)[0] = to_float16(scale)
        for index in range(count // group):
            divisor = from_float16(as_shorts(scales + index * section_bytes)[0])
            if divisor == 0:
                divisor = float32(1)
            for k in range(index * group, (index + 1) * group, LANES):
                levels = nearest_integer(minimum(maximum(load(x + k) / divisor, lowest_level), highest_level))
                store_int8(out + k, levels + (lowest_stored - lowest_level))

    return subroutine(named_for(layout.name, round_weights))


def weights_to_fixed_point(x: Floats, count: int, out: Bytes, scales: Bytes) -> None:
    """Each scale is a power of two, so bfloat16 weights stay exact, except for about the smallest 5% of them."""
    for start in range(0, count, FIXED_POINT_GROUP):
        end = min(start + FIXED_POINT_GROUP, count)
        _, squares = peak_and_squares(x + start, end - start)
        min_scale = max(math.sqrt(squares) * float32(1 / LARGEST_WEIGHT_NORM), float32(SMALLEST_SCALE))
        scale = power_of_two_above(min_scale)
        for k in range(start, end, LANES):
            store_int16(as_shorts(out) + k, load(x + k) * (float32(1) / scale))
        zero_or_nan = squares * float32(0)
        as_floats(scales)[start // FIXED_POINT_GROUP * PANEL] = scale + zero_or_nan
