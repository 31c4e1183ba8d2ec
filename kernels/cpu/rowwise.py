"""Operations that take each row by itself: RMSNorm, activations, soft-capping, clamping, gathering and scattering.

Every kernel takes `begin`, `end`, `part` and `scratch` (see `program.Grid`). The ones here use only the row range.
"""

import math
from typing import Any

from numpy import float32

from chairlift.kernels.cpu.codegen.compiler import subroutine
from chairlift.kernels.cpu.codegen.intrinsics import LANES, float_of_bits, is_null
from chairlift.kernels.cpu.codegen.signature import FloatBits, Floats, Ints, OptionalFloats, Stride
from chairlift.kernels.cpu.codegen.vectors import exp, fma, lane_sum, load, maximum, minimum, splat, store
from chairlift.kernels.interface import CLAMPED_SWIGLU, GELU, NO_ACTIVATION, SIGMOID, SWIGLU_ALPHA, SWIGLU_LIMIT

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
LOWEST_SIGMOID_ARGUMENT = -80  # Keeps `exp` within its range.


@subroutine
def activate(x: Any, activation: int) -> Any:
    """Activate a vector. SiLU is x * sigmoid(x), and GELU's tanh form is x * sigmoid(a cubic in x)."""
    argument = x * (x * x * GELU_CUBIC + 1) * GELU_SLOPE if activation == GELU else x
    numerator = splat(1) if activation == SIGMOID else x
    return numerator / (exp(splat(0) - maximum(LOWEST_SIGMOID_ARGUMENT, argument)) + 1)


@subroutine
def apply_gate(gate: Any, up: Any, activation: int) -> Any:
    """The output of a gated projection, from a vector of gate values and a vector of up values."""
    if activation == CLAMPED_SWIGLU:
        gate = minimum(SWIGLU_LIMIT, gate)
        up = maximum(-SWIGLU_LIMIT, minimum(SWIGLU_LIMIT, up))
        return gate * activate(gate * SWIGLU_ALPHA, SIGMOID) * (up + 1)
    return activate(gate, activation) * up


@subroutine
def rms_norm(x: Floats, width: int, weight: Floats, epsilon: FloatBits, out: Floats) -> None:
    whole_vectors = width - width % LANES
    squares = splat(0)
    for k in range(0, whole_vectors, LANES):
        squares = fma(load(x + k), load(x + k), squares)
    total = lane_sum(squares)
    for k in range(whole_vectors, width):
        total += x[k] * x[k]
    scale = float32(1 / math.sqrt(total / width + float_of_bits(epsilon)))
    for k in range(0, whole_vectors, LANES):
        store(out + k, load(x + k) * scale * load(weight + k))
    for k in range(whole_vectors, width):
        out[k] = x[k] * scale * weight[k]


def add_norm(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    residual: Floats,
    residual_stride: Stride,
    update: Floats,
    update_stride: Stride,
    total: Floats,
    total_stride: Stride,
    width: int,
    weight: Floats,
    epsilon: FloatBits,
    residual_scale: FloatBits,
) -> None:
    """total = (residual + update) * residual_scale, and then update = RMSNorm(total)."""
    for row in range(begin, end):
        residual_row = residual + row * residual_stride
        update_row = update + row * update_stride
        total_row = total + row * total_stride
        for k in range(0, width, LANES):
            store(total_row + k, (load(residual_row + k) + load(update_row + k)) * float_of_bits(residual_scale))
        rms_norm(total_row, width, weight, epsilon, update_row)


def normalise(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    norm_width: int,
    weight: Floats,
    epsilon: FloatBits,
    out: Floats,
    out_stride: Stride,
) -> None:
    for row in range(begin, end):
        for start in range(0, width, norm_width):
            rms_norm(x + (row * x_stride + start), norm_width, weight, epsilon, out + (row * out_stride + start))


def modulate(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    by: Floats,
    by_stride: Stride,
    activation: int,
    plus: OptionalFloats,
    plus_stride: Stride,
) -> None:
    """Act-and-mul: x = (x + plus) * activation(by)"""
    for row in range(begin, end):
        for k in range(0, width, LANES):
            values = load(x + (row * x_stride + k))
            if not is_null(plus):
                values += load(plus + (row * plus_stride + k))
            gate = load(by + (row * by_stride + k))
            if activation != NO_ACTIVATION:
                gate = activate(gate, activation)
            store(x + (row * x_stride + k), values * gate)


def approximate_gelu(begin: int, end: int, part: int, scratch: Floats, x: Floats, x_stride: Stride, width: int) -> None:
    for row in range(begin, end):
        for k in range(row * x_stride, row * x_stride + width, LANES):
            store(x + k, activate(load(x + k), GELU))


def cap(
    begin: int, end: int, part: int, scratch: Floats, x: Floats, x_stride: Stride, width: int, limit: FloatBits
) -> None:
    """Soft-capping: x = limit * tanh(x / limit), where tanh(y) is computed as 2 * sigmoid(2 * y) - 1."""
    bound = float_of_bits(limit)
    for row in range(begin, end):
        for k in range(row * x_stride, row * x_stride + width, LANES):
            tanh = activate(load(x + k) * (2 / bound), SIGMOID) * 2 - 1
            store(x + k, tanh * bound)


def clamp(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    low: FloatBits,
    high: FloatBits,
    out: Floats,
    out_stride: Stride,
) -> None:
    for row in range(begin, end):
        for k in range(0, width, LANES):
            values = maximum(float_of_bits(low), load(x + (row * x_stride + k)))
            store(out + (row * out_stride + k), minimum(float_of_bits(high), values))


def gather(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    index: Ints,
    out: Floats,
    out_stride: Stride,
) -> None:
    for row in range(begin, end):
        if index[row] >= 0:
            for k in range(0, width, LANES):
                store(out + (row * out_stride + k), load(x + (index[row] * x_stride + k)))


def scatter(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: Stride,
    width: int,
    index: Ints,
    out: Floats,
    out_stride: Stride,
) -> None:
    for row in range(begin, end):
        if index[row] >= 0:
            for k in range(0, width, LANES):
                store(out + (index[row] * out_stride + k), load(x + (row * x_stride + k)))
