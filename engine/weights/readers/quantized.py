"""Turns the tensors of the quantized safetensors formats into `Weight`s, without dequantizing them.

A "word" is an int32 that holds several quantized numbers. `pairs` are bytes that each hold two 4-bit numbers.
A matrix is [rows, inputs]: a row for each output feature, and a column for each input feature.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.kernels.bit_packing import NIBBLES
from chairlift.kernels.weight import Weight, movable
from chairlift.kernels.weight_format import FLOAT4_LEVELS, LONGEST_GROUP, SUPER_GROUP, WeightFormat, ceil_div, round_up

WORD_BITS = 32
MXFP4 = WeightFormat("table", 4, group=32, scale_dtype=torch.bfloat16, table=FLOAT4_LEVELS)
NVFP4 = replace(MXFP4, group=16, scale_dtype=torch.float8_e4m3fn, super_dtype=torch.float32)
MX_EXPONENT_BIAS = 127


class Tiling(NamedTuple):
    """How a matrix, or a stack of experts' matrices, is cut into the tiles that share a stored scale."""

    shape: Sequence[int]
    tile_rows: int
    tile_inputs: int

    @classmethod
    def find(cls, name: str, shape: Sequence[int], scales: Tensor, tiles: Sequence[Sequence[int]]) -> "Tiling":
        """Picks the tile that fits the scales' shape: one of the config's `tiles`, a row, or the whole matrix."""
        *_, rows, inputs = shape
        whole_row = round_up(inputs, LONGEST_GROUP)
        for tile_rows, tile_inputs in (*tiles, (1, whole_row), (rows, whole_row)):
            tiling = cls(shape, tile_rows, tile_inputs)
            if without_ones(tiling.grid) == without_ones(scales.shape):
                return tiling
        raise StartError(f"The scales of {name} do not fit its shape, {list(shape)}, and the quantization's config.")

    @property
    def grid(self) -> list[int]:
        """The number of tiles along each dimension, which is the shape of the scales."""
        *experts, rows, inputs = self.shape
        return [*experts, ceil_div(rows, self.tile_rows), ceil_div(inputs, self.tile_inputs)]

    @property
    def group(self) -> int:
        """The number of inputs that share a scale in the loaded weight. A longer tile becomes several groups."""
        return math.gcd(self.tile_inputs, LONGEST_GROUP)

    def by_group(self, by_tile: Tensor) -> Tensor:
        """Expands a number for each tile to [outputs, groups]. The last tiles may reach past the matrix."""
        *_, rows, inputs = self.shape
        numbers = movable(by_tile).reshape(self.grid)
        if self.tile_rows > 1:
            numbers = numbers.index_select(-2, torch.arange(rows) // self.tile_rows)
        if self.tile_inputs > self.group:
            numbers = numbers.index_select(-1, torch.arange(0, inputs, self.group) // self.tile_inputs)
        return numbers.flatten(0, -2).view(by_tile.dtype)


def without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def check_shape(name: str, tensor: Tensor, expected: Sequence[int]) -> None:
    if without_ones(tensor.shape) != without_ones(expected):
        shape = list(tensor.shape)
        raise StartError(f"The tensor {name} has shape {shape}; the rest of its matrix implies {list(expected)}.")


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, WORD_BITS)


def bytes_of(words: Tensor) -> Tensor:
    """Views [rows, words] as [rows, bytes]."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers of each row, a byte each. This is meant for small tensors, such as zero points."""
    return NIBBLES.unpack(bytes_of(words)) if bits == 4 else bytes_of(words)


def to_signed(numbers: Tensor, bits: int) -> Tensor:
    """Words hold unsigned numbers, and the middle of their range stands for zero."""
    return (numbers - (1 << (bits - 1))).view(torch.int8)


def integer_weight(values: Tensor, bits: int, tiling: Tiling, scales: Tensor, zero_points: Tensor | None) -> Weight:
    """`values` are int8, or pairs of unsigned nibbles. `zero_points` are signed, and dropped if all are zero."""
    weight_format = WeightFormat("int", bits, tiling.group, scales.dtype)
    weight = Weight(weight_format, values, tiling.by_group(scales), packing=NIBBLES if bits == 4 else None)
    if zero_points is None or not zero_points.any():
        return weight
    if weight_format.is_coded:  # Values of under 8 bits are stored unsigned, so their zero points must be too.
        weight_format = replace(weight_format, kind="uint")
        zero_points = zero_points + 2 ** (bits - 1)
    return replace(weight, format=replace(weight_format, offset="zero_point"), zero_points=tiling.by_group(zero_points))


def values_of_words(words: Tensor, bits: int, inputs: int, order: Tensor | None) -> Tensor:
    """Converts [words, outputs], where a word holds consecutive inputs, to the `values` of `integer_weight`."""
    if order is not None:
        words = reorder_inputs(words.contiguous(), bits, order)
    values = bytes_of(words.T)[:, : inputs * bits // 8]
    return values if bits == 4 else to_signed(values, bits)


def reorder_inputs(words: Tensor, bits: int, order: Tensor) -> Tensor:
    per_word = WORD_BITS // bits
    reordered = torch.zeros_like(words)
    for position in range(per_word):
        sources = order[position::per_word]
        numbers = (words[sources // per_word] >> (sources % per_word * bits)[:, None]) & (2**bits - 1)
        reordered[: len(sources)] |= numbers << (position * bits)
    return reordered


def find_order(name: str, group_index: Tensor, tiling: Tiling) -> Tensor | None:
    """The order of inputs that makes each group contiguous, or None if act-order has not scattered the groups."""
    inputs = tiling.shape[-1]
    check_shape(name, group_index, [inputs])
    groups, order = group_index.sort(stable=True)
    if not torch.equal(groups, torch.arange(inputs, dtype=groups.dtype) // tiling.tile_inputs):
        raise StartError(f"The tensor {name} does not divide the inputs into groups of {tiling.tile_inputs}.")
    return None if torch.equal(groups, group_index) else order.int()


def mxfp4_weight(name: str, pairs: Tensor, exponents: Tensor) -> Weight:
    """A scale is a power of two. It is halved, because `FLOAT4_LEVELS` holds twice the true FP4 values."""
    scales = torch.exp2(float4_scales(name, pairs, exponents, MXFP4).bfloat16() - (MX_EXPONENT_BIAS + 1))
    return Weight(MXFP4, pairs.flatten(0, -2), scales, packing=NIBBLES)


def nvfp4_weight(name: str, pairs: Tensor, scales: Tensor, factor: Tensor) -> Weight:
    """`factor` is the matrix's global scale. Each row gets a copy, so that matrices can be concatenated."""
    if factor.numel() != 1 or not factor.isfinite():
        raise StartError(f"The global scale of {name} is not one finite number.")
    scales = float4_scales(name, pairs, scales, NVFP4)
    pairs = pairs.flatten(0, -2)
    rows, row_bytes = pairs.shape
    # The factor is halved, because `FLOAT4_LEVELS` holds twice the true FP4 values.
    super_scales = (factor.float().reshape(1, 1) / 2).expand(rows, ceil_div(2 * row_bytes, SUPER_GROUP))
    return Weight(NVFP4, pairs, scales, super_scales=super_scales, packing=NIBBLES)


def float4_scales(name: str, pairs: Tensor, scales: Tensor, float4: WeightFormat) -> Tensor:
    if pairs.dim() < 2:
        raise StartError(f"The tensor that {name} belongs to is not a matrix.")
    tiling = Tiling((*pairs.shape[:-1], 2 * pairs.shape[-1]), tile_rows=1, tile_inputs=float4.group)
    check_shape(name, scales, tiling.grid)
    return tiling.by_group(scales)
