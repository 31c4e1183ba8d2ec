"""Reads weights in the layouts of `packing.py`, and converts the FP8 (E4M3) cache.

A weight's "level" is its value before scaling. A "code" stands for a level in under 8 bits, and is packed into words.
On a chip that has no FP8 type, FP8 numbers are stored as uint8.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from chairlift.kernels.gpu import codes, packing
from chairlift.kernels.gpu.compiler import Pointer, jit
from chairlift.kernels.interface import Linear
from chairlift.kernels.weight_format import FLOAT4_LEVELS

LARGEST_FLOAT8 = tl.constexpr(448.0)
# FP8 bits read as float16 are too small by this factor, because the two exponent biases differ by 8.
FLOAT8_IN_FLOAT16 = tl.constexpr(256.0)
# A float32 times this factor has the exponent bits of its FP8 form, because the two biases differ by 120.
FLOAT32_TO_FLOAT8_EXPONENT = tl.constexpr(2.0**-120)
# The float16 numbers from 1024 to 1279 differ only in their low byte. So an int8 XORed into the bits of 1152 gives 1152
# plus that int8.
INT8_MAGIC_OFFSET = tl.constexpr(1152.0)
INT8_MAGIC_BITS = tl.constexpr(0x6480)


class Matrix(NamedTuple):
    """The tensors of a `Linear`. A gated matrix has all the gate's rows, and then all the up projection's rows."""

    weight: Pointer  # [outputs, inputs], or [outputs, packed words] if the weights are codes
    high_bits: Pointer | None  # [outputs, words]: the remaining bits of codes of 3, 5 or 6 bits
    scales: Pointer | None  # [outputs, groups, 1 or 2]: each group's scale, then its minimum if it has one
    bias: Pointer | None

    @classmethod
    def of(cls, linear: Linear) -> "Matrix":
        is_coded = linear.format.is_coded
        has_high_bits = is_coded and linear.format.bits > packing.count_low_bits(linear.format.bits)
        return cls(
            weight=packing.low_words(linear.weight) if is_coded else linear.weight,
            high_bits=packing.high_bits(linear.weight) if has_high_bits else None,
            scales=linear.scales,
            bias=linear.bias,
        )


@dataclass(frozen=True)
class MatrixShape:
    """The compile-time constants of a `Linear`."""

    inputs: int
    outputs: int
    activation: int  # The gate's activation, or zero if there is no gate.
    bits: int
    row_length: int  # Elements in a row of `Matrix.weight`.
    group: int  # Inputs that share a scale.
    has_minimums: bool
    # How to get a weight's level. "stored": the weight is stored as its own level. "consecutive": the code is an
    # integer counted from `lowest_level`. "float4": the code is an FP4 number. "table": the code indexes a table.
    levels: str
    lowest_level: int
    low_table: int  # The levels of the first eight codes, as the bytes of an int64.
    high_table: int  # The levels of the last eight codes.

    @classmethod
    def of(cls, linear: Linear) -> "MatrixShape":
        weight_format = linear.format
        code_kind = {(): "consecutive", FLOAT4_LEVELS: "float4"}.get(weight_format.table, "table")
        table = bytes(level % 256 for level in weight_format.table)
        return cls(
            inputs=linear.inputs,
            outputs=linear.outputs,
            activation=linear.gate_activation,
            bits=weight_format.bits,
            row_length=linear.weight.shape[-1],
            group=weight_format.group,
            has_minimums=weight_format.offset == "minimum",
            levels=code_kind if weight_format.is_coded else "stored",
            lowest_level=min(weight_format.levels) if weight_format.is_coded else 0,
            low_table=int.from_bytes(table[:8], "little", signed=True),
            high_table=int.from_bytes(table[8:], "little", signed=True),
        )


class WeightTile(NamedTuple):
    """A tile of a matrix, as it was loaded from memory.

    Triton 3.6 allows no None in this tuple, so a field that the format lacks holds `stored` as a placeholder.
    """

    stored: tl.tensor
    high_bits: tl.tensor
    scales: tl.tensor  # [outputs, groups]
    minimums: tl.tensor


@jit
def widen(stored: tl.tensor) -> tl.tensor:
    """FP8 and int8 become float16, which holds them exactly. Other formats stay as they are."""
    if stored.dtype == tl.int8:  # The conversion instruction is too slow to keep up with memory.
        shifted = (stored.to(tl.uint8, bitcast=True).to(tl.uint16) ^ INT8_MAGIC_BITS).to(tl.float16, bitcast=True)
        result = shifted - INT8_MAGIC_OFFSET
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
    """Converts float32 to the pointer's element type. FP8 is rounded to nearest even, in the same way on all chips."""
    if pointer.dtype.element_ty.primitive_bitwidth == 8:
        magnitude = tl.minimum(tl.abs(values), LARGEST_FLOAT8) * FLOAT32_TO_FLOAT8_EXPONENT
        bits = magnitude.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20  # float32 has 20 more bits of mantissa.
        signed = (rounded | tl.where(values < 0, 0x80, 0)).to(tl.uint8)
        result = signed.to(pointer.dtype.element_ty, bitcast=True)
    else:
        result = values.to(pointer.dtype.element_ty)
    return result


