"""The kernels that only an encoder needs, apart from its attention: LayerNorm, exact GELU and mean pooling."""

import math

from numpy import float32

from chairlift.kernels.cpu.codegen.intrinsics import LANES, float_of_bits
from chairlift.kernels.cpu.codegen.signature import FloatBits, Floats, Ints, Stride
from chairlift.kernels.cpu.codegen.vectors import exp, fma, lane_sum, load, maximum, splat, store

# The normal distribution's tail, to within 1e-7: formula 26.2.17 of Abramowitz and Stegun. The highest power is first.
TAIL_SLOPE = 0.2316419  # The series is a polynomial in t = 1 / (1 + TAIL_SLOPE * |x|).
TAIL_SERIES = tuple(
    term / math.sqrt(2 * math.pi) for term in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
)


def add_layer_norm(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    update: Floats,
    update_stride: Stride,
    width: int,
    weight: Floats,
    bias: Floats,
    epsilon: FloatBits,
    out: Floats,
    out_stride: Stride,
) -> None:
    """x = x + update, and then out = LayerNorm(x). `out` is `x` or `update`. The width is a multiple of `LANES`."""
    for index in range(begin, end):
        row = x + index * x_stride
        sums = splat(0)
        for k in range(0, width, LANES):
            store(row + k, load(row + k) + load(update + (index * update_stride + k)))
            sums += load(row + k)
        mean = float32(lane_sum(sums) / width)
        squares = splat(0)
        for k in range(0, width, LANES):
            centred = load(row + k) - mean
            squares = fma(centred, centred, squares)
        scale = float32(1 / math.sqrt(lane_sum(squares) / width + float_of_bits(epsilon)))
        for k in range(0, width, LANES):
            normalised = fma((load(row + k) - mean) * scale, load(weight + k), load(bias + k))
            store(out + (index * out_stride + k), normalised)


def gelu(begin: int, end: int, part: int, scratch: Floats, x: Floats, x_stride: Stride, width: int) -> None:
    """GELU(x) is max(x, 0) - |x| * tail(|x|), where tail is the upper tail of the normal distribution."""
    for row in range(begin, end):
        for k in range(row * x_stride, row * x_stride + width, LANES):
            values = load(x + k)
            magnitude = maximum(splat(0) - values, values)
            t = splat(1) / fma(magnitude, TAIL_SLOPE, 1)
            series = splat(TAIL_SERIES[0])
            for power in range(1, len(TAIL_SERIES)):
                series = fma(series, t, TAIL_SERIES[power])
            tail = series * t * exp(values * values * -0.5)
            store(x + k, maximum(0, values) - magnitude * tail)


def average_rows(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    ranges: Ints,
    out: Floats,
    out_stride: Stride,
) -> None:
    for index in range(begin, end):
        first_row = ranges[2 * index]  # `ranges` has a (first row, row count) pair for each row of `out`.
        row_count = ranges[2 * index + 1]
        for k in range(0, width, LANES):
            sums = splat(0)
            for row in range(first_row, first_row + row_count):
                sums += load(x + (row * x_stride + k))
            store(out + (index * out_stride + k), sums / float32(row_count))
