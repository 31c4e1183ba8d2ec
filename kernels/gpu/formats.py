"""Converts 8-bit weights and the FP8 cache. int8 is stored as it is, and FP8 (E4M3) as its bits in uint8."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.interface import Linear

LARGEST_FLOAT8 = tl.constexpr(448.0)
FLOAT8_IN_FLOAT16 = tl.constexpr(256.0)  # The exponents' biases differ by 8, so the same bits mean 2**8 times less.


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
    """FP8 becomes float16, by moving its sign, exponent and mantissa into place. Other formats stay as they are."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        moved = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        result = moved.to(tl.uint16).to(tl.float16, bitcast=True) * FLOAT8_IN_FLOAT16
    else:
        result = stored
    return result


@jit
def narrow_to(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """float32 values as the pointer stores them. FP8 rounds to the nearest even, and saturates."""
    if pointer.dtype.element_ty == tl.uint8:
        magnitude = tl.minimum(tl.abs(values), LARGEST_FLOAT8) / FLOAT8_IN_FLOAT16
        bits = magnitude.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        rounded = (bits + 0x3F + ((bits >> 7) & 1)) >> 7
        result = (rounded | tl.where(values < 0, 0x80, 0)).to(tl.uint8)
    else:
        result = values.to(pointer.dtype.element_ty)
    return result


@jit
def load_weights(matrix: Matrix, output: tl.tensor, k: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """matrix[output, k], dequantized to float32 if it has scales. Inputs past the end give zero."""
    inside = k < SHAPE.inputs
    values = widen(tl.load(matrix.weight + output * SHAPE.inputs + k, inside, 0))
    if matrix.scales is not None:
        groups: tl.constexpr = (SHAPE.inputs + SHAPE.group - 1) // SHAPE.group
        scales = tl.load(matrix.scales + output * groups + k // SHAPE.group, inside, 0.0)
        values = values.to(tl.float32) * scales.to(tl.float32)
    return values
