"""Converts 8-bit weights and the FP8 (E4M3) cache. A chip that has no FP8 type keeps its bits in uint8."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.interface import Linear

LARGEST_FLOAT8 = tl.constexpr(448.0)
FLOAT8_IN_FLOAT16 = tl.constexpr(256.0)  # The exponents' biases differ by 8, so the same bits mean 2**8 times less.
FLOAT8_TO_FLOAT32_BITS = tl.constexpr(2.0**-120)  # Likewise: a number times this has its FP8 exponent bits.
INTEGER_ZERO = tl.constexpr(1152.0)  # The 256 float16 numbers around it are whole, and differ only in their low byte.
INTEGER_ZERO_BITS = tl.constexpr(0x6480)


class Matrix(NamedTuple):
    """The tensors of a `Linear`."""

    weight: Pointer  # [outputs, inputs]. A gated one has all gate rows, then all up rows.
    scales: Pointer | None  # [outputs, groups]
    bias: Pointer | None

    @classmethod
    def of(cls, linear: Linear) -> "Matrix":
        return cls(weight=linear.weight, scales=linear.scales, bias=linear.bias)


@dataclass(frozen=True)
class MatrixShape:
    """The constants of a `Linear`."""

    inputs: int
    outputs: int
    group: int  # Inputs that share a scale.
    activation: int  # Of the gate, or zero if there is none.

    @classmethod
    def of(cls, linear: Linear) -> "MatrixShape":
        return cls(inputs=linear.inputs, outputs=linear.outputs, group=linear.format.group, activation=linear.gated)


@jit
def widen(stored: tl.tensor) -> tl.tensor:
    """FP8 and int8 become float16, which holds them exactly. Other formats stay as they are."""
    if stored.dtype == tl.int8:  # The conversion instruction is too slow to keep up with memory.
        shifted = (stored.to(tl.uint8, bitcast=True).to(tl.uint16) ^ INTEGER_ZERO_BITS).to(tl.float16, bitcast=True)
        result = shifted - INTEGER_ZERO
    elif stored.dtype == tl.uint8:
        # Widening repeats the sign bit. The mask clears the copy that lands in float16's additional exponent bit.
        moved = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        result = moved.to(tl.float16, bitcast=True) * FLOAT8_IN_FLOAT16
    elif stored.dtype == tl.float8e4nv:
        result = stored.to(tl.float16)
    else:
        result = stored
    return result


@jit
def narrow_to(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """float32 values as the pointer stores them. FP8 rounds to the nearest even, with the same code on every chip."""
    if pointer.dtype.element_ty.primitive_bitwidth == 8:
        magnitude = tl.minimum(tl.abs(values), LARGEST_FLOAT8) * FLOAT8_TO_FLOAT32_BITS
        bits = magnitude.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20  # float32 has 20 more bits of mantissa.
        signed = (rounded | tl.where(values < 0, 0x80, 0)).to(tl.uint8)
        result = signed.to(pointer.dtype.element_ty, bitcast=True)
    else:
        result = values.to(pointer.dtype.element_ty)
    return result


@jit
def load_unscaled(matrix: Matrix, output: tl.tensor, k: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The numbers that are stored for matrix[output, k], widened. Inputs past the end give zero."""
    return widen(tl.load(matrix.weight + output * SHAPE.inputs + k, k < SHAPE.inputs, 0.0))


@jit
def load_scales(matrix: Matrix, output: tl.tensor, k: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    groups: tl.constexpr = (SHAPE.inputs + SHAPE.group - 1) // SHAPE.group
    return tl.load(matrix.scales + output * groups + tl.minimum(k // SHAPE.group, groups - 1))


@jit
def load_weights(matrix: Matrix, output: tl.tensor, k: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """matrix[output, k], dequantized. It reads a scale for each element, so products scale their sums instead."""
    weights = load_unscaled(matrix, output, k, SHAPE)
    if matrix.scales is not None:
        weights = weights.to(tl.float32) * load_scales(matrix, output, k, SHAPE)
    return weights