@jit
def load_tile(matrix: Matrix, output: tl.tensor, k: tl.tensor, start: tl.tensor, SHAPE: tl.constexpr) -> WeightTile:
    """`output` holds row indices, and `k` consecutive column indices from `start` on. Columns past the end are zero."""
    row_offset = output[:, None] * SHAPE.row_length
    if SHAPE.levels == "stored":
        column = k
    else:
        word = start // codes.WORD_INPUTS + tl.arange(0, k.shape[1] // codes.WORD_INPUTS)
        # Limit a thread to four consecutive words, so that it loads the high bits and the low bits of the same codes.
        column = tl.max_contiguous(word, 4)[None, :]
    stored = tl.load(matrix.weight + row_offset + column, column < SHAPE.row_length, 0.0)
    high_bits = stored
    scales = stored
    minimums = stored
    if matrix.high_bits is not None:
        high_bits = tl.load(matrix.high_bits + row_offset + column, column < SHAPE.row_length, 0)
    if SHAPE.bits < 4:
        stored = codes.as_nibbles(stored, high_bits, SHAPE)
    if matrix.scales is not None:
        scales = _load_scales(matrix, output, start, k.shape[1], SHAPE)
    if SHAPE.has_minimums:
        scales, minimums = tl.split(tl.reshape(scales, (scales.shape[0], scales.shape[1] // 2, 2)))
    return WeightTile(stored, high_bits, scales, minimums)


@jit
def _load_scales(
    matrix: Matrix, output: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Loads the scales for COUNT inputs from `start` on. If the format has minimums, each follows its scale."""
    groups: tl.constexpr = (COUNT + SHAPE.group - 1) // SHAPE.group
    floats_per_group: tl.constexpr = 2 if SHAPE.has_minimums else 1
    row_length: tl.constexpr = (SHAPE.inputs + SHAPE.group - 1) // SHAPE.group * floats_per_group
    column = start // SHAPE.group * floats_per_group + tl.arange(0, groups * floats_per_group)[None, :]
    return tl.load(matrix.scales + output[:, None] * row_length + column, column < row_length, 0.0)


@jit
def levels_of(tile: WeightTile, SHAPE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the unscaled weights, [outputs, inputs]. Codes become DTYPE, or float16 if they index a table."""
    if SHAPE.levels == "stored":
        levels = widen(tile.stored)
    elif SHAPE.levels == "table":
        levels = widen(codes.table_levels(tile.stored, SHAPE))
    elif SHAPE.levels == "float4":
        levels = codes.float4_levels(tile.stored, DTYPE)
    else:
        levels = codes.consecutive_levels(tile.stored, tile.high_bits, SHAPE, DTYPE)
    return levels


@jit
def repeat_columns(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Repeats each column, as `repeat_interleave` does, so that the result has COUNT columns."""
    rows: tl.constexpr = values.shape[0]
    columns: tl.constexpr = values.shape[1]
    return tl.reshape(tl.broadcast_to(values[:, :, None], (rows, columns, COUNT // columns)), (rows, COUNT))


@jit
def load_weights(
    matrix: Matrix, output: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, SHAPE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the dequantized rows `output`, for COUNT inputs from `start` on, as [outputs, COUNT] of DTYPE."""
    tile = load_tile(matrix, output, start + tl.arange(0, COUNT)[None, :], start, SHAPE)
    weights = levels_of(tile, SHAPE, tl.float16 if tl.float32 == DTYPE else DTYPE)
    if SHAPE.group:
        # Codes are multiplied by their scales in a 16-bit dtype, so that one instruction handles two codes. The scales
        # of 8-bit weights can be too small for a 16-bit dtype, so they keep their own.
        precision: tl.constexpr = DTYPE if SHAPE.bits < 8 else tile.scales.dtype
        weights = weights.to(precision) * repeat_columns(tile.scales.to(precision), COUNT)
        if SHAPE.has_minimums:
            weights += repeat_columns(tile.minimums.to(precision), COUNT)
    return weights.to(DTYPE)
